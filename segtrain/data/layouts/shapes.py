"""What the layouts that hold outlines share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from segtrain import rle
from segtrain.config.options import DataOptions
from segtrain.data.names import folder_of, in_mask_folder, stem_of
from segtrain.data.records import Labelled
from segtrain.data.tables import heading
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.runtime.console import some
from segtrain.structures import Mask, Size

FILES_SAMPLED = 50  # to recognise a form that has a file for each picture
ELLIPSE_POINTS = 90
MOST_OUTSIDE = 0.1  # of a picture's objects; with more, they were drawn on another picture
UNIT_SLACK = 0.05  # how far past 0 and 1 a share of the picture's size may stray

# Attributes that may hold the class. The first kind always does; the second may also name single objects.
CLASS_FIELDS = "classification", "class", "classname", "classid", "label", "labels", "category", "celltype"
LIKELY_FIELDS = "name", "names", "type", "object", "objects", "objectname", "group"


class BoxesOnly(BadFile):
    def __init__(self, path: object, where: str = "") -> None:
        reason = f"has boxes only{where}, and Mask R-CNN learns from outlines. Export the labels as polygons or masks."
        super().__init__(path, reason)


@contextmanager
def well_formed(path: str, what: str) -> Iterator[None]:
    """Turn the errors of picking through a malformed file into one that names it."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadFile(path, f"{what} is malformed ({cause}). Correct it, or export the labels again.") from None


def pictures_beside(tree: Tree, labels: list[str]) -> list[str]:
    """The tree's pictures, less those in folders of masks; unless those are most, with label files beside them."""
    beside = {(folder_of(name), stem_of(name)) for name in labels}
    masks = list(filter(in_mask_folder, tree.pictures))
    if 2 * len(masks) > len(tree.pictures) and any((folder_of(name), stem_of(name)) in beside for name in masks):
        return tree.pictures
    return [name for name in tree.pictures if not in_mask_folder(name)] or tree.pictures


def filled(points: Any, size: Size) -> Mask:
    """The inside of a polygon, [n, 2] as x and y."""
    return rle.from_polygons([np.asarray(points, float).ravel().tolist()], size)


def rectangle(x0: float, y0: float, x1: float, y1: float) -> np.ndarray:
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], float)


def ellipse(x: float, y: float, x_radius: float, y_radius: float, radians: float = 0.0) -> np.ndarray:
    """Turned clockwise on the screen, as on an HTML canvas."""
    around = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    points = (x_radius * np.cos(around) + 1j * y_radius * np.sin(around)) * np.exp(1j * radians)
    return np.stack((x + points.real, y + points.imag), 1)


def are_shares(outlines: Iterable[Any]) -> bool:
    """Whether all of a picture's points lie from 0 to 1. As pixels, they would cover nothing."""
    fractional = False
    for outline in outlines:
        values = np.asarray(outline, float)
        if ((values < -UNIT_SLACK) | (values > 1 + UNIT_SLACK)).any():
            return False
        fractional |= bool((values % 1).any())
    return fractional


def require_inside(outlines: Sequence[np.ndarray], size: Size, path: str, picture: str = "its picture") -> None:
    """These forms do not state the picture's size, so that one scaled after labelling shows only in this way."""
    outside = sum(bool((points.min(0) >= size[::-1]).any() or (points.max(0) <= 0).any()) for points in outlines)
    if outside > MOST_OUTSIDE * len(outlines):
        raise BadFile(
            path,
            f"has {outside} of {len(outlines)} outlines outside {picture}, which is {size[1]} x {size[0]}. "
            "Use the picture that they were drawn on, at its size.",
        )


def class_field(attributes: Sequence[Mapping[str, str]], options: DataOptions, path: str, any_name: bool) -> str | None:
    """Which of the objects' attributes holds the class. With `any_name`, it may be called anything."""
    values: dict[str, list[str]] = {}
    for own in attributes:
        for name, value in own.items():
            values.setdefault(name, []).append(value)
    if options.class_field:
        chosen = [name for name in values if heading(name) == heading(options.class_field)]
        if not chosen:
            raise BadFile(
                path,
                f"has no attribute {options.class_field!r}. Set data.class_field to one of: {some([*values], 12)}.",
            )
        return chosen[0]

    recurring = [name for name, given in values.items() if len(set(given)) <= max(len(given) / 2, 1)]
    certain = [name for name in values if heading(name) in CLASS_FIELDS]
    likely = [name for name in recurring if heading(name) in LIKELY_FIELDS]
    candidates = certain or likely or (recurring if any_name else [])
    if not candidates and any_name:  # With few objects, no class recurs.
        candidates = [name for name, given in values.items() if not any(map(_has_digit, given))]
    if len(candidates) > 1 and not options.single_class:
        choices = " or ".join(f"data.class_field={name}" for name in candidates)
        raise SegtrainError(
            f"{path}: it is unclear which attribute holds the class. Set {choices}; or data.single_class=true."
        )
    return candidates[0] if candidates else None


def with_area(objects: Iterable[Labelled | None]) -> tuple[list[Labelled], tuple[str, ...]]:
    """The objects, and an event for each None among them: a line or a point."""
    listed = list(objects)
    kept = [one for one in listed if one is not None]
    return kept, ("no_area",) * (len(listed) - len(kept))


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))
