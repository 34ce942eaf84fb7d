"""Whether two models really differ, by a paired bootstrap: both are scored on the same resamples of the images."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from segtrain.evaluation.evaluator import Evaluation
from segtrain.evaluation.matches import Matches, resampled
from segtrain.evaluation.pixels import overlaps_by_image

RESAMPLES, TAIL = 1000, 0.025
LEAST_IMAGES = 5  # that hold the class. With fewer, resamples are too alike to say anything.
BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear difference", "too few images to say"
_NOT_COMPARED = dict.fromkeys(("difference", "interval", "verdict"))  # of the first model


def compared(evaluations: Sequence[Evaluation]) -> tuple[list[str], list[dict[str, Any]]]:
    """The classes that all the models know and the images hold; and each model's scores, held against the first's."""
    matches = [one.matches for one in evaluations if one.matches]  # A model's results always have masks.
    first = evaluations[0].scored.class_names
    names = [
        name
        for name, is_present in zip(first, matches[0].objects.sum(0).tolist())
        if is_present and all(name.casefold() in map(str.casefold, one.scored.class_names) for one in evaluations)
    ]
    if not names:
        return [], []
    by_dice = {name.casefold() for one in evaluations for name in one.pixel_classes}
    count, detections = len(matches[0].objects), max(len(one.score) for one in matches)
    draws = [np.ones((1, count), int), *resampled(count, RESAMPLES, detections)]  # The first is the images as they are.
    scores = [_scores(*pair, names, by_dice, draws) for pair in zip(evaluations, matches)]

    holding = matches[0].objects[:, [first.index(name) for name in names]] > 0
    images = [int(holding.any(1).sum()), *holding.sum(0).tolist()]
    results: list[dict[str, Any]] = []
    for own in scores:
        overall, *each = (
            {"score": float(own[0, k])}
            | (_difference(own[:, k] - scores[0][:, k], count) if results else _NOT_COMPARED)
            for k, count in enumerate(images)
        )
        results.append(overall | {"per_class": dict(zip(names, each))})
    return names, results


def _scores(
    found: Evaluation, matches: Matches, names: list[str], by_dice: Collection[str], draws: list[np.ndarray]
) -> np.ndarray:
    """[draws, 1 + classes]: the mean, and each class's mask AP or Dice. NaN where a draw has no such object."""
    folded = [name.casefold() for name in found.scored.class_names]
    labels, weights = [folded.index(name.casefold()) for name in names], np.concatenate(draws)
    each = np.concatenate([matches.class_precisions(part)[:, labels] for part in draws])
    for k, label in enumerate(labels):
        if folded[label] in by_dice:
            overlaps = overlaps_by_image(found.scored, label + 1, found.threshold.of(found.scored.class_names))
            true, detected, shared = (weights @ overlaps).T
            each[:, k] = 2 * shared / np.maximum(true + detected, 1)
    is_present = weights @ matches.objects[:, labels] > 0
    mean = (each * is_present).sum(1) / np.where(is_present.any(1), is_present.sum(1), np.nan)
    return np.column_stack((mean, np.where(is_present, each, np.nan)))


def _difference(differences: np.ndarray, images: int) -> dict[str, Any]:
    """The first of the `differences` is on the images as they are, and the rest give its standard error.

    The interval is Student's. On few images, the resamples' own percentiles lie much too close together.
    """
    count = max(images, LEAST_IMAGES)
    reach = stdtrit(count - 1, 1 - TAIL) * (count / (count - 1)) ** 0.5 * np.nanstd(differences[1:])
    low, high = float(differences[0] - reach), float(differences[0] + reach)
    verdict = UNCLEAR
    if images < LEAST_IMAGES:
        verdict = TOO_FEW
    elif low > 0 or high < 0:
        verdict = BETTER if low > 0 else WORSE
    return {"difference": float(differences[0]), "interval": [low, high], "verdict": verdict}
