"""The checkpoint file: tensors and plain values only. docs/servers.md describes the format."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN

from segtrain.errors import BadFile, SegtrainError
from segtrain.files import replacing
from segtrain.model import weights
from segtrain.model.build import restored_model
from segtrain.model.spec import ModelSpec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    model: dict[str, Tensor]  # the weights to predict with, under stock torchvision's keys
    spec: ModelSpec
    step: int
    score_threshold: float
    mask_ap: float | None  # of the latest validation
    config: dict[str, Any]  # the run's settings, by dotted key
    data: dict[str, Any]  # fingerprint, category_ids, an example, and the digests of the train and val images
    progress: dict[str, Any]  # counters and curves
    training: dict[str, Any] | None = None  # what resuming needs; in last.pt only

    @property
    def trained_on(self) -> np.ndarray:
        """The digests of the pictures that trained these weights, in this run or in those that it started from."""
        return np.concatenate([self.data["train"], self.data.get("inherited", self.data["train"][:0])])

    def save(self, path: Path) -> None:
        content = {**vars(self), "spec": self.spec.to_dict(), "class_names": self.spec.class_names}
        with replacing(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)

    @classmethod
    def load(cls, path: str | os.PathLike | None) -> "Checkpoint":
        """From a file, or from a run folder's best.pt."""
        if path is None:
            raise SegtrainError("No model was named. Add checkpoint=RUN_DIR/checkpoints/best.pt.")
        file = Path(path).expanduser()
        file = file / "checkpoints" / "best.pt" if file.is_dir() else file
        return cls.from_content(weights.read_tensors(file), file)

    @classmethod
    def from_content(cls, content: Any, path: object) -> "Checkpoint":
        if not _is_ours(content):
            raise BadFile(
                path, "is not a segtrain checkpoint. To train from a plain state dict, set model.weights to it."
            )
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise BadFile(
                path,
                f"has format {version}, newer than the {FORMAT_VERSION} that this segtrain reads. Upgrade segtrain.",
            )
        try:
            del content["class_names"]
            return cls(**{**content, "spec": ModelSpec.from_dict(content["spec"])})
        except (KeyError, TypeError) as error:
            raise BadFile(
                path, f"is not a whole segtrain checkpoint ({error}). Use the file as the run wrote it."
            ) from None


def load_model(checkpoint: str | os.PathLike) -> MaskRCNN:
    """A stock torchvision model, on the CPU and in eval mode, that resizes and stretches images as training did."""
    saved = Checkpoint.load(checkpoint)
    return restored_model(saved.spec, saved.model).eval()


def starting_weights(choice: str, model_name: str) -> weights.Start:
    """What a settled `model.weights` stands for."""
    if choice in ("coco", "imagenet", "none"):
        return weights.published(choice, model_name)
    content = weights.read_tensors(choice)
    if _is_ours(content):
        saved = Checkpoint.from_content(content, choice)
        return weights.Start(choice, saved.model, saved.spec.frozen_norm, saved.spec.norm_eps, saved.spec.class_names)
    wrapped = [
        content[key]
        for key in ("model", "state_dict", "model_state_dict")
        if isinstance(content, dict) and key in content
    ]
    return weights.from_state_dict(choice, wrapped[0] if wrapped else content)


def starting_checkpoint(choice: str) -> Checkpoint | None:
    """The checkpoint that `model.weights` names, if it names one."""
    if choice in ("auto", "coco", "imagenet", "none"):
        return None
    content = weights.read_tensors(Path(choice).expanduser())
    return Checkpoint.from_content(content, choice) if _is_ours(content) else None


def plain_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """A state dict on the CPU, in the usual memory order."""
    return {key: value.cpu().contiguous() for key, value in model.state_dict().items()}


def _is_ours(content: Any) -> bool:
    return isinstance(content, dict) and "format_version" in content
