"""The VGG Image Annotator's JSON: exports of versions 1 and 2, and project files."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data.layouts import shapes
from segtrain.data.layouts.locating import Locator
from segtrain.data.layouts.shapes import BoxesOnly, well_formed
from segtrain.data.masks.reading import Reading
from segtrain.data.names import file_of, folder_of, words
from segtrain.data.records import UNCLASSIFIED, Drawn, Labelled, Labels, Listing
from segtrain.data.tree import Tree
from segtrain.errors import BadFile
from segtrain.runtime.console import some
from segtrain.runtime.files import read_json
from segtrain.structures import Size

CLOSING_GAP = 0.1  # A polyline is an outline if its ends are within this share of its size of each other.
Region = dict[str, Any]


@dataclass(slots=True)
class Regions(Labels):
    path: str
    image_name: str
    regions: list[Region]
    class_field: str | None

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        with well_formed(self.path, f"a region of {self.image_name}"):
            outlines = [_outline(region["shape_attributes"]) for region in self.regions]
            names = [_attributes(region).get(self.class_field or "", UNCLASSIFIED) for region in self.regions]
            drawn = [points for points in outlines if points is not None]
            shares = shapes.are_shares(drawn)
            shapes.require_inside(drawn, picture_size, self.path, self.image_name)
            zoom = picture_size[::-1] if shares else 1
            objects, events = shapes.with_area(
                None if points is None else Labelled(name, shapes.filled(points * zoom, picture_size))
                for name, points in zip(names, outlines)
            )
        return Drawn(None, objects, events=(*events, "shares") if shares else events)


def find(tree: Tree, options: DataOptions) -> Listing | None:
    listing = Listing("VIA JSON", numbered_classes=True)
    files: dict[str, dict[str, list[Region]]] = {}
    first_with: dict[tuple[str, ...], str] = {}
    for path in [options.annotations] if options.annotations else map(tree.path, tree.ending(".json")):
        if pictures := _pictures(path, listing):
            other = first_with.setdefault((folder_of(path), *sorted(pictures)), path)
            if other not in files or _shapes(files[other]) != _shapes(pictures):
                files[path] = pictures
            else:  # as a project repeats its export
                listing.pass_over("VIA files that repeat another's outlines", [path])
    if not files:
        return None

    first = next(iter(files))
    regions = [region for pictures in files.values() for own in pictures.values() for region in own]
    with well_formed(first, "a region"):
        if {region["shape_attributes"]["name"] for region in regions} == {"rect"}:
            raise BoxesOnly(first)
        field = shapes.class_field(list(map(_attributes, regions)), options, first, any_name=True)
    if field:
        listing.decisions.append(f"Classes are from the attribute {field!r}.")
    elif unused := sorted({name for region in regions for name in _attributes(region)}):
        listing.notes.append(
            f"All objects are read as one class, since no value of {some(unused)} recurs enough to be a class. "
            "If one of these does hold the class, name it with data.class_field."
        )
    locator = Locator(tree, listing, given=bool(options.annotations))
    for path, pictures in files.items():
        # VIA lists every picture that was loaded, so one with no region may not have been looked at.
        locator.add(
            path, ((name, Regions(path, name, own, field) if own else None, None) for name, own in pictures.items())
        )
    locator.add_unlabelled()
    return listing


def _pictures(path: str, listing: Listing) -> dict[str, list[Region]]:
    """The regions of each picture, or nothing if this is not VIA's file."""
    try:
        content = read_json(path)
    except BadFile:
        if "via" in words(file_of(path)):
            raise
        return {}
    descriptions = {}
    if isinstance(content, dict):
        with well_formed(path, "an attribute"):
            descriptions = _descriptions(content)
        content = content.get("_via_img_metadata", content)
        content = [content] if "filename" in content else list(content.values())
    if not isinstance(content, list) or not any(
        isinstance(one, dict) and {"filename", "regions"} <= one.keys() for one in content
    ):
        return {}
    pictures: dict[str, list[Region]] = {}
    with well_formed(path, "an entry"):
        for entry in content:
            regions = entry["regions"] or []
            regions = list(regions.values()) if isinstance(regions, dict) else regions  # version 1 numbers them
            regions = [region for region in regions if region]
            for attributes in filter(None, (region.get("region_attributes") for region in regions)):
                attributes.update(
                    {name: descriptions.get((name, str(value)), value) for name, value in attributes.items()}
                )
            known = pictures.setdefault(str(entry["filename"]), [])
            if known and regions and known != regions:
                listing.fault(path, f"labels {entry['filename']} twice, in different ways. Remove one entry.")
            known[:] = known or regions
    return pictures


def _shapes(pictures: dict[str, list[Region]]) -> dict[str, list[Any]]:
    return {name: [region.get("shape_attributes") for region in regions] for name, regions in pictures.items()}


def _descriptions(project: dict[str, Any]) -> dict[tuple[str, str], str]:
    """A project describes each option of a dropdown. An option that is a bare number is better known by that."""
    attributes = project.get("_via_attributes", {}).get("region", {})
    return {
        (name, option): description
        for name, attribute in attributes.items()
        for option, description in (attribute.get("options") or {}).items()
        if option.isdecimal() and description
    }


def _attributes(region: Region) -> dict[str, str]:
    """Those that are filled in. A checkbox's value is the options that are ticked."""
    values = {}
    for name, value in (region.get("region_attributes") or {}).items():
        if isinstance(value, dict):
            value = " + ".join(sorted(option for option, ticked in value.items() if ticked))
        if value is not None and str(value).strip():
            values[name] = " ".join(str(value).split())
    return values


def _outline(shape: dict[str, Any]) -> np.ndarray | None:
    """[n, 2], or None for a point or an open line."""
    kind = shape["name"]
    if kind == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return shapes.rectangle(x, y, x + width, y + height)
    if kind == "circle":
        return shapes.ellipse(*(float(shape[key]) for key in ("cx", "cy", "r", "r")))
    if kind == "ellipse":
        x, y, x_radius, y_radius = (float(shape[key]) for key in ("cx", "cy", "rx", "ry"))
        return shapes.ellipse(x, y, x_radius, y_radius, float(shape.get("theta") or 0))
    if kind == "point":
        return None
    if kind not in ("polygon", "polyline"):
        raise ValueError(f"the shape {kind!r} is unknown")
    points = np.array([shape["all_points_x"], shape["all_points_y"]], float).T
    if len(points) < 3:
        return None
    is_open = np.linalg.norm(points[0] - points[-1]) > CLOSING_GAP * np.ptp(points, axis=0).max()
    return None if kind == "polyline" and is_open else points
