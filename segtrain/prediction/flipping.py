"""Averaging what is found in a picture with what is found in its mirror image."""

import numpy as np
import torch
from torchvision.ops import box_iou

from segtrain.model.engine import Detections


def averaged(found: Detections, mirrored: Detections, width: int) -> Detections:
    """Pairs that fit each other best are averaged. An object seen in one view only keeps half its score."""
    boxes = mirrored.boxes[:, [2, 1, 0, 3]]
    boxes[:, ::2] = width - boxes[:, ::2]
    other = Detections(boxes, mirrored.labels, mirrored.scores, mirrored.grids[..., ::-1])
    overlap = box_iou(torch.from_numpy(found.boxes), torch.from_numpy(boxes)).numpy() * (
        found.labels[:, None] == other.labels
    )
    overlap = np.pad(overlap, ((0, 1), (0, 1)))  # so that argmax has something to choose from
    partner = overlap.argmax(1)
    mine = np.flatnonzero((overlap.argmax(0)[partner] == np.arange(len(overlap))) & (overlap.max(1) > 0.5))
    a, b = found[mine], other[partner[mine]]
    both = Detections((a.boxes + b.boxes) / 2, a.labels, (a.scores + b.scores) / 2, (a.grids + b.grids) / 2)
    singles = [
        view[np.delete(np.arange(len(view)), paired)] for view, paired in ((found, mine), (other, partner[mine]))
    ]
    return Detections.joined([both, *(Detections(one.boxes, one.labels, one.scores / 2, one.grids) for one in singles)])
