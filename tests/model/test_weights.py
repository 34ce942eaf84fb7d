import pickle
import socket
import time
from dataclasses import replace

import pytest
import torch
from scenes import NAMES, opened, train_tiny
from torchvision.models.detection import maskrcnn_resnet50_fpn

import segtrain
from segtrain import SegtrainError
from segtrain.checkpoint import Checkpoint
from segtrain.commands.start import first_weights, following
from segtrain.config.options import configure
from segtrain.model import downloads, outline, predictors, weights
from segtrain.model.build import new_model
from segtrain.model.parity import random_model
from segtrain.model.spec import ModelSpec

NAME = "maskrcnn_resnet50_fpn"


def test_cached_coco_weights_are_taken_with_the_rows_of_the_classes_that_they_know(tmp_path, labelled, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    state = random_model(ModelSpec(["x"] * 90)).state_dict()
    for key in ("weight", "bias"):  # The published file has the names of an older torchvision.
        state[f"rpn.head.conv.{key}"] = state.pop(f"rpn.head.conv.0.0.{key}")
        state[f"roi_heads.mask_head.mask_fcn1.{key}"] = state.pop(f"roi_heads.mask_head.0.0.{key}")
        state[f"backbone.fpn.inner_blocks.0.{key}"] = state.pop(f"backbone.fpn.inner_blocks.0.0.{key}")
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, tmp_path / "hub/checkpoints/maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth")
    settings = {
        "model.weights": "auto",
        "train.max_steps": 1,
        "train.lr": 1e-9,
        "data.classes": ["Dog", "nut", "PERSON"],
    }
    saved = Checkpoint.load(train_tiny(labelled, tmp_path / "run", **settings))
    assert (saved.config["model.weights"], saved.spec.norm_eps) == ("coco", 0)
    assert torch.allclose(saved.model["rpn.head.conv.0.0.weight"], state["rpn.head.conv.weight"], atol=1e-6)
    assert "weights: Dog, PERSON. New classes: nut. Left behind: bicycle, car" in (
        tmp_path / "run/train.log"
    ).read_text(encoding="utf-8")
    in_use = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]  # COCO's ids
    for layer in ("box_predictor.cls_score", "box_predictor.bbox_pred", "mask_predictor.mask_fcn_logits"):
        found, old = (one[f"roi_heads.{layer}.weight"] for one in (saved.model, state))
        old = old.unflatten(0, (91, -1))
        torch.testing.assert_close(found, torch.cat((old[0], old[18], old[in_use].mean(0), old[1])), atol=1e-6, rtol=0)


def test_only_auto_falls_back_and_never_to_random_weights(tmp_path, monkeypatch):
    downloads.imagenet_file()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.2)
        monkeypatch.setattr(downloads, "coco_places", lambda _name: (f"{url}/a-0.pth", tmp_path / "a-0.pth"))
        assert downloads.settle_choice("auto", NAME) == "imagenet"
        with pytest.raises(SegtrainError, match="segtrain download"):
            downloads.settle_choice("coco", NAME)
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        with pytest.raises(SegtrainError, match="ImageNet"):
            downloads.settle_choice("auto", NAME)


def test_adding_a_class_costs_the_old_ones_nothing(learned, curved, tmp_path):
    """The start lacks the first class, and spells the others in capitals. Nothing but the optimiser is set."""
    saved, path = Checkpoint.load(learned), tmp_path / "two.pt"
    two = ModelSpec([name.upper() for name in NAMES[1:]])
    fewer = {
        key: torch.cat([values.chunk(4)[label] for label in (0, 2, 3)])
        for key, values in saved.model.items()
        if key.startswith(predictors.LAYERS)
    }
    spec = replace(saved.spec, class_names=two.class_names, outline_head=False, suppress_duplicates=False)
    replace(saved, model=saved.model | fewer, outline={}, spec=spec).save(path)
    settings = {"device": "cpu", "predict.suppress_duplicates": False}
    before = segtrain.evaluate(path, settings=settings | {"run.dir": tmp_path / "before"})["segm"]["per_class"]
    settings |= {"model.weights": path, "run.dir": tmp_path / "run", "model.test_proposals": spec.test_proposals}
    after = segtrain.train(curved, max_steps=1, lr=1e-12, settings=settings).metrics["segm"]["per_class"]
    assert min(before.values()) > 0.3 and after[NAMES[0]] == 0
    assert [after[name] for name in NAMES[1:]] == pytest.approx(list(before.values()), abs=0.005)


