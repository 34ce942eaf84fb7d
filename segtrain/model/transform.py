"""The stock model's preprocessing, changed to match training."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

from segtrain.model.spec import ModelSpec


class TrainedTransform(GeneralizedRCNNTransform):
    """Resizes by the trained rule, which `min_size` and `max_size` cannot always express, and as Pillow does.

    Float images are taken to be in 0 to 1, as ever. Integer images are raw: uint8 is divided by 255, and
    anything deeper is stretched by the trained intensity range.
    """

    def __init__(self, spec: ModelSpec, image_mean: list[float], image_std: list[float]) -> None:
        super().__init__(spec.resize.short_side or 800, spec.resize.long_side or 1333, image_mean, image_std)
        self.rule, self.intensity = spec.resize, spec.intensity

    def stretch(self, raw: Tensor) -> Tensor:
        """Raw values as floats in 0 to 1."""
        low, high = (0, 255) if raw.dtype == torch.uint8 or self.intensity is None else self.intensity
        return ((raw.float() - low) / (high - low)).clamp(0, 1)

    def normalize(self, image: Tensor) -> Tensor:
        """Only to 0 to 1. The mean and deviation come after resizing, which rounds."""
        return image if image.is_floating_point() else self.stretch(image)

    def resize(self, image: Tensor, target: dict[str, Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor] | None]:
        size = image.shape[-2:]
        new_size = self._traced_size(image) if torch.jit.is_tracing() else self.rule.size((size[0], size[1]))
        # Training saw 8-bit pictures resized one axis at a time. On dark ones, that rounding moves boxes.
        levels = (image[None] * 255).round()
        for step in ((size[0], new_size[1]), new_size):
            levels = (F.interpolate(levels, step, mode="bilinear", antialias=True) + 0.5).floor()
        image = super().normalize(levels[0] / 255)
        if target is not None:
            target["boxes"] = resize_boxes(target["boxes"], size, new_size)
            target["masks"] = F.interpolate(target["masks"][:, None], new_size, mode="nearest-exact")[:, 0]
        return image, target

    def _traced_size(self, image: Tensor) -> list:
        """`Resize.size` in tensors, so that an exported graph takes any size."""
        size = torch._shape_as_tensor(image)[-2:].double()
        rules = [
            (self.rule.scale, size[0] / size[0]),
            (self.rule.long_side, size.max()),
            (self.rule.short_side, size.min()),
        ]
        factors = [wanted / side for wanted, side in rules if wanted] or [rules[0][1]]
        new_size = (size * torch.stack(factors).min()).round().clamp(min=1).long()
        return [new_size[0], new_size[1]]

    def __repr__(self) -> str:
        return f"TrainedTransform({self.rule}, intensity={self.intensity})"
