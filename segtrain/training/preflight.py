"""Before the first step: whether the data can be trained on, and whether the engine and the batch suit the device."""

import gc
import math
import os
import shutil
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from segtrain.batch import Batch
from segtrain.config.run_config import RunConfig
from segtrain.data.dataset import DataSet
from segtrain.data.profile import Profile
from segtrain.data.samples import SampleStream
from segtrain.errors import SegtrainError
from segtrain.model.engine import Engine
from segtrain.model.engine_check import check_engine
from segtrain.model.fast import FastEngine
from segtrain.model.parity import random_sample
from segtrain.runtime.console import log
from segtrain.runtime.devices import autocast, is_out_of_memory
from segtrain.runtime.distributed import World
from segtrain.structures import Size, round_up
from segtrain.training.shapes import class_shapes

MOST_TUNED_SHAPES = 8  # cuDNN tunes every convolution anew for each
BATCHES_DRAWN = 1000  # to count those shapes
PAD_TO, PAD_WHOLE_IMAGES_ON_GPU_TO = 32, 64
MOST_PROBED_OBJECTS = 2000
COPIES_OF_WEIGHTS = 4  # that come after the probe: two moments, DDP's buckets, and gradients kept between passes
SAMPLES_CORRELATED, LEAST_TELLING = 32, 0.005


class Fit(NamedTuple):
    """How batches suit the device."""

    passes: int  # that each step is split into
    pad_to: int
    tune_cudnn: bool


def profiles(data: DataSet) -> tuple[Profile, Profile]:
    """Of the training and the validation images, which must both be usable."""
    train, val = Profile.of(data.splits["train"]), Profile.of(data.splits["val"])
    root = data.options.root
    if not len(train.labels):
        counts = ", ".join(f"{len(part)} {name}" for name, part in data.splits.items())
        raise SegtrainError(
            f"{root} has no object in any training image ({counts} images). Check the labels; "
            "if all lie in a val or test folder, point data.root inside it."
        )
    if not len(val.counts) and np.isin(data.splits["train"].digests, data.history.train).any():
        raise SegtrainError(
            f"Every picture in {root} trained the first weights, or is a near-copy of one that did, so none can "
            "validate. Add new pictures, or set data.val_root."
        )
    if not len(val.counts):
        raise SegtrainError(
            f"{root} has one distinct image, and validation needs another. Add one, or set data.val_root."
        )
    return replace(train, shapes=class_shapes(data.splits["train"])), val


def fit_to_device(engine: Engine, config: RunConfig, profile: Profile, dtype: torch.dtype, world: World) -> Fit:
    """All ranks call this together."""
    on_gpu = engine.device.type == "cuda"
    pad_to = PAD_WHOLE_IMAGES_ON_GPU_TO if on_gpu and not config.augment.crop else PAD_TO
    is_fast = isinstance(engine, FastEngine)
    if is_fast and on_gpu:
        inference_dtype = getattr(torch, config.machine.inference_precision)
        world.together(lambda: check_engine(engine.spec, engine.device, dtype, inference_dtype))
    if config.model.compile:
        _compile(engine)

    passes, share = config.loop.accumulate, math.ceil(config.loop.batch_size / world.size)
    if can_be_probed(engine.device):
        largest, objects = largest_shape(profile, config, pad_to), int(profile.counts.max())
        own = world.together(lambda: _passes_that_fit(engine, dtype, largest, objects, share, config.loop.accumulate))
        passes = max(world.gather(own))
        if passes > config.loop.accumulate:
            log.info(
                f"{share} images do not fit in a GPU's memory at once, so each step takes {passes} passes. "
                f"The batch size stays {config.loop.batch_size}."
            )
    shapes = padded_shapes(profile, config, math.ceil(share / passes), pad_to)
    return Fit(passes, pad_to, tune_cudnn=is_fast and on_gpu and len(shapes) <= MOST_TUNED_SHAPES)


