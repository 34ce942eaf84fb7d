"""Which label files belong to which picture, by name alone."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from segtrain.data.tree import (
    FILLER_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    is_split_word,
    parts,
    plain,
    role_named,
    split_named,
    split_of,
    words,
)
from segtrain.errors import SegtrainError
from segtrain.pictures import EXTENSIONS

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SILENT = IMAGE_WORDS | MASK_WORDS | FILLER_WORDS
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
        stems += [(_telling, _telling), (_without_affixes(pictures), _without_affixes(labels))]

    def by(place: Key, picture_key: Key, label_key: Key, labels: list[str]) -> list[str]:
        index = _index(pictures if labels else [], lambda name: (place(parts(name)[0]), picture_key(name)))
        taken, left = {picture: parts(found[0].name)[0] for picture, found in pairs.items()}, []
        for label in labels:
            key = place(parts(label)[0]), label_key(label)
            owners = index.get(key, ()) if key[1] else ()
            if len(owners) > 1 and picture_key is _stem and place is _place:
                raise SegtrainError(f"{label} fits both {owners[0]} and {owners[1]}. Remove or rename one of them.")
            if len(owners) == 1 and (taken.get(owners[0]) != parts(label)[0] or label_key is _telling):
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
    by_stem = _index(pictures, lambda name: (_loose_place(parts(name)[0]), _stem(name)))
    by_place = _index(pictures, lambda name: _loose_place(parts(name)[0]))
    # Where masks bear their pictures' very names, `a_1` is a mask without a picture, and not a part of `a`.
    same_names = any(_stem(found[0].name) == _stem(picture) for picture, found in pairs.items())
    whole, orphans = (
        {picture for picture, found in pairs.items() if len(by_place[_loose_place(parts(picture)[0])]) > 1},
        [],
    )
    for label in labels:
        (folder, stem), own = parts(label), _stem(label)
        split, steps = place = _loose_place(folder)
        above = split, steps[:-1]
        guesses = (
            [(by_stem.get((above, steps[-1])), stem), (by_stem.get((above, own)), folder.rpartition("/")[2] + "/")]
            if steps
            else []
        )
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
    steps = []
    for step in filter(None, folder.split("/")):
        if role_named(step) or split_named(step):
            step = " ".join(word for word in words(step) if word not in _SILENT and not is_split_word(word))
        steps.append(plain(step))
    return split_of(folder), tuple(filter(None, steps))


@lru_cache(4096)
def _loose_place(folder: str) -> tuple[str | None, tuple[str, ...]]:
    """As `_place`, with all of a role's folder name dropped: the same for `PNGImages` and `PedMasks`."""
    steps = (step for step in folder.split("/") if step and not (role_named(step) or split_named(step)))
    return split_of(folder), tuple(map(plain, steps))


def _stem(name: str) -> str:
    """`a.jpg.png` labels `a.jpg`."""
    stem = plain(parts(name)[1])
    return stem.rpartition(".")[0] if stem.endswith(EXTENSIONS) else stem


def _tokens(name: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in _TOKEN.findall(_stem(name)))


def _telling(name: str) -> tuple[str, ...]:
    """The same for `img_007.jpg`, `7_mask.png` and `007.jpg.png`."""
    return tuple(token for token in _tokens(name) if token not in _SILENT)


def _without_affixes(names: list[str]) -> Key:
    """A key that drops what all the names of a folder start and end with: `21_training` meets `21_manual1`."""
    folders = _index(names, lambda name: parts(name)[0])

    @lru_cache(None)
    def affixes(folder: str) -> tuple[int, int]:
        tokens = [_tokens(name) for name in folders[folder]]
        start, end = os.path.commonprefix(tokens), os.path.commonprefix([one[::-1] for one in tokens])
        return len(start), len(end)

    def key(name: str) -> tuple[str, ...]:
        (start, end), tokens = affixes(parts(name)[0]), _tokens(name)
        return tokens[start : len(tokens) - end]

    return key
