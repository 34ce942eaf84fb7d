import copy
import json
import re
import signal
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from scenes import NAMES, REPO, call, contents, curved_scenes, mask_ious, resume, scenes, train_tiny, write_classes

import segtrain
from segtrain.checkpoint import Checkpoint
from segtrain.commands.export import export
from segtrain.commands.predict import predict
from segtrain.commands.train import first_weights
from segtrain.pictures.preprocess import Intensity, Preprocess, resample
from segtrain.prediction.export import require_same
from segtrain.structures import Resize

LOW, HIGH = 1000, 3550


@pytest.fixture(scope="module")
def deep(learned_as_stock, tmp_path_factory):
    """The learned model, as if trained on 16-bit pictures of twice the size."""
    saved, path = Checkpoint.load(learned_as_stock), tmp_path_factory.mktemp("deep") / "deep.pt"
    replace(
        saved,
        spec=replace(saved.spec, preprocess=Preprocess(Resize(scale=0.5), intensity=Intensity(True, (LOW, HIGH)))),
    ).save(path)
    yield path
    path.unlink()


def raw(n):
    """uint16 [H, W, 3]."""
    return np.kron(curved_scenes()[n].image, np.ones((2, 2, 1), np.uint16)) * 10 + LOW


def assert_as_predicted(boxes, scores, masks, image, checkpoint):
    wanted = segtrain.Predictor(checkpoint, "cpu")(image)
    assert len(wanted) >= 3
    distance = np.abs(np.asarray(boxes)[:, None] - wanted.boxes).max(-1)
    assert np.median(distance.min(0)) < 0.2
    assert distance.min(0).max() < 8  # NMS may choose the other of two near-equal boxes
    np.testing.assert_allclose(np.asarray(scores)[distance.argmin(0)], wanted.scores, atol=0.02)
    pixels = np.asarray(masks)[distance.argmin(0), 0] > 0.5
    assert np.median(mask_ious(pixels, wanted.full_masks(image.shape[:2])).diagonal()) > 0.85


def test_load_model_applies_the_scale_and_the_range(deep):
    model, pixels = segtrain.load_model(deep), torch.from_numpy(raw(0).astype(np.int32)).permute(2, 0, 1)
    with torch.no_grad():
        for found in model([pixels, (pixels - LOW) / (HIGH - LOW)]):
            assert_as_predicted(found["boxes"], found["scores"], found["masks"], raw(0), deep)


def test_load_model_takes_a_picture_that_padding_enlarges_much(learned_as_stock):
    image = curved_scenes()[3].image
    assert len(image) == 67  # Padded to 96, it makes stock torchvision pool from the wrong places.
    with torch.no_grad():
        (found,) = segtrain.load_model(learned_as_stock)([torch.from_numpy(image).permute(2, 0, 1) / 255])
    assert_as_predicted(found["boxes"], found["scores"], found["masks"], image, learned_as_stock)


@pytest.mark.parametrize("factor", [0.37, 1.6])
def test_the_transform_resizes_as_training_does(pretrained, factor):
    transform, image = copy.deepcopy(pretrained[0].transform), scenes()[0].image
    transform.preprocess, transform.image_mean, transform.image_std = Preprocess(Resize(factor)), [0] * 3, [1 / 255] * 3
    resized, _ = transform.resize(torch.from_numpy(image).permute(2, 0, 1) / 255)
    wanted = resample(image, Resize(factor).size(image.shape[:2]))
    assert (resized.permute(1, 2, 0).round().numpy() == wanted).mean() > 0.99


def by_the_docs(image):
    """What the docs' loader finds in a raw picture [H, W, C], with model.pt in the current folder."""
    blocks = re.findall(r"```python\n(.*?)```", (REPO / "docs/prediction.md").read_text(), re.S)
    (code,) = (block for block in blocks if "model.pt" in block)
    assert "segtrain" not in code
    exec(code, names := {"image": torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)})
    return names["found"]


