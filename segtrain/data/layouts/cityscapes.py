"""Cityscapes: `*_instanceIds.png`, where a value is class * 1000 + number, or a bare class for a group."""

import re
from dataclasses import dataclass

from segtrain.config.options import DataOptions
from segtrain.data.masks import codes
from segtrain.data.masks.reading import Reading
from segtrain.data.names import stem_of
from segtrain.data.records import Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import BadFile
from segtrain.structures import Size

_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
_NOT_SCORED = (0, 1, 2, 3, 29, 30)  # unlabelled, ego vehicle, two kinds of border, caravan, trailer
_MASK = re.compile(r"(.*)_gt(fine|coarse)_instanceids", re.I)
_COMPANION = re.compile(r"_gt(fine|coarse)_", re.I)
_PICTURE = re.compile(r"(.*)_leftimg8bit", re.I)


@dataclass(slots=True)
class InstanceIds(Labels):
    path: str

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        coded, objects, void = codes.read_codes(self.path), [], []
        for code, mask in codes.by_value(coded.codes, ()):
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
        return Drawn(coded.size, objects + ([Labelled(None, codes.union(void), True)] if void else []))


def find(tree: Tree, _options: DataOptions) -> Listing | None:
    # In order of name, so that gtFine replaces gtCoarse.
    masks = {found[1]: name for name in tree.pictures if (found := _MASK.fullmatch(stem_of(name)))}
    if not masks:
        return None
    pictures = {found[1]: name for name in tree.pictures if (found := _PICTURE.fullmatch(stem_of(name)))}
    listing = Listing("Cityscapes", class_order=list(_THINGS.values()))
    for key, name in pictures.items():
        record = Record.of(tree, name, InstanceIds(tree.path(masks[key])) if key in masks else None)
        listing.records.append(record)
        listing.category_ids.setdefault(record.split, {class_name: number for number, class_name in _THINGS.items()})
    for key in sorted(masks.keys() - pictures.keys()):
        listing.fault(tree.path(masks[key]), f"has no {key}_leftImg8bit picture. Point data.root above both folders.")
    used = set(masks.values())
    others = [name for name in tree.files if _COMPANION.search(name) and name not in used]
    listing.pass_over("Cityscapes' other renderings of its labels", map(tree.path, others))
    return listing
