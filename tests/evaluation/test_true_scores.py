"""Void, absent classes and the scores that count objects, on cases that can be worked out by hand."""

import contextlib
import copy
import io
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import opened, save

from segtrain.evaluation import counts
from segtrain.evaluation.comparison import BETTER, TOO_FEW, UNCLEAR, WORSE, _difference, compared
from segtrain.evaluation.evaluator import DatasetEvaluator
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.mistakes import sort_mistakes
from segtrain.model.spec import ModelSpec
from segtrain.structures import Instances, Mask, Threshold

SPEC, HALF = ModelSpec(["a", "b", "c"]), Threshold(0.5)
SPOTS = [4, 24, 44, 64]  # the left edges of squares of 10 px


def squares(*listed):
    """From (x, label, score), or (x, label, score, width)."""
    masks = [Mask(one[0], 10, np.ones((10, one[3] if len(one) > 3 else 10), np.uint8)) for one in listed]
    found = Instances.from_masks(masks, [one[1] for one in listed])
    return replace(found, scores=np.array([one[2] for one in listed], np.float32))


def evaluator(root, values, frame=0):
    """Each picture has squares of these mask values. 255 is void, and so is a `frame` that many pixels wide."""
    for number, own in enumerate(values):
        mask = np.pad(np.zeros((30 - 2 * frame, 80 - 2 * frame), np.uint8), frame, constant_values=255)
        for x, value in zip(SPOTS, own):
            mask[10:20, x : x + 10] = value
        save(root / f"images/{number:02}.png", np.random.default_rng(number).integers(0, 255, (30, 80, 3), np.uint8))
        save(root / f"masks/{number:02}.png", mask)
    return DatasetEvaluator(
        opened(root, masks="classes", background=0, void=255, classes={1: "a", 2: "b"}).all, SPEC.class_names
    )


def evaluated(scorer, found, threshold=HALF):
    results = [entry for i, own in enumerate(found) for entry in scorer.entries(i, own, SPEC, 100)]
    return scorer.scored(results, SPEC, 100, threshold)


def test_detections_on_void_count_for_nothing_here_and_in_pycocotools(tmp_path):
    scorer = evaluator(tmp_path, [[1, 255, 255, 0], [2, 0, 0, 0]], frame=1)
    right = [squares((4, 1, 0.6), (24, 1, 0.9), (44, 2, 0.9)), squares((4, 2, 0.6))]
    metrics = evaluated(scorer, right).scored.metrics
    assert (
        metrics["segm"]["AP"] == metrics["bbox"]["AP"] == metrics["pixels"]["dice"] == metrics["matching"]["0.9"] == 1
    )
    assert metrics["count_error"]["mean_absolute"] == 0

    found = evaluated(scorer, [right[0], squares((64, 2, 0.9), (4, 2, 0.6))])  # inside the frame's box, and not on it
    for kind in ("segm", "bbox"):
        truth = COCO()
        truth.dataset = copy.deepcopy(found.truth)
        with contextlib.redirect_stdout(io.StringIO()):
            truth.createIndex()
            plain = COCOeval(truth, truth.loadRes(copy.deepcopy(found.results)), kind)
            plain.evaluate(), plain.accumulate(), plain.summarize()
        assert found.scored.metrics[kind]["AP"] == pytest.approx(plain.stats[0]) == 0.75


@pytest.mark.parametrize("margin", [1, 9])
def test_a_frame_of_void_excuses_no_box_inside_it(tmp_path, margin):
    found = evaluated(
        evaluator(tmp_path, [[0, 1], [0, 0]], frame=margin), [squares((24, 1, 0.5)), squares((44, 1, 0.9))]
    )
    assert found.box_ap == found.mask_ap == 0.5


def test_detections_of_a_class_that_the_data_lacks_are_mistakes(tmp_path):
    found = evaluated(evaluator(tmp_path, [[1, 0], [2, 0]]), [squares((4, 1, 0.9), (24, 3, 0.9)), squares((4, 2, 0.9))])
    mistakes = sort_mistakes(found.scored, Matches.of(found.scored), HALF)
    assert (mistakes.precision, mistakes.counts["spurious"], found.mask_ap) == (2 / 3, 1, 1)


def test_matching_counts_and_thresholds(tmp_path):
    scorer = evaluator(tmp_path, [[1, 1, 1], [2], [0], [0]])
    found = [squares((4, 1, 0.9), (24, 1, 0.8, 7)), squares((4, 2, 0.33)), squares((4, 1, 0.62)), squares()]
    evaluation = evaluated(scorer, found)
    metrics = evaluation.scored.metrics
    assert (metrics["matching"]["0.5"], metrics["matching"]["0.8"]) == (2 / 5, 1 / 6)
    assert [metrics["count_error"][key] for key in ("mean_absolute", "mean", "relative")] == [3 / 4, -1 / 4, 3 / 4]
    assert evaluated(scorer, found, Threshold(0.7, {"b": 0.3})).scored.metrics["matching"]["0.5"] == 3 / 4

    tables = counts.by_threshold(Matches.of(evaluation.scored), evaluation.scored)
    keys = "precision", "recall", "wrongly_passed", "wrongly_flagged"
    at = {value: [tables["all"][key][i] for key in keys] for i, value in enumerate(tables["thresholds"])}
    assert (at[0.3], at[0.5], at[0.95]) == ([3 / 4, 3 / 4, 0, 1], [2 / 3, 2 / 4, 1, 1], [None, 0, 2, 0])
    assert tables["per_class"]["b"]["wrongly_flagged"] == [0] * 19


def test_a_paired_bootstrap_tells_a_steady_gain_from_luck(tmp_path):
    scorer = evaluator(tmp_path, [[1, 1, 2 * (n < 2)] for n in range(12)])
    half, whole = squares((4, 1, 0.9)), squares((4, 1, 0.9), (24, 1, 0.9))
    runs = [half] * 12, [whole] * 12, [whole, squares()] * 6, [squares()] * 12
    names, (first, better, lucky, worse) = compared([evaluated(scorer, found) for found in runs])
    assert names == ["a", "b"]
    assert [one["verdict"] for one in (better, lucky, worse)] == [BETTER, UNCLEAR, WORSE]
    assert better["per_class"]["a"]["interval"] == pytest.approx([0.495, 0.495], abs=0.001)
    assert better["per_class"]["b"]["verdict"] == TOO_FEW
    assert first["score"] == pytest.approx(evaluated(scorer, runs[0]).mask_ap)


@pytest.mark.parametrize("images", [6, 12, 30])
def test_equal_models_seem_to_differ_about_one_time_in_twenty(images):
    random = np.random.default_rng(0)
    weights = np.vstack((np.ones(images), random.multinomial(images, np.full(images, 1 / images), 1000))) / images
    verdicts = [_difference(weights @ random.normal(size=images), images)["verdict"] for _ in range(1500)]
    assert 0.03 < np.mean(np.array(verdicts) != UNCLEAR) < 0.075
