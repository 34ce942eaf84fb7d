"""Reading the feature pyramid as one table: RoIAlign and RPN patches are both weighted sums of its rows."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from segtrain.model import boxes as box_ops

SAMPLES = 2  # along each side of a bin, as in the stock poolers

# Equation 1 of Lin et al. 2017 (FPN): a RoI of 224 px is pooled from level 4, and each doubling moves it up one.
CANONICAL_SIDE, CANONICAL_LEVEL = 224, 4
FINEST_LEVEL, COARSEST_LEVEL = 2, 5  # that RoIs are pooled from; level k has a stride of 2 ** k
LEVEL_EPSILON = 1e-6  # stock's
FAR_OUTSIDE = 4.0  # to `grid_sample`, for which a map runs from -1 to 1


class Taps(NamedTuple):
    """Each output [...] is the sum of T table rows [..., T] times their weights [..., T]."""

    rows: Tensor
    weights: Tensor


class Pyramid:
    """Feature levels [B, C, h, w], flattened into `table` [pixels, C]: by image, then level, row and column."""

    def __init__(self, levels: Sequence[Tensor]) -> None:
        self.levels = levels
        self.grids = tuple((level.shape[2], level.shape[3]) for level in levels)
        self.layout = _layout(self.grids, levels[0].device)
        table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)
        self.pixels, self.table = table.shape[1], table.flatten(0, 1)

    def roi_taps(self, boxes: Tensor, image: Tensor, bins: int) -> Taps:
        """Stock `MultiScaleRoIAlign` of boxes [R, 4] in images [R], as taps [R, bins, bins, 16]."""
        level = _level_of(boxes)
        start, height, width = self.layout[level].unbind(1)
        boxes = boxes * torch.exp2(-float(FINEST_LEVEL) - level)[:, None]
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
        rows = _edge_taps(sample_points(boxes[:, 1], sides[:, 1], bins), height[:, None, None])
        columns = _edge_taps(sample_points(boxes[:, 0], sides[:, 0], bins), width[:, None, None])
        return grid_taps(image * self.pixels + start, width, rows, columns)

    def pool(self, boxes: Tensor, image: Tensor, bins: int) -> Tensor:
        """Those taps' outputs, as [R, C, bins, bins]."""
        (pooled,) = self.gather(self.roi_taps(boxes, image, bins))
        return pooled.permute(0, 3, 1, 2)

    def patch_taps(self, pixel: Tensor, image: Tensor, reach: int) -> Taps:
        """The zero-padded patch round each of an image's pixels [R], as taps [R, S, S, 1], with S = 2 * reach + 1."""
        level = (pixel[:, None] >= self.layout[1:, 0]).sum(1)
        start, height, width = self.layout[level].unbind(1)
        around = torch.arange(-reach, reach + 1, device=pixel.device)[:, None]
        y, x = ((pixel - start) // width)[:, None, None] + around, ((pixel - start) % width)[:, None, None] + around
        rows, columns = zero_padded(y, 1.0, height[:, None, None]), zero_padded(x, 1.0, width[:, None, None])
        return grid_taps(image * self.pixels + start, width, rows, columns)

    def gather(self, *requests: Taps) -> list[Tensor]:
        """Outputs [..., C] for several sets of taps. One call serves all, so the table gets one gradient."""
        shapes = [taps.rows.shape for taps in requests]
        ends = list(itertools.accumulate(shape.numel() for shape in shapes))
        device = self.table.device
        offsets = torch.cat([torch.arange(end - s.numel(), end, s[-1], device=device) for s, end in zip(shapes, ends)])
        rows = torch.cat([taps.rows.flatten() for taps in requests])
        weights = torch.cat([taps.weights.flatten() for taps in requests]).to(self.table.dtype)
        sum_rows = _WeightedRows.apply if device.type == "cpu" and self.table.requires_grad else _weighted_rows
        parts = sum_rows(self.table, rows, weights, offsets).split([shape[:-1].numel() for shape in shapes])
        return [part.view(*shape[:-1], self.table.shape[1]) for part, shape in zip(parts, shapes)]


class ExportedPyramid(NamedTuple):
    """Pools from one image as `Pyramid` does, with GridSample. onnxruntime's RoIAlign is several times slower."""

    levels: Sequence[Tensor]
    finest_samples: int = SAMPLES  # for the RoIs of the finest level, which are most

    def pool(self, boxes: Tensor, _image: Tensor, bins: int) -> Tensor:
        level = _level_of(boxes)
        chosen = [(level == k).nonzero()[:, 0] for k in range(COARSEST_LEVEL - FINEST_LEVEL + 1)]
        pooled = [
            _sampled(self.levels[k], boxes[own] / 2 ** (FINEST_LEVEL + k), bins, SAMPLES if k else self.finest_samples)
            for k, own in enumerate(chosen)
        ]
        order = torch.cat(chosen)
        place = torch.zeros_like(level).scatter(0, order, torch.arange(order.shape[0]))
        return torch.cat(pooled).index_select(0, place).unflatten(1, (bins, bins)).permute(0, 3, 1, 2)


def sample_points(start: Tensor, length: Tensor, bins: int, samples: int = SAMPLES) -> Tensor:
    """Evenly spread points [R, bins, samples] along R intervals."""
    steps = (torch.arange(bins * samples, device=start.device) + 0.5) / (bins * samples)
    return (start[:, None] + steps * length[:, None]).unflatten(1, (bins, samples))


def neighbours(points: Tensor) -> Taps:
    """Linear interpolation at points [R, bins, S], averaged over each bin, as taps [R, bins, 2 * S]."""
    low, samples = points.floor(), points.shape[-1]
    return Taps(torch.cat((low, low + 1), -1).long(), torch.cat((low + 1 - points, points - low), -1) / samples)


def zero_padded(index: Tensor, weights: Tensor | float, length: Tensor) -> Taps:
    inside = (index >= 0) & (index < length)
    return Taps(index * inside, weights * inside)


def grid_taps(start: Tensor, width: Tensor, rows: Taps, columns: Taps) -> Taps:
    """Cross taps along y [R, m, t] and x [R, n, t] into taps [R, m, n, t * t] of grids stored row by row."""
    line = start[:, None, None] + rows.rows * width[:, None, None]
    index = line[:, :, None, :, None] + columns.rows[:, None, :, None, :]
    return Taps(index.flatten(3), (rows.weights[:, :, None, :, None] * columns.weights[:, None, :, None, :]).flatten(3))


def _level_of(boxes: Tensor) -> Tensor:
    """[R], counted from the finest."""
    wanted = CANONICAL_LEVEL + torch.log2(box_ops.area(boxes).sqrt() / CANONICAL_SIDE) + LEVEL_EPSILON
    return (wanted.floor().long() - FINEST_LEVEL).clamp(0, COARSEST_LEVEL - FINEST_LEVEL)


def _sampled(level: Tensor, boxes: Tensor, bins: int, samples: int) -> Tensor:
    """[R, bins * bins, C], from one `level` [1, C, h, w] and `boxes` [R, 4] in its cells. See `_edge_taps`."""
    sides, axes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1), []
    for axis in (0, 1):
        points, length = sample_points(boxes[:, axis], sides[:, axis], bins, samples), level.shape[3 - axis]
        inside = points.clamp(min=0) - (points - (length - 1)).clamp(min=0)
        axes.append(torch.where((points >= -1) & (points <= length), (2 * inside + 1) / length - 1, FAR_OUTSIDE))
    parts = []
    for x, y in itertools.product(axes[0].unbind(2), axes[1].unbind(2)):
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1).flatten(1, 2)
        parts.append(F.grid_sample(level, grid[None], align_corners=False))
    mean = parts[0] if samples == 1 else sum(parts[1:], parts[0]) / len(parts)
    return mean.squeeze(0).permute(1, 2, 0)


def _edge_taps(points: Tensor, length: Tensor) -> Taps:
    """As RoIAlign reads: the edge value for one pixel past the border, then zero."""
    index, weights = neighbours(points)
    near = ((points >= -1) & (points <= length)).repeat(1, 1, 2)
    return Taps(torch.minimum(index.clamp(min=0), length - 1), weights * near)  # clamped as integers, so NaN is safe


@lru_cache(64)
def _layout(grids: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """[levels, 3]: each level's first row in an image's part of the table, its height and its width."""
    starts = itertools.accumulate((height * width for height, width in grids), initial=0)
    return torch.tensor([(start, *grid) for start, grid in zip(starts, grids)], device=device)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights)


class _WeightedRows(torch.autograd.Function):
    """On CPU, embedding_bag's backward is far slower than its forward, so the transposed sum is run as a forward."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, offsets)
        ctx.length = len(table)
        return _weighted_rows(table.detach(), rows, weights, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        rows, weights, offsets = ctx.saved_tensors
        output = torch.zeros_like(rows).index_fill_(0, offsets[1:], 1).cumsum(0)
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(ctx.length))
        return _weighted_rows(gradient.contiguous(), output[order], weights[order], starts), None, None, None
