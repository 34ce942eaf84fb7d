"""From a data set and the user's settings to a plan, and from the planned settings to a model's spec."""

from dataclasses import fields

import numpy as np
import torch

from segtrain.config import AUTO, Config
from segtrain.data.dataset import DataSet
from segtrain.data.profile import Profile
from segtrain.devices import precision
from segtrain.errors import SegtrainError
from segtrain.model.spec import ModelSpec
from segtrain.model.weights import Start
from segtrain.structures import Resize, round_up
from segtrain.training.cost import Hardware
from segtrain.training.plan import Plan, make_plan

SMALLEST_TILE = 1024


def training_precision(config: Config, device: torch.device) -> torch.dtype:
    return precision(config.train.amp, device, auto_on_cpu=config.recipe == "auto")


def plan_for(config: Config, data: DataSet, device: torch.device, ranks: int, trained_heads: bool) -> Plan:
    train, val = (Profile.of(data.splits[name]) for name in ("train", "val"))
    if not len(train.labels):
        counts = ", ".join(f"{len(part)} {name}" for name, part in data.splits.items())
        raise SegtrainError(
            f"{data.config.root} has no object in any training image ({counts} images). Check the labels; "
            "if all lie in a val or test folder, point data.root inside it."
        )
    if not len(val.counts) and np.isin(data.splits["train"].digests, data.history.train).any():
        raise SegtrainError(
            f"Every picture in {data.config.root} trained the first weights, or is a near-copy of one that did, so "
            "none can validate. Add new pictures, or set data.val_root."
        )
    if not len(val.counts):
        raise SegtrainError(
            f"{data.config.root} has one distinct image, and validation needs another. Add one, or set data.val_root."
        )
    hardware = Hardware.of(device, ranks, training_precision(config, device), precision(config.predict.amp, device))
    return make_plan(config, train, val, hardware, trained_heads)


def resize_of(config: Config) -> Resize:
    return Resize(config.data.scale, config.data.image_size, config.data.short_side)


def spec_for(config: Config, data: DataSet, start: Start) -> ModelSpec:
    """`config` is planned."""
    profile, resize = Profile.of(data.splits["train"]), resize_of(config)
    largest = np.quantile(profile.object_sizes.max(1) * profile.factors(resize)[profile.owners], 0.999)
    overlap = round_up(1.25 * largest + 32, 64)
    tile_size = config.predict.tile_size
    if tile_size == AUTO:
        tile_size = max(SMALLEST_TILE, 3 * overlap) if config.augment.crop or config.data.scale else None
    return ModelSpec(
        class_names=data.all.class_names,
        frozen_norm=start.frozen_norm,
        norm_eps=start.norm_eps,
        mask_geometry="aligned" if config.model.engine == "fast" else "stock",
        resize=resize,
        intensity=data.all.intensity,
        tile_size=tile_size,
        tile_overlap=overlap,
        **{one.name: getattr(config.model, one.name) for one in fields(ModelSpec) if hasattr(config.model, one.name)},
    )
