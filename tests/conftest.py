import logging
import os
import shutil
import signal
import sys
import threading
from dataclasses import replace

import pytest
import torch
from scenes import NAMES, curved_scenes, scenes, train_tiny, write_classes

from segtrain.checkpoint import Checkpoint
from segtrain.cli import app, process
from segtrain.model.parity import random_model
from segtrain.model.spec import ModelSpec


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_scan_cache(tmp_path_factory):
    """Scans are cached apart from the user's; weights are not."""
    usual = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    for name, folder in (("HF_HOME", "huggingface"), ("TORCH_HOME", "torch")):
        os.environ.setdefault(name, os.path.join(usual, folder))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def as_fast_as_the_command_line():
    process.tune_for_models()


@pytest.fixture(autouse=True)
def no_checkpoints_left(request):
    """They are hundreds of megabytes each, and pytest would keep three sessions of them."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def command_line(monkeypatch):
    """Runs `segtrain WORD ...` in this process. What the command line changes of the process is put back."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for owner, name in ((sys, "unraisablehook"), (threading, "excepthook"), (logging, "raiseExceptions")):
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["segtrain", *map(str, words)])
        app.main()

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """Six scenes with class masks."""
    return write_classes(tmp_path_factory.mktemp("labelled"), scenes())


@pytest.fixture(scope="session")
def curved(tmp_path_factory):
    """Rings and crescents: `curved_scenes()` in val/, and others in train/."""
    root = tmp_path_factory.mktemp("curved")
    write_classes(root / "train", curved_scenes(seed=1, count=24))
    write_classes(root / "val", curved_scenes())
    return root


@pytest.fixture(scope="session")
def learned(curved, tmp_path_factory):
    """A run that has learned `curved`, at a fixed scale."""
    settings = {"data.image_size": None, "data.scale": 1.0, "augment.crop": 96}
    settings |= {"model.box_rois": 48, "model.proposals": 200, "model.test_proposals": 100, "model.mask_rois": 3}
    settings |= {"train.max_steps": 160, "train.log_every_steps": 10, "train.validations": 2, "train.val_time_share": 1}
    folder = train_tiny(curved, tmp_path_factory.mktemp("learned"), **settings)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def learned_as_stock(learned, tmp_path_factory):
    """Its best.pt, less all that torchvision's own forward pass lacks."""
    saved, path = Checkpoint.load(learned), tmp_path_factory.mktemp("as_stock") / "stock.pt"
    replace(saved, spec=saved.spec.as_stock(), outline={}).save(path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def untrained():
    """A detector with random weights, and its spec. Copy it before changing it."""
    spec = ModelSpec(
        NAMES, anchor_sizes=(8, 16, 32, 64, 128), proposals=200, test_proposals=60, box_rois=24, max_detections=12
    )
    return random_model(spec), spec
