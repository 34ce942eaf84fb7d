"""YOLO segmentation: a text file of polygons for each picture, and class names in data.yaml."""

import os
from dataclasses import dataclass

import numpy as np

from segtrain import rle
from segtrain.data import label_maps
from segtrain.data.layouts.shapes import BoxesOnly, well_formed
from segtrain.data.mask_values import Reading
from segtrain.data.records import SPLITS, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree, folder_role, parts, split_named, split_of
from segtrain.errors import BadFile
from segtrain.files import read_text, read_yaml
from segtrain.structures import Size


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
                if len(points) < 6 or len(points) % 2 or not all(-0.5 <= value <= 1.5 for value in points):
                    raise ValueError("it must be a class, then three or more x y pairs from 0 to 1")
                if label % 1 or label < 0 or (self.names and label not in self.names):
                    raise ValueError(f"class {label:g} is not among the names")
                polygon = (np.reshape(points, (-1, 2)) * picture_size[::-1]).ravel().tolist()
                name = self.names.get(int(label), str(int(label)))
                objects.append(Labelled(name, rle.from_polygons([polygon], picture_size)))
        return Drawn(picture_size, objects)


def find(tree: Tree) -> Listing | None:
    texts = {
        _key(name): name for name in tree.ending(".txt") if not label_maps.FILE_NAME.fullmatch(name.rpartition("/")[2])
    }
    pictures = [name for name in tree.pictures if folder_role(parts(name)[0]) != "mask"] if texts else []
    paired = [tree.path(texts[key]) for key in map(_key, pictures) if key in texts]
    lengths = [len(line.split()) for path in paired[:: len(paired) // 50 + 1] for line in _numeric_lines(path)]
    if not lengths:
        return None
    if max(lengths) <= 6:
        raise BoxesOnly(paired[0])

    names, splits = _settings(tree)
    listing = Listing("YOLO polygons", [], class_order=list(names.values()), unlabelled_is_background=True)
    keys = set()
    for name in pictures:
        keys.add(key := _key(name))
        split = splits.get(name) or splits.get(parts(name)[0]) or split_of(parts(name)[0])
        labels = PolygonFile(tree.path(texts[key]), names) if key in texts else None
        listing.records.append(Record(tree.path(name), name, split, labels))
        listing.category_ids.setdefault(split, {class_name: number for number, class_name in names.items()})
    for key, name in texts.items():
        if key not in keys and (folder_role(parts(name)[0]) == "mask" or _numeric_lines(tree.path(name))):
            listing.problems.append(f"{tree.path(name)}: has no picture. Put the picture back, or remove the labels.")
    return listing


def _key(name: str) -> tuple[str, str]:
    """The same for `images/train/a.jpg` and `labels/train/a.txt`."""
    folder, stem = parts(name.casefold())
    return "/".join(part for part in folder.split("/") if part not in ("images", "labels")), stem


def _numeric_lines(path: str) -> list[str]:
    """The lines that start like labels. A file that cannot be read has none, and is reported when it is used."""
    try:
        lines = read_text(path).splitlines()
    except BadFile:
        return []
    return [line for line in lines if len(cells := line.split()) >= 5 and cells[0].replace(".", "").isdigit()]


def _settings(tree: Tree) -> tuple[dict[int, str], dict[str, str]]:
    """Class names, and the split of each folder or picture that the settings name."""
    for name in sorted(tree.ending(".yaml", ".yml"), key=lambda name: (name.count("/"), parts(name)[1] != "data")):
        settings = read_yaml(tree.path(name))
        if isinstance(settings, dict) and "names" in settings:
            with well_formed(tree.path(name), "an entry"):
                names = settings["names"]
                numbered = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(text) for number, text in numbered}, _splits(tree, settings)
    for name in tree.files:
        if name.rpartition("/")[2].lower() in ("classes.txt", "obj.names"):
            return dict(enumerate(filter(None, map(str.strip, read_text(tree.path(name)).splitlines())))), {}
    return {}, {}


def _splits(tree: Tree, settings: dict) -> dict[str, str]:
    """The paths in data.yaml are often another machine's, so each is matched to the tree by its longest tail."""
    known = {*tree.files, *(parts(name)[0] for name in tree.pictures)}

    def local(path: str) -> str | None:
        steps = os.path.normpath(path.strip().replace("\\", "/")).split(os.sep)
        return next((tail for first in range(len(steps)) if (tail := "/".join(steps[first:])) in known), None)

    splits: dict[str, str] = {}
    for split in SPLITS:  # Where train and val are one folder, it is training data.
        entries = next((value for key, value in settings.items() if split_named(str(key)) == split), None) or []
        for entry in filter(None, map(local, [entries] if isinstance(entries, str) else entries)):
            listed = map(local, read_text(tree.path(entry)).splitlines()) if entry.lower().endswith(".txt") else [entry]
            splits = dict.fromkeys(filter(None, listed), split) | splits
    return splits
