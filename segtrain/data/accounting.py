"""Every file under a root is either used, or passed over for a reason."""

import os

from segtrain.data.names import in_mask_folder, stem_of
from segtrain.data.records import Listing
from segtrain.data.tree import Tree
from segtrain.pictures import decoding
from segtrain.runtime.console import printable, some

_LABEL_EXTENSIONS = tuple(
    ".json .jsonl .geojson .xml .csv .tsv .txt .yaml .yml .npy .npz .mat .roi .zip .h5 .pkl .shp .gpkg .xlsx".split()
)
_UNREAD_PICTURES = tuple(
    ".avif .heic .heif .jp2 .jxl .exr .psd .dcm .nii .nii.gz .mha .svs .ndpi .czi .nd2 .lif .lsm .dng .cr2 .nef".split()
)
_ABOUT_THE_SET = "readme", "license", "licence", "citation", "notes", "requirements"
UNREAD_PICTURES = "pictures in a format that is not read (save them as PNG or TIFF)"
OTHER_FILES = "files that are neither pictures nor labels"


def may_hold_labels(name: str) -> bool:
    return name.lower().endswith(_LABEL_EXTENSIONS) and not stem_of(name).lower().startswith(_ABOUT_THE_SET)


def is_unread_picture(name: str) -> bool:
    return name.lower().endswith(_UNREAD_PICTURES)


def passed_over(listing: Listing, trees: list[Tree]) -> dict[str, list[str]]:
    """Names under the first root, by reason: the layout's own reasons, and a general one for each file left."""
    used = set(listing.consulted)
    for record in listing.records:
        used.add(record.path)
        used.update(record.labels.files() if record.labels else ())
    in_use = {record.path for record in listing.records}
    reasons = {
        reason: [path for path in dict.fromkeys(paths) if path not in in_use]
        for reason, paths in listing.passed_over.items()
    }
    used.update(path for paths in reasons.values() for path in paths)
    for tree in trees:
        for name in tree.files:
            if tree.path(name) not in used:
                used.add(tree.path(name))
                reasons.setdefault(_reason(name, listing.layout), []).append(tree.path(name))
    root = trees[0].root + os.sep
    return {
        reason: [printable(path.removeprefix(root)) for path in paths] for reason, paths in reasons.items() if paths
    }


def described(reasons: dict[str, list[str]], most: int = 3) -> list[str]:
    return [f"Passed over: {reason}, {len(names):,} in all: {some(names, most)}" for reason, names in reasons.items()]


def _reason(name: str, layout: str) -> str:
    if name.lower().endswith(decoding.EXTENSIONS):
        return f"{'masks' if in_mask_folder(name) else 'pictures'} that are no part of this layout ({layout})"
    if is_unread_picture(name):
        return UNREAD_PICTURES
    return f"files that may hold labels, but not of this layout ({layout})" if may_hold_labels(name) else OTHER_FILES
