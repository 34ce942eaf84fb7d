"""Deciding, once for a whole data set, what its mask values mean."""

from dataclasses import dataclass, field, replace

import numpy as np

from segtrain.config import AUTO, DataConfig
from segtrain.console import some
from segtrain.data import mask_files
from segtrain.data.label_maps import LabelMap
from segtrain.data.mask_evidence import Shapes, Survey, look_closely
from segtrain.data.mask_files import COLOUR, VOC_VOID_COLOUR, code_of, spelled
from segtrain.errors import SegtrainError

_USUAL_ON_VALUES = {1, 255, 65535}
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Reading:
    kind: str = "binary"  # binary, instances or classes
    reason: str = ""
    background: int = 0
    void: int | None = None
    by_colour: bool = False  # palette masks are read by colour, not by index
    soft: bool = False  # edges are blurred or noisy: objects are cut at half their brightness
    peak: int = 255  # that brightness
    names: dict[int, str] = field(default_factory=dict)  # of class codes
    only_name: str | None = None  # of the one class of binary and instance masks
    forced: bool = False  # by data.masks
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        meaning = {
            "binary": "binary: each 8-connected region is an object, so objects that touch are merged",
            "instances": "instance ids: each value is one object",
            "classes": (
                "classes: each 8-connected region of a value is an object, so those of one class that touch are merged"
            ),
        }[self.kind]
        void = "" if self.void is None else f", and {spelled(self.void)} is void"
        return f"Masks are {meaning}. Why: {self.reason}. The background is {spelled(self.background)}{void}."


def decide(
    found: Survey, config: DataConfig, label_map: LabelMap | None, class_masks: bool, several_masks: bool
) -> Reading:
    """The reading that the evidence supports. Raises, naming the overrides, where it supports several.

    The layout may say that these are `class_masks`, as in Pascal VOC, or that there are `several_masks` to a picture.
    """
    if class_masks:
        config = replace(config, background=0 if config.background == AUTO else config.background)
        if config.void == AUTO and 255 in found.pixels and len(found.pixels) > 2:
            config = replace(config, void=255)
    if label_map and config.void == AUTO and label_map.void is not None:
        config = replace(config, void=label_map.void)
    if not found.masks:
        return Reading(reason="no mask could be read")
    background = _background(found, config)
    void = None if config.void in (AUTO, None) else code_of(config.void)  # type: ignore[arg-type]
    values = sorted(found.pixels.keys() - {background, void})
    shapes = look_closely(found, background, void) if len(values) > 1 else Shapes(0, 0, 0, 0, 0)
    reading = Reading(
        background=background,
        void=void,
        forced=config.masks != AUTO,
        by_colour=found.by_colour,
        notes=_inverted(found, background),
    )
    if label_map and len(label_map) == 1:
        reading = replace(reading, only_name=label_map.only_name())

    if found.lossy or (config.masks in (AUTO, "binary") and _has_soft_edges(found, values, shapes)):
        return _soft_binary(reading, found, config, shapes)
    if config.void == AUTO:
        void = _void(found, values, config, label_map)
        values = [value for value in values if value != void]
        shapes = look_closely(found, background, void) if void is not None and len(values) > 1 else shapes
    if class_masks or config.masks != AUTO:
        kind, reason = ("classes", "the layout says so") if class_masks else (str(config.masks), "data.masks says so")
    elif several_masks and all(np.isin(mask.codes, values).sum() <= 1 for mask in found.masks):
        kind, reason = "binary", "each file holds one value besides the background"
    else:
        kind, reason = _kind(found, values, shapes, label_map)
    reading = replace(reading, kind=kind, reason=reason, void=void)
    if kind != "classes":
        return reading
    if len(values) > _MOST_CLASSES:
        raise SegtrainError(
            f"The masks hold {len(values):,} values, and {_MOST_CLASSES:,} classes is the limit. "
            "If each is an object, set data.masks=instances."
        )
    names = label_map.names_for(values, _palette(found)) if label_map else {value: spelled(value) for value in values}
    return replace(reading, names=names)


