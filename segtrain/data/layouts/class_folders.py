"""Folders of pictures that are classes: `crack/a.png` and `scratch/b.png` with binary masks, as in MVTec AD."""

import re

from segtrain.config.options import AUTO, DataOptions
from segtrain.data.layouts.mask_files import MaskFile, MaskFiles
from segtrain.data.names import folder_of, names_only_a_split, role_named, split_named
from segtrain.data.records import Listing, Negative, Record
from segtrain.data.tree import Tree
from segtrain.errors import SegtrainError
from segtrain.runtime.console import some

_FAULTLESS = re.compile(r"good|ok|normal|negatives?|(defect[\W_]?)?free|no[\W_]?defects?", re.I)
MOST_SUGGESTED = 50  # With more folders, they are likelier to be slides or patients.


def apply(listing: Listing, tree: Tree, options: DataOptions) -> None:
    """Take the folders as classes if the layout or the user says so; if they only may be, say so."""
    labelled = [record for record in listing.records if record.labels]
    folders = {_class_folder(record) for record in labelled}
    is_mvtec = bool(labelled) and None not in folders and all(_only_tested(record, tree) for record in labelled)
    if is_mvtec and options.class_folders is not False:
        listing.layout = "MVTec AD"
        listing.decisions.append("All labels lie under test/, so that folder is not kept apart as a test split.")
        for record in listing.records:
            record.split = None
    elif options.class_folders is True:
        if None in folders:
            loose = [record.name for record in labelled if _class_folder(record) is None]
            raise SegtrainError(f"data.class_folders=true, but {some(loose)} lie in no folder that could name a class.")
    else:
        may_be = options.class_folders == AUTO and not options.single_class and not listing.several_masks
        if may_be and None not in folders and 1 < len(folders) <= min(MOST_SUGGESTED, len(labelled) - 1):
            listing.possible_classes = sorted(map(str, folders))
        return

    listing.decisions.append("Classes are from the pictures' folders.")
    for record in listing.records:
        name = _class_folder(record)
        if isinstance(record.labels, MaskFile):
            record.labels.class_name = name
        elif isinstance(record.labels, MaskFiles):
            record.labels.parts = [part._replace(class_name=name) for part in record.labels.parts]
        elif name and _FAULTLESS.fullmatch(name) and options.unlabelled != "skip":
            record.labels = Negative(record.path)


def _class_folder(record: Record) -> str | None:
    """The deepest folder of a picture that gives neither its role nor its split."""
    steps = [step for step in folder_of(record.name).split("/") if step]
    return next((step for step in reversed(steps) if not role_named(step) and not names_only_a_split(step)), None)


def _only_tested(record: Record, tree: Tree) -> bool:
    """The picture is in `test/CLASS/`, and its mask in a folder of no split, as `ground_truth/CLASS/` is."""
    assert record.labels
    steps = record.name.split("/")
    mask_steps = record.labels.path.removeprefix(f"{tree.root}/").split("/")[:-1]
    in_test = len(steps) > 2 and split_named(steps[-3]) == "test" and steps[-2] == _class_folder(record)
    return in_test and steps[-2] in mask_steps and steps[-3] not in mask_steps
