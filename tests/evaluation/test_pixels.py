"""Pixel scores against plain arrays, and what they choose."""

import numpy as np
import pytest

from segtrain.evaluation.evaluator import Evaluation
from segtrain.evaluation.pixels import dice_by_threshold
from segtrain.model.parity import random_sample
from segtrain.prediction.formats import coco_entries
from segtrain.structures import Instances, Mask, Threshold

SIZE, NAMES = (40, 50), ["crack", "spot"]


def evaluated(pairs, threshold=None, pixel_classes=()):
    """`pairs` are each picture's truth and results."""
    truth = {
        "images": [{"id": i, "height": SIZE[0], "width": SIZE[1]} for i in range(len(pairs))],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)],
        "annotations": [entry for i, (true, _) in enumerate(pairs) for entry in coco_entries(true, SIZE, i, [1, 2])],
    }
    results = [entry for i, (_, found) in enumerate(pairs) for entry in coco_entries(found, SIZE, i, [1, 2])]
    return Evaluation.of(
        truth,
        results,
        100,
        "pycocotools",
        None if threshold is None else Threshold(threshold),
        pixel_classes=pixel_classes,
    )


def by_arrays(pairs, threshold, labels):
    shared = total = 0
    for true, found in pairs:
        true, found = (
            true[np.isin(true.labels, labels)],
            found[np.isin(found.labels, labels) & (found.scores > threshold)],
        )
        counted = ~true[true.crowd].full_masks(SIZE).any(0)
        first, second = (objects.full_masks(SIZE).any(0) & counted for objects in (true, found))
        shared, total = shared + (first & second).sum(), total + first.sum() + second.sum()
    return 2 * shared / total, shared / (total - shared)


@pytest.mark.parametrize("seed", range(8))
def test_dice_and_iou_are_those_of_plain_arrays(seed):
    random, pairs = np.random.default_rng(seed), []
    for counts in [(8, 8), (0, 3), (3, 0), (0, 0), (12, 12)]:
        true, found = (random_sample(SIZE, count, 2, random.integers(999), largest=1).truth for count in counts)
        true.crowd[:] = random.random(len(true)) < 0.1
        found.scores[:] = random.random(len(found)).round(3)
        pairs.append((true, found))
    found = evaluated(pairs, 0.4005)
    pixels = found.scored.metrics["pixels"]
    assert (pixels["dice"], pixels["iou"]) == pytest.approx(by_arrays(pairs, 0.4005, [1, 2]))
    assert list(pixels["per_class"].values()) == pytest.approx([by_arrays(pairs, 0.4005, [k])[0] for k in (1, 2)])
    thresholds = np.linspace(0.0005, 0.9005, 10)
    wanted = [by_arrays(pairs, threshold, [2])[0] for threshold in thresholds]
    assert dice_by_threshold(found.scored, 2, thresholds) == pytest.approx(wanted)


def boxes(*rows):
    """Objects from rows of label, x, y, width, height and score."""
    found = Instances.from_masks(
        [Mask(x, y, np.ones((h, w), np.uint8)) for _, x, y, w, h, _ in rows], [row[0] for row in rows]
    )
    found.scores[:] = [row[-1] for row in rows]
    return found


def test_with_no_pixels_on_either_side_the_scores_are_undefined():
    pixels = evaluated([(boxes(), boxes())], 0.5).scored.metrics["pixels"]
    assert pixels == {"dice": None, "iou": None, "per_class": {"crack": None, "spot": None}}


def test_a_crack_found_in_three_pieces_is_judged_by_its_pixels():
    true = boxes((1, 0, 5, 50, 2, 1), (2, 10, 20, 8, 8, 1))
    pieces = [(1, 17 * i, 5, 16, 2, score) for i, score in enumerate((0.9, 0.8, 0.7))]
    found = boxes(*pieces, (1, 0, 35, 30, 2, 0.6), (2, 10, 20, 8, 8, 0.95), (2, 30, 20, 8, 8, 0.4))
    by_ap, by_dice = evaluated([(true, found)]), evaluated([(true, found)], pixel_classes=["crack"])
    assert by_ap.threshold.usual > 0.9 and by_ap.model_score == pytest.approx(0.5)
    assert 0.6 <= by_dice.threshold.usual < 0.7
    assert by_dice.model_score == pytest.approx((2 * 48 / (48 + 50) + 1) / 2)
