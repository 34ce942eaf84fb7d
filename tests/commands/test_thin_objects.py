"""Thin curves, from the folder to the predictions."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scenes import TINY, call, mask_ious, resume

import segtrain
from data import make_curves
from segtrain.checkpoint import Checkpoint
from segtrain.commands.check import check
from segtrain.commands.export import export
from segtrain.model.build import new_model
from segtrain.model.spec import ModelSpec
from segtrain.prediction.export import loader

SIDE = 128
SETTINGS = TINY | {"data.image_size": None, "data.scale": 1.0, "train.max_steps": 70, "train.log_every_steps": 10}


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    return make_curves.write(tmp_path_factory.mktemp("curves"), SIDE, train=12, val=3)


@pytest.fixture(scope="module")
def drawn(curves, tmp_path_factory):
    run = segtrain.train(curves, settings=SETTINGS | {"run.dir": tmp_path_factory.mktemp("drawn")})
    yield run
    shutil.rmtree(run.dir)


def curve_pixels(found, size):
    return found[found.labels == make_curves.CURVE].full_masks(size).any(0)[None]


def test_thin_curves_are_learned_and_not_without_the_head(curves, drawn, tmp_path):
    assert drawn.metrics["judged_by_dice"] == ["curve"]
    assert drawn.metrics["pixels"]["per_class"]["curve"] > 0.7
    plain = segtrain.train(curves, settings=SETTINGS | {"run.dir": tmp_path, "model.outline_head": False})
    assert plain.metrics["pixels"]["per_class"]["curve"] < 0.4
    assert "too thin for 28 x 28 masks" in (tmp_path / "train.log").read_text(encoding="utf-8")


def test_the_best_model_is_chosen_by_the_curves_dice_and_the_spots_ap(drawn):
    (point,) = Checkpoint.load(drawn.dir).progress.scores
    wanted = drawn.metrics["pixels"]["per_class"]["curve"], drawn.metrics["segm"]["per_class"]["spot"]
    assert point["score"] == pytest.approx(np.mean(wanted))


def test_the_model_keeps_stocks_keys_and_the_head_sits_beside_it(drawn):
    saved = torch.load(drawn.checkpoint, weights_only=True)
    with torch.device("meta"):
        stock_keys = new_model(ModelSpec(saved["class_names"])).state_dict().keys()
    assert saved["model"].keys() == segtrain.load_model(drawn.checkpoint).state_dict().keys() == stock_keys
    assert 20_000 < sum(weight.numel() for weight in saved["outline"].values()) < 50_000


@pytest.mark.parametrize("options", [{}, {"flip": True}, {"tile_size": SIDE, "amp": "bf16"}], ids=str)
def test_curves_are_found_across_a_larger_picture(drawn, options):
    picture, classes = make_curves.scene(np.random.default_rng(1), 300)
    picture, classes = np.asarray(picture)[:, :277], np.asarray(classes)[:, :277]
    found = segtrain.Predictor(drawn.checkpoint, "cpu", **options)(picture)
    assert mask_ious(curve_pixels(found, classes.shape), [classes == make_curves.CURVE])[0, 0] > 0.6


def test_a_run_evaluates_to_its_own_figures_and_resumes(curves, drawn, tmp_path):
    again = segtrain.evaluate(drawn.checkpoint, settings={"run.dir": tmp_path / "scores", "device": "cpu"})
    assert (again["pixels"], again["segm"]) == (drawn.metrics["pixels"], drawn.metrics["segm"])
    run = shutil.copytree(drawn.dir, tmp_path / "run")
    assert resume(run, train__max_steps=72).metrics["pixels"]["per_class"]["curve"] > 0.7
    assert json.loads((run / "metrics.json").read_text())["train"]["steps"] == 72


def test_the_limit_on_detections_cuts_no_curve(drawn, tmp_path):
    one = segtrain.evaluate(
        drawn.checkpoint, settings={"run.dir": tmp_path, "device": "cpu", "model.max_detections": 1}
    )
    assert one["pixels"]["per_class"]["curve"] == drawn.metrics["pixels"]["per_class"]["curve"]


def test_the_report_of_thin_classes_alone_goes_by_dice(curves, drawn, tmp_path):
    settings = {"run.dir": tmp_path, "device": "cpu", "data.only_classes": ["curve"]}
    metrics = segtrain.evaluate(drawn.checkpoint, settings=settings)
    alone, mixed = ((folder / "report.html").read_text(encoding="utf-8") for folder in (tmp_path, drawn.dir))
    assert "What to fix next" in mixed and "What to fix next" not in alone
    each = [float(dice) for dice in re.findall(r"<figcaption>Dice ([\d.]+):", alone)]
    assert len(each) == 3 and each[0] == min(each) <= metrics["pixels"]["dice"] <= max(each)


def test_check_refuses_a_class_that_the_data_lacks(curves, tmp_path):
    with pytest.raises(segtrain.SegtrainError, match="names crack"):
        call(check, data__root=curves, run__dir=tmp_path, model__pixel_classes=["crack"])


def test_fine_tuning_keeps_the_head(curves, drawn, tmp_path):
    settings = {"run.dir": tmp_path, "model.weights": drawn.dir, "train.max_steps": 1, "train.lr": 1e-9}
    tuned = segtrain.train(curves, settings=SETTINGS | settings)
    assert tuned.metrics["pixels"]["per_class"] == pytest.approx(drawn.metrics["pixels"]["per_class"], abs=0.005)


def test_the_stock_engine_says_that_it_cannot_run_the_head(drawn, caplog):
    segtrain.Predictor(drawn.dir, "cpu", engine="torchvision")(Image.new("RGB", (64, 64)))
    assert "finds little or nothing of: curve" in caplog.text


def test_every_form_of_the_model_finds_the_curves(drawn, tmp_path):
    picture = np.asarray(make_curves.scene(np.random.default_rng(1), 150)[0])[:, :139]
    wanted = curve_pixels(segtrain.Predictor(drawn.dir, "cpu")(picture), picture.shape[:2])
    image, onnx_file = torch.from_numpy(picture / np.float32(255)).permute(2, 0, 1), tmp_path / "model.onnx"
    call(export, checkpoint=drawn.dir, run__dir=tmp_path, format="onnx")
    masks = [
        curve_pixels(segtrain.Predictor(onnx_file, "cpu")(picture), picture.shape[:2])[0],
        onnxruntime.InferenceSession(onnx_file).run(["class_maps"], {"image": image.numpy()})[0][0] > 0.5,
    ]
    for model in (
        segtrain.load_model(drawn.dir),
        loader.load_model(call(export, checkpoint=drawn.dir, run__dir=tmp_path)),
    ):
        (found,) = model([image])
        masks.append((found["masks"][found["labels"] == make_curves.CURVE, 0] > 0.5).any(0).numpy())
    assert wanted.any() and mask_ious(wanted, masks).min() > 0.95
