"""Ranking unlabelled pictures by how much the model doubts what it sees in them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segtrain.data import twins
from segtrain.data.masks.codes import union
from segtrain.structures import Instances, Size

SKETCH = 4 * twins.SIDE, 4 * twins.SIDE


class Look(NamedTuple):
    """Enough of a picture to tell its near-copies."""

    name: str
    thumbnail: np.ndarray
    objects: Instances  # all as one, on a grid of `SKETCH`

    @classmethod
    def of(cls, name: str, picture: np.ndarray, objects: Instances) -> "Look":
        size: Size = picture.shape[0], picture.shape[1]
        sketch = union([mask.resized(size, SKETCH) for mask in objects.masks])
        return cls(name, twins.thumbnail(picture), Instances.from_masks([sketch], [1]))


class Candidate(NamedTuple):
    look: Look
    doubt: float
    objects: int  # that score over the threshold
    copy_of: str = ""  # a labelled picture, or a candidate that ranks higher


def doubt(found: Instances, least: np.ndarray) -> float:
    """About how many detections could go either way. One at its threshold `least` [classes] counts 1, a sure one 0."""
    thresholds = least[found.labels - 1].clip(0.01, 0.99)
    each = np.where(found.scores > thresholds, (1 - found.scores) / (1 - thresholds), found.scores / thresholds)
    return float((each**2).sum())


def ranked(candidates: Sequence[Candidate], labelled: Sequence[Look]) -> list[Candidate]:
    """The most doubted first, and near-copies last."""
    looks = [*labelled, *(one.look for one in candidates)]
    has_objects = np.array([len(look.objects) > 0 for look in looks])
    thumbnails = np.stack([look.thumbnail for look in looks])
    groups = twins.twin_groups(thumbnails, has_objects, lambda i: (looks[i].objects, SKETCH)).tolist()
    first_seen = {group: f"{look.name} (labelled)" for group, look in zip(groups, labelled)}
    listed = []
    for group, one in sorted(zip(groups[len(labelled) :], candidates), key=lambda pair: -pair[1].doubt):
        listed.append(one._replace(copy_of=first_seen.get(group, "")))
        first_seen.setdefault(group, one.look.name)
    return sorted(listed, key=lambda one: bool(one.copy_of))
