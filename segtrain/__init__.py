"""Train torchvision's Mask R-CNN on your own images and masks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from segtrain.errors import SegtrainError

if TYPE_CHECKING:
    from segtrain.api import evaluate, train
    from segtrain.data.torchvision_style import collate, load_dataset, to_device
    from segtrain.prediction.predictor import Predictor
    from segtrain.prediction.torchvision_model import load_model

__all__ = ["Predictor", "SegtrainError", "collate", "evaluate", "load_dataset", "load_model", "to_device", "train"]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Predictor": "prediction.predictor",
    "collate": "data.torchvision_style",
    "evaluate": "api",
    "load_dataset": "data.torchvision_style",
    "load_model": "prediction.torchvision_model",
    "to_device": "data.torchvision_style",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segtrain' has no attribute {name!r}")
    return getattr(import_module(f"segtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
