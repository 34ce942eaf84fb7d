"""Joining the pieces of long objects, such as cracks and vessels, that tiles have cut."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segtrain.data import twins
from segtrain.data.masks.codes import union
from segtrain.structures import Box, Instances, Mask

LEAST_SCORE = 0.3  # Weaker pieces would chain unrelated objects together.
LEAST_SHARED = 0.3  # of the smaller piece's pixels, where both tiles see; two objects that only cross share fewer
SLACK = 2  # pixels; thin outlines from two tiles may lie side by side


class Piece(NamedTuple):
    mask: Mask
    label: int
    score: float
    window: Box  # of its tile, in the picture's own pixels
    in_core: bool  # Its centre is in the part of the picture that its tile answers for.


def joined(pieces: list[Piece]) -> Instances:
    """One object for each chain of confident pieces, scored by their mean over its area. Weak pieces stay single."""
    strong = [piece for piece in pieces if piece.score >= LEAST_SCORE and piece.mask.area]
    groups = [[piece] for piece in pieces if piece.score < LEAST_SCORE and piece.in_core and piece.mask.area]
    chains: dict[int, list[Piece]] = {}
    for piece, number in zip(strong, _chain_numbers(strong)):
        chains.setdefault(number, []).append(piece)
    groups += chains.values()

    masks = [union([piece.mask for piece in group]) for group in groups]
    scores = [np.average([one.score for one in group], weights=[one.mask.area for one in group]) for group in groups]
    found = Instances.from_masks(masks, [group[0].label for group in groups])
    return Instances(found.boxes, found.labels, found.masks, found.crowd, np.array(scores, np.float32))


def _chain_numbers(pieces: list[Piece]) -> list[int]:
    boxes = np.array([piece.mask.box for piece in pieces]).reshape(-1, 4)
    order = np.argsort(boxes[:, 0], kind="stable")
    ends = np.searchsorted(boxes[order, 0], boxes[order, 2] + SLACK)  # Pieces that start further right cannot touch.
    links = []
    for position, i in enumerate(order.tolist()):
        others = order[position + 1 : ends[position]]
        near = (boxes[others, 1] < boxes[i, 3] + SLACK) & (boxes[others, 3] > boxes[i, 1] - SLACK)
        for j in others[near].tolist():
            if pieces[i].label == pieces[j].label and _same_object(pieces[i], pieces[j]):
                links.append((i, j))
    return twins.joined(len(pieces), links).tolist()


def _same_object(first: Piece, second: Piece) -> bool:
    windows = np.array([first.window, second.window])
    (x0, y0), (x1, y1) = windows[:, :2].max(0).tolist(), windows[:, 2:].min(0).tolist()
    if x1 <= x0 or y1 <= y0:
        return False
    smaller, larger = sorted((piece.mask.cropped((x0, y0, x1, y1)) for piece in (first, second)), key=lambda m: m.area)
    if not smaller.area:
        return False
    left, top, right, bottom = smaller.box
    around = left - SLACK, top - SLACK, right + SLACK, bottom + SLACK
    canvas, near = np.zeros((around[3] - around[1], around[2] - around[0]), np.uint8), larger.cropped(around)
    canvas[near.slices] = near.pixels
    reached = ndimage.maximum_filter(canvas, 2 * SLACK + 1)[SLACK:-SLACK, SLACK:-SLACK]
    return bool(np.count_nonzero(reached & smaller.pixels) >= LEAST_SHARED * smaller.area)
