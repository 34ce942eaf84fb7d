"""Between masks in pixels and the mask head's 28 x 28 grid, with no half-pixel shift and no rounding."""

import math

import numpy as np
from torch import Tensor

from segtrain.model.pooling import grid_taps, neighbours, sample_points, zero_padded
from segtrain.structures import Mask, Size

GRID = 28
ROWS_AT_ONCE = 256


def targets(pixels: Tensor, layout: Tensor, truth: Tensor, rois: Tensor) -> Tensor:
    """Soft targets [R, 28, 28] for `rois` [R, 4], sampled straight from the cropped masks.

    Mask r lies at `layout[r]` (offset, height, width) in the flat uint8 `pixels`, and spans the box `truth[r]`.
    """
    axes = []
    for axis, length in ((1, layout[:, 1]), (0, layout[:, 2])):
        zoom = length / (truth[:, axis + 2] - truth[:, axis]).clamp(min=1e-6)
        start, extent = (rois[:, axis] - truth[:, axis]) * zoom - 0.5, (rois[:, axis + 2] - rois[:, axis]) * zoom
        axes.append(zero_padded(*neighbours(sample_points(start, extent, GRID)), length[:, None, None]))
    taps = grid_taps(layout[:, 0], layout[:, 2], *axes)
    return (pixels[taps.rows] * taps.weights).sum(-1)


def paste(probabilities: np.ndarray, box: np.ndarray, size: Size, geometry: str = "aligned") -> Mask:
    """The pixels of a picture of `size` where `probabilities` [28, 28], spread over `box`, pass one half.

    With the `stock` geometry the box is first cut to whole pixels, as torchvision does.
    """
    x0, y0, x1, y1 = box.tolist()
    top, rows = _spread(y0, y1, size[0], geometry)
    left, columns = _spread(x0, x1, size[1], geometry)
    across = probabilities @ columns.T
    inside = np.empty((len(rows), len(columns)), bool)
    for first in range(0, len(rows), ROWS_AT_ONCE):  # in bands that stay in the cache
        np.greater(rows[first : first + ROWS_AT_ONCE] @ across, 0.5, out=inside[first : first + ROWS_AT_ONCE])
    return Mask.tight(inside, left, top)


def _spread(start: float, end: float, limit: int, geometry: str) -> tuple[int, np.ndarray]:
    """The first pixel that an interval touches, and each such pixel's weights [n, 28] on the grid's cells."""
    margin = (end - start) / GRID  # one cell of zeros on each side
    start, end = start - margin, end + margin
    if geometry == "stock":
        start, end = int(start), int(end) + 1
    first, last = max(math.floor(start), 0), min(math.ceil(end), limit)
    position = (np.arange(first, last, dtype=np.float32) + (0.5 - start)) * ((GRID + 2) / (end - start)) - 1.5
    return first, np.maximum(1 - np.abs(position[:, None] - np.arange(GRID, dtype=np.float32)), 0)
