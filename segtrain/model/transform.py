"""The stock model's transform, changed to preprocess and to paste masks as training did."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

from segtrain.model.boxes import grown
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import RGB, Preprocess, levels, sample_grid
from segtrain.structures import Size

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STOCK_SHORT_SIDE, STOCK_LONG_SIDE = 800, 1333
ROUNDING = 0.502  # At scales such as 1.5 many values are halves. They must round up whatever a runtime's own error is.


class TrainedTransform(GeneralizedRCNNTransform):
    """Takes a tensor [C, H, W] as `Predictor` does. Stock's `min_size` and `max_size` cannot express every scale."""

    def __init__(self, preprocess: Preprocess, mask_margin: float = 0.0) -> None:
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if preprocess.depth > RGB:  # The channels are not colours, so all are treated alike.
            mean, std = [sum(mean) / RGB] * preprocess.depth, [sum(std) / RGB] * preprocess.depth
        resize = preprocess.resize
        super().__init__(resize.short_side or STOCK_SHORT_SIDE, resize.long_side or STOCK_LONG_SIDE, mean, std)
        self.preprocess, self.mask_margin = preprocess, mask_margin

    def stretch(self, image: Tensor) -> Tensor:
        """The network's channels, as floats from 0 to 1."""
        if torch.jit.is_tracing():
            return self._traced_stretch(image)
        prepared = self.preprocess.prepare(decoding.from_memory(image))
        return torch.from_numpy(prepared.transpose(2, 0, 1).copy()).to(image.device) / 255

    def normalize(self, image: Tensor) -> Tensor:
        """Only to 0 to 1. The mean and deviation come after resizing, which rounds."""
        return self.stretch(image)

    def resize(self, image: Tensor, target: dict[str, Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor] | None]:
        size = image.shape[-2:]
        new_size = (
            self._traced_size(image) if torch.jit.is_tracing() else self.preprocess.resize.size((size[0], size[1]))
        )
        # Training saw 8-bit pictures resized one axis at a time. On dark ones, that rounding moves boxes.
        values = (image[None] * 255).round()
        for step in ((size[0], new_size[1]), new_size):
            values = (F.interpolate(values, step, mode="bilinear", antialias=True) + ROUNDING).floor()
        image = super().normalize(values[0] / 255)
        if target is not None:
            target["boxes"] = resize_boxes(target["boxes"], size, new_size)
            target["masks"] = F.interpolate(target["masks"][:, None], new_size, mode="nearest-exact")[:, 0]
        return image, target

    def postprocess(
        self, result: list[dict[str, Tensor]], image_shapes: list[Size], original_image_sizes: list[Size]
    ) -> list[dict[str, Tensor]]:
        """A mask spans its box and the margin."""
        if self.training:
            return result
        with_margins = [found | {"boxes": grown(found["boxes"], self.mask_margin)} for found in result]
        pasted = super().postprocess(with_margins, image_shapes, original_image_sizes)
        for found, tight, shape, size in zip(pasted, result, image_shapes, original_image_sizes):
            found["boxes"] = resize_boxes(tight["boxes"], shape, size)
        return pasted

    def _traced_stretch(self, image: Tensor) -> Tensor:
        """For an exported graph, which takes only the channels in use: raw, or from 0 to 1 for an 8-bit model."""
        intensity, values = self.preprocess.intensity, image.permute(1, 2, 0)
        if intensity.fixed:
            values = levels(values, intensity.fixed[0], intensity.fixed[1] - intensity.fixed[0]) / 255
        elif intensity.deep:
            rows, columns, beside = sample_grid(*torch._shape_as_tensor(image)[1:].unbind())
            lines = values.index_select(0, rows[:, 0])
            sample, neighbours = (lines.index_select(1, index).flatten(0, 1) for index in (columns, beside))
            values = levels(values, *intensity.own_range(sample, neighbours)) / 255
        if len(self.preprocess.channels or ()) == 2:
            values = F.pad(values, (0, 1))
        elif len(self.preprocess.channels or ()) == 1:
            values = values.repeat(1, 1, RGB)
        return values.permute(2, 0, 1)

    def _traced_size(self, image: Tensor) -> list[Any]:
        """`Resize.size` in tensors, so that an exported graph takes any size."""
        size, rule = torch._shape_as_tensor(image)[-2:].double(), self.preprocess.resize
        one = size[0] / size[0]
        rules = [(rule.scale, one), (rule.long_side, size.max()), (rule.short_side, size.min())]
        factors = [wanted / side for wanted, side in rules if wanted] or [one]
        new_size = (size * torch.stack(factors).min()).round().clamp(min=1).long()
        return [new_size[0], new_size[1]]

    def __repr__(self) -> str:
        return f"TrainedTransform({self.preprocess})"
