"""What training and prediction ask of a model, whichever forward pass runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.model.spec import Limits, ModelSpec


@dataclass(frozen=True)
class Detections:
    """One image's raw output, on the host, best first: boxes [D, 4], labels [D], scores [D], grids [D, 28, 28]."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    grids: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Detections":
        return Detections(*(values[chosen] for values in vars(self).values()))

    @staticmethod
    def joined(parts: list["Detections"]) -> "Detections":
        whole = Detections(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))
        return whole[np.argsort(-whole.scores, kind="stable")]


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
        """The five losses, under stock torchvision's names."""

    @abstractmethod
    def detect(self, batch: Batch, limits: Limits) -> list[Detections]:
        """Each image's objects, in the pixels of the batch."""

    def normalised(self, batch: Batch) -> Tensor:
        """float32 [B, C, H, W], channels last, with zeros in the padding."""
        _, height, width, _ = batch.images.shape
        rows = torch.arange(height, device=self.device) < batch.sizes[:, :1]
        columns = torch.arange(width, device=self.device) < batch.sizes[:, 1:]
        images = (batch.images - self.mean).div_(self.std).mul_(rows[:, :, None, None] & columns[:, None, :, None])
        return images.permute(0, 3, 1, 2)
