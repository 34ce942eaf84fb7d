"""LabelMe: a JSON file of shapes for each picture. Shapes that share a label and a group are one object."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from segtrain import rle
from segtrain.data import label_maps, mask_files
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import BoxesOnly, pictures_beside, well_formed
from segtrain.data.mask_values import Reading
from segtrain.data.records import Drawn, Labelled, Labels, Listing, Record, no_picture
from segtrain.data.tree import Tree, parts, split_of
from segtrain.errors import BadFile
from segtrain.files import read_json
from segtrain.structures import Mask, Size


@dataclass(slots=True)
class ShapeFile(Labels):
    path: str

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        content = read_json(self.path)
        groups = defaultdict(list)
        with well_formed(self.path, "a shape"):
            size = int(content.get("imageHeight") or picture_size[0]), int(content.get("imageWidth") or picture_size[1])
            for number, shape in enumerate(content["shapes"]):
                group = shape.get("group_id")
                if shape["label"] in (None, ""):
                    raise ValueError("it has no label")
                groups[str(shape["label"]), group, number if group is None else None].append(_mask(shape, size))
        objects = []
        for (name, _, _), masks in groups.items():
            void = name == "__ignore__"
            objects.append(Labelled(None if void else name, mask_files.union(masks), void))
        return Drawn(size, objects)


def find(tree: Tree) -> Listing | None:
    files = [name for name in tree.ending(".json") if not label_maps.FILE_NAME.fullmatch(name.rpartition("/")[2])]
    looked_at = {name: shapes for name in files[:: len(files) // 50 + 1] if (shapes := _shapes(tree.path(name)))}
    if not looked_at:
        return None
    if {shape.get("shape_type") for shapes in looked_at.values() for shape in shapes} == {"rectangle"}:
        raise BoxesOnly(tree.path(next(iter(looked_at))))
    pictures = pictures_beside(tree, files)
    pairs, orphans = pair(pictures, files, exact=True)
    listing = Listing("LabelMe", [])
    for name in pictures:
        labels = ShapeFile(tree.path(pairs[name][0].name)) if name in pairs else None
        listing.records.append(Record(tree.path(name), name, split_of(parts(name)[0]), labels))
    listing.problems += [no_picture(tree.path(name)) for name in orphans if _shapes(tree.path(name))]
    return listing


def _shapes(path: str) -> list[dict]:
    try:
        content = read_json(path)
    except BadFile:
        return []
    shapes = content.get("shapes") if isinstance(content, dict) else None
    return [shape for shape in shapes if isinstance(shape, dict)] if isinstance(shapes, list) else []


def _mask(shape: dict[str, Any], size: Size) -> Mask:
    kind, points = (shape.get("shape_type") or "polygon").lower(), np.array(shape["points"], float).reshape(-1, 2)
    if kind == "mask":
        return _painted(shape["mask"], *points.min(0).astype(int).tolist()).cropped((0, 0, size[1], size[0]))
    if kind == "rectangle":
        (x0, y0), (x1, y1) = points.min(0), points.max(0)
        points = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    elif kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        points = points[0] + np.linalg.norm(points[1] - points[0]) * np.stack((np.cos(angles), np.sin(angles)), 1)
    elif kind in ("line", "linestrip", "point", "points"):
        points = points[:0]  # They have no area, and are counted among the empty objects.
    elif kind not in ("polygon", "oriented_rectangle", "rotation"):
        raise ValueError(f"the shape type {kind!r} is unknown")
    return rle.from_polygons([points.ravel().tolist()], size)


def _painted(encoded: str, x: int, y: int) -> Mask:
    try:
        return Mask.tight(np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L")) > 0, x, y)
    except OSError:
        raise ValueError("its mask is not a picture") from None
