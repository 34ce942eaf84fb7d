"""Objects as the outlines that QuPath and ImageJ open. They run along the pixels' edges, so nothing is lost."""

import io
import json
import re
import zipfile

import numpy as np
from roifile import ROI_TYPE, ImagejRoi
from scipy import ndimage
from skimage import measure

from segtrain.data.layouts.imagej import CLASS_PROPERTY
from segtrain.pictures.drawing import colour
from segtrain.structures import Instances, Mask

Ring = np.ndarray  # int [n, 2]: the x and y of its corners, the first not repeated
MOST_IMAGEJ_SIDE = 32767  # Its format holds 16-bit coordinates.
_MOVE_TO, _LINE_TO, _CLOSE = 0, 1, 4  # the segments of a Java path


def polygons(mask: Mask) -> list[list[Ring]]:
    """For each part of the mask, its outline and then its holes.

    Parts that meet only at a corner are apart, and so are such holes. So no ring touches itself, as GeoJSON asks.
    """
    found = []
    parts, _ = ndimage.label(mask.pixels)
    for number, (rows, columns) in enumerate(ndimage.find_objects(parts) if parts.size else (), 1):
        contours = measure.find_contours(np.pad(parts[rows, columns] == number, 1), 0.5, fully_connected="high")
        corner = mask.x + columns.start, mask.y + rows.start
        found.append(sorted((_corners(contour) + corner for contour in contours), key=lambda ring: -np.ptp(ring[:, 0])))
    return found


def as_geojson(found: Instances, class_names: list[str]) -> bytes:
    """QuPath's annotations, which can be edited."""
    features = []
    for number, (mask, label, score) in enumerate(zip(found.masks, found.labels.tolist(), found.scores.tolist()), 1):
        if parts := [[[*ring.tolist(), ring[0].tolist()] for ring in rings] for rings in polygons(mask)]:
            geometry = {"type": "MultiPolygon", "coordinates": parts}
            if len(parts) == 1:
                geometry = {"type": "Polygon", "coordinates": parts[0]}
            properties = {
                "objectType": "annotation",
                "classification": {"name": class_names[label - 1], "color": colour(label)},
                "measurements": {"object": number, "score": round(score, 4)},
            }
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def as_roi_set(found: Instances, class_names: list[str]) -> bytes:
    """A zip file for ImageJ's ROI Manager. Each ROI is named by its class and its number."""
    written = io.BytesIO()
    with zipfile.ZipFile(written, "w") as archive:
        for number, (mask, label) in enumerate(zip(found.masks, found.labels.tolist()), 1):
            if rings := [ring for part in polygons(mask) for ring in part]:
                roi = _roi(rings, mask)
                roi.name = f"{class_names[label - 1]}-{number}"
                # The roifile that Python 3.10 gets reads this short by the name's length.
                roi.props = CLASS_PROPERTY + json.dumps(class_names[label - 1]) + "\n" * len(roi.name)
                archive.writestr(zipfile.ZipInfo(re.sub(r"[^\w -]", "_", roi.name) + ".roi"), roi.tobytes())
    return written.getvalue()


def _corners(contour: np.ndarray) -> Ring:
    """A closed contour [n, 2] of a padded mask runs through the middles of its edges. It turns where two kinds meet."""
    y, x = (contour - 0.5).T
    is_upright = x % 1 == 0
    turns = np.flatnonzero(is_upright[:-1] != is_upright[1:])
    upright, level = np.where(is_upright[turns], (turns, turns + 1), (turns + 1, turns))
    return np.stack((x[upright], y[level]), 1).astype(int)


def _roi(rings: list[Ring], mask: Mask) -> ImagejRoi:
    """Holes and parts make it a composite."""
    left, top, right, bottom = mask.box
    roi = ImagejRoi(left=left, top=top, right=right, bottom=bottom)
    if len(rings) == 1:
        roi.roitype, roi.n_coordinates = ROI_TYPE.TRACED, len(rings[0])
        roi.integer_coordinates = (rings[0] - (left, top)).astype(np.int32)
        return roi
    path: list[int] = []
    for ring in rings:
        segments = np.insert(ring, 0, _LINE_TO, axis=1)
        segments[0, 0] = _MOVE_TO
        path += [*segments.ravel().tolist(), _CLOSE]
    roi.roitype, roi.shape_roi_size, roi.multi_coordinates = ROI_TYPE.RECT, len(path), np.array(path, np.float32)
    return roi
