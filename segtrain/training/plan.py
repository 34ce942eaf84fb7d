"""From the user's options and the data's profile to what will run. It is a pure function, and gives its reasons.

Most rules slide with one *effort*, from 0 (a few minutes on a small CPU) to 1 (stock's sample counts). A pair of
constants gives a value at those two ends. docs/training.md explains each rule.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segtrain.config.options import AUTO, OptimiserName, Options
from segtrain.config.run_config import (
    AugmentConfig,
    Length,
    LoopConfig,
    MachineConfig,
    ModelConfig,
    OptimiserConfig,
    RunConfig,
    ValidationConfig,
)
from segtrain.data.profile import Profile
from segtrain.model.spec import PROPOSALS_PER_DETECTION, STOCK, ModelSpec
from segtrain.runtime.console import some
from segtrain.structures import round_up
from segtrain.training import cost
from segtrain.training.cost import Hardware
from segtrain.training.plan_heads import pixel_labels, plan_heads, thin_warnings
from segtrain.training.plan_model import plan_model
from segtrain.training.plan_view import (
    LEAST_OBJECT,
    LEAST_THICKNESS,
    Choices,
    FirstHeads,
    View,
    as_typed,
    at,
    erased_classes,
    finer_by,
    piece_overlap,
    plan_view,
    sized_by_user,
    two_digits,
)

EFFORTS = np.linspace(1, 0, 21).tolist()
SAMPLES = 1_500, 100_000  # The effort is the highest at which the run still sees this many.
LEAST_GPU_EFFORT = 0.5  # A GPU idles on smaller work.
OBJECTS_SKETCHED = 20_000  # enough for quantiles, and quick to plan from many times

SMALLEST_TILE = 2048  # A pass over one takes about 2 GB. Overlaps are paid twice, so only memory calls for tiles.
OVERLAP_PER_OBJECT, OVERLAP_MARGIN = 1.25, 32

MASK_ROIS_PER_OBJECT = 10  # at most, in the estimate of a step's cost
CPU_BATCH, GPU_BATCH, LEAST_BATCH, LEAST_STEPS_PER_PASS = (2, 8), 8, 2, 4  # for each rank
USUAL_BATCH, STEPS_PER_PASS_OF_A_LARGER = 16, 250  # over all GPUs: Mask R-CNN's own; only a large set gets more

# Length: 150 passes over a hundred views, and 25 over a hundred thousand.
PASSES, AT_VIEWS, PASSES_EXPONENT, LEAST_SAMPLES = 150, 100, 0.26, 3000
DEFAULT_CPU_MINUTES, LEAST_GPU_STEPS = 30, 2000

# The optimiser. AdamW's rate is for a batch of 2 and 400 steps.
RATE_FOR_NEW_HEADS, RATE_FOR_TRAINED_HEADS, RATE_STEPS = 6e-4, 2e-4, 400
BATCH_EXPONENT, MOST_BATCH_GAIN, STEPS_EXPONENT = 0.3, 16, 0.25
SGD_RATE_PER_IMAGE, SGD_DECAY, ADAMW_DECAY = 0.0025, 0.0005, 0.05
BACKBONE_RATE = 0.3
WARMUP_PARTS, USUAL_WARMUP, MOST_WARMUP = 20, 15, 500
EMA_PARTS, LEAST_EMA_STEPS = 25, 2000  # The average spans one part in that many of the run.

# Regularisation grows from its first value at FEW_PASSES over the data to its second at MANY_PASSES.
FEW_PASSES, MANY_PASSES = 4, 100
LEAST_JITTER, MOST_JITTER_AT_A_SCALE, MOST_JITTER = 0.1, 0.4, 0.7
MOST_COLOUR, REPEAT_THRESHOLD, REPEAT_THRESHOLD_GAIN = 0.3, 0.1, 0.2

MOST_VALIDATIONS, LEAST_STEPS_BETWEEN, VALIDATIONS_PER_PATIENCE = 20, 100, 4
LEAST_SECONDS_PER_IMAGE, SCORING_SECONDS = 0.03, 2
MOST_WORKERS, CORES_PER_CPU_WORKER = 12, 8


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    reasons: dict[str, str]  # by dotted key
    seconds: float  # expected
    warnings: list[str]

    def rows(self) -> list[tuple[str, str, str]]:
        """Each setting, its value as it would be typed, and the reason."""
        settings = self.config.as_settings()
        typed = {key: "null" if value is None else str(value).replace(" ", "") for key, value in settings.items()}
        return [(key, typed[key], reason) for key, reason in self.reasons.items()]


class Work(NamedTuple):
    """All that follows from the effort."""

    choices: Choices
    view: View
    model: ModelConfig
    batch_size: int
    length: Length
    steps: float  # expected
    seconds: float
    views: float  # the samples that it takes to cover the training pictures once


def plan(options: Options, train: Profile, val: Profile, hardware: Hardware, trained_heads: ModelSpec | None) -> Plan:
    """`trained_heads` describes the first weights, if they are a whole detector's and not a backbone's alone."""
    by_recipe = _stock_recipe(options, hardware) if options.recipe == "torchvision" else {}
    options = options.updated(by_recipe)
    sketch = train.thinned(OBJECTS_SKETCHED)
    trained = FirstHeads.of(trained_heads, train.class_names) if trained_heads else None
    for effort in EFFORTS:
        work = _work(options, train, sketch, val, hardware, trained, effort)
        if _is_affordable(work, effort, hardware):
            break

    optimiser = _optimiser(options, work, trained_heads is not None)
    augment, repeat_threshold = _regularisation(options, work, train)
    asked = options.train
    config = RunConfig(
        seed=options.seed,
        resize=work.view.resize,
        cut_labels=work.view.cut_labels,
        augment=augment,
        model=work.model,
        quiet_predictors=options.recipe == "auto",
        length=work.length,
        optimiser=optimiser,
        loop=LoopConfig(
            batch_size=work.batch_size,
            accumulate=asked.accumulate,
            repeat_threshold=repeat_threshold,
            validations=_validations(options, work, val, hardware),
            val_time_share=asked.val_time_share,
            patience=asked.patience,
            save_every_seconds=asked.save_every_seconds,
            log_every_steps=asked.log_every_steps,
        ),
        validation=_validation(options, work.view, train),
        machine=MachineConfig(
            hardware.precision, hardware.inference_precision, _workers(options, hardware), asked.cache_gb
        ),
    )
    reasons = work.choices.reasons | dict.fromkeys(by_recipe, "recipe=torchvision")
    warnings = _erased_warnings(work, sketch, hardware) + thin_warnings(train, work.model)
    return Plan(config, reasons, work.seconds, warnings)


def _is_affordable(work: Work, effort: float, hardware: Hardware) -> bool:
    """A GPU gets the best model, unless a limit on the time would cost it too many samples."""
    samples, enough = work.steps * work.batch_size, at(effort, SAMPLES)
    if not hardware.gpu:
        return samples >= enough
    return (
        not work.length.max_minutes or samples >= min(enough, _usual_samples(work.views)) or effort <= LEAST_GPU_EFFORT
    )


def _stock_recipe(options: Options, hardware: Hardware) -> dict[str, object]:
    """Stock's values, for the settings that the user has left on auto."""
    stock: dict[str, object] = {
        "augment.crop": None,
        "augment.scale_jitter": 0.0,
        "augment.colour": 0.0,
        "augment.crops_by_objects": False,
        "model.anchor_sizes": STOCK.anchor_sizes,
        "model.anchor_ratios": STOCK.anchor_ratios,
        "model.proposals": STOCK.proposals,
        "model.box_rois": STOCK.box_rois,
        "model.positive_fraction": STOCK.positive_fraction,
        "model.mask_rois": STOCK.mask_rois,
        "model.mask_pool": STOCK.mask_pool,
        "model.mask_margin": STOCK.mask_margin,
        "model.outline_head": options.model.pixel_classes not in (AUTO, []),
        "model.pixel_classes": [],
        "model.balanced_rois": STOCK.balanced_rois,
        "model.quality_scores": STOCK.quality_scores,
        "train.batch_size": 2 * hardware.ranks,
        "train.optimizer": "sgd",
        "train.backbone_lr_factor": 1.0,
        "train.average": 0.0,
        "train.repeat_threshold": 0.0,
    }
    if not sized_by_user(options.data):
        stock |= {
            "data.image_size": STOCK.preprocess.resize.long_side,
            "data.short_side": STOCK.preprocess.resize.short_side,
        }
    asked = options.flat()
    return {key: value for key, value in stock.items() if asked[key] == AUTO}


