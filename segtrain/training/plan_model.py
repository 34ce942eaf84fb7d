"""The part of the plan that sizes the detector: its anchors, its limits and how many RoIs it trains on.

A pair of constants gives a value at no effort and at full effort.
"""

import math
from collections.abc import Sequence

import numpy as np

from segtrain.config.options import Options
from segtrain.config.run_config import ModelConfig
from segtrain.data.profile import Profile
from segtrain.model.spec import PROPOSALS_PER_DETECTION, STOCK, detection_limit
from segtrain.structures import Resize, round_up
from segtrain.training import cost
from segtrain.training.plan_heads import Heads
from segtrain.training.plan_view import AS_TRAINED, Choices, FirstHeads, View, at

# Anchors.
FIRST_ANCHOR, ANCHOR_SPAN, MOST_ANCHOR = (8, 32), 16, 1024  # limits of the first; the last over the first, at least
RATIO_LIMITS, LEAST_RATIO_STEP = (0.125, 8), 1.5
# Objects may pass the ends of a set of anchors by these factors; or by the second two, if trained heads know them.
SMALL_SLACK, LARGE_SLACK, RATIO_SLACK = 1.5, 2, 1.25
KNOWN_SMALL_SLACK, KNOWN_RATIO_SLACK = 2, 4
MOST_ANCHOR_STEP = 4  # from one level to the next

# Counts, for each image.
PROPOSALS, MOST_PROPOSALS = (500, 2000), 4000
BOX_ROIS, POSITIVE_FRACTION = (96, 512), (0.5, 0.25)
MASK_ROIS = 4, 64  # with stock's pooler; a smaller one gets as many as cost the same. Full effort takes all objects.
IDLE_COUNTS = 100, 32, 2  # of proposals, box RoIs and mask RoIs, where nothing is predicted with them


def plan_model(
    options: Options,
    choices: Choices,
    view: View,
    heads: Heads,
    train: Profile,
    sketch: Profile,
    val: Profile,
    trained: FirstHeads | None,
    effort: float,
) -> ModelConfig:
    """`sketch` holds some of the training objects, as crops cut them."""
    asked, choose = options.model, choices.choose
    anchor_sizes = choose("model.anchor_sizes", asked.anchor_sizes, *_anchor_sizes(sketch, view.resize, trained))
    anchor_ratios = choose(
        "model.anchor_ratios", asked.anchor_ratios, *_anchor_ratios(sketch, options.augment.rotate90, trained)
    )

    most = int(max(train.counts.max(), val.counts.max(initial=0)))
    why = f"an image holds up to {most} objects"
    max_detections = choose("model.max_detections", asked.max_detections, detection_limit(most), why)

    planned, why = None, "follows what each image holds"
    if options.recipe == "torchvision":
        planned = max(STOCK.test_proposals, PROPOSALS_PER_DETECTION * max_detections)
        why = "stock's, or three for each detection"
    test_proposals = choose("model.test_proposals", asked.test_proposals, planned, why)

    proposals, box_rois, positive_fraction, mask_rois = _training_counts(options, choices, view, heads, train, effort)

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
        **heads._asdict(),
    )


