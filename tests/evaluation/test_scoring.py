import copy
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import SHARED, call, needs_shared

from segtrain import SegtrainError
from segtrain.commands.evaluate import evaluate
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.mistakes import sort_mistakes
from segtrain.evaluation.scoring import limit_for, score
from segtrain.prediction.formats import coco_entries
from segtrain.structures import Instances, Mask, Threshold

SCORERS = ["hotcoco", "pycocotools"]
SIZE = 200, 400
KEYS = "AP AP50 AP75 APs APm APl AR1 AR10 AR ARs ARm ARl".split()


def entries(image_id, squares):
    """From rows of x, y, side, label, score, crowd."""
    masks = [Mask(x, y, np.ones((side, side), np.uint8)) for x, y, side, *_ in squares]
    made = coco_entries(
        Instances.from_masks(masks, [row[3] for row in squares], [row[5] for row in squares]), SIZE, image_id, [0, 5]
    )
    return [entry | {"score": row[4]} for entry, row in zip(made, squares)]


def truth_of(*images):
    annotations = [entry for number, squares in enumerate(images) for entry in entries(number, squares)]
    return {
        "images": [{"id": number, "height": SIZE[0], "width": SIZE[1]} for number in range(len(images))],
        "categories": [{"id": 0, "name": "<b>a</b>"}, {"id": 5, "name": "$b$"}],
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations)],
    }


def dense(seed):
    """Truth and noisy results for three images of 150 objects and a crowd."""
    random = np.random.default_rng(seed)
    grid = [(20 * (n % 15) + 3, 19 * (n // 15) + 3, 12, 1 + n % 2, 1, False) for n in range(150)]
    found = [
        [
            (
                x + int(random.integers(-3, 4)),
                y,
                side,
                label if random.random() < 0.9 else 3 - label,
                round(random.random(), 2),
                False,
            )
            for x, y, side, label, *_ in grid + [(320, 20, 12, 1)] * 3
        ]
        for _ in range(3)
    ]
    return truth_of(*[[*grid, (310, 0, 80, 1, 1, True)]] * 3), [
        entry for n, rows in enumerate(found) for entry in entries(n, rows)
    ]


@pytest.mark.parametrize("scorer", SCORERS)
def test_truth_scores_one_with_300_objects_and_ids_from_zero_and_nothing_scores_zero(scorer):
    truth = truth_of([(12 * (n % 30), 12 * (n // 30), 8, 1, 1, False) for n in range(300)])
    for results, wanted in ((truth["annotations"], 1), ([], 0)):
        metrics = score(truth, results, limit_for(truth), scorer).metrics
        assert metrics["segm"]["AP"] == metrics["bbox"]["AP"] == wanted
        assert metrics["segm"]["APl"] is metrics["segm"]["per_class"]["$b$"] is None


@pytest.mark.parametrize("seed", range(2))
def test_both_scorers_and_the_bootstrap_agree_on_crowds_and_dense_images(seed):
    truth, results = dense(seed)
    fast, oracle = (score(truth, results, limit_for(truth), scorer) for scorer in SCORERS)
    assert fast.metrics == oracle.metrics
    assert 0.05 < fast.metrics["segm"]["AP"] < 0.9
    for scored in (fast, oracle):
        assert Matches.of(scored).average_precision(np.ones((1, 3), int))[0] == pytest.approx(
            fast.metrics["segm"]["AP"]
        )
    only_first = {
        **truth,
        "images": truth["images"][:1],
        "annotations": [a for a in truth["annotations"] if not a["image_id"]],
    }
    alone = score(only_first, [entry for entry in results if not entry["image_id"]], 200).metrics["segm"]["AP"]
    assert Matches.of(fast).average_precision(np.array([[1, 0, 0]]))[0] == pytest.approx(alone)
    low, high = Matches.of(fast).interval()
    assert low < fast.metrics["segm"]["AP"] < high


def test_mistakes_and_the_best_threshold():
    truth = truth_of([(30 * n, 0, 20, 1, 1, False) for n in range(4)])
    found = [
        (0, 0, 20, 1, 0.9),
        (1, 0, 20, 1, 0.8),
        (30, 0, 20, 2, 0.7),
        (60, 10, 20, 1, 0.6),
        (0, 100, 20, 2, 0.5),
        (90, 0, 20, 1, 0.1),
    ]
    scored = score(truth, entries(0, [(*row, False) for row in found]), 100)
    mistakes = sort_mistakes(scored, Matches.of(scored), Threshold(0.3))
    assert set(mistakes.counts.values()) == {1}
    assert mistakes.confusion.tolist() == [[1, 1, 2], [0, 0, 0], [2, 1, 0]]
    assert Matches.of(scored).best_threshold() == pytest.approx(0.85)


def scored_files(folder, truth, results):
    for name, content in (("truth", truth), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(content))
    call(
        evaluate, predictions=folder / "results.json", data__annotations=folder / "truth.json", run__dir=folder / "out"
    )
    return json.loads((folder / "out/metrics.json").read_text())


def test_a_results_file_is_scored_and_names_stay_text(tmp_path):
    truth, results = dense(0)
    assert scored_files(tmp_path, truth, [])["segm"]["AP"] == 0
    assert scored_files(tmp_path, truth, results)["segm"] == score(truth, results, 200).metrics["segm"]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;a&lt;/b&gt;" in page
    assert "<b>a</b>" not in page
    with pytest.raises(SegtrainError, match=r"results\.json: has image_id 9"):
        scored_files(tmp_path, truth, [results[0] | {"image_id": 9}])


@needs_shared
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_cocos_own_example(tmp_path, kind):
    folder = SHARED / "data/coco-scoring"
    truth, results = (
        json.loads((folder / f"instances_val2014_{name}.json").read_text())
        for name in ("100", f"fake{kind}100_results")
    )
    oracle = COCO(folder / "instances_val2014_100.json")
    oracle = COCOeval(oracle, oracle.loadRes(copy.deepcopy(results)), kind)
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    metrics = scored_files(tmp_path, truth, results)[kind]
    assert [metrics[key] for key in KEYS] == pytest.approx(oracle.stats, abs=1e-9)