def _work(
    options: Options,
    train: Profile,
    sketch: Profile,
    val: Profile,
    hardware: Hardware,
    trained: FirstHeads | None,
    effort: float,
) -> Work:
    choices = Choices()
    view = plan_view(options, choices, sketch, pixel_labels(options, choices, train, trained), trained, effort)
    heads = plan_heads(options, choices, train, view.pixel_labels, trained.spec if trained else None, effort)
    as_cut = sketch.cut(view.cut_labels, view.resize, view.crop)
    model = plan_model(options, choices, view, heads, train, as_cut, val, trained, effort)

    whole, seen = train.pixels(view.resize, view.crop)
    views = float((whole / seen).sum())
    batch_size = choices.choose("train.batch_size", options.train.batch_size, *_batch_size(views, hardware, effort))

    masks = min(model.mask_rois, MASK_ROIS_PER_OBJECT * float(np.mean(train.counts * seen / whole)))
    gflop = batch_size * cost.training_gflop(model, seen.mean(), masks) + cost.STEP_OVERHEAD
    if _optimiser_name(options, choices, trained is not None) == "muon":
        gflop += cost.MUON_STEP
    if model.engine == "torchvision":
        gflop *= cost.STOCK_ENGINE
    step_seconds = max(gflop / hardware.gflops, cost.LEAST_GPU_STEP_SECONDS if hardware.gpu else 0)

    length = Length(options.train.epochs, options.train.max_steps, options.train.max_minutes)
    if length == Length(None, None, None):
        length = _default_length(choices, views, batch_size, step_seconds, hardware)
    steps = min(
        length.max_steps or math.inf,
        (length.epochs or math.inf) * views / batch_size,
        60 * (length.max_minutes or math.inf) / step_seconds,
    )
    return Work(choices, view, model, batch_size, length, steps, steps * step_seconds, views)


