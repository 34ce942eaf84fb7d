"""Which images train and which validate.

A picture's side follows from the picture alone, so it stays there as the set grows. Related pictures go as one group.
"""

import hashlib
import os
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data import twins
from segtrain.data.catalog import EXTRA, NO_SPLIT, Catalog
from segtrain.errors import SegtrainError

MOST_EXCESS = 1 / 3  # of the pictures meant for training, the share that validation may take by chance
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-z]+\.\w+$", re.I)


class History(NamedTuple):
    """The digests of the pictures that an earlier run trained and validated on."""

    train: np.ndarray
    val: np.ndarray
    source: str = ""


NO_HISTORY = History(np.zeros(0, np.int64), np.zeros(0, np.int64))


class Groups(NamedTuple):
    numbers: np.ndarray  # [I], the same for pictures that must stay on one side
    named: np.ndarray  # [I], likewise, but by data.group and file names alone
    keys: list[str]  # [I], what a picture's side is drawn from
    unmatched: list[int]  # the pictures that data.group does not match


def related(catalog: Catalog, options: DataOptions) -> Groups:
    """Twins, Roboflow's copies of one source, and pictures with the same match of data.group."""
    try:
        pattern = re.compile(options.group) if options.group else None
    except re.error as error:
        raise SegtrainError(f"data.group={options.group} is not a regular expression ({error}). Correct it.") from None
    by_name: list[tuple[int, int]] = []
    by_look: list[tuple[int, int]] = []
    first_with: dict[Hashable, int] = {}
    keys, unmatched = [], []
    for i, (twin, look) in enumerate(catalog.likeness.tolist()):
        path = _within_its_root(catalog.path(i), options)
        own = []
        if pattern and (found := pattern.search(path)):
            own.append(f"group {found.groups() or found[0]!r}")
        elif pattern:
            unmatched.append(i)
        if copy := _ROBOFLOW_COPY.search(path):
            own.append(f"source {copy[1]!r}")
        keys.append(own[0] if own else f"look {look}")
        by_name += [(first_with.setdefault(key, i), i) for key in own]
        by_look.append((first_with.setdefault(twin, i), i))
    if keys and len(unmatched) == len(keys):
        example = _within_its_root(catalog.path(0), options)
        raise SegtrainError(f"data.group={options.group} matches no picture's path, such as {example}. Correct it.")
    return Groups(twins.joined(len(keys), by_name + by_look), twins.joined(len(keys), by_name), keys, unmatched)


def split_indices(catalog: Catalog, options: DataOptions, groups: Groups, history: History) -> dict[str, np.ndarray]:
    """The images of each split: as the folder gives them, with validation split off if it gives none."""
    train, val = _pool(catalog), catalog.given_split("val")
    if not len(val):
        val = _split_off(catalog, train, options, groups, history)
        train = np.setdiff1d(train, val)
    return _with_extra(catalog, groups, train, val)


def recorded_indices(catalog: Catalog, groups: Groups, history: History) -> dict[str, np.ndarray]:
    """The split that a run made of this very data, by whatever rule."""
    train, val = _pool(catalog), catalog.given_split("val")
    if not len(val):
        val = train[np.isin(catalog.images["digest"][train], history.val)]
        train = np.setdiff1d(train, val)
    return _with_extra(catalog, groups, train, val)


def with_latest_labels(catalog: Catalog, indices: np.ndarray) -> np.ndarray:
    """Less the images that a later extra folder holds too."""
    digests, is_extra = catalog.images["digest"], catalog.images["split"][indices] == EXTRA
    own, latest = indices[~is_extra], np.array(sorted({digests[i]: i for i in indices[is_extra]}.values()), int)
    return np.append(own[~np.isin(digests[own], digests[latest])], latest)


def _within_its_root(path: str, options: DataOptions) -> str:
    roots = (f"{root}{os.sep}" for root in (options.root, options.val_root, *options.extra_roots) if root)
    return next((path.removeprefix(root) for root in roots if path.startswith(root)), path)


