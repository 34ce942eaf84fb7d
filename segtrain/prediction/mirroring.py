"""Averaging what is found in a picture with what is found in its mirror image."""

from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import box_iou

from segtrain.model.network import Detections, Output

SAME_OBJECT_IOU = 0.5  # between a box and one from the mirror image


def averaged_with_mirror(output: Output, mirrored: Output) -> Output:
    """Each view has bases of its own, so both sets are kept, and a mask has no weight on those of the other view."""
    found, seen = output.found, mirrored.found
    boxes = seen.boxes[:, [2, 1, 0, 3]]
    boxes[:, ::2] = output.bases.shape[1] - boxes[:, ::2]
    blends = np.concatenate((np.zeros_like(seen.blends), seen.blends[..., ::-1]), 1)
    other = Detections(boxes, seen.labels, seen.scores, seen.grids[..., ::-1], blends)
    found = replace(found, blends=np.concatenate((found.blends, np.zeros_like(found.blends)), 1))
    return Output(
        found=_averaged(found, other),
        bases=np.dstack((output.bases, mirrored.bases[:, ::-1])),
        class_maps=(output.class_maps + mirrored.class_maps[:, ::-1]) / 2,
    )


def _averaged(found: Detections, other: Detections) -> Detections:
    """Pairs that fit each other best are averaged. An object seen in one view only keeps half its score."""
    overlap = box_iou(torch.from_numpy(found.boxes), torch.from_numpy(other.boxes)).numpy()
    overlap *= found.labels[:, None] == other.labels
    overlap = np.pad(overlap, ((0, 1), (0, 1)))  # so that argmax has something to choose from
    partner = overlap.argmax(1)
    is_mutual = overlap.argmax(0)[partner] == np.arange(len(overlap))
    paired = np.flatnonzero(is_mutual & (overlap.max(1) > SAME_OBJECT_IOU))

    first, second = found[paired], other[partner[paired]]
    parts = [
        Detections(
            boxes=(first.boxes + second.boxes) / 2,
            labels=first.labels,
            scores=(first.scores + second.scores) / 2,
            grids=(first.grids + second.grids) / 2,
            blends=(first.blends + second.blends) / 2,
        )
    ]
    for view, taken in ((found, paired), (other, partner[paired])):
        alone = view[np.delete(np.arange(len(view)), taken)]
        parts.append(replace(alone, scores=alone.scores / 2))
    return Detections.joined(parts)
