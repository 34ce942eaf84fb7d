"""Holding the fast engine against stock torchvision, on the same anchors, RoIs and mask targets."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN
from torchvision.ops import roi_align

from segtrain.batch import Batch, Sample
from segtrain.model.build import new_model
from segtrain.model.fast import FastEngine
from segtrain.model.spec import ModelSpec
from segtrain.model.stock import StockEngine, StockRoIHeads, StockRpn
from segtrain.runtime.devices import autocast, cudnn_tuning
from segtrain.structures import Instances, Mask, Size

RESIDUAL_GAIN = 0.2


@dataclass(frozen=True)
class Step:
    losses: dict[str, float]
    gradients: dict[str, Tensor]
    proposals: list[Tensor]  # [P, 4] for each image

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
    ours = _step(fast.model, losses, [boxes[keep] for boxes, keep in zip(proposals, real)])

    stock = StockEngine(copy.deepcopy(model), spec).train()
    rpn = StockRpn(stock.model.rpn, spec.proposals, batch.ignored)
    heads = _AlignedRoIHeads(stock.model.roi_heads, spec.limits(), batch.ignored)
    for stage in (rpn, heads):
        stage.fg_bg_sampler = _FirstSampler(
            stage.fg_bg_sampler.batch_size_per_image, stage.fg_bg_sampler.positive_fraction
        )
    own_proposals: list[Tensor] = []
    rpn.register_forward_hook(lambda _rpn, _inputs, output: own_proposals.extend(output[0]))
    _, losses = stock.run(batch, rpn, heads, batch.stock_targets(), ours.proposals)
    return ours, _step(stock.model, losses, own_proposals)


def random_model(spec: ModelSpec) -> MaskRCNN:
    """The same weights each time. Weak residuals keep them from overflowing, and from magnifying rounding errors."""
    torch.manual_seed(0)
    model = new_model(spec)
    for name, values in model.state_dict().items():
        if name.endswith("bn3.weight"):
            values.fill_(RESIDUAL_GAIN)
    return model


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


def _step(model: MaskRCNN, losses: dict[str, Tensor], proposals: list[Tensor]) -> Step:
    torch.stack(list(losses.values())).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return Step({name: loss.item() for name, loss in losses.items()}, gradients, proposals)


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
    """Through the settings that came with torch 2.9. The older ones raise if a caller has used these."""
    backends: Any = torch.backends
    changed = [
        one for one in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul) if one.fp32_precision == "tf32"
    ]
    for one in changed:
        one.fp32_precision = "ieee"
    try:
        with cudnn_tuning(False):
            yield
    finally:
        for one in changed:
            one.fp32_precision = "tf32"
