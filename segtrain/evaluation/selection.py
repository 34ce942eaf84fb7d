"""Choosing a threshold and a model by a score that means something on the data.

A class that is taken from the pixels is judged by its Dice. One gap splits a tree of vessels into two objects, neither
of which matches, so its AP and F1 say next to nothing.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from segtrain.evaluation.matches import UNMEASURED_THRESHOLD, Matches
from segtrain.evaluation.pixels import dice_by_threshold
from segtrain.evaluation.scoring import Scored

THRESHOLDS = np.arange(5, 100) / 100


def best_threshold(scored: Scored, matches: Matches | None, pixel_classes: Collection[str]) -> float:
    """The one with the best mean, over the classes, of the Dice of `pixel_classes` and the F1 of the others."""
    if not matches:
        return UNMEASURED_THRESHOLD
    is_present = matches.objects.any(0)
    is_pixel_class = np.array([category["name"] in pixel_classes for category in scored.truth["categories"]], bool)
    if not (is_present & is_pixel_class).any():
        return matches.best_threshold()
    total = np.count_nonzero(is_present & ~is_pixel_class) * matches.f1(THRESHOLDS, np.flatnonzero(~is_pixel_class))
    for label in np.flatnonzero(is_present & is_pixel_class).tolist():
        total += dice_by_threshold(scored, label + 1, THRESHOLDS)
    best = THRESHOLDS[total == total.max()]
    return float(best[np.abs(best - UNMEASURED_THRESHOLD).argmin()])


def model_score(metrics: dict[str, Any], pixel_classes: Collection[str]) -> float | None:
    """Mask AP, but with the Dice of each of the `pixel_classes` in place of its AP."""
    if not pixel_classes or metrics["segm"]["AP"] is None:
        return metrics["segm"]["AP"]
    scores = [
        metrics["pixels"]["per_class"][name] if name in pixel_classes else ap
        for name, ap in metrics["segm"]["per_class"].items()
        if ap is not None
    ]
    return float(np.mean(scores))
