"""`segtrain.train`, `segtrain.evaluate` and `segtrain.Predictor`, as a script or a notebook uses them."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from scenes import NAMES, REPO, TINY, curved_scenes, shell

import segtrain
from segtrain import SegtrainError


def test_train_returns_a_run_that_evaluate_takes(labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {key: value for key, value in TINY.items() if key != "train.max_steps"}
    run = segtrain.train(labelled, max_steps=np.int64(2), settings=settings)
    assert (run.dir.parent, run.checkpoint) == (tmp_path / "runs", run.dir / "checkpoints/best.pt")
    assert run.metrics == json.loads((run.dir / "metrics.json").read_text())
    assert run.metrics["train"]["steps"] == 2
    assert segtrain.train(settings={"resume": run.dir}) == run
    assert (
        "the train split that the run recorded"
        in segtrain.evaluate(run.checkpoint, settings={"data.split": "train"})["scored"]
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: segtrain.train(max_minuts=5), "Did you mean train.max_minutes"),
        (lambda: segtrain.train(max_steps="5"), "a whole number from 1"),
        (lambda: segtrain.train("a", settings={"data.root": "b"}), "data.root is given both"),
        (lambda: segtrain.train(settings={"format": "onnx"}), "train does not use format"),
        (lambda: segtrain.evaluate("a", settings={"train.lr": 0.1}), "evaluate does not use train.lr"),
        (lambda: segtrain.evaluate("nowhere.pt"), "nowhere.pt: there is no such file"),
        (lambda: segtrain.Predictor("a", threshold=0.5), "predict.score_threshold"),
        (lambda: segtrain.Predictor("a", masks=True), "Predictor does not use predict.masks"),
    ],
)
def test_a_mistake_is_a_segtrain_error_and_leaves_nothing(tmp_path, monkeypatch, mistake, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SegtrainError, match=message):
        mistake()
    assert not list(tmp_path.iterdir())


def test_a_list_gives_a_list(learned, curved):
    made, predictor = curved_scenes(), segtrain.Predictor(learned, "cpu")
    found = predictor([curved / "val/images/shot1.png", made[1].image, Image.fromarray(made[2].image)])
    assert len(found) == 3
    for one, scene in zip(found, made):
        assert np.array_equal(one.boxes, predictor(scene.image).boxes)
        assert one.class_names == NAMES
    assert predictor([]) == []
    with pytest.raises(SegtrainError, match="int is not a picture"):
        predictor([made[0].image, 3])


def test_results_draw_their_own_objects_on_their_own_picture(learned):
    original = curved_scenes()[3].image
    image = original.copy()
    found = segtrain.Predictor(learned, "cpu")(image)
    image[:] = 0  # as a video reader reuses its buffer
    changed = (np.asarray(found.draw()) != original).any(-1)
    assert changed[found.full_masks(original.shape[:2]).any(0)].mean() > 0.9
    assert 0 < (np.asarray(found[:1].draw()) != original).any(-1).sum() < changed.sum()
    assert np.array_equal(found[:0].draw(), original)
    assert repr(found[:1]) == f"Prediction({{{NAMES[found.labels[0] - 1]!r}: 1}})"
    assert Image.open(io.BytesIO(found._repr_jpeg_())).format == "JPEG"


def test_the_callers_process_is_left_as_it_was(labelled, tmp_path):
    done = shell(REPO / "tests/guest.py", labelled, json.dumps(TINY), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "mask AP" in done.stdout  # Progress is shown without any setting up of logging.
