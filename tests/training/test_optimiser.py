"""Clipping, the weight average and accumulation."""

import copy
from contextlib import nullcontext
from functools import partialmethod

import pytest
import torch
from scenes import train_tiny
from torch import nn

from segtrain.checkpoint import Checkpoint
from segtrain.config.run_config import OptimiserConfig
from segtrain.model.fast import FastEngine
from segtrain.training.optimiser import ModelEma, Optimiser


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # The second scales the loss.
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_steps_are_those_of_torchs_own_clipping(name, dtype):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    plain = copy.deepcopy(model)
    config = OptimiserConfig(
        optimizer=name, lr=0.1, backbone_lr_factor=1, weight_decay=0.01, warmup_steps=0, clip_norm=2, average=0
    )
    ours = Optimiser(model, config, dtype)
    if name == "sgd":
        theirs = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    else:
        theirs = torch.optim.AdamW(plain.parameters(), 0.1, betas=(0.9, 0.99), weight_decay=0.01)
    clipped = []
    for step, size in enumerate([100, 0.01, 30, 0.1]):
        inputs = torch.randn(5, 4)
        ours.backward(size * model(inputs).square().mean())
        (size * plain(inputs).square().mean()).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 2)
        clipped.append(bool(norm > 2))
        theirs.step()
        theirs.zero_grad()
        torch.testing.assert_close(ours.step(step, 0), norm)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert clipped == [True, False, True, False]


@pytest.mark.parametrize(("decay", "wanted"), [(0.9, 0.9 * 1 + 0.1 * 5), (0, 5)])
def test_the_average_decays_and_takes_batch_norms_statistics_as_they_are(decay, wanted):
    model = nn.BatchNorm1d(1)
    ema = ModelEma(model, copy.deepcopy(model), decay)
    nn.init.constant_(model.weight, 5)
    model.running_mean.fill_(7)
    ema.update(step=1000)
    ema.refresh()
    assert (ema.averaged.weight.item(), ema.averaged.running_mean.item()) == pytest.approx((wanted, 7))
    assert model.weight.item() == 5


def before_each_step(monkeypatch, look):
    """Returns a list that gains `look(the trained weights)` whenever their gradients are about to be applied."""
    seen, step = [], Optimiser.step

    def watched(optimiser, *arguments):
        seen.append(look(optimiser.weights))
        return step(optimiser, *arguments)

    monkeypatch.setattr(Optimiser, "step", watched)
    return seen


def test_a_run_saves_the_average_as_its_model(labelled, tmp_path, monkeypatch):
    key = "roi_heads.mask_predictor.mask_fcn_logits.bias"  # the last of the weights
    seen = before_each_step(monkeypatch, lambda weights: weights[-1].detach().clone())
    run = train_tiny(labelled, tmp_path, **{"train.average": 0.2, "train.lr": 0.001})
    last, best = (torch.load(run / f"checkpoints/{name}.pt", weights_only=True) for name in ("last", "best"))
    average, *after_each_step = *seen, last["training"]["weights"][key]
    for decay, weight in zip([0, 1 / 10, 2 / 11, 0.2], after_each_step, strict=True):  # It starts lower.
        average = decay * average + (1 - decay) * weight
    assert (average - weight).abs().max() > 1e-5
    for saved in (last, best):
        torch.testing.assert_close(saved["model"][key], average, rtol=0, atol=1e-8)


def test_fp16_finds_its_loss_scale_on_the_first_step_and_a_later_overflow_is_routine(labelled, tmp_path, monkeypatch):
    """A CPU is very slow in fp16, so this computes in float32, and overflows past a scale that falls at step 3."""
    backward, scales = Optimiser.backward, []

    def overflowing(optimiser, loss):
        scales.append(optimiser.scaler.get_scale())
        backward(optimiser, loss)
        optimiser.weights[0].grad *= torch.inf if scales[-1] > (2**15 if len(scales) < 6 else 2**14) else 1

    monkeypatch.setattr(Optimiser, "backward", overflowing)
    monkeypatch.setattr("torch.autocast", lambda *_, **__: nullcontext())
    run = train_tiny(labelled, tmp_path, **{"train.amp": "fp16", "predict.amp": False, "train.optimizer": "adamw"})
    assert scales == [2.0**power for power in (18, 17, 16, 15, 15, 15, 14)]
    assert Checkpoint.load(run).progress.skipped == 1
    assert "skipped" not in (run / "train.log").read_text(encoding="utf-8")


def test_unequal_passes_add_up_to_the_gradient_of_one(labelled, tmp_path, monkeypatch):
    """With the first anchors and RoIs taken, and not a random choice, and as many from each image."""
    monkeypatch.setattr(FastEngine, "losses", partialmethod(FastEngine.losses, shuffle=False))
    seen = before_each_step(monkeypatch, lambda weights: torch.cat([weight.grad.flatten() for weight in weights]))
    settings = {"train.batch_size": 3, "train.max_steps": 1, "train.amp": False, "augment.scale_jitter": 0}
    settings |= {"model.balanced_rois": False, "model.quality_scores": False}  # They draw at random, or weigh by count.
    for passes in (1, 2):
        train_tiny(labelled, tmp_path / str(passes), **settings, **{"train.accumulate": passes})
    whole, accumulated = seen
    assert 0 < (accumulated - whole).norm() < 1e-3 * whole.norm()
