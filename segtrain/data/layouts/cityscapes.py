"""Cityscapes: `*_instanceIds.png`, where a value is class * 1000 + number, or a bare class for a group."""

import re
from dataclasses import dataclass

from segtrain.data import mask_files
from segtrain.data.mask_values import Reading
from segtrain.data.records import Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree, parts, split_of
from segtrain.errors import BadFile
from segtrain.structures import Size

_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
_NOT_SCORED = (0, 1, 2, 3, 29, 30)  # unlabelled, ego vehicle, two kinds of border, caravan, trailer
_MASK = re.compile(r"(.*)_gt(fine|coarse)_instanceids", re.I)
_PICTURE = re.compile(r"(.*)_leftimg8bit", re.I)


@dataclass(slots=True)
class InstanceIds(Labels):
    path: str

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        coded, objects, void = mask_files.read_codes(self.path), [], []
        for code, mask in mask_files.by_value(coded.codes, ()):
            group = code < 1000
            kind = code if group else code // 1000
            if kind in _THINGS:
                objects.append(Labelled(_THINGS[kind], mask, group))
            elif kind in _NOT_SCORED and (group or kind > 3):
                void.append(mask)
            elif not group:
                raise BadFile(
                    self.path, f"holds objects of class {kind}, which Cityscapes lacks. Export it as COCO JSON."
                )
        return Drawn(coded.size, objects + ([Labelled(None, mask_files.union(void), True)] if void else []))


def find(tree: Tree) -> Listing | None:
    # In order of name, so that gtFine replaces gtCoarse.
    masks = {found[1]: name for name in tree.pictures if (found := _MASK.fullmatch(parts(name)[1]))}
    if not masks:
        return None
    pictures = {found[1]: name for name in tree.pictures if (found := _PICTURE.fullmatch(parts(name)[1]))}
    listing = Listing("Cityscapes", [], class_order=list(_THINGS.values()))
    for key, name in pictures.items():
        split = split_of(parts(name)[0])
        listing.records.append(
            Record(tree.path(name), name, split, InstanceIds(tree.path(masks[key])) if key in masks else None)
        )
        listing.category_ids.setdefault(split, {class_name: number for number, class_name in _THINGS.items()})
    for key in sorted(masks.keys() - pictures.keys()):
        listing.problems.append(
            f"{tree.path(masks[key])}: has no {key}_leftImg8bit picture. Point data.root above both folders."
        )
    return listing
