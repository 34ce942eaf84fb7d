"""COCO run-length encoding, to and from cropped masks, without ever making a full-size canvas."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from segtrain.runtime.threads import ignoring_warnings
from segtrain.structures import Mask, Size

Entry = dict[str, Any]  # one annotation, result or category of a COCO file
Rle = dict[str, Any]  # {"size": [height, width], "counts": str, bytes or a list of run lengths}


def encode(mask: Mask, size: Size) -> Rle:
    """The compressed RLE of `mask` in a picture of `size`, as pycocotools would write it."""
    height, width = map(int, size)
    rows, columns = mask.pixels.shape
    padded = np.zeros((columns, rows + 2), np.uint8)
    padded[:, 1:-1] = mask.pixels.T
    column, row = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), rows + 1)
    edges = (column + mask.x) * height + row + mask.y
    if rows == height:  # a run that ends one column and starts the next is one run
        edges, repeats = np.unique(edges, return_counts=True)
        edges = edges[repeats == 1]
    bounds = np.concatenate(([0], edges[edges < height * width], [height * width]))
    runs = (bounds[1:] - bounds[:-1]).tolist()
    packed = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return {"size": [height, width], "counts": packed["counts"].decode()}


def decode(rle: Rle) -> Mask:
    """The cropped mask of either form of RLE. Raises ValueError if the runs do not fill the stated size."""
    height, width = rle["size"]
    counts = rle["counts"]
    runs = np.asarray(counts, np.int64) if isinstance(counts, list) else _run_lengths(counts)
    if runs.sum() != height * width or (runs < 0).any():
        raise ValueError("its run lengths do not add up to its size")
    ends = runs.cumsum()
    filled = runs[1::2] > 0
    last = ends[1::2][filled] - 1
    first = last + 1 - runs[1::2][filled]
    if not len(last):
        return Mask.empty()
    (first_x, first_y), (last_x, last_y) = np.divmod(first, height), np.divmod(last, height)
    wraps = (first_x != last_x).any()
    top, bottom = (0, height) if wraps else (int(first_y.min()), int(last_y.max()) + 1)
    left, columns, rows = int(first_x[0]), int(last_x[-1] - first_x[0]) + 1, bottom - top
    bounds = np.zeros(2 * len(last) + 2, np.int64)
    bounds[1:-1:2] = (first_x - left) * rows + first_y - top
    bounds[2:-1:2] = (last_x - left) * rows + last_y - top + 1
    bounds[-1] = rows * columns
    values = (np.arange(len(bounds) - 1) % 2).astype(np.uint8)
    return Mask(left, top, np.repeat(values, bounds[1:] - bounds[:-1]).reshape(columns, rows).T)


def from_polygons(polygons: list[list[float]], size: Size) -> Mask:
    """The union of polygons (x0, y0, x1, y1, ... in pixels), rasterised by pycocotools."""
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]
    for polygon in polygons:
        # pycocotools allocates by the length of the outline, and does not check it.
        if len(polygon) % 2 or not (np.abs(np.asarray(polygon, float)) < 100 * max(size)).all():
            raise ValueError("a polygon's points are not x, y pairs near the picture")
    if not polygons:
        return Mask.empty()
    return decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *size)))


def _run_lengths(text: str | bytes) -> np.ndarray:
    """Undo COCO's packing: 5 bits a character, low bits first; from the fourth on, relative to two runs back."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 0x20 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("its run lengths are cut short")
    starts = np.concatenate(([0], ends[:-1] + 1))
    lengths = ends - starts + 1
    place = np.arange(len(codes)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 0x1F) << (5 * place), starts)
    runs -= ((codes[ends] & 0x10) >> 4) << (5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def filled_runs(rle: Rle) -> np.ndarray:
    """[n, 2]: where each run of set pixels starts and ends, counted down the columns. The runs must be packed."""
    bounds = _run_lengths(rle["counts"]).cumsum()
    return bounds[: len(bounds) // 2 * 2].reshape(-1, 2)


def decode_at(counts: bytes, height: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """uint8 [len(rows), len(columns)]: those pixels alone of a mask of that `height`, from packed runs."""
    run = np.searchsorted(_run_lengths(counts).cumsum(), columns[:, None] * height + rows, "right")
    return (run & 1).astype(np.uint8).T


def position_of(counts: bytes, number: int) -> int:
    """Where a mask's set pixel of that `number` lies among all its pixels, from packed runs."""
    runs = _run_lengths(counts)
    run = np.searchsorted(runs[1::2].cumsum(), number, "right")
    return int(runs[0::2][: run + 1].sum()) + number


def decode_whole(counts: bytes, size: Size) -> np.ndarray:
    """uint8 [height, width], from packed runs that `encode` wrote. Quicker than `decode`, and unchecked."""
    with ignoring_warnings():  # pycocotools' own, under NumPy 2
        return coco_mask.decode({"size": list(size), "counts": counts})
