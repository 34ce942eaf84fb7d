"""The settings and model that a process begins with: planned afresh, or from a checkpoint."""

from typing import NamedTuple

import torch
from torchvision.models.detection import MaskRCNN

from segtrain import devices
from segtrain.checkpoint import Checkpoint, starting_weights
from segtrain.config import AUTO, Config
from segtrain.console import duration, log, table
from segtrain.data.dataset import DataSet
from segtrain.distributed import World
from segtrain.model import weights
from segtrain.model.build import new_model, restored_model
from segtrain.model.spec import ModelSpec
from segtrain.training.ceiling import thin_object_warnings
from segtrain.training.planning import plan_for, spec_for
from segtrain.training.progress import Progress

_ORIGINS = {"coco": "torchvision's COCO weights", "imagenet": "the ImageNet backbone", "none": "random weights"}


class Beginning(NamedTuple):
    config: Config
    spec: ModelSpec
    model: MaskRCNN
    origin: str  # a line on where the first weights came from


def fresh(config: Config, data: DataSet, device: torch.device, world: World) -> Beginning:
    asked, name = config.model.weights, config.model.name
    choice = world.from_leader(lambda: weights.settle_choice(asked, name))
    start = world.from_leader(lambda: starting_weights(choice, name))
    origin = _origin(choice)
    if (asked, choice) == (AUTO, "imagenet"):
        origin += " The COCO weights, which learn faster, could not be had; `segtrain download` says why."
    log.info(origin)

    config = config.updated({"model.weights": choice})
    plan = world.from_leader(lambda: plan_for(config, data, device, world.size, start.has_heads))
    config = config.updated(plan.values)
    _announce_device(config, device, world, plan.seconds)
    log.info(f"Plan:\n{table(plan.rows())}")
    for line in thin_object_warnings(data.splits["train"]) if world.leads else ():
        log.warning(line)

    spec = spec_for(config, data, start)
    torch.manual_seed(config.seed)
    model = new_model(spec)
    if config.recipe == "auto":
        weights.quieten_predictors(model)
    weights.load_start(model, start, spec.class_names)
    return Beginning(config, spec, model, origin)


def resumed(config: Config, data: DataSet, device: torch.device, world: World, saved: Checkpoint) -> Beginning:
    log.info(f"Resuming from step {saved.step}.")
    if not saved.training:
        log.warning("last.pt holds no optimiser state, as if copied from best.pt, so the optimiser starts anew.")
    done = Progress(**saved.progress).done(config.train, len(data.splits["train"]))
    _announce_device(config, device, world, (1 - done) * plan_for(config, data, device, world.size, True).seconds)
    model = restored_model(saved.spec, (saved.training or {}).get("weights") or saved.model)
    return Beginning(config, saved.spec, model, _origin(config.model.weights))


def _origin(choice: str) -> str:
    return f"First weights: {_ORIGINS.get(choice, choice)}."


def _announce_device(config: Config, device: torch.device, world: World, seconds: float) -> None:
    where = f"{world.size} x " * (world.size > 1) + devices.describe(device)
    by_default = config.device == AUTO and device.type == "cpu"
    log.info(
        f"Training on {where}, for roughly {duration(seconds)}."
        + f" No GPU is usable: {devices.why_no_gpu()}." * by_default
    )