def test_the_docs_load_the_torchvision_export_without_segtrain(deep, tmp_path, monkeypatch):
    call(export, checkpoint=deep, run__dir=tmp_path)
    monkeypatch.chdir(tmp_path)
    found = by_the_docs(raw(0))
    assert_as_predicted(found["boxes"], found["scores"], found["masks"], raw(0), deep)


def five_channels(scene, gain):
    """uint16 [H, W, 5]: the picture in the last three, and a camera's noise in all."""
    values = np.random.default_rng(gain).normal(100, 2, (*scene.image.shape[:2], 5))
    values[..., 2:] += gain * scene.image.astype(float)
    return values.round().astype(np.uint16)


def test_a_five_channel_model_trains_resumes_evaluates_predicts_and_exports(learned_as_stock, tmp_path, monkeypatch):
    for split, made in (("train", curved_scenes(seed=1, count=12)), ("val", curved_scenes())):
        write_classes(tmp_path / "data" / split, made)
        for n, scene in enumerate(made):
            (file := tmp_path / f"data/{split}/images/{scene.name}.png").unlink()
            planes = five_channels(scene, 2 + 7 * n).transpose(2, 0, 1)
            tifffile.imwrite(file.with_suffix(".tif"), planes, imagej=True, metadata={"axes": "CYX"})
    first = Checkpoint.load(learned_as_stock)
    same_view = "data.image_size", "data.scale", "augment.crop", "model.anchor_sizes", "model.test_proposals"
    settings = {key: first.config[key] for key in same_view} | {"model.weights": learned_as_stock, "train.lr": 1e-5}
    settings |= {"model.outline_head": False, "model.quality_scores": False}  # which the exports lack
    run = train_tiny(tmp_path / "data", tmp_path / "run", **settings | {"train.max_steps": 1})
    before = Checkpoint.load(run).model["backbone.body.conv1.weight"]
    metrics = resume(run, train__max_steps=3).metrics
    after = Checkpoint.load(run / "checkpoints/last.pt").model["backbone.body.conv1.weight"]
    assert after.shape[1] == 5 and not torch.equal(before, after)
    assert metrics["segm"]["AP50"] > 0.7  # What the first weights knew has moved to the channels that hold it.
    assert segtrain.evaluate(run, settings={"run.dir": tmp_path / "scores", "device": "cpu"})["segm"] == metrics["segm"]
    call(predict, checkpoint=run, input=tmp_path / "data/val/images", run__dir=tmp_path / "found", device="cpu")
    assert len(list((tmp_path / "found/overlays").iterdir())) == 6

    image = five_channels(curved_scenes()[3], 11)
    with torch.no_grad():
        (loaded,) = segtrain.load_model(run)([torch.from_numpy(image.astype(np.int32)).permute(2, 0, 1)])
    monkeypatch.chdir(call(export, checkpoint=run, run__dir=tmp_path / "shipped").parent)
    for found in (loaded, by_the_docs(image)):
        assert_as_predicted(found["boxes"], found["scores"], found["masks"], image, run)
    session = onnxruntime.InferenceSession(call(export, checkpoint=run, format="onnx", run__dir=tmp_path / "shipped"))
    boxes, _, scores, masks = session.run(None, {"image": image.astype(np.float32).transpose(2, 0, 1)})
    assert_as_predicted(boxes, scores, masks, image, run)
    with pytest.raises(
        segtrain.SegtrainError, match=r"has 3 channel\(s\), and the model takes the channels \[0,1,2,3,4\]"
    ):
        segtrain.Predictor(run, "cpu")(image[..., :3])


