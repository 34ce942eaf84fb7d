"""Cutting a large picture into overlapping tiles, and joining what is found in them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torchvision.ops import batched_nms

from segtrain.model.network import Detections
from segtrain.structures import Box, Instances, Size, round_up

ALIGN = 64  # the coarsest stride: tiles that start on it see the features that one pass would


@dataclass(frozen=True)
class Tile:
    """A tile reports the objects centred in its `core`. The cores share out the picture, and each has half the
    overlap round it, so an object no larger than the overlap is whole in the tile that reports it."""

    window: Box
    core: tuple[float, float, float, float]


def tiles(size: Size, tile_size: int | None, overlap: int) -> list[Tile]:
    rows, columns = (_spans(side, tile_size, overlap) for side in size)
    return [
        Tile((x0, y0, x1, y1), (left, top, right, bottom))
        for y0, y1, top, bottom in rows
        for x0, x1, left, right in columns
    ]


def in_picture(found: Detections, tile: Tile) -> Detections:
    return replace(found, boxes=found.boxes + np.tile(np.array(tile.window[:2], np.float32), 2))


def in_core(found: Detections, tile: Tile) -> np.ndarray:
    """Which of the detections, in the picture's coordinates, are centred in the tile's core."""
    centre = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    return ((centre >= tile.core[:2]) & (centre < tile.core[2:])).all(1)


def claimed(found: Detections, tile: Tile) -> tuple[Detections, Detections]:
    """The tile's own, of detections in the picture's coordinates: those well inside its core, and those on the rim.

    Two tiles never agree exactly on a centre, so both report an object on the rim and `joined` keeps one.
    """
    centre, slack = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, 2 + (found.boxes[:, 2:] - found.boxes[:, :2]) / 4
    depth = np.minimum(centre - tile.core[:2], tile.core[2:] - centre)
    inner = (depth > 2 * slack).all(1)
    return found[inner], found[~inner & (depth > -slack / 2).all(1)]


def joined(parts: list[tuple[Instances, Instances]]) -> Instances:
    rim = Instances.joined([rim for _, rim in parts])
    boxes, scores = torch.from_numpy(rim.boxes).double(), torch.from_numpy(rim.scores).double()
    once = batched_nms(boxes, scores, torch.from_numpy(rim.labels), 0.5).numpy()
    return Instances.joined([inner for inner, _ in parts] + [rim[once]])


def _spans(length: int, tile_size: int | None, overlap: int) -> list[tuple[int, int, float, float]]:
    """Start, end, and the core's start and end, of equal tiles along one side."""
    if tile_size is None or length <= tile_size:
        return [(0, length, -np.inf, np.inf)]
    overlap = min(overlap, tile_size // 2)
    longest = max((tile_size - overlap) // ALIGN, 1) * ALIGN
    step = round_up((length - overlap) / -(-(length - overlap) // longest), ALIGN)
    starts = list(range(0, length - overlap, step))
    seams = [-np.inf, *(start + overlap / 2 for start in starts[1:]), np.inf]
    return [(start, min(start + step + overlap, length), *core) for start, core in zip(starts, zip(seams, seams[1:]))]
