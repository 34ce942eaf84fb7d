"""The settings left on "auto", as a pure function of the data's profile and the length of the run.

docs/training.md gives the evidence for each rule.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from segtrain.config import AUTO, SIZE_KEYS, Config
from segtrain.data.profile import Profile
from segtrain.model.spec import ModelSpec, detection_limit
from segtrain.structures import Resize, round_up
from segtrain.training import cost
from segtrain.training.cost import Hardware

# Effort runs from 0, a few minutes on a small CPU, to 1, where the settings are near stock's. It is the highest at
# which the run still sees this many samples.
SAMPLES_BY_EFFORT = 1_500, 100_000
DEFAULT_CPU_MINUTES = 30
_STOCK = ModelSpec([])


@dataclass
class Plan:
    values: dict[str, Any]
    reasons: dict[str, str] = field(default_factory=dict)
    steps: float = 0  # expected
    seconds: float = 0

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def choose(self, key: str, value: Any, reason: str) -> None:
        """Fill in a setting, unless the user has."""
        if self.values[key] == AUTO:
            self.values[key], self.reasons[key] = value, reason
        self.reasons.setdefault(key, "as given")

    def rows(self) -> list[tuple[str, str, str]]:
        return [
            (key, str(self[key]).replace("None", "null").replace(" ", ""), why) for key, why in self.reasons.items()
        ]


def make_plan(config: Config, profile: Profile, val: Profile, hardware: Hardware, trained_heads: bool) -> Plan:
    """`trained_heads` says that the start is a whole detector, and not a backbone alone."""
    sketch = profile.thinned(20_000)  # enough for quantiles, and quick to plan from many times
    for effort in np.linspace(1, 0, 21).tolist():
        plan = Plan(config.flat())
        if config.recipe == "torchvision":
            _stock_recipe(plan, hardware)
        _plan_scale(plan, sketch, effort)
        _plan_anchors(plan, sketch)
        _plan_counts(plan, profile, val, effort, hardware)
        _plan_length(plan, profile, hardware)
        samples = plan.steps * plan["train.batch_size"]
        # A GPU idles on small work, so it never goes below half effort.
        if samples >= _between(*SAMPLES_BY_EFFORT, effort) or (hardware.gpu and effort <= 0.5):
            break
    _plan_optimiser(plan, trained_heads)
    _plan_regularisation(plan, profile)
    _plan_validation(plan, val, hardware)
    return plan


def _stock_recipe(plan: Plan, hardware: Hardware) -> None:
    stock = {
        "augment.crop": None,
        "augment.scale_jitter": 0.0,
        "augment.colour": 0.0,
        "model.anchor_sizes": list(_STOCK.anchor_sizes),
        "model.anchor_ratios": list(_STOCK.anchor_ratios),
        **{f"model.{key}": getattr(_STOCK, key) for key in ("proposals", "box_rois", "positive_fraction", "mask_rois")},
        "train.batch_size": 2 * hardware.ranks,
        "train.optimizer": "sgd",
        "train.backbone_lr_factor": 1.0,
        "train.average": 0.0,
        "train.repeat_threshold": 0.0,
    }
    if not _sized_by_user(plan):
        stock = {"data.image_size": _STOCK.resize.long_side, "data.short_side": _STOCK.resize.short_side} | stock
    for key, value in stock.items():
        plan.choose(key, value, "recipe=torchvision")


def _plan_scale(plan: Plan, profile: Profile, effort: float) -> None:
    long_sides, sides = profile.image_sizes.max(1), profile.object_sides
    shares = sides / long_sides[profile.owners]
    reach = float(np.quantile(profile.object_sizes.max(1) / long_sides[profile.owners], 0.97))
    usual, small = _between(29, 56, effort), _between(8, 16, effort)
    objects_are_small = reach < 0.4

    def zoom(sizes: np.ndarray) -> float:
        return float(max(usual / np.median(sizes), small / np.quantile(sizes, 0.1)))

    if not _sized_by_user(plan):
        native = float(np.median(long_sides))
        # Microscopes keep objects' size in pixels across images; cameras keep their share of the frame.
        if objects_are_small and np.log(sides).std() <= 1.15 * np.log(shares).std():
            scale = min(zoom(sides), _between(2, 3, effort))
            scale = max(scale, min(1, _between(192, 640, effort) / native))
            scale = 1.0 if 0.8 < scale < 1.2 else float(f"{scale:.2g}")
            why = f"objects are small, {np.median(sides):.0f} px at the median, whatever the image's size"
            plan.choose("data.scale", scale, why)
        else:
            affordable = math.inf if objects_are_small else _between(256, 1333, effort)  # crops bound their own cost
            side = min(max(zoom(shares), _between(224, 800, effort)), _between(1, 2, effort) * native, affordable)
            side = max(round(side / 32) * 32, 64)
            why = f"makes the median object {np.median(shares) * side:.0f} px; longer runs get more"
            plan.choose("data.image_size", side, why)
        if objects_are_small:
            largest = np.quantile(profile.object_sizes.max(1) * _factors(plan, profile)[profile.owners], 0.97)
            crop = round_up(max(_between(160, 640, effort), min(1.6 * largest, 1024)), 32)
            plan.choose("augment.crop", crop, f"objects span up to {largest:.0f} px, so a window holds them whole")
    plan.choose(
        "augment.crop", None, "whole images" + (f": objects reach {reach:.0%} of one" if not objects_are_small else "")
    )
    plan.values |= {key: None for key in SIZE_KEYS if plan[key] == AUTO}
    plan.reasons |= {key: plan.reasons.get(key, "as given") for key in SIZE_KEYS if plan[key]}


def _plan_anchors(plan: Plan, profile: Profile) -> None:
    small, large = np.quantile(profile.object_sides * _factors(plan, profile)[profile.owners], [0.15, 0.99])
    first = int(np.clip(2 ** round(math.log2(small)), 8, 32))
    sizes = np.geomspace(first, max(16 * first, min(large, 1024)), 5).round().astype(int).tolist()
    plan.choose("model.anchor_sizes", sizes, f"most objects are {small:.0f} to {large:.0f} px once resized")

    flat, tall = np.quantile(profile.object_sizes[:, 0] / profile.object_sizes[:, 1], [0.15, 0.85])
    if plan["augment.rotate90"]:
        flat, tall = min(flat, 1 / tall), max(tall, 1 / flat)
    low, high = np.clip([flat, tall], 0.125, 8)
    middle = math.sqrt(low * high)
    ratios = [round(float(ratio), 2) for ratio in (min(low, middle / 1.5), middle, max(high, middle * 1.5))]
    stock_fits = flat > 0.4 and tall < 2.5
    plan.choose(
        "model.anchor_ratios",
        list(_STOCK.anchor_ratios) if stock_fits else ratios,
        f"most objects are {flat:.1f} to {tall:.1f} times as tall as wide",
    )


def _plan_counts(plan: Plan, profile: Profile, val: Profile, effort: float, hardware: Hardware) -> None:
    most = int(max(profile.counts.max(), val.counts.max(initial=0)))
    plan.choose("model.max_detections", detection_limit(most), f"an image holds up to {most} objects")
    whole, seen = _pixels(plan, profile)
    crowd = float(np.quantile(profile.counts * seen / whole, 0.9))
    enough = 1000 if plan["recipe"] == "torchvision" else min(round_up(np.median(whole) / 256, 100), 1000)
    plan.choose(
        "model.test_proposals",
        max(enough, 3 * plan["model.max_detections"]),
        "grows with the image, and three for each detection",
    )
    why = f"a training sample holds up to {crowd:.0f} objects; longer runs get more"
    plan.choose("model.proposals", round_up(max(_between(500, 2000, effort), min(3 * crowd, 4000)), 100), why)
    plan.choose(
        "model.box_rois", round_up(_between(128, 512, effort), 32), "the box head is cheap; longer runs get more"
    )
    plan.choose("model.positive_fraction", 0.25, "stock's")
    plan.choose(
        "model.mask_rois", round(_between(4, 64, effort)), "each costs as much as 37 box RoIs; longer runs get more"
    )
    batch = min(8 if hardware.gpu else round(_between(2, 8, effort)), max(2, int((whole / seen).sum()) // 4))
    plan.choose(
        "train.batch_size",
        batch * hardware.ranks,
        "fills a GPU" if hardware.gpu else "on a CPU, more steps beat larger ones",
    )


def _plan_length(plan: Plan, profile: Profile, hardware: Hardware) -> None:
    batch, (whole, seen) = plan["train.batch_size"], _pixels(plan, profile)
    masks = min(plan["model.mask_rois"], 10 * float(np.mean(profile.counts * seen / whole)))
    gflop = batch * cost.training_gflop(seen.mean(), plan["model.box_rois"], masks) + cost.STEP_OVERHEAD
    gflop *= cost.STOCK_ENGINE if plan["model.engine"] == "torchvision" else 1
    gflop *= cost.V2_MODEL if plan["model.name"].endswith("v2") else 1
    step_seconds = gflop / hardware.gflops
    epochs, steps, minutes = (plan[f"train.{key}"] for key in ("epochs", "max_steps", "max_minutes"))
    if not (epochs or steps or minutes):
        # 150 passes over a hundred images, 25 over a hundred thousand.
        views = float((whole / seen).sum())
        steps = max(150 * views * min(1, 100 / views) ** 0.26, 3000) / batch
        why = "enough passes for this many images"
        if not hardware.gpu and steps * step_seconds > 60 * DEFAULT_CPU_MINUTES:
            steps, why = 60 * DEFAULT_CPU_MINUTES / step_seconds, f"about {DEFAULT_CPU_MINUTES} minutes on this CPU"
        plan.values["train.max_steps"] = steps = round_up(steps, 10)
        plan.reasons["train.max_steps"] = why
    limits = steps, epochs and epochs * len(whole) / batch, minutes and 60 * minutes / step_seconds
    plan.steps = min(filter(None, limits))
    plan.seconds = plan.steps * step_seconds


def _plan_optimiser(plan: Plan, trained_heads: bool) -> None:
    scratch, batch = plan["model.weights"] == "none", plan["train.batch_size"]
    plan.choose(
        "model.trainable_layers",
        5 if scratch else 3,
        "nothing is pretrained" if scratch else "the first stage is costly and general",
    )
    plan.choose("train.optimizer", "adamw", "learns new layers in far fewer steps than SGD")
    if plan["train.optimizer"] == "sgd":
        plan.choose("train.lr", 0.0025 * batch, "the tutorial's 0.005 for two images, in proportion")
        plan.choose("train.weight_decay", 0.0005, "the tutorial's")
    rate = (2e-4 if trained_heads else 6e-4) * min(batch / 2, 16) ** 0.3 * min(1, 400 / plan.steps) ** 0.25
    plan.choose(
        "train.lr",
        float(f"{rate:.2g}"),
        ("trained" if trained_heads else "new") + " heads; up with the batch, down with the length",
    )
    plan.choose("train.weight_decay", 0.05, "usual for AdamW")
    plan.choose(
        "train.backbone_lr_factor", 1.0 if scratch else 0.3, "all is new" if scratch else "keeps pretrained features"
    )
    plan.choose(
        "train.warmup_steps",
        min(round(max(plan.steps / 20, min(plan.steps / 4, 15))), 500),
        "about a twentieth of the run",
    )


def _plan_regularisation(plan: Plan, profile: Profile) -> None:
    whole, seen = _pixels(plan, profile)
    passes = plan.steps * plan["train.batch_size"] / (len(whole) * np.median(whole / seen))
    strength = float(np.clip(math.log(passes / 4) / math.log(25), 0, 1))  # 0 at 4 passes, 1 at 100
    why = f"the run makes about {passes:.0f} passes over the data"
    widest = 0.4 if plan["data.scale"] else 0.7
    plan.choose("augment.scale_jitter", round(0.1 + (widest - 0.1) * strength, 2), why)
    plan.choose("augment.colour", round(0.3 * strength, 2), why)
    plan.choose(
        "train.average",
        round(1 - 25 / plan.steps, 5) if plan.steps >= 500 else 0.0,
        "averages the last 4% of a run of 500 steps or more",
    )
    rarest = profile.class_images[profile.class_images > 0].min() / len(whole)
    plan.choose(
        "train.repeat_threshold", round(0.1 + 0.2 * strength, 2), f"the rarest class is in {rarest:.0%} of images"
    )


def _plan_validation(plan: Plan, val: Profile, hardware: Hardware) -> None:
    detections = np.minimum(2 * val.counts + 20, plan["model.max_detections"]).sum()
    gflop = cost.inference_gflop(
        _pixels(plan, val)[0].sum(), len(val.counts) * plan["model.test_proposals"], detections
    )
    seconds = max(gflop / hardware.inference_gflops, 0.03 * len(val.counts) / hardware.ranks) + 2
    # Few are worth their time in a short run: the last is nearly always the best.
    count = int(np.clip(min(plan["train.val_time_share"] * plan.seconds / seconds / 2, plan.steps / 100), 1, 20))
    plan.choose("train.validations", max(count, 4 * (plan["train.patience"] or 0)), f"each takes about {seconds:.0f} s")


def _sized_by_user(plan: Plan) -> bool:
    never_resized = plan["data.scale"] is None and plan["data.image_size"] is None
    return never_resized or any(plan[key] not in (AUTO, None) for key in SIZE_KEYS)


def _factors(plan: Plan, profile: Profile) -> np.ndarray:
    """[I], how much each image is resized."""
    return profile.factors(Resize(*(None if plan[key] == AUTO else plan[key] for key in SIZE_KEYS)))


def _pixels(plan: Plan, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """[I] each: the pixels of each resized image, and of one training sample of it."""
    sizes = profile.image_sizes * _factors(plan, profile)[:, None]
    return sizes.prod(1), np.minimum(sizes, plan["augment.crop"] or math.inf).prod(1)


def _between(low: float, high: float, effort: float) -> float:
    return low * (high / low) ** effort
