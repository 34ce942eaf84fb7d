"""Every form of a model against `Predictor`. Tracing takes a while, so few ONNX files serve many tests."""

import copy
import json
import re
import runpy
import shutil
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
from scenes import (
    NAMES,
    REPO,
    call,
    contents,
    curved_scenes,
    mask_ious,
    resume,
    save,
    scenes,
    train_tiny,
    write_classes,
)
from torchvision.models.detection import MaskRCNN

import segtrain
from segtrain.checkpoint import Checkpoint
from segtrain.commands.export import export
from segtrain.commands.predict import predict
from segtrain.commands.start import first_weights
from segtrain.model import outline
from segtrain.model.spec import Limits
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import Intensity, Preprocess, resample
from segtrain.prediction.export import for_onnx
from segtrain.prediction.export.stages import Prepare
from segtrain.prediction.onnx_model import NETWORK_INPUTS
from segtrain.structures import Resize

LOW, HIGH = 1000, 3550
EXACT = {"device": "cpu", "amp": False}


def changed(checkpoint, path, **spec):
    saved = Checkpoint.load(checkpoint)
    replace(saved, spec=replace(saved.spec, **spec)).save(path)
    return path


@pytest.fixture(scope="module")
def outlined(learned, tmp_path_factory):
    """The learned model at another scale, with a wide margin and an outline head that visibly changes its masks."""
    saved, path = Checkpoint.load(learned), tmp_path_factory.mktemp("outlined") / "outlined.pt"
    torch.manual_seed(0)
    head = outline.OutlineHead(len(NAMES), 0)
    with torch.no_grad():  # Smooth bases near 1, whose blends thin every mask.
        head.to_bases.weight.copy_(0.2 * head.to_bases.weight[::4].repeat_interleave(4, 0))
        head.to_bases.bias.fill_(1)
        head.to_blends.weight.normal_(std=0.01)
        head.to_blends.bias.fill_(-0.6)
    weights = {f"{outline.NAME}.{key}": value for key, value in head.state_dict().items()}
    spec = replace(saved.spec, outline_head=True, mask_margin=0.1, preprocess=Preprocess(Resize(scale=1.1)))
    replace(saved, spec=spec, outline=weights, score_threshold=0.3).save(path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def traced(outlined):
    return for_onnx.network_graph(Checkpoint.load(outlined))


@pytest.fixture
def traced_once(traced, monkeypatch):
    monkeypatch.setattr(for_onnx, "network_graph", lambda *_: copy.deepcopy(traced))


@pytest.fixture(scope="module")
def shipped(outlined, traced, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(for_onnx, "network_graph", lambda *_: copy.deepcopy(traced))
        file = call(export, checkpoint=outlined, format="onnx", run__dir=folder)
    yield file
    shutil.rmtree(folder)


def as_tensor(image):
    """[H, W, C], as the exports take it."""
    return torch.from_numpy(image.astype(np.float32) / (255 if image.dtype == np.uint8 else 1)).permute(2, 0, 1)


def assert_as_predicted(found, image, checkpoint, least_iou=0.97):
    wanted = segtrain.Predictor(checkpoint, **EXACT)(image)
    assert len(wanted) >= 3
    distance = np.abs(np.asarray(found["boxes"])[:, None] - wanted.boxes).max(-1)
    assert np.median(distance.min(0)) < 0.2
    assert distance.min(0).max() < 8  # NMS may choose the other of two near-equal boxes
    twins = distance.argmin(0)
    assert np.asarray(found["labels"])[twins].tolist() == wanted.labels.tolist()
    gaps = np.abs(np.asarray(found["scores"])[twins] - wanted.scores)
    assert gaps[:3].max() < 0.03 and gaps.max() < 0.1  # A doubtful object's score hangs on single grey levels.
    pixels = np.asarray(found["masks"])[twins, 0] > 0.5
    assert np.median(mask_ious(pixels, wanted.full_masks(image.shape[:2])).diagonal()) > least_iou


def doc_examples(word):
    blocks = re.findall(r"```python\n(.*?)```", (REPO / "docs/export.md").read_text(encoding="utf-8"), re.S)
    chosen = [block for block in blocks if word in block]
    assert chosen and "segtrain" not in "".join(chosen)
    return chosen


def by_the_loader(image, monkeypatch):
    """What the docs' example finds, with model.pt and loader.py in the current folder."""
    (code,) = doc_examples("model.pt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "loader", SimpleNamespace(**runpy.run_path("loader.py")))
        exec(code, names := {"image": as_tensor(image)})
    return names["found"]


def by_onnxruntime(image):
    """What the docs' example finds, with model.onnx in the current folder."""
    exec(doc_examples("find_objects")[0], names := {})
    objects = list(names["find_objects"](names["session"], as_tensor(image).numpy()))
    masks = np.zeros((len(objects), 1, *image.shape[:2]), bool)
    for canvas, (*_, place, mask) in zip(masks, objects):
        canvas[0][place] = mask
    return {key: [one[i] for one in objects] for i, key in enumerate(("boxes", "labels", "scores"))} | {"masks": masks}


def test_the_outline_head_and_the_margin_show_in_the_masks(outlined, tmp_path):
    """Or else a form of the model could leave them out, and pass."""
    image, saved = curved_scenes()[3].image, Checkpoint.load(outlined)
    replace(saved, spec=replace(saved.spec, outline_head=False), outline={}).save(tmp_path / "plain.pt")
    wanted = segtrain.Predictor(outlined, **EXACT)(image).full_masks(image.shape[:2])
    for other in (tmp_path / "plain.pt", changed(outlined, tmp_path / "tight.pt", mask_margin=0.0)):
        found = segtrain.Predictor(other, **EXACT)(image).full_masks(image.shape[:2])
        assert np.median(mask_ious(wanted, found).max(1)) < 0.93


def test_load_model_gives_predictors_objects_past_any_limit_of_the_run(outlined, tmp_path):
    path = changed(outlined, tmp_path / "small.pt", max_detections=5, tile_size=192)
    image = np.tile(curved_scenes()[3].image, (3, 2, 1))
    model, wanted = segtrain.load_model(path), segtrain.Predictor(path, "cpu", score_threshold=0.05)(image)
    (found,) = model([as_tensor(image)])
    assert isinstance(model, MaskRCNN) and len(wanted) > 30
    np.testing.assert_array_equal(found["scores"], wanted.scores)
    np.testing.assert_array_equal(found["masks"][:, 0], wanted.full_masks(image.shape[:2]))


def test_load_model_follows_stocks_settings_and_its_own_training(learned):
    model, scene = segtrain.load_model(learned), curved_scenes()[3]
    images = [as_tensor(scene.image)]
    (before,) = model(images)
    model.roi_heads.detections_per_img = 2
    assert len(model(images)[0]["scores"]) == 2 < len(before["scores"])

    target = {"boxes": torch.tensor(scene.boxes).float(), "labels": torch.tensor(scene.labels)}
    losses = model.train()(images, [target | {"masks": torch.from_numpy(np.stack(scene.masks)).byte()}])
    sum(losses.values()).backward()
    model.roi_heads.box_predictor.cls_score.bias.data[0] += 100
    assert model.eval()(images)[0]["masks"].shape == (0, 1, *scene.image.shape[:2])


@pytest.mark.parametrize("factor", [0.37, 1.6])
def test_the_transform_resizes_as_training_does(untrained, factor):
    transform, image = copy.deepcopy(untrained[0].transform), scenes()[0].image
    transform.preprocess, transform.image_mean, transform.image_std = Preprocess(Resize(factor)), [0] * 3, [1 / 255] * 3
    resized, _ = transform.resize(as_tensor(image))
    assert np.array_equal(resized.permute(1, 2, 0).round(), resample(image, Resize(factor).size(image.shape[:2])))


def test_the_loader_runs_without_segtrain_and_states_its_score(outlined, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(call(export, checkpoint=outlined, run__dir=tmp_path).parent)
    assert not re.search(r"(import|from) segtrain", (tmp_path / "loader.py").read_text(encoding="utf-8"))
    image = curved_scenes()[3].image
    assert_as_predicted(by_the_loader(image, monkeypatch), image, outlined)
    scores = torch.load("model.pt", weights_only=True)["scores"]
    assert scores["export"]["mask_AP"] == pytest.approx(scores["checkpoint"]["mask_AP"], abs=0.04)
    assert scores["export"]["mask_AP"] > 0.1
    start, _ = first_weights(".", "maskrcnn_resnet50_fpn")
    for name in ("class_names", "anchor_sizes", "preprocess", "mask_pool", "mask_margin", "outline_head"):
        assert getattr(start.heads, name) == getattr(Checkpoint.load(outlined).spec, name)


def test_deep_pictures_at_half_size_with_stocks_geometry(outlined, traced_once, tmp_path, monkeypatch):
    preprocess = Preprocess(Resize(scale=0.5), intensity=Intensity(True, (LOW, HIGH)))
    path = changed(outlined, tmp_path / "deep.pt", preprocess=preprocess, mask_geometry="stock")
    image = np.kron(curved_scenes()[3].image, np.ones((2, 2, 1), np.uint16)) * 10 + LOW
    for kind in ("torchvision", "onnx"):
        monkeypatch.chdir(call(export, checkpoint=path, format=kind, run__dir=tmp_path / "shipped").parent)
    for found in (
        *segtrain.load_model(path)([as_tensor(image)]),
        by_the_loader(image, monkeypatch),
        by_onnxruntime(image),
    ):
        assert_as_predicted(found, image, path, least_iou=0.93)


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
    settings |= {"model.outline_head": False, "model.quality_scores": False}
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
    for kind in ("torchvision", "onnx"):
        monkeypatch.chdir(call(export, checkpoint=run, format=kind, run__dir=tmp_path / "shipped").parent)
    for found in (
        *segtrain.load_model(run)([as_tensor(image)]),
        by_the_loader(image, monkeypatch),
        by_onnxruntime(image),
    ):
        assert_as_predicted(found, image, run)
    with pytest.raises(
        segtrain.SegtrainError, match=r"has 3 channel\(s\), and the model takes the channels \[0,1,2,3,4\]"
    ):
        segtrain.Predictor(run, "cpu")(image[..., :3])


@pytest.mark.parametrize(
    "preprocess",
    [Preprocess(Resize(scale=1.5)), Preprocess(Resize(None, 100, 48), (0, 1), intensity=Intensity(deep=True))],
    ids=["a scale that makes halves", "two deep channels"],
)
def test_the_graph_prepares_pictures_as_training_did(preprocess):
    random, depth = np.random.default_rng(0), len(preprocess.channels or range(3))
    inputs, sides = {"image": torch.zeros(depth, 90, 110)}, dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    graph = for_onnx.traced(Prepare(preprocess, Limits()), inputs, {"image": sides}, NETWORK_INPUTS)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for size in ((64, 64), (37, 250), (2, 3)):
        values = random.integers(0, 256, (*size, depth)).astype(np.uint16 if preprocess.channels else np.uint8)
        wanted = resample(preprocess.prepare(decoding.Decoded(values), "a.tif"), preprocess.resize.size(size))
        (padded,), ((height, width),), *_ = session.run(None, {"image": as_tensor(values).numpy()})
        assert (height, width) == wanted.shape[:2] and not padded.shape[0] % 32 + padded.shape[1] % 32
        difference = np.abs(padded[:height, :width].astype(int) - wanted)
        assert difference.max() <= 2 and difference.mean() < 0.15  # Pillow's halves fall either way.


def test_onnxruntime_alone_finds_predictors_objects(outlined, shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(shipped.parent)
    onnx.checker.check_model(shipped)
    for scene in curved_scenes()[2::3]:
        assert_as_predicted(by_onnxruntime(scene.image), scene.image, outlined)
    assert by_onnxruntime(np.full((9, 300, 3), 20, np.uint8))["masks"].shape == (0, 1, 9, 300)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").symlink_to(shipped)
    save(tmp_path / "photo.png", scene.image)
    exec("\n".join(doc_examples("find_objects")), names := {})
    assert names["about"]["class_names"] == NAMES
    assert set(np.unique(names["painted"])) == {0, *segtrain.Predictor(outlined, **EXACT)(scene.image).labels} != {0}
    assert str(REPO).encode() not in shipped.read_bytes()


def test_evaluate_predict_and_predictor_take_the_onnx_model(outlined, shipped, curved, tmp_path):
    settings = {"run.dir": tmp_path / "scores", "device": "cpu", "predict.amp": False}
    found, wanted = (segtrain.evaluate(model, settings=settings) for model in (shipped, outlined))
    assert found["segm"]["AP"] == pytest.approx(wanted["segm"]["AP"], abs=0.001)
    assert found["scored"] == wanted["scored"]
    scores = json.loads({entry.key: entry.value for entry in onnx.load(shipped).metadata_props}["scores"])
    assert scores["export"]["mask_AP"] == found["segm"]["AP"] > 0.1
    assert scores["export, run alone"]["mask_AP"] == pytest.approx(found["segm"]["AP"], abs=0.02)

    image = np.tile(curved_scenes()[3].image, (3, 2, 1))
    found, wanted = (segtrain.Predictor(one, **EXACT, tile_size=160, flip=True)(image) for one in (shipped, outlined))
    np.testing.assert_allclose(np.sort(found.scores), np.sort(wanted.scores), atol=1e-3)
    assert mask_ious(found.full_masks(image.shape[:2]), wanted.full_masks(image.shape[:2])).max(1).min() > 0.98
    call(predict, checkpoint=shipped, input=curved / "val/images", run__dir=tmp_path / "found", device="cpu")
    assert len(contents(tmp_path / "found/overlays")) == 6


def test_int8_is_small_and_scores_nearly_as_well(outlined, shipped, traced_once, tmp_path, command_line, capsys):
    command_line("export", f"checkpoint={outlined}", "format=onnx", "export.int8=true", f"run.dir={tmp_path}")
    printed = capsys.readouterr().out
    wanted, found = (float(re.search(rf"  {name} +([\d.]+)", printed)[1]) for name in ("checkpoint", "export"))
    assert found == pytest.approx(wanted, abs=0.06) and wanted > 0.1
    assert "images of the train split that the run recorded" in printed
    assert (tmp_path / "model.onnx").stat().st_size < 0.3 * shipped.stat().st_size


def test_a_threshold_and_a_limit_that_are_given_go_into_the_model(outlined, traced_once, tmp_path, monkeypatch):
    image = curved_scenes()[3].image
    scores = segtrain.Predictor(outlined, **EXACT, score_threshold=0.05)(image).scores
    gap = int(np.argmax(scores[:-1] - scores[1:]))
    settings = {"checkpoint": outlined, "run__dir": tmp_path, "predict__score_threshold": scores[gap : gap + 2].mean()}
    monkeypatch.chdir(call(export, **settings, format="onnx").parent)
    np.testing.assert_allclose(by_onnxruntime(image)["scores"], scores[: gap + 1], atol=0.01)
    settings |= {"predict__score_threshold": 0.05, "model__max_detections": 2}
    call(export, **settings)
    call(export, **settings, format="onnx")
    counts = [len(found["scores"]) for found in (by_the_loader(image, monkeypatch), by_onnxruntime(image))]
    assert counts == [2, 2] and len(segtrain.Predictor("model.onnx")(image)) == 2 < len(scores)


def test_without_its_data_a_model_is_exported_unscored_but_not_in_int8(learned, tmp_path, caplog):
    saved, path = Checkpoint.load(learned), tmp_path / "far.pt"
    replace(saved, config=saved.config | {"data.root": str(tmp_path / "gone")}).save(path)
    assert torch.load(call(export, checkpoint=path, run__dir=tmp_path / "out"), weights_only=True)["scores"] is None
    assert "not scored" in caplog.text
    with pytest.raises(segtrain.SegtrainError, match=r"Give them with data\.root"):
        call(export, checkpoint=path, format="onnx", export__int8=True, run__dir=tmp_path / "out")
    with pytest.raises(segtrain.SegtrainError, match="Add format=onnx"):
        call(export, checkpoint=path, export__int8=True)


def test_onnx_files_that_cannot_be_used_are_named(shipped, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(shipped.read_bytes()[:100_000])
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "other", [], [])), tmp_path / "other.ONNX")
    for name, cause in (("cut.onnx", "cut short"), ("other.ONNX", "Export the run again"), ("none.onnx", "no such")):
        with pytest.raises(segtrain.SegtrainError, match=rf"{name}: .*{cause}"):
            segtrain.Predictor(tmp_path / name)
    with pytest.raises(segtrain.SegtrainError, match="only evaluate, predict and Predictor"):
        segtrain.load_model(shipped)
    with pytest.raises(segtrain.SegtrainError, match=r"Leave model\.engine and predict\.amp out"):
        segtrain.Predictor(shipped, amp=True)


def test_sigterm_while_tracing_ends_in_one_line_and_no_file(learned, tmp_path, command_line, capsys, monkeypatch):
    monkeypatch.setattr("segtrain.model.frozen.FrozenConv.forward", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command_line("export", f"checkpoint={learned}", "format=onnx", f"run.dir={tmp_path}")
    assert capsys.readouterr().err == "Interrupted.\n"
    assert not contents(tmp_path)
