"""Finding out, before the first step, whether a batch fits the GPU."""

import gc
import math

import numpy as np
import torch

from segtrain.batch import Batch
from segtrain.config import Config
from segtrain.data.profile import Profile
from segtrain.devices import autocast
from segtrain.errors import SegtrainError
from segtrain.model.engine import Engine
from segtrain.model.parity import random_sample

ADVICE = "Raise train.accumulate, which keeps the batch size, or free the GPU of other programs."


def can_be_probed(device: torch.device) -> bool:
    """A GPU reports running out; a host kills the process."""
    return device.type == "cuda"


def passes_that_fit(
    engine: Engine, profile: Profile, config: Config, share: int, dtype: torch.dtype, pad_to: int
) -> int:
    """Into how many passes a rank's `share` of images must be split, for the largest and fullest to fit."""
    sizes = profile.image_sizes * profile.factors(engine.spec.resize)[:, None]
    sizes = np.minimum(sizes * (1 + config.augment.scale_jitter), config.augment.crop) if config.augment.crop else sizes
    height, width = np.maximum(np.ceil(sizes.max(0)), 32).astype(int).tolist()
    if config.augment.rotate90:
        height = width = max(height, width)
    objects = int(np.clip(profile.counts.max(), engine.spec.mask_rois, 2000))  # enough to fill the mask head
    worst = random_sample((height, width), objects, len(engine.spec.class_names), seed=0, largest=0.1)

    passes, statistics = min(config.train.accumulate, share), [values.clone() for values in engine.buffers()]
    while not _fits(engine, Batch.of([worst] * math.ceil(share / passes), pad_to), dtype):
        if passes == share:
            raise SegtrainError(
                f"One image of {width} x {height} does not fit in the GPU's memory. Lower data.image_size, "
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
