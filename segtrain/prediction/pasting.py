"""From what the network gives for one tile to objects in the picture's own pixels.

Nothing here multiplies matrices. NumPy would start threads for that, which spin on the cores that the network needs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from segtrain.model import mask_geometry
from segtrain.model.mask_geometry import LEAST_PROBABILITY
from segtrain.model.network import Detections
from segtrain.model.spec import ModelSpec
from segtrain.structures import Box, Instances, Mask, Size

PIXELS_AT_ONCE = 2**16  # A band of a mask stays in the cache.


class Axis(NamedTuple):
    """Where a run of pixels lies among the cells of a grid that has a border of zeros."""

    first: int  # pixel
    cells: np.ndarray  # [n], the cell before each pixel's centre
    shares: np.ndarray  # float32 [n], of the way to the next

    @property
    def end(self) -> int:
        return self.first + len(self.cells)


Axes = tuple[Axis, Axis]  # rows and columns


class Slope(NamedTuple):
    """A grid that has been spread along its columns, and is ready to be spread along its rows."""

    values: np.ndarray  # [..., G + 2, w]
    steps: np.ndarray  # [..., G + 1, w], from each row to the next
    rows: Axis

    @classmethod
    def of(cls, bordered: np.ndarray, rows: Axis, columns: Axis) -> "Slope":
        left = bordered.take(columns.cells, -1)
        values = left + columns.shares * (bordered.take(columns.cells + 1, -1) - left)
        return cls(values, values[..., 1:, :] - values[..., :-1, :], rows)

    def at(self, band: slice = slice(None)) -> np.ndarray:
        """[..., h, w], for those of the rows."""
        cells = self.rows.cells[band]
        spread = self.steps.take(cells, -2)
        spread *= self.rows.shares[band, None]
        spread += self.values.take(cells, -2)
        return spread


@dataclass(frozen=True)
class Paster:
    """For one picture of `size`, which the network sees at `scaled`."""

    spec: ModelSpec
    size: Size
    scaled: Size

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """[..., 4], from the network's pixels."""
        return boxes * np.tile(np.divide(self.size, self.scaled)[::-1], 2)

    def clipped(self, boxes: np.ndarray) -> np.ndarray:
        """Rounding can take a box past the picture's far corner."""
        return np.minimum(boxes, np.tile(self.size[::-1], 2))

    def __call__(self, found: Detections, bases: np.ndarray, window: Box) -> Instances:
        """`found` is in the scaled picture's coordinates, and `bases` [h, w, K] cover that `window` of it."""
        boxes = self.clipped(self.to_original(found.boxes)).astype(np.float32)
        masks_span = self._spans(boxes, found.grids.shape[1])
        masks = paste(
            found.grids, masks_span, self.size, partial(self._corrections, found, bases, window) if bases.size else None
        )
        return Instances(boxes, found.labels, masks, np.zeros(len(found), bool), found.scores)

    def _spans(self, boxes: np.ndarray, cells: int) -> np.ndarray:
        margin, geometry = self.spec.mask_margin, self.spec.mask_geometry
        return mask_geometry.spans(torch.from_numpy(boxes), cells, margin, geometry).numpy()

    def _corrections(self, found: Detections, bases: np.ndarray, window: Box, axes: list[Axes]) -> Iterator[Slope]:
        """What the outline head adds to each mask's logits: made at the network's scale, for the pixels of `axes`."""
        cells, (height, width, _) = found.grids.shape[1], bases.shape
        seen = _axes(self._spans(found.boxes, cells) - np.tile(window[:2], 2), cells, (height, width))
        down, across = np.divide(self.scaled, self.size).tolist()
        for blends, (rows, columns), (own_rows, own_columns) in zip(_bordered(found.blends), seen, axes):
            own_bases = bases[rows.first : rows.end, columns.first : columns.end].transpose(2, 0, 1)
            logits = (Slope.of(blends, rows, columns).at() * own_bases).sum(0)
            yield Slope.of(
                _bordered(logits),
                _among(own_rows, down, window[1] + rows.first, len(rows.cells)),
                _among(own_columns, across, window[0] + columns.first, len(columns.cells)),
            )


def paste(
    grids: np.ndarray, spans: np.ndarray, size: Size, corrections: Callable[[list[Axes]], Iterable[Slope]] | None = None
) -> list[Mask]:
    """The masks, in a picture of `size`, of probabilities [D, G, G] that are spread over `spans` [D, 4]."""
    axes = _axes(spans, grids.shape[1], size)
    return [
        _mask(Slope.of(grid, rows, columns), columns, correction)
        for grid, (rows, columns), correction in zip(
            _bordered(grids), axes, corrections(axes) if corrections else repeat(None)
        )
    ]


def _mask(probabilities: Slope, columns: Axis, correction: Slope | None) -> Mask:
    """The pixels whose probability, once corrected, passes one half."""
    rows = probabilities.rows
    inside = np.empty((len(rows.cells), len(columns.cells)), bool)
    at_once = PIXELS_AT_ONCE // max(len(columns.cells), 1) + 1
    for first in range(0, len(inside), at_once):
        band = slice(first, first + at_once)
        values = probabilities.at(band)
        if correction:
            values = values.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
            np.greater(correction.at(band), np.log((1 - values) / values), out=inside[band])
        else:
            np.greater(values, 0.5, out=inside[band])
    return Mask.tight(inside, columns.first, rows.first)


def _axes(spans: np.ndarray, cells: int, size: Size) -> list[Axes]:
    x0, y0, x1, y1 = spans.T
    return list(zip(_along(y0, y1, cells, size[0]), _along(x0, x1, cells, size[1])))


def _along(starts: np.ndarray, ends: np.ndarray, cells: int, limit: int) -> list[Axis]:
    """For grids of that many `cells` that span these intervals [D]: the pixels, up to a `limit`, that each reaches."""
    starts = starts.astype(float)
    cell = np.maximum(ends - starts, 1e-6) / cells
    firsts = np.ceil(starts - cell / 2 - 0.5).clip(0, limit).astype(int)
    counts = np.maximum(np.floor(ends + cell / 2 + 0.5).clip(0, limit).astype(int) - firsts, 0)
    stops = counts.cumsum()
    pixels = np.arange(counts.sum()) - np.repeat(stops - counts - firsts, counts)
    before, shares = _split((pixels + 0.5 - np.repeat(starts, counts)) / np.repeat(cell, counts) + 0.5, cells)
    return [
        Axis(first, before[stop - count : stop], shares[stop - count : stop])
        for first, count, stop in zip(firsts.tolist(), counts.tolist(), stops.tolist())
    ]


def _among(pixels: Axis, zoom: float, start: int, cells: int) -> Axis:
    """The same `pixels` of the picture, among that many of the network's from `start` on. Past those is the last."""
    positions = (np.arange(pixels.first, pixels.end) + 0.5) * zoom - start + 0.5
    return Axis(pixels.first, *_split(np.minimum(np.maximum(positions, 1), cells), cells))


def _split(positions: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """`Axis.cells` and `Axis.shares`, for positions at which 0 is the middle of the border."""
    before = np.minimum(np.maximum(positions, 0).astype(int), cells)
    return before, np.minimum(np.maximum(positions - before, 0), 1).astype(np.float32)


def _bordered(grids: np.ndarray) -> np.ndarray:
    """[..., h, w] in a border of zeros."""
    bordered = np.zeros((*grids.shape[:-2], grids.shape[-2] + 2, grids.shape[-1] + 2), np.float32)
    bordered[..., 1:-1, 1:-1] = grids
    return bordered
