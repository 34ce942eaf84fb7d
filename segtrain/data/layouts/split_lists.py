"""Splits given as lists of names: `train.txt` and `val.txt`, or Pascal VOC's ImageSets."""

import os

from segtrain.data.records import SPLITS, Listing
from segtrain.data.tree import TailIndex, Tree, parts, split_named
from segtrain.errors import BadFile
from segtrain.files import read_text


def apply(tree: Tree, listing: Listing) -> None:
    """Give listed pictures their split, unless their folder has. One in several lists is kept from training."""
    loose = {record.path: record for record in listing.records if record.split is None}
    stems = {parts(name)[1] for name in tree.pictures}
    lists = (
        [name for name in tree.ending(".txt", ".lst") if parts(name)[1] not in stems and split_named(parts(name)[1])]
        if loose
        else []
    )
    # VOC keeps lists for other tasks, and for each class, beside the ones for masks.
    lists = [name for name in lists if "imagesets/segmentation/" in name.lower()] or [
        name for name in lists if "imagesets/main/" not in name.lower() or "_" not in parts(name)[1]
    ]
    if not lists:
        return
    by_name, by_stem = TailIndex(loose), TailIndex(loose, lambda path: os.path.splitext(path)[0])
    for name in sorted(lists, key=lambda name: SPLITS.index(str(split_named(parts(name)[1])))):
        split, count = split_named(parts(name)[1]), 0
        for line in filter(None, map(str.strip, read_text(tree.path(name)).splitlines())):
            # A line may go on with the mask's path.
            guesses = (index.find(text)[0] for text in (line, line.split()[0]) for index in (by_name, by_stem))
            paths = next(filter(None, guesses), [])
            if len(labelled := [path for path in paths if loose[path].labels]) > 1:
                raise BadFile(
                    tree.path(name), f"{line!r} fits {labelled[0]} and {labelled[1]}. List paths, with their folders."
                )
            for path in paths:
                loose[path].split, count = split, count + 1
        if count and None in listing.category_ids:
            listing.category_ids.setdefault(split, listing.category_ids[None])