def _batch_size(views: float, hardware: Hardware, effort: float) -> tuple[int, str]:
    each, why = round(at(effort, CPU_BATCH)), "on a CPU, more steps beat larger ones"
    if hardware.gpu:
        together = max(USUAL_BATCH, int(views) // STEPS_PER_PASS_OF_A_LARGER)
        each = min(GPU_BATCH, together // hardware.ranks)
        why = "fills a GPU" if each == GPU_BATCH else "more would leave a set of this size too few steps"
    return max(min(each, int(views) // LEAST_STEPS_PER_PASS), LEAST_BATCH) * hardware.ranks, why


def _usual_samples(views: float) -> float:
    return max(PASSES * views * min(1, AT_VIEWS / views) ** PASSES_EXPONENT, LEAST_SAMPLES)


def _default_length(choices: Choices, views: float, batch_size: int, step_seconds: float, hardware: Hardware) -> Length:
    steps, why = _usual_samples(views) / batch_size, "enough passes for this many images"
    if hardware.gpu and steps < LEAST_GPU_STEPS:
        steps, why = LEAST_GPU_STEPS, "enough steps, however large the batch is"
    if not hardware.gpu and steps * step_seconds > 60 * DEFAULT_CPU_MINUTES:
        steps, why = 60 * DEFAULT_CPU_MINUTES / step_seconds, f"about {DEFAULT_CPU_MINUTES} minutes on this CPU"
    choices.reasons["train.max_steps"] = why
    return Length(epochs=None, max_steps=round_up(steps, 10), max_minutes=None)


def _optimiser_name(options: Options, choices: Choices, trained_heads: bool) -> OptimiserName:
    name: OptimiserName = "muon"
    why = "learns new layers in far fewer steps than AdamW"
    if trained_heads:
        name, why = "adamw", "suits layers that are trained already"
    return choices.choose("train.optimizer", options.train.optimizer, name, why)


def _optimiser(options: Options, work: Work, trained_heads: bool) -> OptimiserConfig:
    asked, choose = options.train, work.choices.choose
    name = _optimiser_name(options, work.choices, trained_heads)
    if name == "sgd":
        why = "the tutorial's 0.005 for two images, in proportion"
        rate = choose("train.lr", asked.lr, SGD_RATE_PER_IMAGE * work.batch_size, why)
        decay = choose("train.weight_decay", asked.weight_decay, SGD_DECAY, "the tutorial's")
    else:
        rate = RATE_FOR_TRAINED_HEADS if trained_heads else RATE_FOR_NEW_HEADS
        rate *= min(work.batch_size / 2, MOST_BATCH_GAIN) ** BATCH_EXPONENT
        rate *= min(1, RATE_STEPS / work.steps) ** STEPS_EXPONENT
        why = f"{'trained' if trained_heads else 'new'} heads; up with the batch, down with the length"
        rate = choose("train.lr", asked.lr, two_digits(rate), why)
        decay = choose("train.weight_decay", asked.weight_decay, ADAMW_DECAY, "usual for AdamW and Muon")

    factor, why = (1.0, "all is new") if work.model.weights == "none" else (BACKBONE_RATE, "keeps pretrained features")
    factor = choose("train.backbone_lr_factor", asked.backbone_lr_factor, factor, why)
    warmup = max(work.steps / WARMUP_PARTS, min(work.steps / 4, USUAL_WARMUP))
    why = "about a twentieth of the run"
    warmup_steps = choose("train.warmup_steps", asked.warmup_steps, min(round(warmup), MOST_WARMUP), why)
    ema_decay = round(1 - EMA_PARTS / work.steps, 5) if work.steps >= LEAST_EMA_STEPS else 0.0
    why = f"averages the last {1 / EMA_PARTS:.0%} of a run of {LEAST_EMA_STEPS} steps or more"
    average = choose("train.average", asked.average, ema_decay, why)
    return OptimiserConfig(name, rate, factor, decay, warmup_steps, asked.clip_norm, average)  # type: ignore[arg-type]


def _regularisation(options: Options, work: Work, train: Profile) -> tuple[AugmentConfig, float]:
    """The augmentation and the repeat threshold. The more often a picture is seen, the more it must vary."""
    asked, choose = options.augment, work.choices.choose
    whole, seen = train.pixels(work.view.resize, work.view.crop)
    passes = work.steps * work.batch_size / (len(whole) * np.median(whole / seen))
    strength = float(np.clip(math.log(passes / FEW_PASSES) / math.log(MANY_PASSES / FEW_PASSES), 0, 1))
    why = f"the run makes about {passes:.0f} passes over the data"
    most_jitter = MOST_JITTER_AT_A_SCALE if work.view.resize.scale else MOST_JITTER
    jitter = round(LEAST_JITTER + (most_jitter - LEAST_JITTER) * strength, 2)
    by_objects, why_by_objects = True, "AP counts objects, and a crop full of them teaches more"
    if not work.view.crop:
        by_objects, why_by_objects = False, "there are no crops"
    elif work.view.cut_labels:
        by_objects, why_by_objects = False, "a count says nothing of how much there is of a long object"
    augment = AugmentConfig(
        hflip=asked.hflip,
        vflip=asked.vflip,
        rotate90=asked.rotate90,
        crop=work.view.crop,
        scale_jitter=choose("augment.scale_jitter", asked.scale_jitter, jitter, why),
        colour=choose("augment.colour", asked.colour, round(MOST_COLOUR * strength, 2), why),
        crops_by_objects=choose("augment.crops_by_objects", asked.crops_by_objects, by_objects, why_by_objects),
    )
    rarest = train.class_images[train.class_images > 0].min() / len(whole)
    threshold = round(REPEAT_THRESHOLD + REPEAT_THRESHOLD_GAIN * strength, 2)
    why = f"the rarest class is in {rarest:.0%} of images"
    return augment, choose("train.repeat_threshold", options.train.repeat_threshold, threshold, why)


def _validations(options: Options, work: Work, val: Profile, hardware: Hardware) -> int:
    """Few are worth their time in a short run, where the last is nearly always the best."""
    asked, images = options.train, len(val.counts)
    detections = np.minimum(2 * val.counts + 20, work.model.max_detections).sum()  # with the doubtful ones
    proposals = (
        images * work.model.test_proposals if work.model.test_proposals else PROPOSALS_PER_DETECTION * detections
    )
    gflop = cost.inference_gflop(
        work.model, val.pixels(work.view.resize, work.view.crop)[0].sum(), proposals, detections
    )
    seconds = max(gflop / hardware.inference_gflops, LEAST_SECONDS_PER_IMAGE * images / hardware.ranks)
    seconds += SCORING_SECONDS
    # A GPU's speed is a rough guess, so there it is left to the run to skip those that turn out too slow.
    affordable = math.inf if hardware.gpu else asked.val_time_share * work.seconds / seconds / 2
    count = int(np.clip(min(affordable, work.steps / LEAST_STEPS_BETWEEN), 1, MOST_VALIDATIONS))
    count = max(count, VALIDATIONS_PER_PATIENCE * (asked.patience or 0))
    return work.choices.choose("train.validations", asked.validations, count, f"each takes about {seconds:.0f} s")


def _validation(options: Options, view: View, train: Profile) -> ValidationConfig:
    """Tiles overlap by more than the largest objects, so that each is whole in one of them."""
    asked = options.predict
    detected = train.only(~np.isin(train.labels, view.pixel_labels))
    reach = detected.reach(view.resize, 0.999) if len(detected.labels) else 0
    overlap = round_up(OVERLAP_PER_OBJECT * reach + OVERLAP_MARGIN, 64)
    planned = max(SMALLEST_TILE, 3 * overlap) if view.crop or view.resize.scale else None
    if set(view.cut_labels) - set(view.pixel_labels):
        # The model knows long objects only as pieces that end at a border, so it gets such pieces.
        planned, overlap = view.crop, piece_overlap(train, view.resize)
    return ValidationConfig(
        scorer=options.evaluate.scorer,
        tile_size=planned if asked.tile_size == AUTO else asked.tile_size,
        tile_overlap=overlap,
        flip=asked.flip,
        min_objectness=asked.min_objectness,
        suppress_duplicates=None if asked.suppress_duplicates == AUTO else asked.suppress_duplicates,
        score_threshold=asked.score_threshold if isinstance(asked.score_threshold, int | float) else None,
    )


def _workers(options: Options, hardware: Hardware) -> int:
    if options.train.workers != AUTO:
        return options.train.workers
    if hardware.gpu:
        return min(hardware.cores - 1, MOST_WORKERS)
    return hardware.cores // CORES_PER_CPU_WORKER  # On a small CPU, a worker would only take time from the model.


def _erased_warnings(work: Work, sketch: Profile, hardware: Hardware) -> list[str]:
    erased = erased_classes(sketch, work.view.resize)
    if not erased:
        return []
    finer = finer_by(work.view.resize, max(erased.values()))
    settings = as_typed(finer)
    crop = work.view.crop and round_up(work.view.crop * max(erased.values()), 32)
    if crop:
        settings += f" augment.crop={crop}"
    gflop = cost.training_gflop(work.model, sketch.pixels(finer, crop)[1].mean(), work.model.mask_rois)
    minutes = math.ceil(SAMPLES[0] * gflop / hardware.gflops / 60)
    names = some([sketch.class_names[label - 1] for label in erased], 12)
    return [
        f"At this scale most objects of {names} are under {LEAST_THICKNESS} px thick or {LEAST_OBJECT} px across, and "
        f"will hardly be learned. It would take {settings}, and train.max_minutes={minutes} or more on this machine."
    ]
