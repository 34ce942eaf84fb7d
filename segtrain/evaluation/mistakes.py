"""Sorting what a model gets wrong, at one score threshold and mask IoU 0.5, into kinds that have different cures."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from pycocotools import mask as coco_mask

from segtrain.evaluation.matches import Matches
from segtrain.evaluation.scoring import Scored
from segtrain.structures import Threshold

KINDS = "missed", "spurious", "duplicate", "wrong class", "poor outline"
FITS, TOUCHES = 0.5, 0.1


@dataclass(frozen=True)
class Mistakes:
    threshold: Threshold
    counts: dict[str, int]  # by kind
    confusion: np.ndarray  # [classes + 1, classes + 1]: truth by prediction, background last
    true: np.ndarray  # [images], objects in each
    found: np.ndarray
    right: np.ndarray

    @property
    def precision(self) -> float | None:
        return float(self.right.sum() / self.found.sum()) if self.found.any() else None

    @property
    def recall(self) -> float | None:
        return float(self.right.sum() / self.true.sum()) if self.true.any() else None

    @property
    def image_f1(self) -> np.ndarray:
        total = self.true + self.found
        return np.where(total > 0, 2 * self.right / np.maximum(total, 1), 1.0)


def sort_mistakes(scored: Scored, matches: Matches, threshold: Threshold) -> Mistakes:
    """Hits are the scorer's. Each detection that it left over is explained by the true object that it overlaps most."""
    annotations, (images, background) = scored.truth["annotations"], matches.objects.shape
    shown = (matches.score > threshold.of(scored.class_names)[matches.label]) & ~matches.ignored[0]
    hit = shown & (matches.truth[0] >= 0)
    confusion = np.diag(np.bincount(matches.label[hit], minlength=background + 1))
    counts = dict.fromkeys(KINDS, 0)
    objects, left_over = defaultdict(list), defaultdict(list)
    for index, entry in enumerate(annotations):
        if not entry["iscrowd"]:
            objects[entry["image_id"] - 1].append(index)
    for detection in np.flatnonzero(shown & ~hit):
        left_over[matches.image[detection]].append(detection)

    taken = set(matches.truth[0, hit].tolist())
    unexplained = {index for indices in objects.values() for index in indices} - taken
    for image, detections in left_over.items():
        near = objects[image]
        labels = np.array([annotations[index]["category_id"] - 1 for index in near], int)
        masks = [scored.results[matches.result[detection]]["segmentation"] for detection in detections]
        overlaps = coco_mask.iou(masks, [annotations[index]["segmentation"] for index in near], [0] * len(near))
        for label, overlap in zip(matches.label[detections], np.reshape(overlaps, (len(detections), len(near)))):
            own, other = overlap * (labels == label), overlap * (labels != label)
            row = background
            if own.max(initial=0) >= FITS:
                kind = "duplicate"
            elif other.max(initial=0) >= FITS:
                kind, index = "wrong class", near[other.argmax()]
                row = background if index in taken else labels[other.argmax()]
                taken.add(index)
                unexplained.discard(index)
            elif own.max(initial=0) >= TOUCHES:
                kind = "poor outline"
                unexplained.discard(near[own.argmax()])
            else:
                kind = "spurious"
            counts[kind] += 1
            confusion[row, label] += 1
    counts["missed"] = len(unexplained)
    confusion[:-1, -1] = matches.objects.sum(0) - confusion[:-1].sum(1)
    found, right = (np.bincount(matches.image[chosen], minlength=images) for chosen in (shown, hit))
    return Mistakes(threshold, counts, confusion, matches.objects.sum(1), found, right)
