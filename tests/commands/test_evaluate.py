import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import NAMES, curved_scenes, dotted, scenes, train_tiny, write, write_classes

import segtrain
from segtrain import SegtrainError


def metrics_of(checkpoint, folder, **settings):
    metrics = segtrain.evaluate(checkpoint, settings={"run.dir": folder, "device": "cpu", **dotted(settings)})
    assert metrics == json.loads((folder / "metrics.json").read_text())
    return metrics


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
    assert found["scored"] == "the validation split that the run recorded (6 images)"
    with pytest.raises(SegtrainError, match="a file of a training run"):
        metrics_of(learned, learned)


def test_training_images_are_never_passed_off_as_validation(learned, tmp_path):
    root = write_classes(tmp_path / "mixed", curved_scenes(seed=1, count=3)[1:] + curved_scenes(seed=7, count=1))
    scored = metrics_of(learned, tmp_path / "out", data__root=root)["scored"]
    assert "(3 images; 2 of them are training images, so this is not a validation score)" in scored


def test_another_folders_classes_are_matched_by_name(learned, tmp_path):
    root = write(tmp_path / "other", curved_scenes(seed=2), values=lambda scene: (4 - scene.classes) % 4)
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