def test_onnx_takes_other_sizes_and_empty_images(deep, tmp_path):
    session = onnxruntime.InferenceSession(call(export, checkpoint=deep, format="onnx", run__dir=tmp_path))
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == NAMES
    for image in (raw(0), raw(5)):
        boxes, _, scores, masks = found = session.run(None, {"image": image.astype(np.float32).transpose(2, 0, 1)})
        assert masks.shape == (len(boxes), 1, *image.shape[:2])
        assert_as_predicted(boxes, scores, masks, image, deep)
    with pytest.raises(segtrain.SegtrainError, match="agrees with PyTorch on only 0"):
        require_same(tuple(map(torch.from_numpy, found)), [boxes + 5, *found[1:]])
    boxes, _, _, masks = session.run(None, {"image": np.full((3, 100, 300), LOW + 200, np.float32)})
    assert (boxes.shape, masks.shape) == ((0, 4), (0, 1, 100, 300))


def test_a_threshold_and_a_limit_that_are_given_go_into_the_model(learned_as_stock, tmp_path):
    image = curved_scenes()[3].image
    scores = segtrain.Predictor(learned_as_stock, "cpu", score_threshold=0.05)(image).scores
    threshold = float(scores[2:4].mean())
    settings = {"checkpoint": learned_as_stock, "run__dir": tmp_path, "predict__score_threshold": threshold}
    saved = torch.load(call(export, **settings, model__max_detections=7), weights_only=True)
    assert (saved["score_threshold"], saved["options"]["box_score_thresh"]) == (threshold, threshold)
    assert saved["options"]["box_detections_per_img"] == 7
    session = onnxruntime.InferenceSession(call(export, **settings, format="onnx"))
    (found,) = session.run(["scores"], {"image": image.astype(np.float32).transpose(2, 0, 1) / 255})
    np.testing.assert_allclose(found, scores[:3], atol=0.01)


def test_sigterm_while_tracing_ends_in_one_line_and_no_file(learned, tmp_path, command_line, capsys):
    def terminate(layer, _inputs):
        if isinstance(layer, torch.nn.Conv2d):
            signal.raise_signal(signal.SIGTERM)

    with torch.nn.modules.module.register_module_forward_pre_hook(terminate), pytest.raises(SystemExit, match="143"):
        command_line("export", f"checkpoint={learned}", "format=onnx", f"run.dir={tmp_path}")
    assert capsys.readouterr().err == "Interrupted.\n"
    assert not contents(tmp_path)


def test_the_mask_margin_goes_into_every_form_of_the_model(learned_as_stock, tmp_path, monkeypatch):
    saved, path, image = Checkpoint.load(learned_as_stock), tmp_path / "wide.pt", curved_scenes()[3].image
    replace(saved, spec=replace(saved.spec, mask_margin=0.5)).save(path)
    usual, wide = (
        segtrain.Predictor(one, "cpu")(image).full_masks(image.shape[:2]) for one in (learned_as_stock, path)
    )
    assert np.median(mask_ious(usual, wide).max(1)) < 0.8  # so that a form without it would show
    monkeypatch.chdir(call(export, checkpoint=path, run__dir=tmp_path / "shipped").parent)
    with torch.no_grad():
        (loaded,) = segtrain.load_model(path)([torch.from_numpy(image).permute(2, 0, 1) / 255])
    for found in (loaded, by_the_docs(image / 255)):
        assert_as_predicted(found["boxes"], found["scores"], found["masks"], image, path)
    start, _ = first_weights("model.pt", saved.spec.name)
    assert (start.heads.mask_pool, start.heads.mask_margin) == (7, 0.5)


def test_onnx_rounds_as_torch_does_at_a_scale_that_makes_halves(learned_as_stock, tmp_path):
    saved, path = Checkpoint.load(learned_as_stock), tmp_path / "enlarging.pt"
    replace(saved, spec=replace(saved.spec, preprocess=Preprocess(Resize(scale=1.5)))).save(path)
    image = torch.from_numpy(curved_scenes()[2].image).permute(2, 0, 1) / 255
    session = onnxruntime.InferenceSession(call(export, checkpoint=path, format="onnx", run__dir=tmp_path / "shipped"))
    with torch.no_grad():
        wanted = segtrain.load_model(path)([image])[0]["scores"]
    assert len(wanted)
    np.testing.assert_allclose(session.run(["scores"], {"image": image.numpy()})[0], wanted, atol=2e-5)
