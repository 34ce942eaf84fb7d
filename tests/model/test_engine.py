"""The fast engine against stock torchvision."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou, nms

from segtrain.batch import Batch
from segtrain.model import parity, rpn
from segtrain.model.fast import FastEngine
from segtrain.model.fast_network import FastNetwork
from segtrain.model.frozen import Freezer
from segtrain.model.matching import choose, match_anchors
from segtrain.model.nms import survivors
from segtrain.model.parity import random_model, random_sample
from segtrain.model.spec import V2
from segtrain.model.stock import StockEngine
from segtrain.runtime.devices import autocast
from segtrain.structures import Instances, Mask

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def with_crowd(sample):
    region = Mask(0, 0, np.ones((sample.grid[0], sample.grid[1] // 2), np.uint8))
    truth = sample.truth
    return replace(sample, truth=Instances.from_masks([*truth.masks, region], [*truth.labels, 0], [*truth.crowd, True]))


BATCHES = {
    "mixed sizes": lambda: [random_sample((96, 130), 5, 3, 0), random_sample((150, 70), 2, 3, 1, largest=1.0)],
    "one empty": lambda: [random_sample((64, 64), 3, 3, 0), random_sample((64, 80), 0, 3, 1)],
    "all empty": lambda: [random_sample((64, 64), 0, 3, 0)],
    "300 objects": lambda: [random_sample((128, 128), 300, 3, 0, largest=0.1), random_sample((64, 64), 1, 3, 1)],
    "crowd": lambda: [with_crowd(random_sample((96, 96), 3, 3, 0)), random_sample((64, 64), 1, 3, 1)],
}


@pytest.fixture(scope="module")
def untrained_v2(untrained):
    """Its proposals are too few to fill the box head's slots."""
    spec = replace(untrained[1], name=V2, proposals=15)
    return random_model(spec), spec


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("made", ["untrained", "untrained_v2"])
@pytest.mark.parametrize(("case", "like_gpu"), [*((case, False) for case in BATCHES), ("mixed sizes", True)])
def test_proposals_losses_and_every_gradient_are_stocks(request, made, case, like_gpu, device, monkeypatch):
    monkeypatch.setattr("segtrain.model.matching.PAIRS_AT_ONCE", 2**14)  # so that 300 objects take several chunks
    # On maps this small, one ReLU that rounding tips over moves the gradients of all earlier layers by 3e-4 or more.
    for relu in ("torch.nn.functional.relu", "torch.Tensor.relu", "torch.Tensor.relu_"):
        monkeypatch.setattr(relu, lambda values, inplace=False: softplus(values, beta=10))
    model, spec = request.getfixturevalue(made)
    batch = Batch.of(BATCHES[case]()).to(device)
    with parity.without_tf32():
        ours, stock = parity.both_steps(
            copy.deepcopy(model).to(device), spec, batch, like_gpu=like_gpu or device == "cuda"
        )
    assert ours.losses == pytest.approx(stock.losses, rel=1e-4, abs=1e-6)
    for own, wanted in zip(ours.proposals, stock.proposals, strict=True):
        assert len(own) == len(wanted) and (box_iou(own, wanted).amax(0) > 0.99).float().mean() > 0.9
    assert ours.gradients.keys() == stock.gradients.keys()
    for name, wanted in stock.gradients.items():
        assert (ours.gradients[name] - wanted).norm() <= 1e-3 * wanted.norm() + 1e-7, name
    errors = [(ours.gradients[name] - one).norm() / one.norm() for name, one in stock.gradients.items() if one.any()]
    assert torch.stack(errors).median() < (1e-4 if spec.name == V2 else 1e-5)  # It is about a tenth of that.


