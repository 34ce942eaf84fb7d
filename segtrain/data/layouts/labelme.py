"""LabelMe: a JSON file of shapes for each picture. Shapes that share a label and a group are one object."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from segtrain.config.options import DataOptions
from segtrain.data.class_lists import is_class_list
from segtrain.data.layouts import shapes
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import FILES_SAMPLED, BoxesOnly, well_formed
from segtrain.data.masks import codes
from segtrain.data.masks.reading import Reading
from segtrain.data.records import Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree, spread
from segtrain.errors import BadFile
from segtrain.runtime.files import read_json
from segtrain.structures import Mask, Size

_WITHOUT_AREA = "line", "linestrip", "point", "points"


@dataclass(slots=True)
class ShapeFile(Labels):
    path: str

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        content = read_json(self.path)
        groups, events = defaultdict(list), []
        with well_formed(self.path, "a shape"):
            size = int(content.get("imageHeight") or picture_size[0]), int(content.get("imageWidth") or picture_size[1])
            if shares := shapes.are_shares(shape["points"] for shape in content["shapes"]):
                events.append("shares")
            for number, shape in enumerate(content["shapes"]):
                group, kind = shape.get("group_id"), (shape.get("shape_type") or "polygon").lower()
                if shape["label"] in (None, ""):
                    raise ValueError("it has no label")
                if kind in _WITHOUT_AREA:
                    events.append("no_area")
                    continue
                points = np.array(shape["points"], float).reshape(-1, 2) * (size[::-1] if shares else 1)
                key = str(shape["label"]), group, number if group is None else None
                groups[key].append(_mask(kind, points, shape, size))
        objects = []
        for (name, _, _), masks in groups.items():
            void = name == "__ignore__"
            objects.append(Labelled(None if void else name, codes.union(masks), void))
        return Drawn(size, objects, events=tuple(events))


def find(tree: Tree, _options: DataOptions) -> Listing | None:
    files = [name for name in tree.ending(".json") if not is_class_list(name)]
    looked_at = {name: found for name in spread(files, FILES_SAMPLED) if (found := _shapes(tree.path(name)))}
    if not looked_at:
        return None
    if {shape.get("shape_type") for found in looked_at.values() for shape in found} == {"rectangle"}:
        raise BoxesOnly(tree.path(next(iter(looked_at))))
    pictures = shapes.pictures_beside(tree, files)
    pairs, orphans = pair(pictures, files, exact=True)
    listing = Listing("LabelMe")
    for name in pictures:
        labels = ShapeFile(tree.path(pairs[name][0].name)) if name in pairs else None
        listing.records.append(Record.of(tree, name, labels))
    for name in orphans:
        if _shapes(tree.path(name)):
            listing.lacks_picture(tree.path(name))
    return listing


def _shapes(path: str) -> list[dict]:
    try:
        content = read_json(path)
    except BadFile:
        return []
    found = content.get("shapes") if isinstance(content, dict) else None
    return [shape for shape in found if isinstance(shape, dict)] if isinstance(found, list) else []


def _mask(kind: str, points: np.ndarray, shape: dict[str, Any], size: Size) -> Mask:
    if kind == "mask":
        return _painted(shape["mask"], *points.min(0).astype(int).tolist()).cropped((0, 0, size[1], size[0]))
    if kind == "rectangle":
        points = shapes.rectangle(*points.min(0), *points.max(0))
    elif kind == "circle":
        radius = float(np.linalg.norm(points[1] - points[0]))
        points = shapes.ellipse(points[0, 0], points[0, 1], radius, radius)
    elif kind not in ("polygon", "oriented_rectangle", "rotation"):
        raise ValueError(f"the shape type {kind!r} is unknown")
    return shapes.filled(points, size)


def _painted(encoded: str, x: int, y: int) -> Mask:
    try:
        return Mask.tight(np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L")) > 0, x, y)
    except OSError:
        raise ValueError("its mask is not a picture") from None
