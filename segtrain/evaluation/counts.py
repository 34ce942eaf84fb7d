"""Scores that count objects and pictures at a score threshold. `least` [classes] is each class's threshold."""

from typing import Any

import numpy as np

from segtrain.evaluation.matches import Matches
from segtrain.evaluation.scoring import Scored, by_class_name

MATCHING_IOUS = np.arange(50, 95, 5) / 100  # the first nine of COCO's
TABLED_THRESHOLDS = np.arange(5, 100, 5) / 100


def matching(matches: Matches, least: np.ndarray) -> dict[str, float | None]:
    """TP / (TP + FP + FN) over all images, by mask IoU. Cell segmentation papers call it accuracy, or AP."""
    counted = (matches.score > least[matches.label]) & ~matches.ignored
    hits = (counted & (matches.truth >= 0)).sum(1)
    return {
        f"{iou:g}": _ratio(right, found + matches.objects.sum() - right)
        for iou, right, found in zip(MATCHING_IOUS, hits, counted.sum(1))
    }


def count_error(matches: Matches, least: np.ndarray, scored: Scored) -> dict[str, Any]:
    """Of the number of objects in an image: found less true."""
    errors = _found(matches, matches.score > least[matches.label]) - matches.objects
    together = errors.sum(1)
    return {
        "mean_absolute": _ratio(np.abs(together).sum(), len(errors)),
        "mean": _ratio(together.sum(), len(errors)),
        "relative": _ratio(np.abs(together).sum(), matches.objects.sum()),
        "per_class": by_class_name(
            scored.truth["categories"], [_ratio(one, len(errors)) for one in np.abs(errors).sum(0)]
        ),
    }


def by_threshold(matches: Matches, scored: Scored) -> dict[str, Any]:
    """What each threshold would give, for all classes together and for each that has objects or detections."""
    classes = np.arange(matches.objects.shape[1])
    used = classes[matches.objects.any(0) | np.isin(classes, matches.label)].tolist()
    tables: list[Any] = [_table(matches, classes[[label]]) for label in used]
    return {
        "thresholds": TABLED_THRESHOLDS.tolist(),
        "all": _table(matches, classes),
        "per_class": by_class_name([scored.truth["categories"][label] for label in used], tables),
    }


def _table(matches: Matches, labels: np.ndarray) -> dict[str, Any]:
    """A picture is flagged if it has a detection of these classes, and should be if it has such an object."""
    counted = ~matches.ignored[0] & np.isin(matches.label, labels)
    scores, objects = matches.score[counted], matches.objects[:, labels].sum(1)
    found = np.searchsorted(-scores, -TABLED_THRESHOLDS)
    right = np.append(0, np.cumsum(matches.truth[0, counted] >= 0))[found]
    best = np.zeros(len(objects))
    np.maximum.at(best, matches.image[counted], scores)
    flagged = best > TABLED_THRESHOLDS[:, None]
    return {
        "precision": list(map(_ratio, right, found)),
        "recall": [_ratio(one, objects.sum()) for one in right],
        "wrongly_passed": (~flagged & (objects > 0)).sum(1).tolist(),
        "wrongly_flagged": (flagged & (objects == 0)).sum(1).tolist(),
        "pictures_with": int((objects > 0).sum()),
        "pictures_without": int((objects == 0).sum()),
    }


def _found(matches: Matches, shown: np.ndarray) -> np.ndarray:
    """[images, classes], without the detections on crowds and void."""
    found, counted = np.zeros_like(matches.objects), shown & ~matches.ignored[0]
    np.add.at(found, (matches.image[counted], matches.label[counted]), 1)
    return found


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
