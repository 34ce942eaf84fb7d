"""Finding out, before the first step, whether a batch fits the GPU."""

import gc
import math

import torch

from segtrain.batch import Batch
from segtrain.devices import autocast
from segtrain.errors import SegtrainError
from segtrain.model.engine import Engine
from segtrain.model.parity import random_sample
from segtrain.structures import Size

ADVICE = (
    "Free it of other programs; or raise train.accumulate, which keeps the batch size; "
    "or, if it was validating, lower predict.tile_size."
)


def can_be_probed(device: torch.device) -> bool:
    """A GPU reports running out; a host kills the process."""
    return device.type == "cuda"


def passes_that_fit(engine: Engine, dtype: torch.dtype, size: Size, objects: int, share: int, passes: int) -> int:
    """Into how many passes, from `passes` up, a rank's `share` of the largest and fullest images must be split."""
    objects = min(max(objects, engine.spec.mask_rois), 2000)  # enough to fill the mask head
    worst = random_sample(size, objects, len(engine.spec.class_names), seed=0, largest=0.1)
    passes, statistics = min(passes, share), [values.clone() for values in engine.buffers()]
    while not _fits(engine, Batch.of([worst] * math.ceil(share / passes)), dtype):
        if passes == share:
            raise SegtrainError(
                f"One image of {size[1]} x {size[0]} does not fit in the GPU's memory. Lower data.image_size, "
                "set augment.crop, or free the GPU of other programs."
            )
        passes = min(2 * passes, share)
    with torch.no_grad():
        torch._foreach_copy_(list(engine.buffers()), statistics)
    return passes


def _fits(engine: Engine, batch: Batch, dtype: torch.dtype) -> bool:
    try:
        _rehearse(engine, batch, dtype)
        return True
    except torch.OutOfMemoryError:
        return False
    finally:
        engine.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()


def _rehearse(engine: Engine, batch: Batch, dtype: torch.dtype) -> None:
    # Stands in for what comes later: two moments, DDP's buckets, and gradients kept between passes.
    _reserve = torch.empty(4 * sum(weight.numel() for weight in engine.parameters()), device=engine.device)
    with autocast(engine.device, dtype):
        losses = engine(batch.to(engine.device))
    torch.stack(list(losses.values())).sum().backward()
