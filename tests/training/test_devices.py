"""Whole runs on each device. They need no download, so that a GPU machine without a network can make them."""

import pytest
import torch
from scenes import train_tiny

from segtrain.checkpoint import Checkpoint
from segtrain.config.options import AUTO
from segtrain.model.spec import V2

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def backbone(untrained, tmp_path_factory):
    """A ResNet's file, so that BatchNorm is frozen as it is for published weights."""
    path = tmp_path_factory.mktemp("backbone") / "resnet.pth"
    torch.save(untrained[0].backbone.body.state_dict(), path)
    yield path
    path.unlink()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{"model.name": V2, "train.workers": 2}, {"model.engine": "torchvision"}], ids=str)
def test_a_run_trains_validates_and_saves_for_any_device(labelled, backbone, tmp_path, device, settings):
    settings = settings | {"device": device, "model.weights": backbone, "train.max_steps": 2}
    saved = torch.load(train_tiny(labelled, tmp_path, **settings) / "checkpoints/best.pt", weights_only=True)
    assert saved["progress"]["skipped"] == 0 and saved["progress"]["scores"][0]["loss"] > 0
    assert all(values.is_cpu and values.isfinite().all() for values in saved["model"].values())


@pytest.mark.cuda
@pytest.mark.parametrize("amp", [AUTO, "fp16"])
def test_it_learns_on_a_gpu(labelled, backbone, tmp_path, amp):
    settings = {"device": "cuda", "model.weights": backbone, "train.amp": amp, "model.trainable_layers": 5}
    settings |= {"data.val_root": labelled, "data.image_size": 128, "train.max_steps": 200, "train.validations": 1}
    settings |= {"model.box_rois": 64, "model.proposals": 300, "model.test_proposals": AUTO, "model.mask_rois": 8}
    assert Checkpoint.load(train_tiny(labelled, tmp_path, **settings)).mask_ap >= 0.7
