"""Deciding, once for a whole data set, what its mask values mean. Where the evidence is thin, the user is asked."""

from dataclasses import replace

import numpy as np

from segtrain.config.options import AUTO, DataOptions
from segtrain.data.label_maps import LabelMap
from segtrain.data.masks import codes, smoothing
from segtrain.data.masks.codes import VOC_VOID_COLOUR, code_of, spelled
from segtrain.data.masks.evidence import Survey, share_in_pieces, study_edges
from segtrain.data.masks.reading import NO_BACKGROUND, Reading
from segtrain.errors import SegtrainError
from segtrain.runtime.console import some

MOST_CLASSES = 1000
USUAL_ON_VALUES = {1, 255, 65535}
USUAL_VOID_VALUES = 255, 65535
ID_GAPS, SPARE_IDS = 4, 16  # n "small ids" reach at most 4 n + 16

# Soft binary masks.
LEAST_BRIGHTNESS = 32  # Dimmer objects drown in JPEG's noise.
LEAST_SOFT_VALUES = 3  # With two, a fringe may be a class of borders.
SAME_SHADE = 0.05  # how far a flat area may be from the usual one, as a share of the brightest value
LEAST_USUAL_SHADE = 0.7  # of the brightest value, which ringing overshoots
MOST_OTHER_SHADES = 0.03  # of the objects' pixels
SAME_HUE, MOST_OTHER_HUES = 0.4, 0.1
LEAST_ON_A_SLOPE = 0.8  # of the pixels between dark and bright, in a blur; ringing has fewer

# Inverted binary masks, by the share of their border that is object.
CLEAR_BORDER, FULL_BORDER = 0.35, 0.65

# Ids or classes, by the share of values that make several blobs in one mask.
ALWAYS_WHOLE, SELDOM_IN_PIECES, OFTEN_IN_PIECES, MOSTLY_IN_PIECES = 0.1, 0.15, 0.3, 0.5
MOSTLY_COUNTED = 0.8  # of the masks number their values from the first, without gaps
SELDOM_RECURRING = 0.6  # distinct values in the set, for each value in a mask
FEW_VALUES, MANY_VALUES = 4, 40  # in the set
MANY_IN_A_MASK, MANY_IN_A_LONE_MASK = 30, 10  # more classes than a picture usually holds


def decide(
    found: Survey, options: DataOptions, label_map: LabelMap | None, class_masks: bool, several_masks: bool
) -> Reading:
    """The reading that the evidence supports. Raises, naming the overrides, where it supports several.

    The layout may say that these are `class_masks`, as in Pascal VOC, or that there are `several_masks` to a picture.
    """
    if not found.masks:
        return Reading(reason="no mask could be read")
    chosen = not several_masks and _picks_among_values(found, options, label_map)
    background = _background(found, options, label_map, class_masks, chosen)
    void = _stated_void(found, options, label_map, class_masks)
    reading = Reading(
        background=background,
        void=void,
        by_colour=found.by_colour,
        smoothed=found.smoothed,
        forced=options.masks != AUTO,
    )
    if soft := _unless_exact(reading, found, options):
        return _with_inverted(soft, found, options)

    if void is None and options.void == AUTO:
        void = _likely_void(found, background, options, label_map, chosen)
    values = sorted(found.pixels.keys() - {background, void})
    if class_masks:
        kind, reason = "classes", "the layout says so"
    elif options.masks != AUTO:
        kind, reason = str(options.masks), "data.masks says so"
    elif chosen and len(values) > 1:
        kind, reason = "classes", "data.only_classes picks among them"
    elif several_masks and all(np.isin(mask.codes, values).sum() <= 1 for mask in found.masks):
        kind, reason = "binary", "each file holds one value besides the background"
    else:
        in_pieces = share_in_pieces(found, background, void) if len(values) > 1 else 0.0
        kind, reason = _kind(found, values, in_pieces, label_map, options.single_class)
    reading = replace(reading, kind=kind, reason=reason, void=void)
    if kind == "classes":
        return replace(reading, names=_class_names(found, values, label_map, options))
    return _with_inverted(reading, found, options) if kind == "binary" else reading


