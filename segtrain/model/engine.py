"""What training asks of a model, whichever forward pass runs it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch, not_padding
from segtrain.model.spec import ModelSpec


class Normalise(nn.Module):
    """By a model's own mean and deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: MaskRCNN) -> None:
        super().__init__()
        for name, values in (("mean", model.transform.image_mean), ("std", model.transform.image_std)):
            self.register_buffer(name, torch.tensor(values, device=next(model.parameters()).device) * 255, False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """uint8 [B, H, W, C] to float32 [B, C, H, W], channels last, with zeros in the padding."""
        values = (images - self.mean).div_(self.std).mul_(not_padding(images, sizes)[..., None])
        return values.permute(0, 3, 1, 2)


class Engine(nn.Module, ABC):
    """Runs the parameters of a stock `MaskRCNN`. Make it once the model is loaded and on its device."""

    def __init__(self, model: MaskRCNN, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.spec, self.normalise = model, spec, Normalise(model)

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Stock torchvision's five losses, under its names, and those of what the spec adds."""
