"""Which label files belong to which picture, by name alone."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import NamedTuple

from segtrain.data.names import (
    FILLER_WORDS,
    IMAGE_WORDS,
    MASK_FILE_WORDS,
    file_of,
    folder_of,
    plain,
    role_named,
    split_named,
    split_of,
    stem_of,
    words,
)
from segtrain.errors import SegtrainError
from segtrain.pictures.decoding import EXTENSIONS

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SILENT = IMAGE_WORDS | MASK_FILE_WORDS | FILLER_WORDS
Key = Callable[[str], Hashable]


class Match(NamedTuple):
    name: str
    rest: str | None = None  # for one file among a picture's several: what tells it apart; a folder ends in /


def pair(pictures: list[str], labels: list[str], exact: bool = False) -> tuple[dict[str, list[Match]], list[str]]:
    """Each picture's label files, and the label files that have no picture.

    Rules are tried from the strictest. A looser one only sees what is still unpaired, and a label file is
    paired only where exactly one picture fits.
    """
    pairs: dict[str, list[Match]] = defaultdict(list)
    stems: list[tuple[Key, Key]] = [(_stem, _stem)]
    if not exact:
        stems.append((telling, telling))
        stems += [
            (_without_affixes(pictures, among), _without_affixes(labels, among)) for among in (folder_of, _whole_set)
        ]

    def by(place: Key, picture_key: Key, label_key: Key, labels: list[str]) -> list[str]:
        index = _index(pictures if labels else [], lambda name: (place(folder_of(name)), picture_key(name)))
        taken, left = {picture: folder_of(found[0].name) for picture, found in pairs.items()}, []
        for label in labels:
            key = place(folder_of(label)), label_key(label)
            owners = index.get(key, ()) if key[1] else ()
            if len(owners) > 1 and picture_key is _stem and place is _place:
                raise SegtrainError(f"{label} fits both {owners[0]} and {owners[1]}. Remove or rename one of them.")
            if len(owners) == 1 and (taken.get(owners[0]) != folder_of(label) or label_key is telling):
                pairs[owners[0]].append(Match(label))
            else:
                left.append(label)
        return left

    for place, keys in itertools.product((_place, _loose_place), stems):
        labels = by(place, *keys, labels)
    if labels and not exact:
        labels = _pair_several(pictures, labels, pairs)
    # Only if nothing has paired are the folders' names (`rgb` and `masks`), or a split on one side only, let go.
    for last_resort in (split_of, lambda folder: _loose_place(folder)[1], lambda _folder: None):
        for keys in stems[:2] if not pairs else ():
            labels = by(last_resort, *keys, labels)
    return pairs, labels


def _pair_several(pictures: list[str], labels: list[str], pairs: dict[str, list[Match]]) -> list[str]:
    """Several files to a picture: `masks/a/*.png`, `a/masks/*.png`, `masks/cat/a.png` or `masks/a_3.png`."""
    by_stem = _index(pictures, lambda name: (_loose_place(folder_of(name)), _stem(name)))
    by_place = _index(pictures, lambda name: _loose_place(folder_of(name)))
    # Where masks bear their pictures' very names, `a_1` is a mask without a picture, and not a part of `a`.
    same_names = any(_stem(found[0].name) == _stem(picture) for picture, found in pairs.items())
    whole = {picture for picture in pairs if len(by_place[_loose_place(folder_of(picture))]) > 1}
    orphans = []
    for label in labels:
        folder, stem, own = folder_of(label), stem_of(label), _stem(label)
        split, steps = place = _loose_place(folder)
        above = split, steps[:-1]
        guesses = []  # pictures that may own it, and what would then tell it apart
        if steps:
            guesses.append((by_stem.get((above, steps[-1])), stem))
            guesses.append((by_stem.get((above, own)), file_of(folder) + "/"))
        if steps and steps[-1] != own:
            guesses.append((by_place.get(place), stem))
        if not same_names:
            cuts = [found.start() for found in re.finditer(r"[\W_]", own)][::-1]
            guesses += [(by_stem.get((place, own[:cut])), own[cut + 1 :]) for cut in cuts]
        owner, rest = next(((found[0], rest) for found, rest in guesses if found and len(found) == 1), (None, ""))
        if owner is None or (same_names and owner in whole):
            orphans.append(label)
        else:
            pairs[owner].append(Match(label, rest))
    return orphans


def _index(names: list[str], key: Key) -> dict[Hashable, list[str]]:
    index = defaultdict(list)
    for name in names:
        index[key(name)].append(name)
    return dict(index)


@lru_cache(4096)
def _place(folder: str) -> tuple[str | None, tuple[str, ...]]:
    """A folder's split and its other names: the same for `site1_images/train` and `train/site1_masks`."""
    split, steps = split_of(folder), []
    for step in filter(None, folder.split("/")):
        if _is_structural(step, split):
            kept = (word for word in words(step) if word not in _SILENT and not (split and split_named(word) == split))
            step = " ".join(kept)
        steps.append(plain(step))
    return split, tuple(filter(None, steps))


@lru_cache(4096)
def _loose_place(folder: str) -> tuple[str | None, tuple[str, ...]]:
    """As `_place`, with all of a role's folder name dropped: the same for `PNGImages` and `PedMasks`."""
    split = split_of(folder)
    return split, tuple(plain(step) for step in folder.split("/") if step and not _is_structural(step, split))


def _is_structural(step: str, split: str | None) -> bool:
    """Whether a folder's name gives a role, or its path's split. In `val/train_station` it only names a place."""
    return role_named(step) is not None or (split is not None and split_named(step) == split)


def _stem(name: str) -> str:
    """`a.jpg.png` labels `a.jpg`, and `a.png` labels `a.ome.tif`."""
    stem = plain(stem_of(name)).removesuffix(".ome")
    return stem.rpartition(".")[0] if stem.endswith(EXTENSIONS) else stem


def _tokens(name: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in _TOKEN.findall(_stem(name)))


def telling(name: str) -> tuple[str, ...]:
    """The same for `img_007.jpg`, `7_mask.png` and `007.jpg.png`."""
    return tuple(token for token in _tokens(name) if token not in _SILENT)


def _whole_set(_name: str) -> None:
    """A folder with a single file shows no affixes of its own."""


def _without_affixes(names: list[str], among: Key) -> Key:
    """A key that drops what all the names `among` a group start and end with: `21_training` meets `21_manual1`."""

    @cache
    def groups() -> dict[Hashable, list[str]]:
        return _index(names, among)

    @cache
    def affixes(group: Hashable) -> tuple[int, int]:
        tokens = [_tokens(name) for name in groups()[group]]
        start, end = os.path.commonprefix(tokens), os.path.commonprefix([one[::-1] for one in tokens])
        return len(start), len(end)

    def key(name: str) -> tuple[str, ...]:
        (start, end), tokens = affixes(among(name)), _tokens(name)
        return tokens[start : len(tokens) - end]

    return key
