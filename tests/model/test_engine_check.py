"""The check at the start of a run passes a sound engine, and names each fault that is planted in one."""

from dataclasses import replace

import pytest
import torch

from segtrain import SegtrainError
from segtrain.model.engine_check import check_engine
from segtrain.model.spec import V2, ModelSpec

SPEC = ModelSpec(
    ["a", "b", "c"], mask_pool=7, mask_margin=0.05, outline_head=True, pixel_labels=(3,), trainable_layers=0
)
FULL = torch.float32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("changes", [{"name": V2}, {"frozen_norm": False, "trainable_layers": 5}], ids=["v2", "random"])
def test_a_sound_engine_passes(changes, device):
    check_engine(replace(SPEC, **changes), torch.device(device), torch.bfloat16, torch.bfloat16, like_gpu=True)


def fail(*_):
    raise IndexError("planted")


@pytest.mark.parametrize(
    ("name", "faulty", "message"),
    [
        ("nms._by_fixed_point", lambda boxes, real, threshold: real, "in the proposals"),
        ("nms._by_fixed_point", lambda boxes, real, threshold: real & False, "in the proposals.*the detections"),
        ("nms.within_groups", lambda boxes, scores, *_: scores.argsort(descending=True), "in the detections"),
        ("fast_network.F.pixel_shuffle", lambda grids, side: torch.pixel_shuffle(grids, side).mT, "in the detections"),
        ("fast_network.FastNetwork.detect", fail, "fails with IndexError"),
        ("boxes.encode", lambda truth, reference, weights: truth - reference, "loss_box_reg"),
    ],
)
def test_a_fault_is_named(name, faulty, message, monkeypatch):
    monkeypatch.setattr(f"segtrain.model.{name}", faulty)
    with pytest.raises(SegtrainError, match=rf"{message}.*model\.engine=torchvision"):
        check_engine(SPEC, torch.device("cpu"), FULL, FULL, like_gpu=True)
