"""Labels that a model disagrees with, each scored from 0 to 1 by how likely it is that the label is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from segtrain.structures import Box, Instances, Mask

KINDS = "missing", "spurious", "class", "outline"
FITS, TOUCHES = 0.5, 0.1  # IoUs
COVERED = 0.5  # of an object's pixels
LEAST_SUSPICION = 0.1
REPEAT_FACTOR, LEAST_REPEAT_FACTOR = 0.95, 0.5
PEERS = 50  # labels of the same class and about the same area, which show what the model usually makes of such a one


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


def reviewed(image: int, truth: Instances, found: Instances) -> Review:
    """Both have the same labels. Crowds and void excuse the detections on them, and are not suspected themselves."""
    shared = _shared_pixels(truth, found)
    areas, found_areas = (np.array([mask.area for mask in side.masks], float) for side in (truth, found))
    ious = shared / np.maximum(areas[:, None] + found_areas - shared, 1)
    is_alike = (truth.labels[:, None] == found.labels) | (truth.labels[:, None] == 0)
    shares = shared * is_alike / np.maximum(found_areas, 1)  # of each detection, that lie on each label of its class
    covered = shares.sum(0)
    evidence = []
    for i in np.flatnonzero(~truth.crowd).tolist():
        label, near = int(truth.labels[i]), np.flatnonzero(shared[i])
        iou, scores, is_own = ious[i, near], found.scores[near], found.labels[near] == label
        fit = sureness = other_lead = 0.0
        other_label = 0
        if is_own.any():
            best = int((iou * scores * is_own).argmax())
            # A detection that runs two labelled neighbours together is the model's mistake.
            on_others = min(covered[near[best]] - shares[i, near[best]], 1)
            fit, sureness = iou[best], scores[best] * (1 - on_others)
        if (rivals := scores * (iou >= FITS) * ~is_own).any():
            other_label = int(found.labels[near[rivals.argmax()]])
            other_lead = rivals.max() - (scores * (iou >= TOUCHES) * is_own).max()
        support = (scores * np.minimum(iou / FITS, 1)).max(initial=0)
        box, area = truth.masks[i].box, int(areas[i])
        evidence.append(Evidence(image, box, label, area, support, fit, sureness, other_label, other_lead))
    is_unexplained = (covered < COVERED) & (ious.max(0, initial=0) < FITS) & (found_areas > 0)
    return Review(evidence, list(_missing(image, found[is_unexplained], covered[is_unexplained])))


def suspects(reviews: Sequence[Review]) -> list[Suspect]:
    """Most suspect first. A model that seldom finds a kind of object says little against a label of that kind."""
    listed = [suspect for review in reviews for suspect in review.missing]
    evidence = sorted((one for review in reviews for one in review.evidence), key=lambda one: (one.label, one.area))
    for label in {one.label for one in evidence}:
        own = [one for one in evidence if one.label == label]
        supports, fits = np.array([(one.support, one.fit) for one in own]).T
        for rank, one in enumerate(own):
            first = min(max(rank - PEERS // 2, 0), max(len(own) - PEERS, 0))
            peers = slice(first, first + PEERS)
            listed.append(_worst_fault(one, float(supports[peers].mean()), float(np.median(fits[peers]))))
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
    among = _shared_pixels(found, found)
    areas = among.diagonal()
    for j, mask in enumerate(found.masks):
        if not (among[j, :j] > COVERED * np.maximum(areas[j], areas[:j])).any():
            yield Suspect(
                image, "missing", mask.box, float(found.scores[j] * (1 - covered[j])), 0, int(found.labels[j])
            )


def _shared_pixels(first: Instances, second: Instances) -> np.ndarray:
    """float32 [M, N]."""
    shared = np.zeros((len(first), len(second)), np.float32)
    boxes = np.array([mask.box for mask in second.masks]).reshape(-1, 4)
    for i, mask in enumerate(first.masks):
        touching = ((boxes[:, :2] < mask.box[2:]) & (boxes[:, 2:] > mask.box[:2])).all(1)
        for j in np.flatnonzero(touching).tolist():
            part: Mask = second.masks[j].cropped(mask.box)
            shared[i, j] = np.count_nonzero(mask.pixels[part.slices] & part.pixels)
    return shared
