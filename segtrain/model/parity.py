"""Holding the fast engine against stock torchvision, on the same anchors, RoIs and mask targets."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN
from torchvision.ops import roi_align

from segtrain.batch import Batch, Sample
from segtrain.errors import SegtrainError
from segtrain.model.fast import FastEngine
from segtrain.model.spec import ModelSpec
from segtrain.model.stock import StockEngine, StockRoIHeads, StockRpn
from segtrain.runtime.devices import autocast
from segtrain.structures import Instances, Mask, Size

# What the check at the start of a run allows, as shares of stock's values.
LOSS_TOLERANCE, GRADIENT_TOLERANCE, AMP_TOLERANCE = 0.02, 0.1, 0.25


@dataclass(frozen=True)
class Step:
    losses: dict[str, float]
    gradients: dict[str, Tensor]

    def gradient_error(self, oracle: "Step") -> float:
        """The length of the difference of all gradients, over the length of the oracle's."""
        pairs = [(self.gradients[name], wanted) for name, wanted in oracle.gradients.items()]
        difference, length = torch.stack([torch.stack(((a - b).norm(), b.norm())) for a, b in pairs]).norm(dim=0)
        return float(difference / length)


def both_steps(
    model: MaskRCNN, spec: ModelSpec, batch: Batch, dtype: torch.dtype = torch.float32, like_gpu: bool | None = None
) -> tuple[Step, Step]:
    """One training step of the fast engine, computing in `dtype`, and one of stock torchvision in float32."""
    spec = replace(spec.as_stock(), mask_rois=spec.box_rois, mask_margin=0.0)
    fast = FastEngine(copy.deepcopy(model), spec, like_gpu).train()
    with autocast(fast.device, dtype):
        features = fast.features(batch)
        proposals, real = fast.propose(batch, features.pyramid, spec.proposals)
        losses = fast.losses(batch, features, proposals, real, shuffle=False)
    ours = _step(fast.model, losses)

    stock = StockEngine(copy.deepcopy(model), spec).train()
    rpn = StockRpn(stock.model.rpn, spec.proposals, batch.ignored)
    heads = _AlignedRoIHeads(stock.model.roi_heads, spec.limits(), batch.ignored)
    for stage in (rpn, heads):
        stage.fg_bg_sampler = _FirstSampler(
            stage.fg_bg_sampler.batch_size_per_image, stage.fg_bg_sampler.positive_fraction
        )
    same_proposals = [boxes[keep] for boxes, keep in zip(proposals, real)]
    _, losses = stock.run(batch, rpn, heads, batch.stock_targets(), same_proposals)
    return ours, _step(stock.model, losses)


def check_engine(model: MaskRCNN, spec: ModelSpec, dtype: torch.dtype) -> None:
    """Stop unless the fast engine agrees with stock on this device: closely in float32, roughly in `dtype`."""
    device = next(model.parameters()).device
    sample = partial(random_sample, classes=len(spec.class_names), depth=spec.preprocess.depth)
    batch = Batch.of([sample((192, 256), 6, seed=0), sample((224, 160), 3, seed=1)]).to(device)
    with without_tf32():
        ours, stock = both_steps(model, spec, batch)
        errors = {name: abs(ours.losses[name] - loss) / (abs(loss) + 0.01) for name, loss in stock.losses.items()}
        faults = [name for name, error in errors.items() if not error < LOSS_TOLERANCE]
        if not ours.gradient_error(stock) < GRADIENT_TOLERANCE:
            faults.append("the gradients")
        if dtype != torch.float32:
            ours, stock = both_steps(model, spec, batch, dtype)
            if not abs(sum(ours.losses.values()) / sum(stock.losses.values()) - 1) < AMP_TOLERANCE:
                faults.append(f"the loss in {dtype}")
    if faults:
        raise SegtrainError(
            f"On this device the fast engine differs from stock torchvision in {', '.join(faults)}. "
            "Set model.engine=torchvision."
        )


def random_sample(size: Size, objects: int, classes: int, seed: int, largest: float = 0.5, depth: int = 3) -> Sample:
    """Noise with bright ellipses, each up to `largest` of the picture's sides."""
    random = np.random.default_rng(seed)
    image, masks = random.integers(0, 128, (*size, depth), dtype=np.uint8), []
    for _ in range(objects):
        height, width = (int(random.uniform(max(3, side * largest / 4), max(4, side * largest))) for side in size)
        y, x = np.ogrid[0.5 - height / 2 : height / 2, 0.5 - width / 2 : width / 2]
        corner = int(random.integers(size[1] - width + 1)), int(random.integers(size[0] - height + 1))
        masks.append(Mask.tight((2 * x / width) ** 2 + (2 * y / height) ** 2 <= 1, *corner))
        image[masks[-1].slices] |= masks[-1].pixels[..., None] << 7
    return Sample(image, Instances.from_masks(masks, random.integers(1, classes + 1, objects)), size)


def _step(model: MaskRCNN, losses: dict[str, Tensor]) -> Step:
    torch.stack(list(losses.values())).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return Step({name: loss.item() for name, loss in losses.items()}, gradients)


@dataclass(frozen=True)
class _FirstSampler:
    """Takes as many positives and negatives as stock's sampler does, but the first ones and not a random choice."""

    batch_size_per_image: int
    positive_fraction: float

    def __call__(self, labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        positives, negatives = [], []
        for own in labels:
            positive = (own >= 1) & ((own >= 1).cumsum(0) <= int(self.batch_size_per_image * self.positive_fraction))
            negative = (own == 0) & ((own == 0).cumsum(0) <= self.batch_size_per_image - positive.sum())
            positives.append(positive.byte())
            negatives.append(negative.byte())
        return positives, negatives


class _AlignedRoIHeads(StockRoIHeads):
    """Stock's heads, with their mask logits held against our targets, which lack stock's half-pixel shift."""

    def select_training_samples(self, proposals: Any, targets: Any) -> Any:
        self.samples = super().select_training_samples(proposals, targets)
        return self.samples

    def forward(self, features: Any, proposals: Any, image_shapes: Any, targets: Any = None) -> Any:
        outputs: list[Tensor] = []
        with self.mask_predictor.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
            found, losses = super().forward(features, proposals, image_shapes, targets)
        (logits,) = outputs
        if len(logits):
            wanted, classes = [], []
            for rois, matched, labels, target in zip(*self.samples[:3], targets):
                positive = labels > 0
                wanted.append(_aligned_targets(target["masks"], rois[positive], matched[positive], logits.shape[-1]))
                classes.append(labels[positive])
            own_class = logits[torch.arange(len(logits), device=logits.device), torch.cat(classes)]
            losses["loss_mask"] = F.binary_cross_entropy_with_logits(own_class, torch.cat(wanted))
        return found, losses


def _aligned_targets(masks: Tensor, boxes: Tensor, matched: Tensor, grid: int) -> Tensor:
    """Our mask targets, by torchvision's RoIAlign. It repeats edge pixels, so the masks get a border of zeros."""
    rois = torch.cat((matched[:, None].to(boxes), boxes + 1), 1)
    return roi_align(F.pad(masks[:, None].float(), (1, 1, 1, 1)), rois, grid, sampling_ratio=2, aligned=True)[:, 0]


@contextmanager
def without_tf32() -> Iterator[None]:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        yield
