"""Holding the fast engine against stock torchvision, on the same anchors, RoIs and mask targets."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN, roi_heads
from torchvision.ops import roi_align

from segtrain.batch import Batch, Sample
from segtrain.devices import autocast
from segtrain.errors import SegtrainError
from segtrain.model.fast import FastEngine
from segtrain.model.spec import ModelSpec
from segtrain.model.stock import StockEngine
from segtrain.structures import Instances, Mask, Size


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
    spec = replace(spec, mask_rois=spec.box_rois)
    stock, fast = (
        StockEngine(copy.deepcopy(model), spec).train(),
        FastEngine(copy.deepcopy(model), spec, like_gpu).train(),
    )
    with autocast(fast.device, dtype):
        pyramid, proposals, real = fast.propose(batch)
        losses = fast.losses(batch, pyramid, proposals, real, shuffle=False)
    ours = _step(fast.model, losses)
    for stage in (stock.model.rpn, stock.model.roi_heads):
        stage.fg_bg_sampler = _taking_the_first(stage.fg_bg_sampler)
    with patch.object(roi_heads, "project_masks_on_boxes", _aligned_targets):
        return ours, _step(stock.model, stock(batch, [boxes[keep] for boxes, keep in zip(proposals, real)]))


def check_engine(model: MaskRCNN, spec: ModelSpec, dtype: torch.dtype) -> None:
    """Stop unless the fast engine agrees with stock on this device: closely in float32, roughly in `dtype`."""
    device = next(model.parameters()).device
    classes = len(spec.class_names)
    batch = Batch.of([random_sample((192, 256), 6, classes, 0), random_sample((224, 160), 3, classes, 1)]).to(device)
    with without_tf32():
        ours, stock = both_steps(model, spec, batch)
        errors = {name: abs(ours.losses[name] - loss) / (abs(loss) + 0.01) for name, loss in stock.losses.items()}
        faults = [name for name, error in errors.items() if not error < 0.02]
        if not ours.gradient_error(stock) < 0.1:
            faults.append("the gradients")
        if dtype != torch.float32:
            ours, stock = both_steps(model, spec, batch, dtype)
            if not abs(sum(ours.losses.values()) / sum(stock.losses.values()) - 1) < 0.25:
                faults.append(f"the loss in {dtype}")
    if faults:
        raise SegtrainError(
            f"On this device the fast engine differs from stock torchvision in {', '.join(faults)}. "
            "Set model.engine=torchvision."
        )


def random_sample(size: Size, objects: int, classes: int, seed: int, largest: float = 0.5) -> Sample:
    """Noise with bright ellipses, each up to `largest` of the picture's sides."""
    random = np.random.default_rng(seed)
    image, masks = random.integers(0, 128, (*size, 3), dtype=np.uint8), []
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


def _taking_the_first(sampler: Any) -> Callable[[list[Tensor]], tuple[list[Tensor], list[Tensor]]]:
    """Stock's sampler, with its shuffle taken out."""

    def sample(labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        with patch.object(torch, "randperm", torch.arange):
            return sampler(labels)

    return sample


def _aligned_targets(masks: Tensor, boxes: Tensor, matched: Tensor, grid: int) -> Tensor:
    """Our mask targets, by torchvision's RoIAlign. It repeats edge pixels, so the masks get a border of zeros."""
    rois = torch.cat((matched[:, None].to(boxes), boxes + 1), 1)
    return roi_align(F.pad(masks[:, None].float(), (1, 1, 1, 1)), rois, grid, sampling_ratio=2, aligned=True)[:, 0]


@contextmanager
def without_tf32() -> Iterator[None]:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        yield
