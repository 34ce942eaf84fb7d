"""Labels that a model disagrees with, each scored from 0 to 1 by how likely it is that the label is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from segtrain.structures import Box, Instances, Mask

KINDS = "missing", "spurious", "class", "outline"
FITS, TOUCHES = 0.5, 0.05  # IoUs
COVERED = 0.5  # of an object's pixels
LEAST_SUSPICION = 0.1
REPEAT_FACTOR, LEAST_REPEAT_FACTOR = 0.95, 0.5
PEERS = 50  # labels of the same class and about the same area, which show how well the model finds such objects


class Suspect(NamedTuple):
    image: int
    kind: str
    box: Box
    score: float
    label: int  # of the labelled object, or 0
    found_label: int  # of the model's, or 0


class Evidence(NamedTuple):
    """What the model makes of one labelled object."""

    image: int
    box: Box
    label: int
    area: int
    support: float  # the best score of a detection that lies on it, by the share of it that is covered
    fit: float  # its IoU with the detection of its class that explains it best
    sureness: float  # that detection's score, by how much of it lies on no other label of the class
    other_label: int  # of the best detection that fits it and has another class, or 0
    other_lead: float  # how much more that one scores than any of its own class


class Review(NamedTuple):
    """Of one image."""

    evidence: list[Evidence]
    missing: list[Suspect]


class Pairs(NamedTuple):
    """The P pairs of masks that share pixels, in the order of the `first`."""

    first: np.ndarray
    second: np.ndarray
    shared: np.ndarray

    @classmethod
    def of(cls, first: Sequence[Mask], second: Sequence[Mask]) -> "Pairs":
        boxes, rows = np.array([mask.box for mask in second]).reshape(-1, 4), []
        for i, mask in enumerate(first):
            x0, y0, x1, y1 = mask.box
            touching = (boxes[:, 0] < x1) & (boxes[:, 1] < y1) & (boxes[:, 2] > x0) & (boxes[:, 3] > y0)
            for j in np.flatnonzero(touching).tolist():
                part = second[j].cropped(mask.box)
                if shared := np.count_nonzero(mask.pixels[part.slices] & part.pixels):
                    rows.append((i, j, shared))
        return cls(*np.array(rows, int).reshape(-1, 3).T)


def reviewed(image: int, truth: Instances, found: Instances) -> Review:
    """Both have the same labels. Crowds and void excuse the detections on them, and are not suspected themselves."""
    labelled, detected, shared = Pairs.of(truth.masks, found.masks)
    areas, found_areas = (np.array([mask.area for mask in side.masks], int) for side in (truth, found))
    ious = shared / (areas[labelled] + found_areas[detected] - shared)
    is_alike = (truth.labels[labelled] == found.labels[detected]) | (truth.labels[labelled] == 0)
    shares = shared * is_alike / found_areas[detected]  # of the detection, that lie on a label of its class
    covered, best_iou = np.bincount(detected, shares, len(found)), np.zeros(len(found))
    np.maximum.at(best_iou, detected, ious)

    evidence = []
    for i in np.flatnonzero(~truth.crowd).tolist():
        label, pairs = int(truth.labels[i]), slice(*np.searchsorted(labelled, (i, i + 1)))
        near, iou = detected[pairs], ious[pairs]
        scores, is_own = found.scores[near], found.labels[near] == label
        fit = sureness = other_lead = 0.0
        other_label = 0
        if is_own.any():
            best = int((iou * scores * is_own).argmax())
            # A detection that runs two labelled neighbours together is the model's mistake.
            on_others = min(covered[near[best]] - shares[pairs][best], 1)
            fit, sureness = iou[best], scores[best] * (1 - on_others)
        if (rivals := scores * (iou >= FITS) * ~is_own).any():
            other_label = int(found.labels[near[rivals.argmax()]])
            other_lead = rivals.max() - (scores * (iou >= TOUCHES) * is_own).max()
        support = (scores * np.minimum(iou / FITS, 1)).max(initial=0)
        box, area = truth.masks[i].box, int(areas[i])
        evidence.append(Evidence(image, box, label, area, support, fit, sureness, other_label, other_lead))
    is_unexplained = (covered < COVERED) & (best_iou < FITS) & (found_areas > 0)
    return Review(evidence, list(_missing(image, found[is_unexplained], covered[is_unexplained])))


def suspects(reviews: Sequence[Review]) -> list[Suspect]:
    """Most suspect first. A model that seldom finds a kind of object says little against a label of that kind."""
    listed = [suspect for review in reviews for suspect in review.missing]
    evidence = sorted((one for review in reviews for one in review.evidence), key=lambda one: (one.label, one.area))
    for label in {one.label for one in evidence}:
        own = [one for one in evidence if one.label == label]
        supports, usual_fit = np.array([one.support for one in own]), float(np.median([one.fit for one in own]))
        for rank, one in enumerate(own):
            first = min(max(rank - PEERS // 2, 0), max(len(own) - PEERS, 0))
            listed.append(_worst_fault(one, float(supports[first : first + PEERS].mean()), usual_fit))
    return sorted((one for one in _taking_turns(listed) if one.score >= LEAST_SUSPICION), key=lambda one: -one.score)


def _taking_turns(listed: list[Suspect]) -> Iterator[Suspect]:
    """Each further suspect of one kind in one image counts a little less, so that one bad image cannot fill a list."""
    seen: Counter[tuple[int, str]] = Counter()
    for one in sorted(listed, key=lambda one: -one.score):
        yield one._replace(score=one.score * max(REPEAT_FACTOR ** seen[one.image, one.kind], LEAST_REPEAT_FACTOR))
        seen[one.image, one.kind] += 1


def _worst_fault(one: Evidence, usual_support: float, usual_fit: float) -> Suspect:
    scores = {
        "spurious": usual_support - one.support if one.fit < TOUCHES else 0,
        "class": one.other_lead,
        "outline": one.sureness * (1 - one.fit / usual_fit) if TOUCHES <= one.fit < usual_fit else 0,
    }
    kind = max(scores, key=scores.__getitem__)
    found_label = {"spurious": 0, "class": one.other_label, "outline": one.label}[kind]
    return Suspect(one.image, kind, one.box, float(scores[kind]), one.label, found_label)


def _missing(image: int, found: Instances, covered: np.ndarray) -> Iterator[Suspect]:
    """From the detections that no label explains. Of several in one place, the best stands for all."""
    later, earlier, shared = Pairs.of(found.masks, found.masks)
    areas = np.array([mask.area for mask in found.masks], int)
    is_repeat = (earlier < later) & (shared > COVERED * np.maximum(areas[later], areas[earlier]))
    for j in np.setdiff1d(np.arange(len(found)), later[is_repeat]).tolist():
        score = float(found.scores[j] * (1 - covered[j] ** 2))
        yield Suspect(image, "missing", found.masks[j].box, score, 0, int(found.labels[j]))
