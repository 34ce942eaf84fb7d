"""The checkpoint file: tensors and plain values only. docs/servers.md describes the format."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from segtrain.config.options import DATA_PATHS
from segtrain.data.splits import History
from segtrain.errors import BadFile, SegtrainError
from segtrain.model import outline, weights
from segtrain.model.spec import ModelSpec
from segtrain.pictures.preprocess import Intensity, Preprocess
from segtrain.runtime.files import replacing
from segtrain.structures import Resize

FORMAT_VERSION = 2
BEST, LAST = "checkpoints/best.pt", "checkpoints/last.pt"  # in a run folder

# A run that was recorded before a setting existed ran as if it had this value.
_BEFORE_THEY_EXISTED = {
    "data.unlisted": "train",
    "data.smoothed": False,
    "data.inverted": False,
    "data.class_folders": False,
    "data.channels": [0, 1, 2],
    "augment.crops_by_objects": False,
    "model.mask_pool": 14,
    "model.mask_margin": 0.0,
    "model.outline_head": False,
    "model.pixel_classes": [],
    "model.balanced_rois": False,
    "model.quality_scores": False,
    "data.extra_roots": [],
}


class Example(TypedDict):
    """A training picture with objects in it. It identifies the run's data, wherever that has moved."""

    path: str  # under data.root
    digest: int


@dataclass(frozen=True)
class DataRecord:
    """What a run knows of its data. Pictures are known by the digests of their pixels, int64 [I]."""

    fingerprint: str
    category_ids: list[int | str]
    example: Example
    train: Tensor
    val: Tensor
    inherited: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))  # trained the first weights

    def history(self, source: str) -> History:
        return History(np.concatenate((self.train, self.inherited)), self.val.numpy(), source)


class ScorePoint(TypedDict):
    step: int
    seconds: float
    mask_AP: float | None  # if the validation images hold objects
    box_AP: float | None
    dice: float | None
    score: float | None  # by which best.pt is chosen
    loss: float | None


@dataclass
class Progress:
    """How far a run has come."""

    epoch_samples: int  # that cover the training pictures' area once
    steps: int = 0
    images: int = 0
    elapsed: float = 0.0  # seconds since the first step, as train.max_minutes counts them
    seconds: float = 0.0  # of those, the ones in training steps
    validating: float = 0.0  # and in validations
    validated_at: float = 0.0  # the share of the run that was done when a validation was last due
    bad_in_a_row: int = 0  # steps whose loss or gradient was not finite
    skipped: int = 0  # all such steps
    losses: list[dict[str, float]] = field(default_factory=list)  # "step" and each loss, for each log line
    scores: list[ScorePoint] = field(default_factory=list)  # for each validation


class TrainingState(TypedDict):
    """What resuming needs."""

    weights: dict[str, Tensor] | None  # those in training, if `Checkpoint.model` is their average
    optimizer: dict[str, Any]
    muon: dict[str, Any] | None
    scaler: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    model: dict[str, Tensor]  # the weights to predict with, under stock torchvision's keys
    outline: dict[str, Tensor]  # and those of the outline head, if there is one
    spec: ModelSpec
    step: int
    score_threshold: float
    mask_ap: float | None  # of the latest validation
    config: dict[str, Any]  # the run's settings, by dotted key
    data: DataRecord
    progress: Progress
    training: TrainingState | None = None  # in last.pt only

    @property
    def weights(self) -> dict[str, Tensor]:
        """All that the model predicts with."""
        return self.model | self.outline

    def save(self, path: Path) -> None:
        content = vars(self) | {
            "format_version": FORMAT_VERSION,
            "class_names": self.spec.class_names,
            "spec": self.spec.to_dict(),
            "data": vars(self.data),
            "progress": asdict(self.progress),
        }
        with replacing(path) as file:
            torch.save(content, file)

    @classmethod
    def load(cls, path: str | os.PathLike | None) -> "Checkpoint":
        """From a file, or from a run folder's best.pt."""
        file = checkpoint_file(path)
        if is_onnx(file):
            raise BadFile(
                file, "is an ONNX model, which only evaluate, predict and Predictor take. Give its run folder."
            )
        return cls.from_content(weights.read_tensors(file), file)

    @classmethod
    def from_content(cls, content: Any, path: object) -> "Checkpoint":
        if not is_checkpoint(content):
            raise BadFile(
                path, "is not a segtrain checkpoint. To train from a plain state dict, set model.weights to it."
            )
        if (version := content["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise BadFile(
                path,
                f"has format {version}, newer than the {FORMAT_VERSION} that this segtrain reads. Upgrade segtrain.",
            )
        try:
            if version == 1:
                content = _from_format_1(content)
            if "outline" not in content:
                content = _from_before_the_outline_head(content)
            scores = content["progress"]["scores"]  # Earlier runs measured no loss.
            return cls(
                model=content["model"],
                outline=content["outline"],
                spec=ModelSpec.from_dict(content["spec"]),
                step=content["step"],
                score_threshold=content["score_threshold"],
                mask_ap=content["mask_ap"],
                config=migrated_settings(content["config"]),
                data=DataRecord(**content["data"]),
                progress=Progress(**content["progress"] | {"scores": [{"loss": None} | one for one in scores]}),
                training=content["training"],
            )
        except (KeyError, TypeError) as error:
            raise BadFile(
                path, f"is not a whole segtrain checkpoint ({error}). Use the file as the run wrote it."
            ) from None


def checkpoint_file(path: str | os.PathLike | None) -> Path:
    if path is None:
        raise SegtrainError("No model was named. Add checkpoint=RUN_DIR.")
    file = Path(path).expanduser()
    return file / BEST if file.is_dir() else file


def is_onnx(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and "format_version" in content


def plain_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """A state dict on the CPU, in the usual memory order."""
    return {key: value.cpu().contiguous() for key, value in model.state_dict().items()}


def stock_and_outline(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A model's weights, as a checkpoint keeps them apart."""
    added = {key: value for key, value in weights.items() if key.startswith(f"{outline.NAME}.")}
    return {key: value for key, value in weights.items() if key not in added}, added


def migrated_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    return _BEFORE_THEY_EXISTED | recorded


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """It knew only grey and RGB, had one range for all deep pictures, and counted an epoch in pictures."""
    spec = dict(content["spec"])
    fixed, resize = spec.pop("intensity"), Resize(**spec.pop("resize"))
    intensity = Intensity(deep=True, fixed=(fixed[0], fixed[1])) if fixed else Intensity()
    spec["preprocess"] = Preprocess(resize, intensity=intensity).to_dict()
    progress = content["progress"] | {"epoch_samples": len(content["data"]["train"])}
    return content | {"spec": spec, "progress": progress}


def _from_before_the_outline_head(content: dict[str, Any]) -> dict[str, Any]:
    """Such a run had one optimiser, and chose its best model by mask AP alone."""
    scores = [point | {"dice": None, "score": point["mask_AP"]} for point in content["progress"]["scores"]]
    return content | {
        "outline": {},
        "progress": content["progress"] | {"scores": scores},
        "training": content["training"] and content["training"] | {"muon": None},
    }


def relocated(settings: dict[str, Any], root: str) -> dict[str, Any]:
    """A run's settings after their data.root, with all that lay inside it, has moved to `root`."""
    old, moved = settings["data.root"] + os.sep, {"data.root": root}
    for key in DATA_PATHS:
        if isinstance(path := settings[key], str) and path.startswith(old):
            moved[key] = os.path.join(root, path.removeprefix(old))
    return settings | moved
