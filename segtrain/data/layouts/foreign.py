"""Label files in forms that are not read: naming them, and what to export in their place."""

import re
from contextlib import suppress

from segtrain.data.layouts.shapes import FILES_SAMPLED
from segtrain.data.masks.codes import PICKLED, is_pickled
from segtrain.data.tree import Tree, spread
from segtrain.errors import BadFile
from segtrain.runtime.files import read_text

_PANOPTIC = (
    r'"segments_info"',
    "is COCO panoptic JSON, which is not read. Use the set's instances_*.json, or convert it to COCO instances, as "
    "panopticapi's panoptic2detection_coco_format.py does.",
)
_SIGNATURES = [  # what a file of that form holds, and the message
    _PANOPTIC,
    (r"<annotations[\s>].*<(image|track)\s", "is CVAT's XML, which is not read. In CVAT, export as COCO 1.0."),
    (r"<annotation[\s>].*<bndbox", "is Pascal VOC's XML, which holds boxes only. Export masks or COCO JSON."),
    (
        r'"from_name"|"polygonlabels"|"brushlabels"',
        "is Label Studio's JSON, which is not read. In Label Studio, export polygons as COCO, or brush labels to PNG.",
    ),
    (
        r'"classTitle"|"geometryType"',
        "is Supervisely's JSON, which is not read. In Supervisely, export as COCO, or as masks.",
    ),
    (r'"vid_list"', "is a project of VIA 3, which is not read. Label pictures with VIA 2, or convert it to COCO JSON."),
    (r"region_shape_attributes", "is VIA's CSV, which is not read. In VIA, export the annotations as JSON."),
]
TEXT_EXTENSIONS = ".json", ".xml", ".csv"


def refuse_known(tree: Tree, paths: list[str] | None = None) -> None:
    """Raise on the first of these files, or of the tree's, that is in a form known by name."""
    if paths is None:
        for name in spread(tree.ending(".npy"), FILES_SAMPLED):
            if is_pickled(tree.path(name)):
                raise BadFile(tree.path(name), PICKLED)
        paths = [tree.path(name) for kind in TEXT_EXTENSIONS for name in spread(tree.ending(kind), FILES_SAMPLED)]
    _refuse(paths, _SIGNATURES)


def refuse_panoptic(tree: Tree) -> None:
    """Its PNG files would pass for masks of one class, with sky and road as objects."""
    _refuse([tree.path(name) for name in spread(tree.ending(".json"), FILES_SAMPLED)], [_PANOPTIC])


def _refuse(paths: list[str], signatures: list[tuple[str, str]]) -> None:
    for path in paths:
        text = ""
        with suppress(BadFile):
            text = read_text(path)
        for signature, reason in signatures:
            if re.search(signature, text, re.S):
                raise BadFile(path, reason)
