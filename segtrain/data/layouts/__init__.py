"""Recognising how a folder is laid out. Each layout has a `find` that lists it, or returns None."""

from collections.abc import Callable
from typing import NoReturn

from segtrain.config.options import AUTO, DataOptions
from segtrain.data import accounting
from segtrain.data.layouts import (
    cityscapes,
    coco,
    foreign,
    geojson,
    imagej,
    labelme,
    mask_folders,
    run_lengths,
    split_lists,
    via,
    voc,
    yolo,
)
from segtrain.data.layouts.shapes import BoxesOnly
from segtrain.data.records import Listing
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.runtime.console import some
from segtrain.runtime.files import read_text

LAYOUTS: dict[str, Callable[[Tree, DataOptions], Listing | None]] = {  # in the order that they are tried
    "cityscapes": cityscapes.find,
    "coco": coco.find,
    "voc": voc.find,
    "yolo": yolo.find,
    "labelme": labelme.find,
    "masks": mask_folders.find,
    "via": via.find,
    "geojson": geojson.find,
    "imagej": imagej.find,
    "rle": run_lengths.find,
}
_ONE_FILE_FOR_ALL = "coco", "via", "rle"  # what data.annotations may name
_READ_FORMS = "masks, COCO, YOLO, LabelMe, VIA, GeoJSON, ImageJ ROIs or run-length CSV"


def recognise(tree: Tree, options: DataOptions) -> Listing:
    """The first layout that fits. One that labels a single picture among many gives way to any that labels more."""
    boxes_only, meagre = None, None
    for name in _candidates(options):
        try:
            listing = LAYOUTS[name](tree, options)
        except BoxesOnly as error:  # There may be masks beside the boxes.
            boxes_only, listing = boxes_only or error, None
        if listing and name == "masks" and options.layout == AUTO and not options.mask_folder:
            foreign.refuse_panoptic(tree)
        if listing and (sum(bool(record.labels) for record in listing.records) > 1 or len(listing.records) == 1):
            break
        meagre = meagre or listing
    else:
        if boxes_only and not (meagre and any(record.labels for record in meagre.records)):
            raise boxes_only
        foreign.refuse_known(tree, [options.annotations] if options.annotations else None)
        listing = meagre or _refuse(tree, options)
    split_lists.apply(tree, listing, options)
    return listing


def _candidates(options: DataOptions) -> tuple[str, ...]:
    if options.annotations:
        return _ONE_FILE_FOR_ALL
    if options.layout != AUTO:
        return (options.layout,)
    return ("masks",) if options.mask_folder or options.mask_suffix else tuple(LAYOUTS)


def _refuse(tree: Tree, options: DataOptions) -> NoReturn:
    if options.annotations:
        read_text(options.annotations)  # If it cannot be read at all, that is the fault to name.
        raise BadFile(
            options.annotations,
            "is not COCO JSON (with images, annotations and categories), VIA JSON or run-length CSV. Check the path.",
        )
    if not tree.pictures:
        held = f"It holds {some(tree.files)}" if tree.files else "It is empty"
        raise SegtrainError(
            f"{tree.root} holds no JPEG, PNG, TIFF, BMP, GIF or WebP pictures. {held}. Check data.root."
        )
    if options.mask_folder or options.mask_suffix:
        raise SegtrainError(f"{tree.root} holds no masks that fit data.mask_folder and data.mask_suffix. Check them.")
    if choices := mask_folders.suffix_choices(tree.pictures):
        raise SegtrainError(f"It is unclear which files in {tree.root} are the masks. Choose with {choices}.")
    label_files = [name for name in tree.files if accounting.may_hold_labels(name)]
    if label_files and options.layout == AUTO:
        for name in label_files[:1]:
            if name.lower().endswith(foreign.TEXT_EXTENSIONS):
                read_text(tree.path(name))
        raise SegtrainError(
            f"{tree.root} holds {some(label_files)}, which may be labels, in no form that is read. "
            f"Export {_READ_FORMS}. If the folder has masks, name their folder with data.mask_folder."
        )
    wanted = "labels" if options.layout == AUTO else f"labels of the {options.layout} layout"
    raise SegtrainError(
        f"{tree.root} holds pictures ({some(tree.pictures, 2)}) but no {wanted}. Point data.root at the folder above "
        "images/ and masks/, name an unusual masks folder with data.mask_folder, or a COCO file with data.annotations."
    )
