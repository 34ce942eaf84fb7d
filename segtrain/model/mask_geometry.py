"""Between masks in pixels and the mask head's grid, with no half-pixel shift and no rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from segtrain.model.boxes import grown
from segtrain.model.pooling import grid_taps, neighbours, sample_points, zero_padded

LEAST_PROBABILITY = 1e-4  # The grid is never surer than this, so the outline head can always overrule it.


class RoiTruth(NamedTuple):
    """R RoIs and their objects. Mask r lies at `layout[r]` in `pixels`, and spans `boxes[r]`."""

    rois: Tensor  # [R, 4]
    image: Tensor  # [R]
    boxes: Tensor  # [R, 4]
    layout: Tensor  # [R, 3]: offset, height and width
    pixels: Tensor  # uint8 [P]


def targets(truth: RoiTruth, cells: int) -> Tensor:
    """Soft targets [R, cells, cells], sampled straight from the cropped masks."""
    x0, y0, x1, y1 = truth.rois.unbind(1)
    return truth_at(truth, sample_points(y0, y1 - y0, cells), sample_points(x0, x1 - x0, cells))


def truth_at(truth: RoiTruth, rows: Tensor, columns: Tensor) -> Tensor:
    """The masks [R, m, n] where `rows` [R, m, S] cross `columns` [R, n, S]. Each value is the mean of S x S points."""
    axes = []
    for axis, points, length in ((1, rows, truth.layout[:, 1]), (0, columns, truth.layout[:, 2])):
        start, end = truth.boxes[:, axis], truth.boxes[:, axis + 2]
        zoom = length / (end - start).clamp(min=1e-6)
        in_mask = (points - start[:, None, None]) * zoom[:, None, None] - 0.5
        axes.append(zero_padded(*neighbours(in_mask), length[:, None, None]))
    taps = grid_taps(truth.layout[:, 0], truth.layout[:, 2], *axes)
    return (truth.pixels[taps.rows] * taps.weights).sum(-1)


def spans(boxes: Tensor, cells: int, margin: float, geometry: str) -> Tensor:
    """[D, 4]: what the grids of objects in `boxes` [D, 4] are spread over.

    With the `stock` geometry, the grid and a border of one cell are cut to whole pixels, as torchvision does.
    """
    boxes = grown(boxes, margin)
    if geometry == "aligned":
        return boxes
    corners = grown(boxes, 1 / cells).long()
    return grown(torch.cat((corners[:, :2], corners[:, 2:] + 1), 1).float(), -1 / (cells + 2))
