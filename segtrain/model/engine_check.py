"""The check at the start of a run on a GPU: the fast engine must compute there what stock torchvision computes.

It runs on weights of its own. A run's first weights may be too blank or too chaotic to tell a fault from rounding.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.ops import box_iou

from segtrain.batch import Batch
from segtrain.errors import SegtrainError
from segtrain.model.fast_network import FastNetwork
from segtrain.model.frozen import Freezer
from segtrain.model.network import Detections
from segtrain.model.parity import both_steps, random_model, random_sample, without_tf32
from segtrain.model.spec import STOCK, Limits, ModelSpec
from segtrain.model.stock import StockNetwork
from segtrain.runtime.devices import is_out_of_memory

LOSS_TOLERANCE, GRADIENT_TOLERANCE, AMP_TOLERANCE = 0.02, 0.1, 0.25  # as shares of stock's values
SAME_BOX, SAME_SCORE, SAME_MASK = 0.98, 0.002, 0.01  # an IoU, and two differences of probabilities
LEAST_AGREEMENT = 0.9  # of the boxes on each side. Rounding may swap near-equal scores, and so a few boxes.
CLASSES, PROPOSALS, BOX_ROIS = 2, 1000, 64
LIMITS = Limits(proposals=200, detections=20, min_score=0.0)


def check_engine(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    inference_dtype: torch.dtype,
    like_gpu: bool | None = None,
) -> None:
    """Stop unless the two agree: closely in float32, and roughly in the types that the run computes in."""
    # Stock's anchors overlap enough to give NMS work.
    spec = replace(spec, anchor_sizes=STOCK.anchor_sizes, proposals=PROPOSALS, box_rois=BOX_ROIS)
    spec = replace(spec, class_names=["object"] * CLASSES, pixel_labels=spec.pixel_labels and (1,), cut_labels=())
    sample = partial(random_sample, classes=CLASSES, depth=spec.preprocess.depth)
    batch = Batch.of([sample((160, 192), 6, seed=0), sample((150, 170), 3, seed=1)])
    model = random_model(spec).to(device)
    try:
        with without_tf32():
            faults = list(_training_faults(model, spec, batch.to(device), dtype, like_gpu))
            faults += _inference_faults(model.eval(), spec, batch, inference_dtype, like_gpu)
    except Exception as error:  # On a device that is new to it, any part may fail in any way.
        if is_out_of_memory(error):
            raise SegtrainError(f"{device} has next to no free memory. See nvidia-smi for what is using it.") from None
        raise SegtrainError(
            f"On this device the fast engine fails with {error!r}. Set model.engine=torchvision."
        ) from error
    if faults:
        raise SegtrainError(
            f"On this device the fast engine differs from stock torchvision in {', '.join(faults)}. "
            "Set model.engine=torchvision."
        )


def _training_faults(
    model: MaskRCNN, spec: ModelSpec, batch: Batch, dtype: torch.dtype, like_gpu: bool | None
) -> Iterator[str]:
    ours, stock = both_steps(model, spec, batch, like_gpu=like_gpu)
    if not all(_agree(_same_boxes(*pair)) for pair in zip(ours.proposals, stock.proposals)):
        yield "the proposals"
    for name, loss in stock.losses.items():
        if not abs(ours.losses[name] - loss) < LOSS_TOLERANCE * (abs(loss) + 0.01):
            yield name
    if not ours.gradient_error(stock) < GRADIENT_TOLERANCE:
        yield "the gradients"
    if dtype != torch.float32:
        ours, stock = both_steps(model, spec, batch, dtype, like_gpu)
        if not abs(sum(ours.losses.values()) / sum(stock.losses.values()) - 1) < AMP_TOLERANCE:
            yield f"the loss in {dtype}"


def _inference_faults(
    model: MaskRCNN, spec: ModelSpec, batch: Batch, dtype: torch.dtype, like_gpu: bool | None
) -> Iterator[str]:
    device = next(model.parameters()).device
    ours = FastNetwork(model, spec.as_stock(), Freezer.on(device, torch.float32), like_gpu).detect(batch, LIMITS)
    stock = StockNetwork(model, spec, torch.float32).detect(batch, LIMITS)
    if not all(_agree(_same_detections(one.found, other.found)) for one, other in zip(ours, stock)):
        yield "the detections"
    # Stock has nothing to hold the outline head against, and half precision reorders the detections.
    for found, bases, _ in FastNetwork(model, spec, Freezer.on(device, dtype), like_gpu).detect(batch, LIMITS):
        if not len(found) or not all(np.isfinite(values).all() for values in (bases, *vars(found).values())):
            yield f"the detections in {dtype}"
            return


def _same_boxes(first: Tensor | np.ndarray, second: Tensor | np.ndarray) -> np.ndarray:
    """bool [M, N]."""
    return (box_iou(torch.as_tensor(first), torch.as_tensor(second)) > SAME_BOX).cpu().numpy()


def _same_detections(first: Detections, second: Detections) -> np.ndarray:
    same = _same_boxes(first.boxes, second.boxes) & (first.labels[:, None] == second.labels)
    same &= np.abs(first.scores[:, None] - second.scores) < SAME_SCORE
    return same & (np.abs(first.grids[:, None] - second.grids).mean((2, 3)) < SAME_MASK)


def _agree(same: np.ndarray) -> bool:
    return bool(same.size and min(same.any(0).mean(), same.any(1).mean()) >= LEAST_AGREEMENT)