def padded_shapes(profile: Profile, config: RunConfig, images: int, pad_to: int) -> np.ndarray:
    """[S, 2], the heights and widths of many batches drawn at random. Each holds its tallest and widest image."""
    random, augment, draws = np.random.default_rng(0), config.augment, (BATCHES_DRAWN, images)
    views = profile.views(config.resize, augment.crop)
    jitter = (1 + augment.scale_jitter) ** random.uniform(-1, 1, (*draws, 1))
    sizes = _sample_sizes(profile, config, random.choice(len(views), draws, p=views / views.sum()), jitter)
    sizes = np.where(random.random((*draws, 1)) < augment.rotate90, sizes[..., ::-1], sizes)
    return np.unique(np.ceil(sizes.max(1) / pad_to).astype(int) * pad_to, axis=0)


def largest_shape(profile: Profile, config: RunConfig, pad_to: int) -> Size:
    sizes = _sample_sizes(profile, config, np.arange(len(profile.image_sizes)), 1 + config.augment.scale_jitter)
    height, width = [sizes.max()] * 2 if config.augment.rotate90 else sizes.max(0)
    return round_up(height, pad_to), round_up(width, pad_to)


def can_be_probed(device: torch.device) -> bool:
    """A GPU reports running out of memory; a host kills the process."""
    return device.type == "cuda"


def channel_shares(stream: SampleStream) -> list[float]:
    """How much each channel tells objects from their surroundings: its squared correlation with them. They sum to 1."""
    telling = np.full(stream.images.preprocess.depth, LEAST_TELLING * SAMPLES_CORRELATED)
    for sample in map(stream.__getitem__, range(SAMPLES_CORRELATED)):
        size = sample.image.shape[:2]
        inside = np.zeros(size, np.float32)
        for mask in sample.truth[~sample.truth.crowd].masks:
            resized = mask.resized(sample.grid, size)
            inside[resized.slices] += resized.pixels
        objects, values = np.minimum(inside, 1).ravel(), sample.image.reshape(inside.size, -1).astype(np.float32)
        objects, values = objects - objects.mean(), values - values.mean(0)
        telling += (objects @ values) ** 2 / np.maximum((objects @ objects) * (values**2).sum(0), 1e-6)
    return (telling / telling.sum()).tolist()


def _sample_sizes(profile: Profile, config: RunConfig, images: np.ndarray, jitter: np.ndarray | float) -> np.ndarray:
    """[..., 2], of the `images` [...]. Without crops, a picture that jitter has enlarged is cut to its usual size."""
    usual = (profile.image_sizes * profile.factors(config.resize)[:, None])[images]
    return np.minimum(usual * jitter, config.augment.crop or usual).round().clip(1)


def _compile(engine: Engine) -> None:
    if not isinstance(engine, FastEngine):
        raise SegtrainError("model.compile=true is for model.engine=fast. Leave it out.")
    if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        raise SegtrainError("model.compile=true needs a C compiler, and none was found. Install gcc, or leave it out.")
    engine.backbone.compile()


def _passes_that_fit(engine: Engine, dtype: torch.dtype, size: Size, objects: int, share: int, passes: int) -> int:
    """Into how many passes, from `passes` up, a rank's `share` of the largest and fullest images must be split."""
    objects = min(max(objects, engine.spec.mask_rois), MOST_PROBED_OBJECTS)  # enough to fill the mask head
    worst = random_sample(
        size, objects, len(engine.spec.class_names), seed=0, largest=0.1, depth=engine.spec.preprocess.depth
    )
    passes, statistics = min(passes, share), [values.clone() for values in engine.model.buffers()]
    while not _fits(engine, Batch.of([worst] * math.ceil(share / passes), maps=engine.spec.wanted_maps), dtype):
        if passes == share:
            raise SegtrainError(
                f"One image of {size[1]} x {size[0]} does not fit in the GPU's memory. Lower data.image_size, "
                "set augment.crop, or free the GPU of other programs."
            )
        passes = min(2 * passes, share)
    with torch.no_grad():
        torch._foreach_copy_(list(engine.model.buffers()), statistics)
    return passes


def _fits(engine: Engine, batch: Batch, dtype: torch.dtype) -> bool:
    try:
        _rehearse(engine, batch, dtype)
        return True
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        engine.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()


def _rehearse(engine: Engine, batch: Batch, dtype: torch.dtype) -> None:
    weights = sum(weight.numel() for weight in engine.parameters())
    _reserve = torch.empty(COPIES_OF_WEIGHTS * weights, device=engine.device)
    with autocast(engine.device, dtype):
        losses = engine(batch.to(engine.device))
    torch.stack(list(losses.values())).sum().backward()
