"""The part of the plan that says how the network sees the pictures: their scale, and whole or in crops.

A pair of constants gives a value at no effort and at full effort. Sizes are in pixels, once resized.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from segtrain.config.options import AUTO, Auto, DataOptions, Options
from segtrain.data.classes import as_named_in
from segtrain.data.profile import Profile
from segtrain.model.predictors import known_classes
from segtrain.model.spec import ModelSpec
from segtrain.runtime.console import some
from segtrain.structures import Resize, round_up

MEDIAN_OBJECT, SMALL_OBJECT = (29, 56), (8, 16)  # the second is the tenth percentile
SMALL_REACH = 0.4  # Objects are small if nearly all span less than this share of their picture.
NEARLY_ALL = 0.97
STEADY_SIZE = 1.15  # A fixed scale is used unless objects vary this much more in pixels than in share of the frame.
MOST_SCALE, MOST_ENLARGEMENT = (2, 3), (1, 2)  # at a fixed scale; at a fixed size
NEAR_ONE = 0.8, 1.2  # A scale in between is not worth the resampling.
LEAST_SCALED_SIDE, LEAST_SIDE, MOST_WHOLE_SIDE = (192, 640), (224, 800), (256, 1333)
CROP, CROP_PER_OBJECT, MOST_CROP = (160, 640), 1.6, 1024

# Each class's median object.
LEAST_THICKNESS, LEAST_OBJECT = 2, 6  # Under either, the class is erased.
LEAST_OBJECTS = 3  # Fewer teach nothing at any scale.
THICKNESS = 3, 4  # what an erased class is given, with SMALL_OBJECT
DRAWN_THICKNESS = 4, 8  # A class that is taken from the pixels is given this, since its score hangs on its edges.
LONG = 20  # An object this many times as long as it is thick can be known from any piece of it.
CROP_PER_WHOLE_SIDE = 2  # To save a class, a crop may have this many times the side of the largest whole picture.
LEAST_OVERLAP, OVERLAP_PER_WHOLE_OBJECT, OVERLAPS_PER_CROP = 64, 1.1, 3  # of tiles as large as crops

# The first weights' scale is kept if the plan's own would be only this many times as fine.
KEPT_FOR_KNOWN_OBJECTS = 2  # than the plan's at no effort
KEPT_AT_FULL_EFFORT, MOST_PICTURES = (0.5, NEAR_ONE[1]), 0.8  # for other objects; at less effort, NEAR_ONE
AS_TRAINED = "as the first weights were trained"

Value = TypeVar("Value")


@dataclass
class Choices:
    reasons: dict[str, str] = field(default_factory=dict)

    def choose(self, key: str, asked: Value | Auto, planned: Value, reason: str) -> Value:
        """The planned value, unless the user has given one."""
        if asked == AUTO:
            self.reasons[key] = reason
            return planned.item() if isinstance(planned, np.generic) else planned  # NumPy's numbers cannot be saved.
        self.reasons.setdefault(key, "as given")
        return asked  # type: ignore[return-value]


class FirstHeads(NamedTuple):
    """First weights that have heads."""

    spec: ModelSpec
    known: dict[int, str]  # by the data's label, the name that they have for the class
    knows_the_objects: bool  # They have half of the data's classes, or it has half of theirs. So there is much to lose.

    @classmethod
    def of(cls, spec: ModelSpec, class_names: list[str]) -> "FirstHeads":
        names = as_named_in(class_names, spec.class_names)
        known = {names.index(name) + 1: name for name in known_classes(spec, names)}
        return cls(spec, known, bool(known) and 2 * len(known) >= min(len(class_names), len(spec.class_names)))


class View(NamedTuple):
    resize: Resize
    crop: int | None
    cut_labels: tuple[int, ...]  # of long classes, which are learned in pieces
    pixel_labels: tuple[int, ...]  # of thin classes that are taken from the pixels, and so need no joining


def plan_view(
    options: Options,
    choices: Choices,
    profile: Profile,
    pixel_labels: tuple[int, ...],
    trained: FirstHeads | None,
    effort: float,
) -> View:
    """Small objects are trained on in crops, which cost the same however large the picture is."""
    data = options.data
    if sized_by_user(data):
        why_scale = "as given"
        resize = Resize(
            scale=None if data.scale == AUTO else data.scale,
            long_side=None if data.image_size == AUTO else data.image_size,
            short_side=None if data.short_side == AUTO else data.short_side,
        )
        crop, why = None, "whole images"
    else:
        resize, why_scale = _resize_for(profile, effort)
        crop, why = _crop_for(profile, resize, effort) if _are_small(profile) else (None, "whole images")
        erased = _too_coarse(profile, resize, pixel_labels, effort)
        if erased and options.augment.crop is not None and (finer := _finer(profile, resize, crop, erased, effort)):
            resize, crop, why = finer
            why_scale = (
                f"keeps small and thin classes visible: {some([profile.class_names[label - 1] for label in erased])}"
            )
        if trained and _suits(trained, profile, resize, bool(pixel_labels), effort):
            planned, resize, why_scale = resize, trained.spec.preprocess.resize, AS_TRAINED
            if _times_as_fine(profile, planned, resize) > NEAR_ONE[1]:
                why_scale += f"; a new model would get {as_typed(planned)}"
            if crop or np.median(profile.image_sizes.max(1) * profile.factors(resize)) > MOST_WHOLE_SIDE[1]:
                crop, why = _crop_for(profile if _are_small(profile) else _compact(profile), resize, effort)
    choices.reasons |= dict.fromkeys(_as_settings(resize), why_scale)
    if not crop and not _are_small(profile):
        why = f"whole images: objects reach {_reach(profile):.0%} of one"
    if crop and _cut_labels(profile, resize, crop):
        crop = max(crop, round_up(OVERLAPS_PER_CROP * piece_overlap(profile, resize), 64))
        why = "holds compact objects whole, and cuts long ones"
    crop = choices.choose("augment.crop", options.augment.crop, crop, why)
    return View(resize, crop, _cut_labels(profile, resize, crop) if crop else (), pixel_labels)


def erased_classes(profile: Profile, resize: Resize) -> dict[int, float]:
    """The labels of the classes that resizing leaves too small or thin, and how much finer each would have to be."""
    erased = {}
    for label, (thickness, side, factor) in _class_medians(profile, resize).items():
        finer = min(max(LEAST_THICKNESS / thickness, LEAST_OBJECT / side), 1 / factor)  # Enlarging restores nothing.
        if finer > 1 and factor < NEAR_ONE[0] and len(profile.by_class[label]) >= LEAST_OBJECTS:
            erased[label] = finer
    return erased


def piece_overlap(profile: Profile, resize: Resize) -> int:
    """Of tiles that cut long objects. It still holds the compact ones whole."""
    compact = _compact(profile)
    largest = compact.reach(resize, NEARLY_ALL) if len(compact.labels) else 0
    return max(round_up(OVERLAP_PER_WHOLE_OBJECT * largest, 64), LEAST_OVERLAP)


def sized_by_user(data: DataOptions) -> bool:
    never_resized = data.scale is None and data.image_size is None
    return never_resized or any(size not in (AUTO, None) for size in (data.scale, data.image_size, data.short_side))


def at(effort: float, ends: tuple[float, float]) -> float:
    """Between the values at no effort and at full effort, on a log scale."""
    low, high = ends
    return low * (high / low) ** effort


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def as_typed(resize: Resize) -> str:
    return " ".join(f"{key}={value:g}" for key, value in _as_settings(resize).items())


def finer_by(resize: Resize, times: float) -> Resize:
    if resize.long_side or resize.short_side:
        sides = (round_up(side * times, 32) if side else None for side in (resize.long_side, resize.short_side))
        return Resize(resize.scale and two_digits(resize.scale * times), *sides)
    return Resize(scale=_tidy_scale((resize.scale or 1) * times))


def _resize_for(profile: Profile, effort: float) -> tuple[Resize, str]:
    """Microscopes keep objects' size in pixels from picture to picture; cameras keep their share of the frame."""
    long_sides, sides = profile.image_sizes.max(1), profile.object_sides
    shares, native = sides / long_sides[profile.owners], float(np.median(long_sides))

    def zoom_for(sizes: np.ndarray) -> float:
        for_the_median = at(effort, MEDIAN_OBJECT) / np.median(sizes)
        for_the_small = at(effort, SMALL_OBJECT) / np.quantile(sizes, 0.1)
        return float(max(for_the_median, for_the_small))

    if _are_small(profile) and np.log(sides).std() <= STEADY_SIZE * np.log(shares).std():
        scale = min(zoom_for(sides), at(effort, MOST_SCALE))
        scale = max(scale, min(1, at(effort, LEAST_SCALED_SIDE) / native))
        why = f"objects are small, {np.median(sides):.0f} px at the median, whatever the image's size"
        return Resize(scale=_tidy_scale(scale)), why

    side = max(zoom_for(shares), at(effort, LEAST_SIDE))
    side = min(side, at(effort, MOST_ENLARGEMENT) * native)
    if not _are_small(profile):
        side = min(side, at(effort, MOST_WHOLE_SIDE))
    long_side = max(round(side / 32) * 32, 64)
    return Resize(
        long_side=long_side
    ), f"makes the median object {np.median(shares) * long_side:.0f} px; longer runs get more"


