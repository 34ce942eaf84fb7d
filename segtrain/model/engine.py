"""What training and prediction ask of a model, whichever forward pass runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.model.spec import Limits, ModelSpec


@dataclass(frozen=True)
class Detections:
    """One image's objects as the network gives them, on the host, best first."""

    boxes: np.ndarray  # [D, 4]
    labels: np.ndarray  # [D]
    scores: np.ndarray  # [D]
    grids: np.ndarray  # [D, G, G], the masks' probabilities
    blends: np.ndarray  # [D, K, G, G], their weights on the outline head's bases; K is 0 without one

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Detections":
        return Detections(*(values[chosen] for values in vars(self).values()))

    @staticmethod
    def joined(parts: list["Detections"]) -> "Detections":
        whole = Detections(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))
        return whole[np.argsort(-whole.scores, kind="stable")]


class Output(NamedTuple):
    """All that the network gives for one image of h x w pixels."""

    found: Detections
    bases: np.ndarray  # [h, w, K]
    class_maps: np.ndarray  # [h, w, classes taken from the pixels], probabilities


class Engine(nn.Module, ABC):
    """Runs the parameters of a stock `MaskRCNN`. Make it once the model is loaded and on its device."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: MaskRCNN, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.spec = model, spec
        for name, values in (("mean", model.transform.image_mean), ("std", model.transform.image_std)):
            self.register_buffer(name, torch.tensor(values, device=next(model.parameters()).device) * 255, False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Stock torchvision's five losses, under its names, and those of what the spec adds."""

    @abstractmethod
    def detect(self, batch: Batch, limits: Limits) -> list[Output]:
        """Each image's objects, in the pixels of the batch."""

    def normalised(self, batch: Batch) -> Tensor:
        """float32 [B, C, H, W], channels last, with zeros in the padding."""
        images = (batch.images - self.mean).div_(self.std).mul_(batch.inside()[..., None])
        return images.permute(0, 3, 1, 2)
