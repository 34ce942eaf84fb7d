import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import NAMES, call, scenes, train_tiny, write

from segtrain import SegtrainError
from segtrain.commands.evaluate import evaluate


def metrics_of(checkpoint, folder, **settings):
    call(evaluate, checkpoint=checkpoint, run__dir=folder, device="cpu", **settings)
    return json.loads((folder / "metrics.json").read_text())


def test_evaluate_and_plain_pycocotools_give_the_runs_figures(learned, tmp_path):
    wanted, found = (
        json.loads((learned / "metrics.json").read_text()),
        metrics_of(learned / "checkpoints/best.pt", tmp_path),
    )
    truth = COCO(learned / "ground_truth.json")
    for kind in ("segm", "bbox"):
        assert found[kind] == wanted[kind]
        oracle = COCOeval(truth, truth.loadRes(str(learned / "predictions.json")), kind)
        oracle.evaluate(), oracle.accumulate(), oracle.summarize()
        assert oracle.stats[0] == pytest.approx(wanted[kind]["AP"])
    assert "6 of them are training images, so this is not a validation score" in found["scored"]
    with pytest.raises(SegtrainError, match="holds a training run"):
        metrics_of(learned, learned)


def test_another_folders_classes_are_matched_by_name(learned, tmp_path):
    root = write(tmp_path / "other", scenes(seed=1), values=lambda scene: (4 - scene.classes) % 4)
    found = metrics_of(learned, tmp_path / "out", data__root=root, data__classes=NAMES[::-1])
    assert found["scored"] == "the whole folder, which has no validation split (6 images)"
    assert min(found["segm"]["per_class"].values()) > 0.3
    with pytest.raises(SegtrainError, match="not the model's"):
        metrics_of(learned, tmp_path / "out", data__root=root)


def test_the_recorded_split_is_found_in_a_moved_and_grown_folder(labelled, tmp_path):
    run = train_tiny(
        labelled, tmp_path / "run", **{"train.max_steps": 1, "data.split_seed": 3, "data.classes": list("xyz")}
    )
    extra = scenes(seed=5, count=9)[6:]
    root = write(shutil.copytree(labelled, tmp_path / "moved"), extra, values=lambda scene: scene.classes)
    assert "the run recorded" in metrics_of(run, tmp_path / "out", data__root=root)["scored"]
    scored = json.loads((tmp_path / "out/ground_truth.json").read_text())["images"]
    assert [image["file_name"] for image in scored] == json.loads((run / "split.json").read_text())["val"]