def test_live_batch_norm_is_stocks_too(untrained):
    spec = replace(untrained[1], frozen_norm=False, trainable_layers=5)
    ours, stock = parity.both_steps(random_model(spec), spec, Batch.of(BATCHES["mixed sizes"]()))
    assert ours.losses == pytest.approx(stock.losses, rel=1e-3)
    assert ours.gradient_error(stock) < 0.02


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threshold", [0.3, 0.7])
def test_batched_nms_is_greedy_nms_even_on_long_chains(threshold, device, monkeypatch):
    monkeypatch.setattr("segtrain.model.nms.TILE_PAIRS_AT_ONCE", 50)
    random = torch.Generator().manual_seed(0)
    corners = torch.rand(6, 700, 2, generator=random) * torch.tensor([0, 3, 20, 60, 200, 900])[:, None, None]
    sides = 15 * torch.randn(6, 700, 2, generator=random).mul(0.4).exp()
    corners[0], sides[0] = torch.arange(700)[:, None] * torch.tensor([2.0, 0]), 15  # each suppresses those just after
    listed, real = torch.cat((corners, corners + sides), -1), torch.rand(6, 700, generator=random) < 0.9
    real[0], real[1, 3:], listed[1, 5] = True, False, torch.nan
    for kept, own, usable in zip(survivors(listed.to(device), real.to(device), threshold, batched=True), listed, real):
        index = usable.nonzero()[:, 0]
        assert kept.nonzero()[:, 0].tolist() == index[nms(own[index], -index.float(), threshold)].tolist()
    assert not survivors(listed.to(device), (real & False).to(device), threshold, batched=True).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
def test_anchors_are_matched_as_by_stocks_matcher_with_every_tie(untrained, seed, device, monkeypatch):
    monkeypatch.setattr("segtrain.model.matching.PAIRS_AT_ONCE", 2**15)
    cells = rpn.Settings.of(untrained[0].rpn, device).cell_anchors
    anchors = rpn.anchors(cells, ((40, 56), (20, 28), (10, 14), (5, 7), (3, 4)))
    random, counts = torch.Generator().manual_seed(seed), (150, 3, 0)
    corners = torch.randint(0, 150, (3, 150, 2), generator=random)
    sides = 2 ** torch.randint(0, 8, (3, 150, 2), generator=random)  # specks, lines, and many of one size
    truth = torch.cat((corners, corners + sides), -1) * (torch.arange(150) < torch.tensor(counts)[:, None])[..., None]
    truth = truth.float().to(device)
    best, which, closest = match_anchors(anchors, truth)
    assert not best[2].any() and not closest[2].any()
    for i in (0, 1):
        ious = box_iou(truth[i, : counts[i]], anchors).cpu()
        assert torch.equal(best[i].cpu(), ious.amax(0)) and torch.equal(which[i].cpu(), ious.argmax(0))
        assert torch.equal(closest[i].cpu(), Matcher(2, 2, allow_low_quality_matches=True)(ious) >= 0)


def test_samples_are_random_and_never_padding_or_crowd(untrained):
    region, batch = untrained[0].rpn, Batch.of(BATCHES["crowd"]())
    anchors = rpn.anchors(rpn.Settings.of(region, "cpu").cell_anchors, ((24, 24), (12, 12), (6, 6), (3, 3), (2, 2)))
    first, second = (
        choose(anchors[None], None, batch, region.proposal_matcher, region.fg_bg_sampler, True) for _ in "12"
    )
    assert not torch.equal(first.index, second.index)
    assert first.used.all()
    assert (batch.labels.gather(1, first.truth)[first.positive] > 0).all()
    negatives = anchors[first.index[0][~first.positive[0]]].clamp(0, 96)
    assert ((negatives[:, 0] + negatives[:, 2]) / 2 >= 44).all()
    assert (box_iou(anchors[first.index[0][~first.positive[0]]], batch.boxes[0]) < 0.3).all()


class Watch(TorchDispatchMode):
    """Counts operators, and those that a GPU would have to stop and wait for."""

    READS = (
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "unique",
        "nms",
        "equal",
        "repeat_interleave",
        "is_nonzero",
    )

    def __init__(self):
        super().__init__()
        self.calls, self.reads, self.box_types = Counter(), 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.calls[name] += 1
        by_mask = name.startswith("index") and any(
            getattr(a, "dtype", None) == torch.bool for a in tree_leaves(args[1:2])
        )
        self.reads += name.startswith(self.READS) or by_mask
        if name in ("minimum", "maximum", "exp", "log"):
            self.box_types.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


def as_v2(untrained):
    return with_every_addition(untrained, name=V2)


def with_every_addition(untrained, **changes):
    """The model and its spec, with all that stock lacks."""
    spec = replace(untrained[1], outline_head=True, pixel_labels=(2,), balanced_rois=True, quality_scores=True)
    spec = replace(spec, mask_pool=7, mask_margin=0.05, **changes)
    return random_model(spec), spec


