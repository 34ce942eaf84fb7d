"""YOLO segmentation: a text file of polygons for each picture, and class names in data.yaml."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data import class_lists
from segtrain.data.layouts import shapes, split_lists
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import BoxesOnly, well_formed
from segtrain.data.masks.reading import Reading
from segtrain.data.names import TailIndex, file_of, folder_of, split_named, stem_of
from segtrain.data.records import SPLITS, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import BadFile
from segtrain.runtime.files import read_text, read_yaml
from segtrain.structures import Size

FILES_SAMPLED = 200
MOST_BOX_CELLS = 6  # a class, four numbers and perhaps a score
OVERSHOOT = 0.5  # how far past 0 and 1 a point may lie


@dataclass(slots=True)
class PolygonFile(Labels):
    path: str
    names: dict[int, str]

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        objects = []
        for number, line in enumerate(read_text(self.path).splitlines(), 1):
            if not line.strip():
                continue
            with well_formed(self.path, f"line {number}"):
                label, *points = map(float, line.split())
                if len(points) == 4:
                    raise BoxesOnly(self.path, f" on line {number}")
                if len(points) < 6 or len(points) % 2 or not all(-OVERSHOOT <= x <= 1 + OVERSHOOT for x in points):
                    raise ValueError("it must be a class, then three or more x y pairs from 0 to 1")
                if label % 1 or label < 0 or (self.names and label not in self.names):
                    raise ValueError(f"class {label:g} is not among the names")
                mask = shapes.filled(np.reshape(points, (-1, 2)) * picture_size[::-1], picture_size)
                objects.append(Labelled(self.names.get(int(label), str(int(label))), mask))
        return Drawn(picture_size, objects)


def find(tree: Tree, options: DataOptions) -> Listing | None:
    texts = [name for name in tree.ending(".txt") if not class_lists.is_class_list(name)]
    if not any(_numeric_lines(tree.path(name)) for name in texts):
        return None
    pictures = shapes.pictures_beside(tree, texts)
    pairs, orphans = pair(pictures, texts, exact=True)
    filled = (lines for matches in pairs.values() if (lines := _numeric_lines(tree.path(matches[0].name))))
    longest = max((len(line.split()) for lines in islice(filled, FILES_SAMPLED) for line in lines), default=0)
    if not longest:
        return None
    if longest <= MOST_BOX_CELLS:
        raise BoxesOnly(tree.path(next(iter(pairs.values()))[0].name))

    listing = Listing("YOLO polygons", unlabelled_is_background=True)
    settings_path, settings = _settings(tree)
    names = _names(tree, options, listing, settings_path, settings)
    listing.class_order = list(names.values())
    with well_formed(settings_path, "an entry"):
        splits = _splits(tree, settings)
    # Pictures elsewhere, such as the plots of an earlier run, are no part of the data set.
    in_use = set(map(folder_of, pairs)) | splits.keys()
    listing.pass_over(
        "pictures in folders without labels", (tree.path(n) for n in pictures if folder_of(n) not in in_use)
    )
    for name in pictures:
        if folder_of(name) in in_use:
            record = Record.of(
                tree, name, PolygonFile(tree.path(pairs[name][0].name), names) if name in pairs else None
            )
            record.split = splits.get(folder_of(name), record.split)
            listing.records.append(record)
    if "train" in splits.values():
        unnamed = [one for one in listing.records if one.split in (None, "train") and folder_of(one.name) not in splits]
        split_lists.settle_unlisted(listing, unnamed, options, f"folders that {file_of(settings_path)} does not name")
    ids = {class_name: number for number, class_name in names.items()}
    listing.category_ids = {record.split: ids for record in listing.records}
    for name in orphans:
        if _numeric_lines(tree.path(name)):
            listing.lacks_picture(tree.path(name))
    return listing


def _numeric_lines(path: str) -> list[str]:
    """The lines that start like labels. A file that cannot be read has none, and is reported when it is used."""
    try:
        lines = read_text(path).splitlines()
    except BadFile:
        return []
    return [line for line in lines if len(cells := line.split()) >= 5 and cells[0].replace(".", "").isdigit()]


def _settings(tree: Tree) -> tuple[str, dict[str, Any]]:
    """The path and the contents of data.yaml, whatever it is called."""
    for name in sorted(tree.ending(".yaml", ".yml"), key=lambda name: (name.count("/"), stem_of(name) != "data")):
        settings = read_yaml(tree.path(name), as_text=True)
        if isinstance(settings, dict) and "names" in settings:
            if "kpt_shape" in settings:
                raise BadFile(
                    tree.path(name), "describes keypoints, not outlines. Export the labels as polygons or masks."
                )
            return tree.path(name), settings
    return "", {}


def _names(tree: Tree, options: DataOptions, listing: Listing, path: str, settings: dict[str, Any]) -> dict[int, str]:
    """By class number, from 0."""
    listing.consulted.append(path)
    if options.classes is not None and not options.single_class:
        given = class_lists.from_setting(options.classes)
        return given.by_code or dict(enumerate(given.listed))
    if settings:
        with well_formed(path, "its names"):
            names = settings["names"]
            if isinstance(names, str):
                raise ValueError("they are not a list")
            numbered = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(number): class_lists.checked_name(name, path, f"class {number}") for number, name in numbered}
    for name in tree.files:
        if file_of(name).lower() in ("classes.txt", "obj.names"):
            listing.consulted.append(tree.path(name))
            return dict(enumerate(class_lists.listed_names(tree.path(name))))
    return {}


def _splits(tree: Tree, settings: dict[str, Any]) -> dict[str, str]:
    """The split of each folder of pictures that the settings name, or that lies inside one they name."""
    folders = set(map(folder_of, tree.pictures))
    with_parents = {
        "/".join(steps[:depth]) for steps in (f.split("/") for f in folders) for depth in range(len(steps) + 1)
    }
    index, named = TailIndex(with_parents), {}
    for split in reversed(SPLITS):  # Where train and val are one folder, it is training data.
        entries = next((value for key, value in settings.items() if split_named(str(key)) == split), None) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            found, _ = index.find(entry)
            if len(found) == 1 and (tree.split_of(found[0]) in (None, split) or entry.rstrip("/").endswith(found[0])):
                named[found[0]] = split
    splits = {}
    for folder in folders:
        around = [name for name in named if f"{folder}/".startswith(f"{name}/")]
        if around:
            splits[folder] = named[max(around, key=len)]
    return splits
