"""YOLO segmentation: a text file of polygons for each picture, and class names in data.yaml."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from segtrain import rle
from segtrain.console import some
from segtrain.data import label_maps
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import BoxesOnly, pictures_beside, well_formed
from segtrain.data.mask_values import Reading
from segtrain.data.records import SPLITS, Drawn, Labelled, Labels, Listing, Record, no_picture
from segtrain.data.tree import TailIndex, Tree, parts, split_named, split_of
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
    texts = [name for name in tree.ending(".txt") if not label_maps.FILE_NAME.fullmatch(name.rpartition("/")[2])]
    if not any(_numeric_lines(tree.path(name)) for name in texts):
        return None
    pictures = pictures_beside(tree, texts)
    pairs, orphans = pair(pictures, texts, exact=True)
    filled = (lines for matches in pairs.values() if (lines := _numeric_lines(tree.path(matches[0].name))))
    longest = max((len(line.split()) for lines in islice(filled, 200) for line in lines), default=0)
    if not longest:
        return None
    if longest <= 6:
        raise BoxesOnly(tree.path(next(iter(pairs.values()))[0].name))

    names, splits = _settings(tree)
    listing = Listing("YOLO polygons", [], class_order=list(names.values()), unlabelled_is_background=True)
    # Pictures elsewhere, such as the plots of an earlier run, are no part of the data set.
    in_use = {parts(name)[0] for name in pairs} | splits.keys()
    if strays := [name for name in pictures if parts(name)[0] not in in_use]:
        listing.notes.append(f"{len(strays)} pictures in folders without labels are left out: {some(strays)}")
    for name in pictures:
        if (folder := parts(name)[0]) in in_use:
            labels = PolygonFile(tree.path(pairs[name][0].name), names) if name in pairs else None
            listing.records.append(Record(tree.path(name), name, splits.get(folder) or split_of(folder), labels))
    ids = {class_name: number for number, class_name in names.items()}
    listing.category_ids = {record.split: ids for record in listing.records}
    listing.problems += [no_picture(tree.path(name)) for name in orphans if _numeric_lines(tree.path(name))]
    return listing


def _numeric_lines(path: str) -> list[str]:
    """The lines that start like labels. A file that cannot be read has none, and is reported when it is used."""
    try:
        lines = read_text(path).splitlines()
    except BadFile:
        return []
    return [line for line in lines if len(cells := line.split()) >= 5 and cells[0].replace(".", "").isdigit()]


def _settings(tree: Tree) -> tuple[dict[int, str], dict[str, str]]:
    """Class names, and the split of each folder that the settings name."""
    for name in sorted(tree.ending(".yaml", ".yml"), key=lambda name: (name.count("/"), parts(name)[1] != "data")):
        settings = read_yaml(tree.path(name))
        if isinstance(settings, dict) and "names" in settings:
            if "kpt_shape" in settings:
                raise BadFile(
                    tree.path(name), "describes keypoints, not outlines. Export the labels as polygons or masks."
                )
            with well_formed(tree.path(name), "an entry"):
                names = settings["names"]
                numbered = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(text) for number, text in numbered}, _splits(tree, settings)
    for name in tree.files:
        if name.rpartition("/")[2].lower() in ("classes.txt", "obj.names"):
            return dict(enumerate(filter(None, map(str.strip, read_text(tree.path(name)).splitlines())))), {}
    return {}, {}


def _splits(tree: Tree, settings: dict) -> dict[str, str]:
    folders, splits = TailIndex({parts(name)[0] for name in tree.pictures}), {}
    for split in reversed(SPLITS):  # Where train and val are one folder, it is training data.
        entries = next((value for key, value in settings.items() if split_named(str(key)) == split), None) or []
        for found, _ in map(folders.find, [entries] if isinstance(entries, str) else entries):
            if len(found) == 1 and split_of(found[0]) in (None, split):
                splits[found[0]] = split
    return splits
