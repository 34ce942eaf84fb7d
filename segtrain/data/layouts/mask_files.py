"""A picture's labels as one mask file, or as several."""

import os
import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from segtrain.data.masks import codes
from segtrain.data.masks.codes import Coded
from segtrain.data.masks.reading import Reading
from segtrain.data.names import folder_of, stem_of
from segtrain.data.records import MAX_OBJECTS, OBJECT, Drawn, Labelled, Labels
from segtrain.errors import BadFile
from segtrain.structures import Mask, Size

RIVAL_DICE = 0.6  # Two files that agree this well show the same thing. Two raters' vessels agree at about 0.8.


@dataclass(slots=True)
class MaskFile(Labels):
    """One file whose values the data set's `Reading` explains."""

    path: str
    class_name: str | None = None  # of all its objects, if its folder gives one

    def value_files(self) -> list[str]:
        return [self.path]

    def meanings(self, reading: Reading) -> set[str]:
        return {reading.meaning}

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        coded = reading.read(self.path)
        objects = _objects(coded, self.path, reading, self.class_name)
        if reading.void is not None and (void := Mask.tight(coded.codes == reading.void)).pixels.size:
            objects.append(Labelled(None, void, True))
        return Drawn(coded.size, objects, coded.lossy)


class Part(NamedTuple):
    """One of a picture's several files."""

    path: str
    class_name: str | None
    one_object: bool  # and not all the objects of its class


@dataclass(slots=True)
class MaskFiles(Labels):
    path: str
    parts: list[Part]

    def files(self) -> list[str]:
        return [part.path for part in self.parts]

    def value_files(self) -> list[str]:
        return self.files()

    def meanings(self, reading: Reading) -> set[str]:
        whole = reading.kind == "binary"
        return {"each file is one object" if whole and part.one_object else reading.meaning for part in self.parts}

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        size, objects, lossy, covered = None, [], False, []
        for path, class_name, one_object in self.parts:
            coded = reading.read(path)
            size = size or coded.size
            if coded.size != size:
                raise BadFile(
                    path, f"is not the size of {self.path}, which labels the same picture. Export both again."
                )
            found = _objects(coded, path, reading, class_name)
            covered.append(codes.union([one.mask for one in found]))
            if one_object and found and reading.kind == "binary":
                found = [found[0]._replace(mask=covered[-1])]
            objects += found
            lossy |= coded.lossy
        if not reading.forced and (rivals := _rivals(covered)):
            first, second = (self.parts[index].path for index in rivals)
            raise BadFile(
                first,
                f"mostly overlaps {second}. If they are copies or rivals: {choice_between(first, second)} "
                f"If both count, set data.masks={reading.kind}.",
            )
        return Drawn(size or picture_size, objects, lossy)


def choice_between(first: str, second: str) -> str:
    """How to choose between the two sets of masks that these files belong to."""
    folders = [folder_of(path).split("/") for path in (first, second)]
    own = [[step for step in steps if step not in other] for steps, other in zip(folders, folders[::-1])]
    if all(own):
        return f"Choose a set with data.mask_folder={own[0][-1]} or data.mask_folder={own[1][-1]}."
    if any(own):
        return f"Choose a set with data.mask_folder={folders[0][-1]} or data.mask_folder={folders[1][-1]}."
    stems = [stem_of(first), stem_of(second)]
    shared = os.path.commonprefix(stems)
    if not all(re.match(r"[\W_]|$", stem[len(shared) :]) for stem in stems):
        shared = re.sub(r"[\W_][^\W_]*$", "", shared)  # back to the start of the word in which they differ
    suffixes = [stem[len(shared) :] for stem in stems]
    choices = [f"data.mask_suffix={suffix}" for suffix in suffixes if re.fullmatch(r"[_.-][\w.-]+", suffix)]
    if len(choices) == 1 and "" in suffixes:
        choices.append(f"data.mask_suffix={os.path.splitext(first if not suffixes[0] else second)[1]}")
    if suffixes == ["", ""]:
        choices = [f"data.mask_suffix={os.path.splitext(path)[1]}" for path in (first, second)]
    return f"Choose a set with {' or '.join(choices)}." if len(choices) == 2 else "Remove one."


def _objects(coded: Coded, path: str, reading: Reading, class_name: str | None) -> list[Labelled]:
    found = islice(reading.objects(coded, path), MAX_OBJECTS + 1)
    return [Labelled(class_name or name or OBJECT, mask) for name, mask in found]


def _rivals(masks: list[Mask]) -> tuple[int, int] | None:
    """Two masks that show the same thing, if such masks hold most of the area."""
    areas, boxes = np.array([mask.area for mask in masks]), np.array([mask.box for mask in masks])
    if areas.sum() - codes.union(masks).area <= RIVAL_DICE * areas.sum() / 4:  # too little overlap for that
        return None
    pairs = []
    for i, mask in enumerate(masks):
        touching = (boxes[:i, :2] < boxes[i, 2:]).all(1) & (boxes[:i, 2:] > boxes[i, :2]).all(1)
        for j in np.flatnonzero(touching).tolist():
            shared = areas[i] + areas[j] - codes.union([mask, masks[j]]).area
            if 2 * shared > RIVAL_DICE * (areas[i] + areas[j]):
                pairs.append((j, i))
                break
    involved = list({index for pair in pairs for index in pair})
    return pairs[0] if 2 * areas[involved].sum() > areas.sum() else None
