import pickle
import socket
import time

import pytest
import torch
from scenes import NAMES, train_tiny
from torchvision.models.detection import maskrcnn_resnet50_fpn

import segtrain
from segtrain import SegtrainError
from segtrain.checkpoint import Checkpoint
from segtrain.commands.train import first_weights
from segtrain.model import weights
from segtrain.model.build import new_model
from segtrain.model.spec import ModelSpec

NAME = "maskrcnn_resnet50_fpn"


def test_cached_coco_weights_are_taken_with_new_predictors(tmp_path, labelled, pretrained, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    state = new_model(ModelSpec(["x"] * 90)).state_dict() | {
        k: v for k, v in pretrained[0].state_dict().items() if "body" in k
    }
    for key in ("weight", "bias"):  # The published file has the names of an older torchvision.
        state[f"rpn.head.conv.{key}"] = state.pop(f"rpn.head.conv.0.0.{key}")
        state[f"roi_heads.mask_head.mask_fcn1.{key}"] = state.pop(f"roi_heads.mask_head.0.0.{key}")
        state[f"backbone.fpn.inner_blocks.0.{key}"] = state.pop(f"backbone.fpn.inner_blocks.0.0.{key}")
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, tmp_path / "hub/checkpoints/maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth")
    saved = Checkpoint.load(
        train_tiny(labelled, tmp_path / "run", **{"model.weights": "auto", "train.max_steps": 1, "train.lr": 1e-9})
    )
    assert (saved.config["model.weights"], saved.spec.norm_eps) == ("coco", 0)
    assert torch.allclose(saved.model["rpn.head.conv.0.0.weight"], state["rpn.head.conv.weight"], atol=1e-6)
    assert len(saved.model["roi_heads.box_predictor.cls_score.bias"]) == 4


def test_only_auto_falls_back_and_never_to_random_weights(tmp_path, monkeypatch):
    weights.imagenet_file()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(weights, "ANSWER_SECONDS", 0.2)
        monkeypatch.setattr(weights, "coco_places", lambda _name: (f"{url}/a-0.pth", tmp_path / "a-0.pth"))
        assert weights.settle_choice("auto", NAME) == "imagenet"
        with pytest.raises(SegtrainError, match="segtrain download"):
            weights.settle_choice("coco", NAME)
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        with pytest.raises(SegtrainError, match="ImageNet"):
            weights.settle_choice("auto", NAME)


@pytest.mark.parametrize(("names", "kept"), [(NAMES, True), (["x", "y", "z"], False), (["x"], False)])
def test_a_checkpoint_starts_a_run_on_any_classes(learned, names, kept):
    (start, _), model = first_weights(str(learned / "checkpoints/best.pt"), NAME), new_model(ModelSpec(names))
    weights.load_start(model, start, ModelSpec(names))
    for key, same in (("roi_heads.box_head.fc7.weight", True), ("roi_heads.box_predictor.cls_score.weight", kept)):
        assert torch.equal(model.state_dict()[key], start.weights[key]) == same


def test_a_plain_state_dict_goes_both_ways(learned, tmp_path, pretrained):
    stock = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=4)
    stock.load_state_dict(torch.load(learned / "checkpoints/last.pt", weights_only=True)["model"])
    torch.save(stock.state_dict(), tmp_path / "plain.pth")
    (start, _), model = first_weights(str(tmp_path / "plain.pth"), NAME), new_model(pretrained[1])
    weights.load_start(model, start, ModelSpec(NAMES))
    assert all(torch.equal(value, stock.state_dict()[key]) for key, value in model.state_dict().items())
    with pytest.raises(SegtrainError, match=r"plain\.pth.*does not fit"):
        weights.load_start(new_model(ModelSpec(NAMES, f"{NAME}_v2")), start, ModelSpec(NAMES))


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
