"""From the user's options and the data's profile to what will run. It is a pure function, and gives its reasons.

Most rules slide with one *effort*, from 0 (a few minutes on a small CPU) to 1 (near stock's settings). A pair of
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
from segtrain.model.spec import PROPOSALS_PER_DETECTION, ModelSpec, detection_limit
from segtrain.runtime.console import some
from segtrain.structures import Resize, round_up
from segtrain.training import cost
from segtrain.training.cost import Hardware
from segtrain.training.plan_view import (
    LEAST_OBJECT,
    LEAST_THICKNESS,
    Choices,
    View,
    at,
    erased_classes,
    finer_by,
    piece_overlap,
    plan_view,
    sized_by_user,
    two_digits,
)

STOCK = ModelSpec([])
EFFORTS = np.linspace(1, 0, 21).tolist()
SAMPLES = 1_500, 100_000  # The effort is the highest at which the run still sees this many.
LEAST_GPU_EFFORT = 0.5  # A GPU idles on smaller work.
OBJECTS_SKETCHED = 20_000  # enough for quantiles, and quick to plan from many times

SMALLEST_TILE, OVERLAP_PER_OBJECT, OVERLAP_MARGIN = 1024, 1.25, 32

# Anchors.
FIRST_ANCHOR, ANCHOR_SPAN, MOST_ANCHOR = (8, 32), 16, 1024  # limits of the first; the last over the first, at least
STOCK_RATIOS_FIT, RATIO_LIMITS, LEAST_RATIO_STEP = (0.4, 2.5), (0.125, 8), 1.5

# Counts, for each image.
PROPOSALS, MOST_PROPOSALS, PIXELS_PER_TEST_PROPOSAL = (500, 2000), 4000, 256
BOX_ROIS, MASK_ROIS, MASK_ROIS_PER_OBJECT = (128, 512), (4, 64), 10
CPU_BATCH, GPU_BATCH, LEAST_STEPS_PER_PASS = (2, 8), 8, 4

# Length: 150 passes over a hundred views, and 25 over a hundred thousand.
PASSES, AT_VIEWS, PASSES_EXPONENT, LEAST_SAMPLES = 150, 100, 0.26, 3000
DEFAULT_CPU_MINUTES = 30

# The optimiser. AdamW's rate is for a batch of 2 and 400 steps.
RATE_FOR_NEW_HEADS, RATE_FOR_TRAINED_HEADS, RATE_STEPS = 6e-4, 2e-4, 400
BATCH_EXPONENT, MOST_BATCH_GAIN, STEPS_EXPONENT = 0.3, 16, 0.25
SGD_RATE_PER_IMAGE, SGD_DECAY, ADAMW_DECAY = 0.0025, 0.0005, 0.05
BACKBONE_RATE = 0.3
WARMUP_PARTS, USUAL_WARMUP, MOST_WARMUP = 20, 15, 500
EMA_PARTS, LEAST_EMA_STEPS = 25, 500  # The average spans one part in that many of the run.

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


def plan(options: Options, train: Profile, val: Profile, hardware: Hardware, trained_heads: bool) -> Plan:
    """`trained_heads` says that the first weights are a whole detector's, and not a backbone's alone."""
    by_recipe = _stock_recipe(options, hardware) if options.recipe == "torchvision" else {}
    options = options.updated(by_recipe)
    sketch = train.thinned(OBJECTS_SKETCHED)
    for effort in EFFORTS:
        work = _work(options, train, sketch, val, hardware, effort)
        sees_enough = work.steps * work.batch_size >= at(effort, SAMPLES)
        if sees_enough or (hardware.gpu and effort <= LEAST_GPU_EFFORT):
            break

    optimiser = _optimiser(options, work, trained_heads)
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
    return Plan(config, reasons, work.seconds, _erased_warnings(work, sketch, hardware))


def _stock_recipe(options: Options, hardware: Hardware) -> dict[str, object]:
    """Stock's values, for the settings that the user has left on auto."""
    stock: dict[str, object] = {
        "augment.crop": None,
        "augment.scale_jitter": 0.0,
        "augment.colour": 0.0,
        "model.anchor_sizes": STOCK.anchor_sizes,
        "model.anchor_ratios": STOCK.anchor_ratios,
        "model.proposals": STOCK.proposals,
        "model.box_rois": STOCK.box_rois,
        "model.positive_fraction": STOCK.positive_fraction,
        "model.mask_rois": STOCK.mask_rois,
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


def _work(options: Options, train: Profile, sketch: Profile, val: Profile, hardware: Hardware, effort: float) -> Work:
    choices = Choices()
    view = plan_view(options, choices, sketch, effort)
    model = _model(options, choices, view, train, sketch.cut(view.cut_labels, view.resize, view.crop), val, effort)

    whole, seen = train.pixels(view.resize, view.crop)
    views = float((whole / seen).sum())
    each = GPU_BATCH if hardware.gpu else round(at(effort, CPU_BATCH))
    each = min(each, max(2, int(views) // LEAST_STEPS_PER_PASS))
    why = "fills a GPU" if hardware.gpu else "on a CPU, more steps beat larger ones"
    batch_size = choices.choose("train.batch_size", options.train.batch_size, each * hardware.ranks, why)

    masks = min(model.mask_rois, MASK_ROIS_PER_OBJECT * float(np.mean(train.counts * seen / whole)))
    gflop = batch_size * cost.training_gflop(seen.mean(), model.box_rois, masks) + cost.STEP_OVERHEAD
    if model.engine == "torchvision":
        gflop *= cost.STOCK_ENGINE
    if model.name.endswith("v2"):
        gflop *= cost.V2_MODEL
    step_seconds = gflop / hardware.gflops

    length = Length(options.train.epochs, options.train.max_steps, options.train.max_minutes)
    if length == Length(None, None, None):
        length = _default_length(choices, views, batch_size, step_seconds, hardware)
    steps = min(
        length.max_steps or math.inf,
        (length.epochs or math.inf) * views / batch_size,
        60 * (length.max_minutes or math.inf) / step_seconds,
    )
    return Work(choices, view, model, batch_size, length, steps, steps * step_seconds)


def _model(
    options: Options, choices: Choices, view: View, train: Profile, sketch: Profile, val: Profile, effort: float
) -> ModelConfig:
    asked, choose = options.model, choices.choose
    anchor_sizes = choose("model.anchor_sizes", asked.anchor_sizes, *_anchor_sizes(sketch, view.resize))
    anchor_ratios = choose(
        "model.anchor_ratios", asked.anchor_ratios, *_anchor_ratios(sketch, options.augment.rotate90)
    )

    most = int(max(train.counts.max(), val.counts.max(initial=0)))
    why = f"an image holds up to {most} objects"
    max_detections = choose("model.max_detections", asked.max_detections, detection_limit(most), why)

    whole, seen = train.pixels(view.resize, view.crop)
    for_the_area = STOCK.test_proposals
    if options.recipe == "auto":
        for_the_area = min(round_up(np.median(whole) / PIXELS_PER_TEST_PROPOSAL, 100), STOCK.test_proposals)
    planned = max(for_the_area, PROPOSALS_PER_DETECTION * max_detections)
    why = "grows with the image, and three for each detection"
    test_proposals = choose("model.test_proposals", asked.test_proposals, planned, why)

    crowd = float(np.quantile(train.counts * seen / whole, 0.9))
    planned = round_up(max(at(effort, PROPOSALS), min(PROPOSALS_PER_DETECTION * crowd, MOST_PROPOSALS)), 100)
    why = f"a training sample holds up to {crowd:.0f} objects; longer runs get more"
    proposals = choose("model.proposals", asked.proposals, planned, why)

    why = "the box head is cheap; longer runs get more"
    box_rois = choose("model.box_rois", asked.box_rois, round_up(at(effort, BOX_ROIS), 32), why)
    positive_fraction = choose("model.positive_fraction", asked.positive_fraction, STOCK.positive_fraction, "stock's")
    why = "each costs as much as 37 box RoIs; longer runs get more"
    mask_rois = choose("model.mask_rois", asked.mask_rois, round(at(effort, MASK_ROIS)), why)

    stages, why = STOCK.trainable_layers, "the first stage is costly and general"
    if asked.weights == "none":
        stages, why = 5, "nothing is pretrained"
    return ModelConfig(
        name=asked.name,
        weights=asked.weights,
        engine=asked.engine,
        compile=asked.compile,
        trainable_layers=choose("model.trainable_layers", asked.trainable_layers, stages, why),
        anchor_sizes=anchor_sizes,
        anchor_ratios=anchor_ratios,
        proposals=proposals,
        test_proposals=test_proposals,
        box_rois=box_rois,
        positive_fraction=positive_fraction,
        mask_rois=mask_rois,
        max_detections=max_detections,
    )


def _anchor_sizes(profile: Profile, resize: Resize) -> tuple[list[float], str]:
    small, large = np.quantile(profile.object_sides * profile.factors(resize)[profile.owners], [0.15, 0.99])
    first = int(np.clip(2 ** round(math.log2(small)), *FIRST_ANCHOR))
    last = max(ANCHOR_SPAN * first, min(large, MOST_ANCHOR))
    sizes = np.geomspace(first, last, len(STOCK.anchor_sizes)).round().astype(int).tolist()
    return sizes, f"most objects are {small:.0f} to {large:.0f} px once resized"


def _anchor_ratios(profile: Profile, rotate90: float) -> tuple[list[float], str]:
    flat, tall = np.quantile(profile.object_sizes[:, 0] / profile.object_sizes[:, 1], [0.15, 0.85])
    if rotate90:
        flat, tall = min(flat, 1 / tall), max(tall, 1 / flat)
    why = f"most objects are {flat:.1f} to {tall:.1f} times as tall as wide"
    if flat > STOCK_RATIOS_FIT[0] and tall < STOCK_RATIOS_FIT[1]:
        return list(STOCK.anchor_ratios), why
    low, high = np.clip([flat, tall], *RATIO_LIMITS)
    middle = math.sqrt(low * high)
    ratios = min(low, middle / LEAST_RATIO_STEP), middle, max(high, middle * LEAST_RATIO_STEP)
    return [round(float(ratio), 2) for ratio in ratios], why


def _default_length(choices: Choices, views: float, batch_size: int, step_seconds: float, hardware: Hardware) -> Length:
    """`views` is how many samples it takes to cover the training pictures once."""
    samples = PASSES * views * min(1, AT_VIEWS / views) ** PASSES_EXPONENT
    steps, why = max(samples, LEAST_SAMPLES) / batch_size, "enough passes for this many images"
    if not hardware.gpu and steps * step_seconds > 60 * DEFAULT_CPU_MINUTES:
        steps, why = 60 * DEFAULT_CPU_MINUTES / step_seconds, f"about {DEFAULT_CPU_MINUTES} minutes on this CPU"
    choices.reasons["train.max_steps"] = why
    return Length(epochs=None, max_steps=round_up(steps, 10), max_minutes=None)


def _optimiser(options: Options, work: Work, trained_heads: bool) -> OptimiserConfig:
    asked, choose = options.train, work.choices.choose
    adamw: OptimiserName = "adamw"
    name = choose("train.optimizer", asked.optimizer, adamw, "learns new layers in far fewer steps than SGD")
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
        decay = choose("train.weight_decay", asked.weight_decay, ADAMW_DECAY, "usual for AdamW")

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
    augment = AugmentConfig(
        hflip=asked.hflip,
        vflip=asked.vflip,
        rotate90=asked.rotate90,
        crop=work.view.crop,
        scale_jitter=choose("augment.scale_jitter", asked.scale_jitter, jitter, why),
        colour=choose("augment.colour", asked.colour, round(MOST_COLOUR * strength, 2), why),
    )
    rarest = train.class_images[train.class_images > 0].min() / len(whole)
    threshold = round(REPEAT_THRESHOLD + REPEAT_THRESHOLD_GAIN * strength, 2)
    why = f"the rarest class is in {rarest:.0%} of images"
    return augment, choose("train.repeat_threshold", options.train.repeat_threshold, threshold, why)


def _validations(options: Options, work: Work, val: Profile, hardware: Hardware) -> int:
    """Few are worth their time in a short run, where the last is nearly always the best."""
    asked, images = options.train, len(val.counts)
    detections = np.minimum(2 * val.counts + 20, work.model.max_detections).sum()  # with the doubtful ones
    gflop = cost.inference_gflop(
        val.pixels(work.view.resize, work.view.crop)[0].sum(), images * work.model.test_proposals, detections
    )
    seconds = max(gflop / hardware.inference_gflops, LEAST_SECONDS_PER_IMAGE * images / hardware.ranks)
    seconds += SCORING_SECONDS
    affordable = asked.val_time_share * work.seconds / seconds / 2
    count = int(np.clip(min(affordable, work.steps / LEAST_STEPS_BETWEEN), 1, MOST_VALIDATIONS))
    count = max(count, VALIDATIONS_PER_PATIENCE * (asked.patience or 0))
    return work.choices.choose("train.validations", asked.validations, count, f"each takes about {seconds:.0f} s")


def _validation(options: Options, view: View, train: Profile) -> ValidationConfig:
    """Tiles overlap by more than the largest objects, so that each is whole in one of them."""
    asked = options.predict
    overlap = round_up(OVERLAP_PER_OBJECT * train.reach(view.resize, 0.999) + OVERLAP_MARGIN, 64)
    planned = max(SMALLEST_TILE, 3 * overlap) if view.crop or view.resize.scale else None
    if view.cut_labels:  # The model knows long objects only as pieces that end at a border, so it gets such pieces.
        planned, overlap = view.crop, piece_overlap(train, view.resize)
    return ValidationConfig(
        scorer=options.evaluate.scorer,
        tile_size=planned if asked.tile_size == AUTO else asked.tile_size,
        tile_overlap=overlap,
        flip=asked.flip,
        score_threshold=None if asked.score_threshold == AUTO else asked.score_threshold,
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
    sizes = {"data.scale": finer.scale, "data.image_size": finer.long_side, "data.short_side": finer.short_side}
    settings = " ".join(f"{key}={value:g}" for key, value in sizes.items() if value)
    crop = work.view.crop and round_up(work.view.crop * max(erased.values()), 32)
    if crop:
        settings += f" augment.crop={crop}"
    gflop = cost.training_gflop(sketch.pixels(finer, crop)[1].mean(), work.model.box_rois, work.model.mask_rois)
    minutes = math.ceil(SAMPLES[0] * gflop / hardware.gflops / 60)
    names = some([sketch.class_names[label - 1] for label in erased], 12)
    return [
        f"At this scale most objects of {names} are under {LEAST_THICKNESS} px thick or {LEAST_OBJECT} px across, and "
        f"will hardly be learned. It would take {settings}, and train.max_minutes={minutes} or more on this machine."
    ]