def _suits(trained: FirstHeads, profile: Profile, planned: Resize, has_thin_classes: bool, effort: float) -> bool:
    """Whether the scale of the first weights serves as well as the `planned` one."""
    resize, compact = trained.spec.preprocess.resize, _compact(profile)
    if erased_classes(profile, resize).keys() - erased_classes(profile, planned).keys():
        return False
    if len(compact.labels) and compact.reach(resize, NEARLY_ALL) > MOST_WHOLE_SIDE[1]:
        return False
    if trained.knows_the_objects:
        return _times_as_fine(profile, _resize_for(profile, 0)[0], resize) <= KEPT_FOR_KNOWN_OBJECTS
    least, most = KEPT_AT_FULL_EFFORT if effort == 1 else NEAR_ONE
    times = profile.factors(planned) / profile.factors(resize)
    return bool(np.mean((least <= times) & (times <= (1 if has_thin_classes else most))) >= MOST_PICTURES)


def _times_as_fine(profile: Profile, resize: Resize, other: Resize) -> float:
    """For the median object."""
    return float(np.median((profile.factors(resize) / profile.factors(other))[profile.owners]))


def _as_settings(resize: Resize) -> dict[str, float]:
    sizes = {"data.scale": resize.scale, "data.image_size": resize.long_side, "data.short_side": resize.short_side}
    return {key: value for key, value in sizes.items() if value}