def test_a_start_that_knows_the_objects_says_how_the_pictures_are_read(labelled, tmp_path):
    reading = {"data.channels": [2, 0], "data.intensity": [10, 200], "train.max_steps": 1}
    first = train_tiny(labelled, tmp_path / "first", **reading)
    second = train_tiny(labelled, tmp_path / "second", **{"model.weights": first, "train.max_steps": 1})
    assert Checkpoint.load(second).spec.preprocess == Checkpoint.load(first).spec.preprocess
    (first / "model.pt").touch()  # an export, beside the run's own checkpoints
    start, data = first_weights(str(first), NAME)[0], opened(labelled)
    assert start.source.endswith("best.pt")
    options = following(start, configure({"data.intensity": "auto"}), data).data
    assert (options.channels, options.intensity) == ([2, 0], "auto")
    assert following(start, configure({}), opened(labelled, classes=["x", "y", "z"])).data.channels is None


def test_the_model_follows_the_first_weights_unless_another_is_typed(labelled):
    start, data = weights.Start("v2.pt", heads=ModelSpec(NAMES, f"{NAME}_v2")), opened(labelled)
    assert following(start, configure({}), data).model.name == f"{NAME}_v2"
    with pytest.raises(SegtrainError, match=r"v2\.pt: is a \w+_v2, and not a"):
        following(start, configure({"model.name": NAME}), data)


def test_the_outline_heads_rows_follow_their_classes():
    old = ModelSpec(["a", "b", "c"], outline_head=True, pixel_labels=(1, 3))
    new = ModelSpec(["c", "d", "b"], outline_head=True, pixel_labels=(1, 2))
    heads = [outline.OutlineHead(3, 2).state_dict(prefix="outline.") for _ in range(2)]
    heads[0] = {key: torch.randn_like(values) for key, values in heads[0].items()}
    fitted = predictors.for_classes(heads[0], old, heads[1], new, new.class_names)
    maps, semantic = "outline.to_classes.weight", "outline.to_semantic.1.bias"
    assert torch.equal(fitted[maps], torch.cat((heads[0][maps][4:], heads[1][maps][4:])))
    assert fitted[semantic].tolist() == [heads[0][semantic][2], 0, heads[0][semantic][1]]


def test_a_plain_state_dict_goes_both_ways(learned, tmp_path, untrained):
    stock = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=4)
    stock.load_state_dict(torch.load(learned / "checkpoints/last.pt", weights_only=True)["model"])
    torch.save(stock.state_dict(), tmp_path / "plain.pth")
    (start, _), model = first_weights(str(tmp_path / "plain.pth"), NAME), new_model(untrained[1])
    weights.load_start(model, start.named_for(NAMES), ModelSpec(NAMES), NAMES)
    assert all(torch.equal(value, stock.state_dict()[key]) for key, value in model.state_dict().items())
    assert start.named_for(["x"]).heads.class_names == []
    with pytest.raises(SegtrainError, match=r"plain\.pth.*does not fit"):
        weights.load_start(new_model(ModelSpec(NAMES, f"{NAME}_v2")), start, ModelSpec(NAMES), NAMES)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: None, "no such file"),
        (
            lambda path: (torch.save({"a": torch.zeros(999)}, path), path.write_bytes(path.read_bytes()[:2000])),
            "cut short",
        ),
        (lambda path: path.write_bytes(pickle.dumps(time.time, 2)), "more than tensors"),
        (lambda path: torch.save({"a": torch.zeros(1)}, path), "not a segtrain checkpoint"),
        (lambda path: torch.save({"format_version": 3}, path), "Upgrade segtrain"),
    ],
)
def test_bad_checkpoints_get_a_clear_message(tmp_path, make, complaint):
    make(tmp_path / "bad.pt")
    with pytest.raises(SegtrainError, match=f"bad.pt.*{complaint}"):
        segtrain.load_model(tmp_path / "bad.pt")
