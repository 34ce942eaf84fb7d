"""The fast engine's inference against stock torchvision's."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import curved_scenes, mask_ious
from torch.utils.flop_counter import FlopCounterMode

from segtrain.batch import Batch, Sample
from segtrain.checkpoint import Checkpoint
from segtrain.model import parity
from segtrain.model.build import network_for, restored_model
from segtrain.model.fast_network import FastNetwork, expected_iou
from segtrain.model.frozen import Freezer
from segtrain.model.parity import random_sample
from segtrain.model.pooling import ExportedPyramid, Pyramid
from segtrain.model.spec import BY_AREA, V2, Limits
from segtrain.pictures.preprocess import Preprocess

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
PLAIN = Freezer(torch.float32, fused=False)


def assert_stocks(networks, stock, spec):
    samples = [random_sample((96, 130), 5, 3, 0), random_sample((150, 70), 2, 3, 1, largest=1.0)]
    stock.transform.preprocess = Preprocess()
    stock.transform.postprocess = lambda found, *_: found
    with torch.no_grad(), parity.without_tf32():
        wanted = stock([torch.from_numpy(one.image).permute(2, 0, 1).to(networks[0].device) / 255 for one in samples])
        for network in networks:
            for (found, _, _), other in zip(network.detect(Batch.of(samples), spec.limits()), wanted, strict=True):
                assert len(found) == spec.max_detections
                # Rounding may swap two near-equal scores.
                found = found[np.abs(found.boxes - other["boxes"].cpu().numpy()[:, None]).sum(2).argmin(1)]
                assert found.labels.tolist() == other["labels"].tolist()
                np.testing.assert_allclose(found.boxes, other["boxes"].cpu(), atol=0.01)
                np.testing.assert_allclose(found.scores, other["scores"].cpu(), atol=1e-4)
                np.testing.assert_allclose(found.grids, other["masks"][:, 0].cpu(), atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_every_path_gives_stocks_detections(untrained, device, monkeypatch):
    monkeypatch.setattr("segtrain.model.fast_network.BINS_AT_ONCE_ON_CPU", 1000)  # so that the heads run in parts
    stock, spec = copy.deepcopy(untrained[0]).to(device).eval(), untrained[1]
    networks = [network_for(name, stock, spec, torch.float32) for name in ("fast", "torchvision")]
    assert_stocks([*networks, FastNetwork(stock, spec, PLAIN, like_gpu=True)], stock, spec)


def test_v2_gives_stocks_detections(untrained):
    spec = replace(untrained[1], name=V2)
    stock = parity.random_model(spec).eval()
    for layer in stock.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(1, 3)
    assert_stocks([network_for("fast", stock, spec, torch.float32)], stock, spec)


def test_both_poolers_agree():
    random = torch.Generator().manual_seed(0)
    levels = [torch.randn(1, 4, 640 // stride, 512 // stride, generator=random) for stride in (4, 8, 16, 32, 64)]
    boxes = (512 * torch.rand(200, 2, 2, generator=random)).sort(1).values.flatten(1)
    boxes[0], image = torch.tensor([-90, -20, 530, 760]), torch.zeros(200, dtype=torch.int64)
    torch.testing.assert_close(
        *(kind(levels).pool(boxes, image, 7) for kind in (Pyramid, ExportedPyramid)), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def network(learned):
    saved = Checkpoint.load(learned)
    return FastNetwork(restored_model(saved.spec, saved.weights), saved.spec, PLAIN)


def work_and_output(network, limits):
    with FlopCounterMode(display=False) as counter:
        ((found, _, _),) = network.detect(Batch.of([Sample.unlabelled(curved_scenes()[3].image)]), limits)
    return counter.get_total_flops(), found[found.scores > 0.3]


def test_the_work_follows_the_picture_and_not_the_limits(network):
    slow_work, wanted = work_and_output(network, Limits(1000, 100))
    work, found = work_and_output(network, Limits(1000, 100, min_objectness=0.05))
    assert len(wanted) >= 5
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=2)
    assert work < 0.6 * slow_work
    assert work_and_output(network, Limits(60_000, 24_000, min_objectness=0.05))[0] == work


def test_no_limit_comes_from_the_training_set_where_more_objects_are_allowed(network):
    crowded = replace(network.spec, max_detections=24_000, test_proposals=72_000)
    assert crowded.limits(BY_AREA) == network.spec.limits(BY_AREA) == Limits(BY_AREA, BY_AREA)


def test_expected_iou_is_that_of_masks_drawn_by_their_probabilities():
    random = np.random.default_rng(0)
    probabilities = random.beta(0.4, 0.6, (60, 60))
    drawn = random.random((200, 60, 60)) < probabilities
    wanted = [mask_ious([probabilities > 0.5], drawn).mean(), 0]
    assert expected_iou(torch.from_numpy(np.stack((probabilities, 0 * probabilities)))).tolist() == pytest.approx(
        wanted, abs=0.005
    )
