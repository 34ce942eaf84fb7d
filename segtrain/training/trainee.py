"""Everything that a run in progress holds, and saving it."""

import copy
import os
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torchvision.models.detection import MaskRCNN

from segtrain.checkpoint import Checkpoint, plain_weights
from segtrain.config import Config
from segtrain.data.dataset import DataSet
from segtrain.distributed import World
from segtrain.evaluation.matches import UNMEASURED_THRESHOLD
from segtrain.model.build import engine_for, restored_model
from segtrain.model.spec import ModelSpec
from segtrain.training.optimiser import Optimiser
from segtrain.training.planning import training_precision
from segtrain.training.progress import Progress
from segtrain.training.run_folder import RunFolder
from segtrain.training.validation import Validation, Validator


def _example(data: DataSet) -> dict[str, str | int]:
    """A training image with objects in it. Its place and digest identify the run's data wherever that has moved."""
    train = data.splits["train"]
    i = int(train.catalog.images["count"][train.indices].argmax())
    return {
        "path": os.path.relpath(train.catalog.path(train.indices[i]), data.config.root),
        "digest": int(train.digests[i]),
    }


@dataclass
class Best:
    """What best.pt holds."""

    mask_ap: float = -1.0
    step: int = -1
    validation: Validation | None = None  # unless an earlier process made it


class Trainee:
    def __init__(
        self,
        config: Config,
        data: DataSet,
        model: MaskRCNN,
        spec: ModelSpec,
        folder: RunFolder,
        device: torch.device,
        world: World,
        saved: Checkpoint | None = None,
    ) -> None:
        """`model` holds the weights in training; `saved` holds the rest of a run to go on with."""
        self.config, self.data, self.spec, self.folder, self.world = config, data, spec, folder, world
        self.dtype = training_precision(config, device)
        averaged = restored_model(spec, saved.model) if saved else copy.deepcopy(model)
        self.engine = engine_for(config.model.engine, model, spec, device).train()
        self.judged = engine_for(config.model.engine, averaged.requires_grad_(False), spec, device)
        self.optimiser = Optimiser(model, averaged, config.train, self.dtype)
        self.validator = Validator(data.splits["val"], config, world)
        self.progress = Progress(**saved.progress) if saved else Progress()
        done = self.progress.done(config.train, len(data.splits["train"]))
        self.progress.validated_at = min(self.progress.validated_at, done)  # The run may have been made longer.
        self.threshold, self.mask_ap = (saved.score_threshold, saved.mask_ap) if saved else (UNMEASURED_THRESHOLD, None)
        self.best = Best()
        if saved and saved.training:
            self.optimiser.load_state_dict(saved.training)
        val = data.splits["val"]
        self.about_data = {
            "fingerprint": data.all.catalog.fingerprint(),
            "category_ids": val.category_ids,
            "example": _example(data),
            "inherited": torch.from_numpy(np.setdiff1d(data.history.train, data.splits["train"].digests)),
            **{name: torch.from_numpy(data.splits[name].digests.copy()) for name in ("train", "val")},
        }

    def save_last(self) -> None:
        self.optimiser.refresh_averaged()
        # Without an average, "model" holds the weights in training.
        weights = plain_weights(self.engine.model) if self.config.train.average else None
        self._checkpoint({"weights": weights, **self.optimiser.state_dict()}).save(self.folder.last)

    def save_best(self) -> None:
        self._checkpoint(None).save(self.folder.best)

    def _checkpoint(self, training: dict | None) -> Checkpoint:
        return Checkpoint(
            model=plain_weights(self.judged.model),
            spec=self.spec,
            step=self.progress.steps,
            score_threshold=self.threshold,
            mask_ap=self.mask_ap,
            config=self.config.flat(),
            data=self.about_data,
            progress=asdict(self.progress),
            training=training,
        )