def _background(found: Survey, config: DataConfig) -> int:
    if config.background != AUTO:
        code = code_of(config.background)
        if code != 0 and code not in found.pixels:
            held = some([spelled(value) for value, _ in found.pixels.most_common()], 8)
            raise SegtrainError(
                f"data.background={spelled(code)} is in no mask. Set it to one of their values: {held}."
            )
        return code
    usual, count = found.border.most_common(1)[0]
    if found.lossy:
        bright = sum(n for code, n in found.border.items() if code > max(found.pixels) / 2 > 12)
        usual, count = (usual, bright) if 2 * bright > found.border.total() else (0, 0)
    elif 0 not in found.pixels:
        usual = found.pixels.most_common(1)[0][0]
        raise SegtrainError(
            f"The masks have no clear background: none holds 0 (see {found.masks[0].path}). If {spelled(usual)}, the "
            f"commonest value, is not an object, set data.background={spelled(usual)}; if all are, data.background=0."
        )
    if usual != 0 and 2 * count > found.border.total():
        raise SegtrainError(
            f"The masks' borders are mostly {spelled(usual)}, not 0 (see {found.masks[0].path}). If objects are drawn "
            f"on {spelled(usual)}, set data.background={spelled(usual)}; if it marks the objects, data.background=0."
        )
    return 0


def _inverted(found: Survey, background: int) -> tuple[str, ...]:
    """A note on two-valued masks that look like negatives of the rest."""
    pairs = [mask for mask in found.masks if len(mask.codes) == 2 and background in mask.codes]
    odd = [mask.path for mask in pairs if not mask.border[mask.codes == background].any()]
    if odd and found.border[background] > 0.5 * found.border.total():
        return (f"{len(odd)} masks are all object along their border, unlike the rest; inverted? {some(odd)}",)
    return ()


def _has_soft_edges(found: Survey, values: list[int], shapes: Shapes) -> bool:
    """Antialiased or blurred: a few bright values hold the pixels, and the rest only lead up to them."""
    if len(values) < 4 or any(mask.colours is not None for mask in found.masks):
        return False
    levels, counts = mask_files.brightness(np.array(values)), np.array([found.pixels[value] for value in values])
    top_heavy = counts[levels == levels.max()].sum() > 2 * np.median(counts)
    return levels.max() >= 100 and top_heavy and shapes.on_a_slope > 0.8 and shapes.thin > 0.4


def _soft_binary(reading: Reading, found: Survey, config: DataConfig, shapes: Shapes) -> Reading:
    example = max(found.masks, key=lambda mask: (mask.lossy, len(mask.codes))).path
    levels = mask_files.brightness(np.array(list(found.pixels))) - int(
        mask_files.brightness(np.array(reading.background))
    )
    peak = int(np.abs(levels).max())
    several = shapes.plateau > 0.1 or shapes.other_hue > 0.1
    if config.masks in ("instances", "classes") or (config.masks == AUTO and several) or 0 < peak < 32:
        raise SegtrainError(
            f"The masks' values cannot be told apart after lossy compression or smoothing (see {example}). Export them "
            "again as PNG, without smoothing; or, to take all that is bright as one class, set data.masks=binary."
        )
    cause = "they are saved lossily" if found.lossy else "their values between dark and bright lie along edges"
    peak = min(peak, 96) if several else peak  # low enough to take in the dimmer shades
    return replace(reading, reason=f"{cause}, so they are cut at half brightness", soft=True, peak=peak)