def _picks_among_values(found: Survey, options: DataOptions, label_map: LabelMap | None) -> bool:
    """Whether data.only_classes says that the values are classes. It does not, where they are plainly ids."""
    if not options.only_classes or options.masks not in (AUTO, "classes") or found.lossy or len(found.pixels) <= 2:
        return False
    if options.masks == "classes":
        return True
    is_crowded = max(len(mask.codes) for mask in found.masks) > MANY_IN_A_MASK
    are_ids = is_crowded and share_in_pieces(found, 0, None) < ALWAYS_WHOLE
    return not are_ids and not (label_map and len(label_map) == 1)


def _background(
    found: Survey, options: DataOptions, label_map: LabelMap | None, class_masks: bool, chosen: bool
) -> int:
    if options.background != AUTO:
        code = code_of(options.background)
        if code != 0 and code not in found.pixels:
            held = some([spelled(value) for value, _ in found.pixels.most_common()], 8)
            raise SegtrainError(
                f"data.background={spelled(code)} is in no mask. Set it to one of their values: {held}."
            )
        return code
    if chosen:  # All that is not chosen becomes background, and 0 may be chosen too.
        zero = {"0", label_map.by_code.get(0, "0").casefold() if label_map else "0"}
        return NO_BACKGROUND if zero & {str(name).casefold() for name in options.only_classes or ()} else 0
    if class_masks:
        return 0

    example = found.masks[0].path
    scenes = "If every value is a class, as in street scenes, name those to find with data.only_classes."
    if 0 not in found.pixels and not found.lossy:
        usual = spelled(found.pixels.most_common(1)[0][0])
        raise SegtrainError(
            f"The masks have no clear background: none holds 0 (see {example}). If {usual}, the commonest value, is "
            f"not an object, set data.background={usual}; if all are, data.background=0. {scenes}"
        )
    commonest, count = found.border.most_common(1)[0]
    if found.lossy:  # Its bright values are many.
        half = max(max(found.pixels), LEAST_BRIGHTNESS) / 2
        count = sum(pixels for code, pixels in found.border.items() if code > half)
    if commonest != 0 and 2 * count > found.border.total():
        usual = spelled(commonest)
        raise SegtrainError(
            f"The masks' borders are mostly {usual}, not 0 (see {example}). If objects are drawn on {usual}, set "
            f"data.background={usual}; if it marks the objects, data.background=0. {scenes}"
        )
    return 0


def _stated_void(found: Survey, options: DataOptions, label_map: LabelMap | None, class_masks: bool) -> int | None:
    """By the settings, the layout or the label map."""
    if options.void != AUTO:
        return None if options.void is None else code_of(options.void)
    if class_masks and 255 in found.pixels and len(found.pixels) > 2:
        return 255
    return label_map.void if label_map else None


def _likely_void(
    found: Survey, background: int, options: DataOptions, label_map: LabelMap | None, chosen: bool
) -> int | None:
    """255 or -1 beside small ids is often "ignore", and sometimes a class."""
    values = sorted(found.pixels.keys() - {background})
    if VOC_VOID_COLOUR in values:
        return VOC_VOID_COLOUR
    if 255 in values and found.palette().get(255) == VOC_VOID_COLOUR:
        return 255
    if len(values) < 2 or options.masks == "binary":
        return None
    highest_small_id = min(ID_GAPS * len(values) + SPARE_IDS, 253)  # With 254 in use, 255 is just the next id.
    if values[0] < 0:
        odd = values[0]
    elif values[-1] in USUAL_VOID_VALUES and values[-2] <= highest_small_id:
        odd = values[-1]
    else:
        return None
    beside = [mask.path for mask in found.masks if odd in mask.codes and np.isin(mask.codes, values).sum() > 1]
    if (not beside and len(values) == 2) or (label_map and odd in label_map.by_code):
        return None
    if chosen:
        return None if str(odd) in map(str, options.only_classes or ()) else odd
    see = f" (see {beside[0]})" if beside else ""
    raise SegtrainError(
        f"The masks hold {odd} beside small ids{see}. If it marks pixels to ignore, set data.void={odd}; "
        "if it is a class or an object like the rest, data.void=null."
    )


def _unless_exact(reading: Reading, found: Survey, options: DataOptions) -> Reading | None:
    """None if the values can be taken as they are. Spoilt masks of one shade are cut; any others are refused."""
    if found.smoothed and not found.lossy:
        return None
    studied = study_edges(found, reading.background, reading.void)
    spoilt = [one.path for one in studied if one.spoilt]
    if not spoilt and not found.lossy:
        return None

    peak = int(codes.contrast(np.array(list(found.pixels)), reading.background).max())
    can_be_cut = peak >= LEAST_BRIGHTNESS or (found.lossy and peak == 0)
    can_be_cut &= found.lossy or len(found.pixels) > LEAST_SOFT_VALUES
    shades = np.concatenate([np.zeros(0), *(one.shades for one in studied)])
    one_shade = _is_one_shade(studied, shades, peak)
    if can_be_cut and (options.masks == "binary" or (options.masks == AUTO and one_shade)):
        cause = "they are saved lossily" if found.lossy else "their other values are blur or noise round one shade"
        rings = sum(one.on_a_slope for one in studied) < LEAST_ON_A_SLOPE * sum(one.between for one in studied)
        dimmest = peak if one_shade or not len(shades) else np.quantile(shades, MOST_OTHER_SHADES)
        return replace(
            reading,
            reason=f"{cause}, so they are cut at half brightness",
            cut=max(float(dimmest), LEAST_BRIGHTNESS) / 2,
            noisy=rings and bool(spoilt),
        )
    if not found.lossy and (options.smoothed is False or options.masks == "binary"):
        return None

    remedies = ["Export them again as PNG, and resize them only by nearest neighbour."]
    if not found.lossy and smoothing.can_be_sharpened(studied):
        remedies.append(
            "Or set data.smoothed=true to remove the fringes; parts thinner than about 5 pixels go with them."
        )
    if can_be_cut and (one_shade or found.lossy):
        remedies.append("If all that is bright is one class, set data.masks=binary.")
    if not found.lossy and (len(found.pixels) <= LEAST_SOFT_VALUES or 2 * len(spoilt) < len(studied)):
        remedies.append("If the thin lines along the edges were drawn on purpose, set data.smoothed=false.")
    raise SegtrainError(
        "The masks' ids or classes are blurred together, as by lossy compression or resizing with smoothing "
        f"(see {some(spoilt or [found.example])}). {' '.join(remedies)}"
    )


def _is_one_shade(studied: list[smoothing.Edges], shades: np.ndarray, peak: int) -> bool:
    """Whether the objects' flat areas all have one brightness and one hue."""
    if len(shades):
        usual = np.median(shades)
        others = int(np.count_nonzero(np.abs(shades - usual) > SAME_SHADE * peak))
        if usual < LEAST_USUAL_SHADE * peak:
            others = len(shades)
        if others > MOST_OTHER_SHADES * sum(one.raised for one in studied):
            return False
    hues = np.concatenate([np.zeros((0, 3)), *(one.hues for one in studied)])
    return not len(hues) or (np.abs(hues - np.median(hues, 0)).max(1) > SAME_HUE).mean() <= MOST_OTHER_HUES