def _with_extra(catalog: Catalog, groups: Groups, train: np.ndarray, val: np.ndarray) -> dict[str, np.ndarray]:
    """Extra images train, unless they are related to one that is held out."""
    test, extra = catalog.given_split("test"), np.flatnonzero(catalog.images["split"] == EXTRA)
    extra = extra[~np.isin(groups.numbers[extra], groups.numbers[np.append(val, test)])]
    return {"train": with_latest_labels(catalog, np.append(train, extra)), "val": val, "test": test}


def _pool(catalog: Catalog) -> np.ndarray:
    return np.union1d(catalog.given_split("train"), np.flatnonzero(catalog.images["split"] == NO_SPLIT))


def _split_off(
    catalog: Catalog, pool: np.ndarray, options: DataOptions, groups: Groups, history: History
) -> np.ndarray:
    """Groups whose draw is under the fraction validate. A few then move, if a side would be empty or lack a class."""
    digests, numbers, keys = catalog.images["digest"][pool], groups.numbers[pool], [groups.keys[i] for i in pool]
    # If all are related, something must still validate, and the warnings say what that costs.
    if len(np.unique(numbers)) < 2 and 1 < len(np.unique(groups.named[pool])) < len(pool):
        numbers = groups.named[pool]
    elif len(np.unique(numbers)) < 2:
        numbers, keys = digests, list(map(str, digests))
    _, first, group_of = np.unique(numbers, return_index=True, return_inverse=True)
    count = len(first)
    if count < 2:
        return pool[:0]
    draws = _draws((keys[i] for i in first), options.split_seed)
    trained, validated = (np.bincount(group_of, np.isin(digests, side), count) > 0 for side in history[:2])
    is_new = ~trained & ~validated
    chosen = (validated & ~trained) | (is_new & (draws < options.val_fraction))
    order = np.argsort(draws, kind="stable")
    order = order[is_new[order]]  # the groups that may move, the nearest to validation first

    # What each group holds. Column 0 stands for any picture at all, so that neither side is left empty.
    holds = np.zeros((count, len(catalog.findings.class_names) + 1), bool)
    group_of_image = np.full(len(catalog.images), -1)
    group_of_image[pool] = group_of
    owner = group_of_image[catalog.owners()]
    counted = (owner >= 0) & ~catalog.objects["crowd"]
    holds[owner[counted], catalog.objects["label"][counted]] = True
    holds[:, 0] = True

    sizes = np.bincount(group_of)
    most = (options.val_fraction + (1 - options.val_fraction) * MOST_EXCESS) * len(pool)
    _limit_share(chosen, order, sizes, most)
    order = order[np.argsort(np.where(sizes[order] > most, sizes[order], 0), kind="stable")]  # the too large last
    _share_classes(chosen, order, holds)
    if not chosen.any() and len(order):
        chosen[order[0]] = True
    return pool[chosen[group_of]]


def _draws(keys: Iterable[str], seed: int) -> np.ndarray:
    """A number from 0 to 1 for each key, the same on any machine."""
    hashes = (hashlib.sha1(f"{seed} {key}".encode("utf-8", "backslashreplace")).digest() for key in keys)
    return np.array([int.from_bytes(one[:8], "big") / 2**64 for one in hashes])


def _limit_share(chosen: np.ndarray, order: np.ndarray, sizes: np.ndarray, most: float) -> None:
    """By chance, or by one large group, validation may take far more than was asked. It then gives some back."""
    excess = sizes[chosen].sum() - most
    movable = order[::-1][chosen[order[::-1]]]
    for group in movable[np.argsort(-sizes[movable], kind="stable")]:
        if excess <= 0:
            return
        chosen[group] = False
        excess -= sizes[group]


def _share_classes(chosen: np.ndarray, order: np.ndarray, holds: np.ndarray) -> None:
    """Every class is trained on, and is validated too where another group holds it."""
    in_train = holds[~chosen].sum(0)
    rarest_first = np.argsort(holds.sum(0), kind="stable")
    for label in rarest_first:
        holders = order[holds[order, label]]
        if not in_train[label] and len(holders):
            chosen[holders[-1]] = False
            in_train += holds[holders[-1]]
    for label in rarest_first:
        if not holds[chosen, label].any():
            spare = (group for group in order[holds[order, label]] if (in_train[holds[group]] > 1).all())
            if (group := next(spare, None)) is not None:
                chosen[group] = True
                in_train -= holds[group]