def _crop_for(profile: Profile, resize: Resize, effort: float) -> tuple[int, str]:
    largest = profile.reach(resize, NEARLY_ALL) if len(profile.labels) else 0
    crop = round_up(max(at(effort, CROP), min(CROP_PER_OBJECT * largest, MOST_CROP)), 32)
    return crop, f"objects span up to {largest:.0f} px, so a window holds them whole"


def _too_coarse(profile: Profile, resize: Resize, pixel_labels: tuple[int, ...], effort: float) -> dict[int, float]:
    """The labels of the classes that need a finer scale, and how many times finer."""
    erased, times = erased_classes(profile, resize), {}
    for label, (thickness, side, factor) in _class_medians(profile, resize).items():
        wanted = at(effort, DRAWN_THICKNESS if label in pixel_labels else THICKNESS)
        if label in erased or (label in pixel_labels and thickness < wanted and factor < NEAR_ONE[0]):
            times[label] = max(wanted / thickness, at(effort, SMALL_OBJECT) / side)
    return times


def _finer(
    profile: Profile, resize: Resize, crop: int | None, erased: dict[int, float], effort: float
) -> tuple[Resize, int, str] | None:
    """A scale and a crop that show the erased classes, if a crop that the run can afford holds the compact objects."""
    compact, factor, times = _compact(profile), float(np.median(profile.factors(resize))), max(erased.values())
    if len(compact.labels) and _are_small(compact):
        times = max(times, float(np.median(compact.factors(_resize_for(compact, effort)[0]))) / factor)
    times = min(times, 1 / factor)
    is_one_size = (profile.image_sizes.max(1) == profile.image_sizes.max()).all()
    finer = finer_by(Resize(scale=factor) if is_one_size else resize, times)
    needed = CROP_PER_OBJECT * compact.reach(finer, NEARLY_ALL) if len(compact.labels) else 0
    if needed > max(CROP_PER_WHOLE_SIDE * at(effort, MOST_WHOLE_SIDE), crop or 0) or needed > MOST_CROP:
        return None
    return finer, *_crop_for(compact, finer, effort)


def _cut_labels(profile: Profile, resize: Resize, crop: int) -> tuple[int, ...]:
    """Tiles are then no larger than crops, so nothing is cut unless crops hold the compact objects."""
    compact = _compact(profile)
    if len(compact.labels) and compact.reach(resize, NEARLY_ALL) > crop:
        return ()
    spans = {label: profile.only(profile.labels == label).reach(resize, NEARLY_ALL) for label in _long_labels(profile)}
    return tuple(label for label, span in spans.items() if span > crop)


def _class_medians(profile: Profile, resize: Resize) -> dict[int, tuple[float, float, float]]:
    """By label: the thickness and the side of the class's objects once resized, and how much they are resized."""
    factors = profile.factors(resize)[profile.owners]
    columns = np.stack((profile.thickness * factors, profile.object_sides * factors, factors), 1)
    return {label: tuple(np.median(columns[rows], 0).tolist()) for label, rows in profile.by_class.items()}


def _long_labels(profile: Profile) -> list[int]:
    """By length, so that the crumbs beside a tree of vessels do not outvote it."""
    labels, lengths = [], profile.object_sizes.max(1)
    for label, rows in profile.by_class.items():
        is_long = lengths[rows] > LONG * profile.thickness[rows]
        if 2 * lengths[rows][is_long].sum() > lengths[rows].sum():
            labels.append(label)
    return labels


def _compact(profile: Profile) -> Profile:
    return profile.only(~np.isin(profile.labels, _long_labels(profile)))


def _reach(profile: Profile) -> float:
    """The share of its picture's longer side that nearly every object stays within."""
    long_sides = profile.image_sizes.max(1)[profile.owners]
    return float(np.quantile(profile.object_sizes.max(1) / long_sides, NEARLY_ALL))


def _are_small(profile: Profile) -> bool:
    return _reach(profile) < SMALL_REACH


def _tidy_scale(scale: float) -> float:
    return 1.0 if NEAR_ONE[0] < scale < NEAR_ONE[1] else two_digits(scale)
