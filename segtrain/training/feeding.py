"""Fitting a run to its device before the first step: the engine's check, batch shapes, passes and workers."""

import math
import os
import shutil

import numpy as np
import torch

from segtrain.config import AUTO, Config
from segtrain.console import log
from segtrain.data.loading import StepBatches
from segtrain.data.profile import Profile
from segtrain.data.stream import SampleStream
from segtrain.devices import cores_per_process
from segtrain.errors import SegtrainError
from segtrain.model.fast import FastEngine
from segtrain.model.parity import check_engine
from segtrain.structures import Resize
from segtrain.training import memory
from segtrain.training.trainee import Trainee

PICTURE_CACHE_BYTES = 2**30  # for each rank, shared out among its workers
MOST_TUNED_SHAPES = 8  # cuDNN tunes every convolution anew for each


def prepare(run: Trainee) -> tuple[StepBatches, int]:
    """The run's batches, and how many workers should load them."""
    config, world, engine = run.config, run.world, run.engine
    on_gpu, images = engine.device.type == "cuda", run.data.splits["train"]
    profile, pad_to = Profile.of(images), 64 if on_gpu and not config.augment.crop else 32
    shapes = padded_shapes(profile, run.spec.resize, config, pad_to)
    if isinstance(engine, FastEngine):
        if on_gpu:
            world.together(lambda: check_engine(engine.model, run.spec, run.dtype))
            torch.backends.cudnn.benchmark = len(shapes) <= MOST_TUNED_SHAPES
        if config.model.compile:
            if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
                raise SegtrainError(
                    "model.compile=true needs a C compiler, and none was found. Install gcc, or leave it out."
                )
            engine.compile_backbone()

    passes, share = config.train.accumulate, math.ceil(config.train.batch_size / world.size)
    if memory.can_be_probed(engine.device):
        largest, objects = tuple(shapes.max(0).tolist()), int(profile.counts.max())
        own = world.together(lambda: memory.passes_that_fit(engine, run.dtype, largest, objects, share, passes))
        passes = max(world.gather(own))
        if passes > config.train.accumulate:
            log.info(
                f"{share} images do not fit in a GPU's memory at once, so each step takes {passes} passes. "
                f"The batch size stays {config.train.batch_size}."
            )

    workers = config.train.workers
    if workers == AUTO:  # On a small CPU, a worker would only take time from the model.
        workers = min(cores_per_process() - 1, 12) if on_gpu else cores_per_process() // 8
    cache = PICTURE_CACHE_BYTES // max(workers, 1)
    stream = SampleStream(images, run.spec.resize, config.augment, config.seed, config.train.repeat_threshold, cache)
    return StepBatches(stream, config.train.batch_size, world.rank, world.size, passes, pad_to), workers


def padded_shapes(profile: Profile, resize: Resize, config: Config, pad_to: int) -> np.ndarray:
    """[S, 2], the heights and widths of batches. A batch is as large as its largest sample, which jitter enlarges."""
    sizes = (profile.image_sizes * profile.factors(resize)[:, None]).round().clip(1)
    if config.augment.crop:
        sizes = np.minimum(sizes * (1 + config.augment.scale_jitter), config.augment.crop)
    if config.augment.rotate90:
        sizes = sizes.max(1, keepdims=True).repeat(2, 1)
    return np.unique(np.ceil(sizes / pad_to).astype(int) * pad_to, axis=0)
