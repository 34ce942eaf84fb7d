"""Between masks in pixels and the mask head's grid, with no half-pixel shift and no rounding."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from segtrain.model.pooling import grid_taps, neighbours, sample_points, zero_padded
from segtrain.structures import Mask, Size

ROWS_AT_ONCE = 256
LEAST_PROBABILITY = 1e-4  # The grid is never surer than this, so the outline head can always overrule it.
LARGEST_LOGIT = 30.0


class RoiTruth(NamedTuple):
    """R RoIs and their objects. Mask r lies at `layout[r]` in `pixels`, and spans `boxes[r]`."""

    rois: Tensor  # [R, 4]
    image: Tensor  # [R]
    boxes: Tensor  # [R, 4]
    layout: Tensor  # [R, 3]: offset, height and width
    pixels: Tensor  # uint8 [P]


class Correction(NamedTuple):
    """What the outline head adds to the logit of one mask."""

    logits: np.ndarray  # float32 [h, w]
    window: tuple[float, float, float, float]  # that they span in the picture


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


def paste(
    probabilities: np.ndarray,
    box: np.ndarray,
    size: Size,
    geometry: str = "aligned",
    correction: Correction | None = None,
) -> Mask:
    """The pixels of a picture of `size` where `probabilities` [G, G], spread over `box` and corrected, pass one half.

    With the `stock` geometry the box is first cut to whole pixels, as torchvision does.
    """
    x0, y0, x1, y1 = box.tolist()
    top, rows = spread(y0, y1, size[0], len(probabilities), geometry)
    left, columns = spread(x0, x1, size[1], len(probabilities), geometry)
    across = probabilities @ columns.T
    inside = np.empty((len(rows), len(columns)), bool)
    for first in range(0, len(rows), ROWS_AT_ONCE):  # in bands that stay in the cache
        band = rows[first : first + ROWS_AT_ONCE] @ across
        if correction and correction.logits.size and band.size:
            band = corrected(band, _correction_at(correction, left, top + first, band.shape))
        np.greater(band, 0.5, out=inside[first : first + ROWS_AT_ONCE])
    return Mask.tight(inside, left, top)


def corrected(probabilities: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The probabilities after `logits` have been added to their own."""
    probabilities = probabilities.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    raised = probabilities * np.exp(np.minimum(logits, LARGEST_LOGIT))
    return raised / (raised + (1 - probabilities))


def spread(start: float, end: float, limit: int, cells: int, geometry: str = "aligned") -> tuple[int, np.ndarray]:
    """The first pixel that an interval touches, and each such pixel's weights [n, cells] on the grid's cells."""
    margin = (end - start) / cells  # one cell of zeros on each side
    start, end = start - margin, end + margin
    if geometry == "stock":
        start, end = int(start), int(end) + 1
    first, last = max(math.floor(start), 0), min(math.ceil(end), limit)
    position = (np.arange(first, last, dtype=np.float32) + (0.5 - start)) * ((cells + 2) / (end - start)) - 1.5
    return first, np.maximum(1 - np.abs(position[:, None] - np.arange(cells, dtype=np.float32)), 0)


def _correction_at(correction: Correction, left: int, top: int, size: Size) -> np.ndarray:
    """On the picture's own pixels, from that corner on. It is zero outside its window."""
    x0, y0, x1, y1 = correction.window
    down, across = np.divide(correction.logits.shape, (y1 - y0, x1 - x0)).tolist()
    extent = (left - x0) * across, (top - y0) * down, (left + size[1] - x0) * across, (top + size[0] - y0) * down
    image = Image.fromarray(correction.logits)
    return np.asarray(image.transform(size[::-1], Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR))
