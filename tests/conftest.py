import logging
import os
import shutil

import huggingface_hub.constants
import pytest
import torch
from scenes import NAMES, scenes, train_tiny, write

from segtrain.model import weights
from segtrain.model.build import new_model
from segtrain.model.spec import ModelSpec


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_scan_cache(tmp_path_factory):
    """Scans are cached apart from the user's; weights are not."""
    os.environ |= {"HF_HOME": huggingface_hub.constants.HF_HOME, "TORCH_HOME": os.path.dirname(torch.hub.get_dir())}
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_checkpoints_left(request):
    """They are hundreds of megabytes each, and pytest would keep three sessions of them."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    logging.getLogger("segtrain").handlers.clear()


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """Six scenes with class masks."""
    root = write(tmp_path_factory.mktemp("labelled"), scenes(), values=lambda scene: scene.classes)
    (root / "classes.txt").write_text("\n".join(NAMES), encoding="utf-8")
    return root


@pytest.fixture(scope="session")
def learned(labelled, tmp_path_factory):
    """A run that has overfitted `labelled`, at a fixed scale."""
    settings = {"data.val_root": labelled, "data.image_size": None, "data.scale": 1.0, "augment.crop": 96}
    settings |= {"model.box_rois": 48, "model.proposals": 200, "model.test_proposals": 100, "model.mask_rois": 3}
    settings |= {"train.max_steps": 160, "train.log_every_steps": 10, "train.validations": 2, "train.val_time_share": 1}
    folder = train_tiny(labelled, tmp_path_factory.mktemp("learned"), **settings)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def pretrained():
    """An untrained detector on the ImageNet backbone, and its spec. Copy it before changing it."""
    spec = ModelSpec(
        NAMES, anchor_sizes=(8, 16, 32, 64, 128), proposals=200, test_proposals=60, box_rois=24, max_detections=12
    )
    torch.manual_seed(0)
    model = new_model(spec)
    weights.load_start(model, weights.published("imagenet", spec.name), NAMES)
    return model, spec