def watched_step(engine, images, dtype=torch.float32):
    batch = Batch.of([with_crowd(random_sample((64, 64), 2, 3, 0))] * images, maps=engine.spec.wanted_maps)
    engine.zero_grad()
    with Watch() as watch:
        with autocast(engine.device, dtype):
            losses = engine(batch)
        sum(losses.values()).backward()
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    assert all(weight.grad is not None for weight in engine.parameters() if weight.requires_grad)
    return watch


def test_a_gpus_path_reads_little_and_does_not_grow_with_the_batch(untrained):
    engine = FastEngine(copy.deepcopy(untrained[0]), replace(untrained[1], mask_rois=1), like_gpu=True).train()
    watched_step(engine, 1)  # fills the caches
    two, eight = watched_step(engine, 2), watched_step(engine, 8)
    assert 0 < eight.reads <= 6
    assert eight.calls == two.calls

    fuller = FastEngine(*with_every_addition(untrained, mask_rois=1), like_gpu=True).train()
    watched_step(fuller, 1)
    fuller_two, fuller_eight = watched_step(fuller, 2), watched_step(fuller, 8)
    assert fuller_eight.reads == eight.reads
    assert fuller_eight.calls == fuller_two.calls
    assert watched_step(fuller, 1, torch.bfloat16).box_types - {torch.int64} == {torch.float32}


@pytest.mark.parametrize("kind", [FastEngine, StockEngine])
def test_boxes_stay_float32_under_amp(untrained, kind):
    engine = kind(copy.deepcopy(untrained[0]), untrained[1]).train()
    assert watched_step(engine, 1, torch.bfloat16).box_types - {torch.int64} == {torch.float32}


class Elsewhere(TorchDispatchMode):
    """Runs on meta tensors, answering host reads itself, and fails if an operator mixes devices."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 3
        devices = {one.device.type for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor) and one.ndim}
        assert len(devices) <= 1, func
        if name == "nonzero":
            return args[0].new_empty(5, args[0].ndim, dtype=torch.int64)
        if name == "nms":
            return args[0].new_empty(3, dtype=torch.int64)
        if name == "_to_copy" and args[0].is_meta and str((kwargs or {}).get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("made", [copy.deepcopy, with_every_addition, as_v2])
def test_no_tensor_is_made_on_the_wrong_device(untrained, made):
    model, spec = made(untrained)
    engine = FastEngine(model.to("meta"), spec)
    batch = Batch.of(BATCHES["crowd"](), maps=spec.wanted_maps).to("meta")
    with Elsewhere():
        losses = engine.train()(batch)
        sum(losses.values()).backward()
        network = FastNetwork(model, spec, Freezer.on(engine.device, torch.float32))
        assert all(values.is_meta for values in network(batch.images, batch.sizes, spec.limits()))
    assert all(weight.grad.is_meta for weight in engine.parameters() if weight.requires_grad)


@pytest.mark.parametrize("made", [copy.deepcopy, with_every_addition])
def test_a_diverged_model_gives_a_bad_loss_and_no_crash(untrained, made):
    model, spec = made(untrained)
    torch.nn.init.constant_(model.rpn.head.bbox_pred.weight, torch.nan)
    losses = FastEngine(model, spec).train()(Batch.of(BATCHES["one empty"](), maps=spec.wanted_maps))
    assert not sum(losses.values()).isfinite()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("made", [with_every_addition, as_v2])
def test_the_additions_give_every_weight_a_finite_gradient(untrained, made, device):
    model, spec = made(untrained)
    engine = FastEngine(model.to(device), spec).train()
    for case, samples in BATCHES.items():
        engine.zero_grad()
        sum(engine(Batch.of(samples(), maps=spec.wanted_maps).to(device)).values()).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad), case


def test_balanced_rois_give_a_rare_class_more_than_its_count(untrained):
    heads, sample = untrained[0].roi_heads, random_sample((256, 256), 40, 1, 0, largest=0.1)
    sample.truth.labels[0] = 2
    batch = Batch.of([sample] * 200)
    torch.manual_seed(0)
    shares = []
    for balanced in (False, True):
        chosen = choose(batch.boxes, None, batch, heads.proposal_matcher, heads.fg_bg_sampler, True, balanced)
        shares.append(float((batch.labels.gather(1, chosen.truth)[:, 0] == 2).float().mean()))
    assert shares == pytest.approx([1 / 40, 1 / (1 + 39**0.5)], abs=0.04)
