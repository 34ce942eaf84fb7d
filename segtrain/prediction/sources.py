"""The pictures that `input` names."""

import glob
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from segtrain.data import accounting
from segtrain.data.names import in_mask_folder
from segtrain.data.tree import list_tree
from segtrain.errors import SegtrainError
from segtrain.pictures import decoding
from segtrain.runtime.console import log, printable


@dataclass(frozen=True)
class Source:
    """One picture to predict on."""

    path: str
    name: str  # as the results call it
    stem: str  # of its output files, which no other picture's share


def sources_of(wanted: str | None) -> tuple[list[Source], str | None]:
    """The pictures, and the folder if that is what was given. Files that are passed over are named."""
    if wanted is None:
        raise SegtrainError("No pictures were named. Add input=FILE, input=FOLDER or input='FOLDER/*.png'.")
    path, folder, masks = os.path.expanduser(wanted), None, []
    if os.path.isfile(path):
        return [Source(path, printable(os.path.basename(path)), Path(path).stem)], None
    if os.path.isdir(path):
        folder = top = path
        names = list_tree(path, "input", leave_out=os.path.realpath("runs")).files
    else:
        matches = sorted(os.path.abspath(one) for one in glob.glob(path, recursive=True) if os.path.isfile(one))
        top = os.path.commonpath(list(map(os.path.dirname, matches))) if matches else ""
        names = [Path(one).relative_to(top).as_posix() for one in matches]

    pictures = [name for name in names if name.lower().endswith(decoding.EXTENSIONS)]
    if folder and not all(map(in_mask_folder, pictures)):
        masks = list(filter(in_mask_folder, pictures))
    others = [name for name in names if not name.lower().endswith(decoding.EXTENSIONS)]
    passed_over = {
        "pictures in folders whose names say masks (give such a folder itself as input)": masks,
        accounting.UNREAD_PICTURES: list(filter(accounting.is_unread_picture, others)),
        "files that are not pictures": [name for name in others if not accounting.is_unread_picture(name)],
    }
    lines = accounting.described({reason: list(map(printable, own)) for reason, own in passed_over.items() if own}, 10)
    if not pictures:
        raise SegtrainError("\n  ".join([f"input={wanted} matches no picture. Check the path.", *lines]))
    for line in lines:
        log.warning(line)
    pictures = sorted(set(pictures) - set(masks))
    stems = _distinct_stems(pictures)
    return [Source(os.path.join(top, name), printable(name), stem) for name, stem in zip(pictures, stems)], folder


def _distinct_stems(names: list[str]) -> list[str]:
    """`a.jpg` and `a.png` keep their extensions, so that they do not write one file, even where case does not count."""
    bare = [os.path.splitext(name)[0] for name in names]
    counts, taken, stems = Counter(map(str.casefold, bare)), set(), []
    for name, stem in zip(names, bare):
        stem = stem if counts[stem.casefold()] == 1 else name
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems
