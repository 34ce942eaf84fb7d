"""Checking a reading by its result, whatever the form. Where the objects are implausible, the user is asked."""

import numpy as np

from segtrain.config.options import AUTO, DataOptions
from segtrain.data.inspection import Read
from segtrain.data.masks.codes import SPECK_AREA
from segtrain.errors import SegtrainError

LEAST_SPECKS_OF_A_CLASS, MOST_SPECKS_IN_A_CLASS = 20, 0.8
JPEG_BLOCK = 8  # pixels; compression leaves its specks within this of an object
MOST_HUGGING = 0.8  # of the specks; with more that near to an object, they are not dirt
COMPARED = 500  # specks, and larger objects


def ask_about_crowds(good: Read, options: DataOptions) -> None:
    crowds = sum(result.events.get("crowd", 0) for _, result in good)
    if options.crowds == AUTO and 2 * crowds > sum(len(result.class_names) for _, result in good):
        raise SegtrainError(
            f"Most annotations in {options.root} are marked iscrowd, as some tools mark every painted mask. "
            "If they are single objects, set data.crowds=objects; if they are crowds, data.crowds=ignore."
        )


def ask_about_specks(good: Read, mask_classes: list[str], options: DataOptions) -> None:
    """A misreading tends to show as a dust of tiny objects, or as objects with no pixel.

    Noise in mask values may also show as one of the `mask_classes` that holds nothing else.
    """
    if options.min_area != AUTO or not good:
        return
    objects = [result.objects.rows[~result.objects.rows["crowd"]] for _, result in good]
    empty = [result.events.get("empty", 0) for _, result in good]
    specks = [int((own["area"] < SPECK_AREA).sum()) + none for own, none in zip(objects, empty)]
    total = sum(map(len, objects)) + sum(empty)
    if 2 * sum(specks) > total:
        found = f"{sum(specks):,} of {total:,} objects"
    elif name := _class_of_specks(objects, mask_classes):
        found = f"Nearly all objects of the class {name}"
    else:
        return

    worst = int(np.argmax(specks))
    labels = good[worst][0].labels
    remedies = [
        "The labels may have been compressed, resized with smoothing, or drawn at another scale: export them again."
    ]
    if _may_be_dirt(objects[worst]):
        remedies.append(f"If the specks are dirt, set data.min_area={SPECK_AREA} to drop them.")
    remedies.append("If the objects are really that small, set data.min_area=0.")
    raise SegtrainError(
        f"{found} are specks of under {SPECK_AREA} pixels (see {labels.path if labels else options.root}). "
        + " ".join(remedies)
    )


def _class_of_specks(objects: list[np.ndarray], names: list[str]) -> str | None:
    if not names:
        return None
    labels, areas = (np.concatenate([own[column] for own in objects]) for column in ("label", "area"))
    totals = np.bincount(labels, minlength=len(names) + 1)
    specks = np.bincount(labels[areas < SPECK_AREA], minlength=len(names) + 1)
    dusty = np.flatnonzero((specks >= LEAST_SPECKS_OF_A_CLASS) & (specks > MOST_SPECKS_IN_A_CLASS * totals))
    return names[dusty[0] - 1] if len(dusty) else None


def _may_be_dirt(objects: np.ndarray) -> bool:
    """Whether dropping a picture's specks leaves good objects. Where specks hug them, their outlines are bad too."""
    is_speck = objects["area"] < SPECK_AREA
    specks, larger = objects["box"][is_speck][:COMPARED, None], objects["box"][~is_speck][:COMPARED]
    if not len(specks) or not len(larger):
        return False
    gaps = np.maximum(larger[:, :2] - specks[..., 2:], specks[..., :2] - larger[:, 2:]).max(2)
    return bool((gaps.min(1) < JPEG_BLOCK).mean() <= MOST_HUGGING)