def _void(found: Survey, values: list[int], config: DataConfig, label_map: LabelMap | None) -> int | None:
    """255 beside small ids is often "ignore", and sometimes a class."""
    if VOC_VOID_COLOUR in values or (255 in values and _palette(found).get(255) == VOC_VOID_COLOUR):
        return VOC_VOID_COLOUR if VOC_VOID_COLOUR in values else 255
    if len(values) < 2 or not (
        values[0] < 0 or (values[-1] in (255, 65535) and values[-2] <= min(253, 4 * len(values) + 16))
    ):
        return None
    odd = values[0] if values[0] < 0 else values[-1]
    example = next((m.path for m in found.masks if odd in m.codes and np.isin(m.codes, values).sum() > 1), None)
    if (example is None and len(values) == 2) or (label_map and odd in label_map.by_code) or config.masks == "binary":
        return None
    raise SegtrainError(
        f"The masks hold {odd} beside small ids{f' (see {example})' if example else ''}. If it marks pixels to "
        f"ignore, set data.void={odd}; if it is a class or an object like the rest, data.void=null."
    )


def _kind(found: Survey, values: list[int], shapes: Shapes, label_map: LabelMap | None) -> tuple[str, str]:
    named = (
        label_map if label_map and len(label_map) > 1 and (label_map.given or len(label_map) >= len(values)) else None
    )
    by_names = "classes", f"{named.source if named else ''} names them"
    if named and (named.given or set(values) <= named.by_code.keys()):
        return by_names
    if len(values) <= 1:
        return (
            by_names
            if named and values and values[0] <= len(named)
            else ("binary", "they hold one value besides the background")
        )
    known = set(values)
    held = [own for mask in found.masks if (own := [code for code in mask.codes.tolist() if code in known])]
    counts = {len(own) for own in held}
    if counts == {1} and known <= _USUAL_ON_VALUES:
        return "binary", f"each holds one of {some(values)} besides the background"
    example = max(found.masks, key=lambda mask: len(mask.codes)).path
    pieces = f"{shapes.in_pieces:.0%} of values make several blobs in a mask"
    if shapes.thin > 0.5 and shapes.in_pieces > 0.25 and len(values) > 8:
        raise SegtrainError(
            f"Most mask values are only specks and lines, as after resizing with smoothing (see {example}). Export the "
            "masks again without it; or set data.masks=binary, data.masks=instances or data.masks=classes."
        )
    counted = np.mean([own == values[: len(own)] for own in held]) >= 0.8
    varies = len(counts) >= 3 or (max(counts) >= 4 and max(counts) - min(counts) >= 2)
    if named and not (counted and varies and shapes.in_pieces < 0.15):
        return by_names
    if not named and shapes.in_pieces < 0.3:
        deep = any(mask.deep for mask in found.masks)  # Classes fit in 8 bits.
        if counted and (varies or deep or max(counts) > (30 if len(held) > 2 else 10)):
            return "instances", f"each numbers its values from the first, up to {max(counts)}, and {pieces}"
        if len(values) > max(4, 0.6 * sum(map(len, held))) or (
            len(values) > 40 and shapes.in_pieces < 0.1 and (deep or max(counts) > 30)
        ):
            return "instances", f"they hold {len(values):,} different values, and {pieces}"
    recur = f"the same {len(values)} values recur"
    if counts == {1} and len(held) >= 2 * len(values):
        return "classes", f"{recur}, one to a mask"
    if shapes.in_pieces >= (0.15 if not counted else 0.3 if len(counts) == 1 else 0.5):
        return "classes", f"{recur}, and {pieces}"
    raise SegtrainError(
        f"The mask values ({some([spelled(value) for value in values], 6)}) could be object ids or classes (see "
        f"{example}). If each value is one object, set data.masks=instances; if each is a class, data.masks=classes; "
        "if all mean the same, data.masks=binary."
    )


def _palette(found: Survey) -> dict[int, int]:
    """The colour of each palette index in use."""
    tables = (zip(mask.codes.tolist(), mask.colours.tolist()) for mask in found.masks if mask.colours is not None)
    return {index: colour for table in tables for index, colour in table if index < COLOUR}