def _training_counts(
    options: Options, choices: Choices, view: View, heads: Heads, train: Profile, effort: float
) -> tuple[int, int, float, int]:
    """For each image: proposals, box RoIs, the share of those that may be objects, and mask RoIs."""
    asked, choose = options.model, choices.choose
    whole, seen = train.pixels(view.resize, view.crop)
    crowd = float(np.quantile(train.counts * seen / whole, 0.9))
    proposals = round_up(max(at(effort, PROPOSALS), min(PROPOSALS_PER_DETECTION * crowd, MOST_PROPOSALS)), 100)
    why_proposals = f"a training sample holds up to {crowd:.0f} objects; longer runs get more"

    box_rois, why_boxes = round_up(at(effort, BOX_ROIS), 32), "longer runs get more"
    fraction = round(at(effort, POSITIVE_FRACTION), 2)
    mask_gflop = cost.mask_gflop(heads.mask_pool)
    mask_rois = max(min(round(at(effort, MASK_ROIS) * cost.MASK_ROI / mask_gflop), int(fraction * box_rois)), 1)
    why_masks = f"each costs as much as {mask_gflop / cost.box_gflop(asked.name):.0f} box RoIs; longer runs get more"
    if effort == 1:
        mask_rois, why_boxes, why_masks = int(fraction * box_rois), "stock's", "stock's"
        why_proposals = f"stock's, or three for each of a sample's {crowd:.0f} objects"

    if len(view.pixel_labels) == len(train.class_names):
        proposals, box_rois, mask_rois = IDLE_COUNTS
        why_proposals = why_boxes = why_masks = "few, since every class is taken from the pixels"
    return (
        choose("model.proposals", asked.proposals, proposals, why_proposals),
        choose("model.box_rois", asked.box_rois, box_rois, why_boxes),
        choose(
            "model.positive_fraction", asked.positive_fraction, fraction, "stock's quarter, or more of few box RoIs"
        ),
        choose("model.mask_rois", asked.mask_rois, mask_rois, why_masks),
    )


def _anchor_sizes(profile: Profile, resize: Resize, trained: FirstHeads | None) -> tuple[list[float], str]:
    small, large = np.quantile(profile.object_sides * profile.factors(resize)[profile.owners], [0.15, 0.99])
    first = int(np.clip(2 ** round(math.log2(small)), *FIRST_ANCHOR))
    last = max(ANCHOR_SPAN * first, min(large, MOST_ANCHOR))
    why = f"most objects are {small:.0f} to {large:.0f} px once resized"
    if trained:
        own, slack = trained.spec.anchor_sizes, KNOWN_SMALL_SLACK if trained.knows_the_objects else SMALL_SLACK
        has_small, has_large = own[0] <= max(slack * small, first), LARGE_SLACK * own[-1] >= min(large, MOST_ANCHOR)
        if has_small and has_large:
            return list(own), AS_TRAINED
        if trained.knows_the_objects:  # The objects that it knows are found on the levels that stay as they are.
            steps = MOST_ANCHOR_STEP ** np.arange(len(own))
            sizes = np.clip(own, 0 if has_large else last / steps[::-1], np.inf if has_small else first * steps)
            return sizes.round().astype(int).tolist(), f"{AS_TRAINED}, but for the ends: {why}"
    return np.geomspace(first, last, len(STOCK.anchor_sizes)).round().astype(int).tolist(), why


def _anchor_ratios(profile: Profile, rotate90: float, trained: FirstHeads | None) -> tuple[list[float], str]:
    flat, tall = np.quantile(profile.object_sizes[:, 0] / profile.object_sizes[:, 1], [0.15, 0.85])
    if rotate90:
        flat, tall = min(flat, 1 / tall), max(tall, 1 / flat)
    why = f"most objects are {flat:.1f} to {tall:.1f} times as tall as wide"

    def fit(ratios: Sequence[float], slack: float) -> bool:
        return min(ratios) / slack < flat and tall < max(ratios) * slack

    if trained and fit(trained.spec.anchor_ratios, KNOWN_RATIO_SLACK if trained.knows_the_objects else RATIO_SLACK):
        return list(trained.spec.anchor_ratios), AS_TRAINED
    if fit(STOCK.anchor_ratios, RATIO_SLACK):
        return list(STOCK.anchor_ratios), why
    low, high = np.clip([flat, tall], *RATIO_LIMITS)
    middle = math.sqrt(low * high)
    ratios = min(low, middle / LEAST_RATIO_STEP), middle, max(high, middle * LEAST_RATIO_STEP)
    return [round(float(ratio), 2) for ratio in ratios], why