def _with_inverted(reading: Reading, found: Survey, options: DataOptions) -> Reading:
    """Inverted masks stand apart from the rest. Where objects just vary in size, masks of every fullness occur."""
    if options.inverted is False:
        return reading
    full: list[str] = []
    between = 0
    for mask in found.masks:
        inside = reading.foreground(mask.codes, mask.lossy)
        border = mask.border[inside].sum() / mask.border.sum()
        if border >= FULL_BORDER and 2 * mask.pixels[inside].sum() > mask.pixels.sum():
            full.append(mask.path)
        elif border > CLEAR_BORDER:
            between += 1
    stand_apart = 2 * between < len(full) <= len(found.masks) / 2
    if options.inverted is True or stand_apart:
        return replace(reading, inverted=frozenset(full), turn_back=options.inverted is True)
    return reading


def _kind(
    found: Survey, values: list[int], in_pieces: float, label_map: LabelMap | None, single_class: bool
) -> tuple[str, str]:
    """Binary, instances or classes, and why."""
    if label_map and (len(label_map) < 2 or (not label_map.given and len(label_map) < len(values))):
        label_map = None  # It does not name these values.
    by_names = "classes", f"{label_map.source if label_map else ''} names them"
    if label_map and (label_map.given or set(values) <= label_map.by_code.keys()):
        return by_names
    if len(values) <= 1:
        is_named = label_map and values and values[0] <= len(label_map)
        return by_names if is_named else ("binary", "they hold one value besides the background")

    known = set(values)
    held = [own for mask in found.masks if (own := [code for code in mask.codes.tolist() if code in known])]
    counts = {len(own) for own in held}
    if counts == {1} and known <= USUAL_ON_VALUES:
        return "binary", f"each holds one of {some(values)} besides the background"

    pieces = f"{in_pieces:.0%} of values make several blobs in a mask"
    counted = np.mean([own == values[: len(own)] for own in held]) >= MOSTLY_COUNTED
    count_varies = len(counts) > 2 or (max(counts) >= FEW_VALUES and max(counts) - min(counts) > 1)
    if label_map and not (counted and count_varies and in_pieces < SELDOM_IN_PIECES):
        return by_names
    if not label_map and in_pieces < OFTEN_IN_PIECES:
        deep = any(mask.deep for mask in found.masks)  # Classes fit in 8 bits.
        crowded = max(counts) > (MANY_IN_A_MASK if len(held) > 2 else MANY_IN_A_LONE_MASK)
        if counted and (count_varies or deep or crowded):
            return "instances", f"each numbers its values from the first, up to {max(counts)}, and {pieces}"
        seldom_recur = len(values) > max(FEW_VALUES, SELDOM_RECURRING * sum(map(len, held)))
        too_many = len(values) > MANY_VALUES and in_pieces < ALWAYS_WHOLE and (deep or max(counts) > MANY_IN_A_MASK)
        if seldom_recur or too_many:
            return "instances", f"they hold {len(values):,} different values, and {pieces}"

    recur = f"the same {len(values)} values recur"
    if counts == {1} and len(held) >= 2 * len(values):
        return "classes", f"{recur}, one to a mask"
    enough = SELDOM_IN_PIECES
    if counted:  # Values that count up look like ids, and need stronger evidence.
        enough = OFTEN_IN_PIECES if len(counts) == 1 else MOSTLY_IN_PIECES
    if in_pieces >= enough:
        return "classes", f"{recur}, and {pieces}"
    if single_class and in_pieces == 0:
        return "instances", "each value makes one blob, and data.single_class is set"
    raise SegtrainError(
        f"The mask values ({some([spelled(value) for value in values], 6)}) could be object ids or classes (see "
        f"{found.example}). If each value is one object, set data.masks=instances; if each is a class, "
        "data.masks=classes; if all mean the same, data.masks=binary."
    )


def _class_names(found: Survey, values: list[int], label_map: LabelMap | None, options: DataOptions) -> dict[int, str]:
    if len(values) > MOST_CLASSES and not options.single_class:
        raise SegtrainError(
            f"The masks hold {len(values):,} values, and {MOST_CLASSES:,} classes is the limit. "
            "If each is an object, set data.masks=instances."
        )
    if label_map and (options.only_classes or not options.single_class):
        return label_map.names_for(values, found.palette())
    return {value: spelled(value) for value in values}
