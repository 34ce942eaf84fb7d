"""The page that `segtrain review` writes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from segtrain.evaluation.label_next import Candidate
from segtrain.evaluation.suspects import KINDS, Suspect
from segtrain.pictures import drawing
from segtrain.report import charts
from segtrain.report.page import render
from segtrain.structures import Box, Instances

SHOWN_OF_A_KIND, CANDIDATES_SHOWN = 24, 12
CROP_SIDE, LEAST_WINDOW, CONTEXT = 240, 48, 2.0  # A crop spans this many times its object.
MEANINGS = {
    "missing": "The model finds an object where the labels have none.",
    "spurious": "The model finds nothing at a label, though it usually finds such objects.",
    "class": "The model finds the same outline, and gives it another class.",
    "outline": "The model finds the object, and its outline agrees less than is usual.",
}


def shown(suspects: Sequence[Suspect]) -> list[Suspect]:
    return [one for kind in KINDS for one in [own for own in suspects if own.kind == kind][:SHOWN_OF_A_KIND]]


def close_ups(suspect: Suspect, picture: np.ndarray, sides: Sequence[Instances], class_names: list[str]) -> list[str]:
    """Of the labels, and of what the model finds. Objects of other classes would only tint the view."""
    x0, y0, x1, y1 = suspect.box
    side = max(round(CONTEXT * max(x1 - x0, y1 - y0)), LEAST_WINDOW)
    (left, right), (top, bottom) = _span(x0, x1, side, picture.shape[1]), _span(y0, y1, side, picture.shape[0])
    window, marked = (left, top, right, bottom), (x0 - left, y0 - top, x1 - left, y1 - top)
    crops = []
    for objects in sides:
        concerned = objects[np.isin(objects.labels, (0, suspect.label, suspect.found_label))]
        inside = concerned.with_masks(mask.cropped(window) for mask in concerned.masks)
        crop = drawing.overlay(picture[top:bottom, left:right], inside, class_names, CROP_SIDE, captions=False)
        crops.append(charts.picture(drawing.marked(crop, _zoomed(marked, crop.width / (right - left)))))
    return crops


def review_page(
    about: str,
    suspects: Sequence[Suspect],
    cards: Sequence[dict[str, Any]],
    candidates: Sequence[tuple[Candidate, str]] | None,
) -> str:
    """`cards` are for the `shown` suspects. Each of the `candidates` comes with its picture."""
    counts = Counter(one.kind for one in suspects)
    kinds = {kind: [card for card in cards if card["suspect"].kind == kind] for kind in KINDS}
    return render("review.html", about=about, counts=counts, kinds=kinds, meanings=MEANINGS, candidates=candidates)


def _span(start: int, end: int, side: int, limit: int) -> tuple[int, int]:
    first = max(min((start + end - side) // 2, limit - side), 0)
    return first, min(first + side, limit)


def _zoomed(box: Box, zoom: float) -> Box:
    x0, y0, x1, y1 = (round(zoom * value) for value in box)
    return x0, y0, x1, y1
