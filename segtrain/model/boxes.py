"""Box arithmetic over any leading dimensions, in float32. Boxes are x0, y0, x1, y1."""

import math

import torch
from torch import Tensor

_LARGEST_GROWTH = math.log(1000 / 16)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, 4] and [..., N, 4] to [..., M, N], in stock torchvision's order of operations, so that ties agree."""
    a, b = first.movedim(-1, 0)[..., None], second.movedim(-1, 0).contiguous()[..., None, :]
    overlap = torch.minimum(a[2], b[2]).sub_(torch.maximum(a[0], b[0])).clamp_(min=0)
    overlap *= torch.minimum(a[3], b[3]).sub_(torch.maximum(a[1], b[1])).clamp_(min=0)
    union = (area(first)[..., None] + area(second)[..., None, :]).sub_(overlap)
    return overlap.div_(union.clamp_(min=1e-12))


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """[...], of boxes [..., 4] that are in the same place. Unlike `iou`, it has a gradient."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    width, height = sides.clamp(min=0).unbind(-1)
    return width * height / (area(first) + area(second) - width * height).clamp(min=1e-6)


def touching(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, 4] and [..., N, 4] to bool [..., M, N]."""
    a, b = first[..., :, None, :], second[..., None, :, :]
    return ((a[..., :2] <= b[..., 2:]) & (b[..., :2] <= a[..., 2:])).all(-1)


def hull(boxes: Tensor, real: Tensor) -> Tensor:
    """The box [..., 4] round those of `boxes` [..., N, 4] that are `real` [..., N]. Round none, it touches nothing."""
    low, high = boxes[..., :2].where(real[..., None], torch.inf), boxes[..., 2:].where(real[..., None], -torch.inf)
    return torch.cat((low.amin(-2), high.amax(-2)), -1)


def in_tiles(values: Tensor, length: int) -> Tensor:
    """[B, N, ...] to [B, tiles, length, ...], with zeros to fill the last."""
    filler = values.new_zeros(values.shape[0], -values.shape[1] % length, *values.shape[2:])
    return torch.cat((values, filler), 1).unflatten(1, (-1, length))


def grown(boxes: Tensor, margin: float) -> Tensor:
    """By that share of their width and height, on each side."""
    extra = margin * (boxes[..., 2:] - boxes[..., :2])
    return boxes + torch.cat((-extra, extra), -1)


def encode(truth: Tensor, reference: Tensor, weights: tuple[float, ...]) -> Tensor:
    """The deltas [..., 4] that take `reference` to `truth`. Empty boxes give finite ones, for the caller to mask."""
    (centre, size), (origin, unit) = _centre_and_size(truth), _centre_and_size(reference)
    size, unit = size.clamp(min=1e-6), unit.clamp(min=1e-6)
    return torch.cat((weights[0] * (centre - origin) / unit, weights[2] * (size / unit).log()), -1)


def decode(deltas: Tensor, reference: Tensor, weights: tuple[float, ...]) -> Tensor:
    origin, unit = _centre_and_size(reference)
    centre = deltas[..., :2].float() / weights[0] * unit + origin
    half = 0.5 * (deltas[..., 2:].float() / weights[2]).clamp(max=_LARGEST_GROWTH).exp() * unit
    return torch.cat((centre - half, centre + half), -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Keep boxes [..., 4] inside images whose heights and widths [..., 2] broadcast against them."""
    limits = sizes.flip(-1)
    return torch.minimum(boxes.clamp(min=0), torch.cat((limits, limits), -1))


def at_least(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= side).all(-1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values` [B, N, D] at `index` [B, K], as [B, K, D]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size
