"""The three stages of an ONNX model, as modules to be traced. The first and the last stand in for `Detector`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segtrain.batch import SIZE_MULTIPLE
from segtrain.model.fast_network import FastNetwork
from segtrain.model.mask_geometry import spans
from segtrain.model.rpn import as_count
from segtrain.model.spec import Limits, ModelSpec
from segtrain.pictures.preprocess import RGB, Preprocess, levels, sample_grid

ROUNDING = 0.502  # At scales such as 1.5 many values are halves. They must round up whatever a runtime's own error is.


class Prepare(nn.Module):
    """From float32 [C, H, W] to the network's inputs. Values are from 0 to 1 for an 8-bit model, and otherwise raw."""

    def __init__(self, preprocess: Preprocess, limits: Limits) -> None:
        super().__init__()
        self.preprocess, self.limits = preprocess, limits

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = self._new_size(_size_of(image))
        resized = self._resized(self._eight_bits(image.permute(1, 2, 0)), size)
        padding = (-size) % SIZE_MULTIPLE
        amounts = torch.cat((size.new_zeros(3), padding, size.new_zeros(1)))
        padded = _operator("Pad", (resized, amounts), resized)

        area = (size + padding).prod(0, keepdim=True)
        limits = self.limits.on(area)  # type: ignore[arg-type]
        # Each is made from the area, since the exporter would merge equal constants, and lose a name.
        counts = [0 * area + count for count in (limits.proposals, limits.detections)]
        floors = [0.0 * area + floor for floor in (limits.min_score, limits.min_objectness)]
        return padded[None].to(torch.uint8), size[None], *counts, *floors

    def _eight_bits(self, values: Tensor) -> Tensor:
        """[H, W, C] to whole numbers [H, W, depth], as `Preprocess.prepare` makes them."""
        intensity = self.preprocess.intensity
        if intensity.fixed:
            values = levels(values, intensity.fixed[0], intensity.fixed[1] - intensity.fixed[0])
        elif intensity.deep:
            rows, columns, beside = sample_grid(*values.shape[:2])
            lines = values.index_select(0, rows[:, 0])
            sample, neighbours = (lines.index_select(1, index).flatten(0, 1) for index in (columns, beside))
            values = levels(values, *intensity.own_range(sample, neighbours))
        else:
            values = levels(values, 0.0, 1.0)
        if values.shape[2] == 1:
            return values.repeat(1, 1, RGB)
        return F.pad(values, (0, 1)) if values.shape[2] == 2 else values

    def _new_size(self, size: Tensor) -> Tensor:
        """`Resize.size`, in tensors."""
        rule, size = self.preprocess.resize, size.double()
        rules = [(rule.scale, torch.ones_like(size[0])), (rule.long_side, size.max()), (rule.short_side, size.min())]
        factors = [torch.tensor(wanted, dtype=torch.float64) / side for wanted, side in rules if wanted]
        if factors:
            size = (size * torch.stack(factors).min()).round().clamp(min=1)
        return size.long()

    def _resized(self, values: Tensor, size: Tensor) -> Tensor:
        """As Pillow does it: one axis at a time, rounding after each. On dark pictures, that rounding moves boxes."""
        planes = values.permute(2, 0, 1)[None]
        leading = torch.tensor(planes.shape[:2])
        for step in (torch.stack((_size_of(planes)[0], size[1])), size):
            inputs = planes, None, None, torch.cat((leading, step))
            planes = _operator("Resize", inputs, planes, mode="linear", antialias=1, exclude_outside=1)
            planes = (planes + ROUNDING).floor()
        return planes[0].permute(1, 2, 0)


class Detect(nn.Module):
    """The network, with its limits as tensors [1]."""

    def __init__(self, network: FastNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, padded: Tensor, sizes: Tensor, proposals: Any, detections: Any, min_score: Any, min_objectness: Any
    ) -> tuple[Tensor, ...]:
        count = as_count(proposals)
        torch._check(count < 2**31)
        return self.network(padded, sizes, Limits(count, detections, min_score, min_objectness))


class Finish(nn.Module):
    """From the network's outputs to the objects that score enough, best first, in the pixels of the picture."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(
        self,
        image: Tensor,
        sizes: Tensor,
        min_score: Tensor,
        boxes: Tensor,
        labels: Tensor,
        scores: Tensor,
        grids: Tensor,
        maps: Tensor,
    ) -> tuple[Tensor, ...]:
        spec, size = self.spec, _size_of(image)
        order = scores.topk(scores.shape[0]).indices
        order = order[(scores[order] > min_score).nonzero()[:, 0]]
        boxes = torch.minimum(boxes[order] * (size / sizes[0]).flip(0).repeat(2), size.flip(0).repeat(2).float())

        planes = image[:0]
        if spec.outline_head:
            planes = maps.permute(0, 3, 1, 2)
            planes = _operator("Slice", (planes, sizes.new_zeros(2), sizes[0], torch.tensor([2, 3])), planes)
            new_shape = torch.cat((torch.tensor(planes.shape[:2]), size))
            planes = _operator("Resize", (planes, None, None, new_shape), planes, mode="linear")[0]
        bases, class_maps = planes.split([grids.shape[1] - 1, len(spec.pixel_labels)])
        masks_span = spans(boxes, grids.shape[2], spec.mask_margin, spec.mask_geometry)
        return boxes, labels[order], scores[order], masks_span, grids[order], bases, class_maps


def _size_of(planes: Tensor) -> Tensor:
    """int64 [2], the last two sides."""
    return torch.onnx.ops.symbolic("Shape", (planes,), {"start": -2}, dtype=torch.int64, shape=(2,))


def _operator(name: str, inputs: tuple[Tensor | None, ...], like: Tensor, **attributes: Any) -> Tensor:
    """An ONNX operator that takes sizes as values, which torch cannot. The trace believes that it keeps the shape."""
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=like.dtype, shape=like.shape)
