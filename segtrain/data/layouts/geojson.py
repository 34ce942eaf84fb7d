"""GeoJSON in pixel coordinates, as QuPath writes it: a file of features for each picture."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data.layouts import shapes
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import FILES_SAMPLED, well_formed
from segtrain.data.masks import codes
from segtrain.data.masks.reading import Reading
from segtrain.data.records import UNCLASSIFIED, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree, spread
from segtrain.errors import BadFile
from segtrain.runtime.files import read_json
from segtrain.structures import Mask, Size

LEAST_EXTENT = 1.0  # In degrees, all of a picture's outlines together span less than this.
_OWN_WORDS = re.compile(r"(?<![a-z])(geojsons?|jsons?|qupath)(?![a-z])", re.I)
_DETECTIONS = {"cell", "detection", "PathCellObject", "PathDetectionObject"}
_ON_A_MAP = (
    "is not in the picture's pixel coordinates; it may be in map coordinates, or run from 0 to 1. Convert it to "
    "pixels, from the top left corner and with no `crs`, or rasterise it to a mask (as gdal_rasterize does)."
)
Feature = dict[str, Any]
Rings = list[np.ndarray]  # a polygon's outline [n, 2], then its holes


@dataclass(slots=True)
class FeatureFiles(Labels):
    path: str
    paths: list[str]
    class_field: str | None

    def files(self) -> list[str]:
        return self.paths

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        objects: list[Labelled] = []
        events: list[str] = []
        for path in self.paths:
            with well_formed(path, "a feature"):
                drawn = self._read_one(path, picture_size)
            objects += drawn.objects
            events += drawn.events
        return Drawn(None, objects, events=tuple(events))

    def _read_one(self, path: str, size: Size) -> Drawn:
        content = read_json(path)
        features = list(_features(content))
        polygons = [list(_polygons(feature["geometry"])) for feature in features]
        outlines = [rings[0] for own in polygons for rings in own]
        if outlines:
            points = np.concatenate(outlines)
            outside = ((points < 0) | (points > size[::-1])).any(1).all()
            stated = isinstance(content, dict) and content.get("crs")
            is_tiny = np.ptp(points, axis=0).max() < LEAST_EXTENT or shapes.are_shares(outlines)
            if stated or is_tiny or (outside and not _covers(points, size)):
                raise BadFile(path, _ON_A_MAP)
            shapes.require_inside(outlines, size, path)

        # In QuPath, cells are detected inside an annotation that only marks where to look.
        has_detections = any(map(_is_detection, features))
        objects, events = [], []
        for feature, own in zip(features, polygons):
            attributes = _attributes(feature)
            name = attributes.get(self.class_field or "classification", UNCLASSIFIED)
            if name == "Region*" or (has_detections and not _is_detection(feature) and name == UNCLASSIFIED):
                events.append("region")
            elif not own:
                events.append("no_area")
            else:
                mask = codes.union([_filled(rings, size) for rings in own])
                objects.append(Labelled(None, mask, True) if name == "Ignore*" else Labelled(name, mask))
        return Drawn(None, objects, events=tuple(events))


def find(tree: Tree, options: DataOptions) -> Listing | None:
    files = tree.ending(".geojson") or tree.ending(".json")
    features = [feature for name in spread(files, FILES_SAMPLED) for feature in _features_if_any(tree.path(name))]
    if not features and not tree.ending(".geojson"):
        return None
    with well_formed(tree.path(files[0]), "a feature"):
        attributes = list(map(_attributes, features))
    field = shapes.class_field(attributes, options, tree.path(files[0]), any_name=False)
    listing = Listing("GeoJSON", numbered_classes=True)
    if field:
        listing.decisions.append(f"Classes are from the property {field!r}.")

    pictures = shapes.pictures_beside(tree, files)
    as_paired = {_OWN_WORDS.sub("labels", name.rpartition(".")[0]) + ".json": name for name in files}
    pairs, orphans = pair(pictures, list(as_paired))
    for picture in pictures:
        paths = [tree.path(as_paired[match.name]) for match in pairs.get(picture, [])]
        listing.records.append(Record.of(tree, picture, FeatureFiles(paths[0], paths, field) if paths else None))
    for name in map(as_paired.__getitem__, orphans):
        if _features_if_any(tree.path(name)):
            listing.lacks_picture(tree.path(name))
    return listing


def _features_if_any(path: str) -> list[Feature]:
    """A file that cannot be read has none, and is reported when it is used."""
    with suppress(BadFile), well_formed(path, "a feature"):
        return list(_features(read_json(path)))
    return []


def _features(content: Any) -> Iterator[Feature]:
    """From a collection, a list, one feature or a bare geometry, with QuPath's child objects."""
    if isinstance(content, list):
        for item in content:
            yield from _features(item)
    elif content["type"] == "FeatureCollection":
        yield from _features(content["features"])
    elif content["type"] == "Feature":
        yield content
        yield from _features((content.get("properties") or {}).get("childObjects", []))
    elif "coordinates" in content or "geometries" in content:
        yield {"geometry": content}
    else:
        raise ValueError(f"the type {content['type']!r} is not GeoJSON's")


def _polygons(geometry: dict[str, Any] | None) -> Iterator[Rings]:
    if geometry is None:
        return
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]:
            if rings:
                yield [np.array(ring, float)[:, :2] for ring in rings]
    elif kind not in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        raise ValueError(f"the geometry {kind!r} is unknown")


def _covers(points: np.ndarray, size: Size) -> bool:
    """Whether outlines that have no point in the picture lie round it."""
    return bool((points.min(0) < size[::-1]).all() and (points.max(0) > 0).all())


def _filled(rings: Rings, size: Size) -> Mask:
    return codes.even_odd([shapes.filled(ring, size) for ring in rings])


def _is_detection(feature: Feature) -> bool:
    properties = feature.get("properties") or {}
    return (properties.get("objectType") or properties.get("object_type") or feature.get("id")) in _DETECTIONS


def _attributes(feature: Feature) -> dict[str, str]:
    properties = dict(feature.get("properties") or {})
    if isinstance(classification := properties.get("classification"), dict):
        properties["classification"] = classification.get("name") or ": ".join(classification.get("names", []))
    plain = {name: " ".join(str(value).split()) for name, value in properties.items() if isinstance(value, str | int)}
    return {name: value for name, value in plain.items() if value}
