"""Recognising how a folder is laid out. Each layout has a `find` that lists it, or returns None."""

from segtrain.config import AUTO, DataConfig
from segtrain.console import some
from segtrain.data.layouts import cityscapes, coco, labelme, mask_folders, split_lists, voc, yolo
from segtrain.data.layouts.shapes import BoxesOnly
from segtrain.data.records import Listing
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError


def recognise(tree: Tree, config: DataConfig, annotations: str | None) -> Listing:
    """The first layout that fits, the most explicit first."""
    layouts = {
        "cityscapes": lambda: cityscapes.find(tree),
        "coco": lambda: coco.find(tree, annotations),
        "voc": lambda: voc.find(tree),
        "yolo": lambda: yolo.find(tree),
        "labelme": lambda: labelme.find(tree),
        "masks": lambda: mask_folders.find(tree, config.mask_folder),
    }
    chosen = "coco" if annotations else config.layout
    if chosen == AUTO and config.mask_folder:
        chosen = "masks"
    boxes_only = None
    for name, find in layouts.items():
        try:
            listing = find() if chosen in (AUTO, name) else None
        except BoxesOnly as error:  # There may be masks beside the boxes.
            boxes_only, listing = boxes_only or error, None
        if listing:
            split_lists.apply(tree, listing)
            return listing
    if boxes_only:
        raise boxes_only
    if tree.pictures and (xml := tree.ending(".xml")):
        raise BadFile(
            tree.path(xml[0]), "XML labels usually hold boxes only, and are not read. Export masks or COCO JSON."
        )
    if not tree.pictures:
        held = f"It holds {some(tree.files)}" if tree.files else "It is empty"
        raise SegtrainError(
            f"{tree.root} holds no JPEG, PNG, TIFF, BMP, GIF or WebP pictures. {held}. Check data.root."
        )
    wanted = "labels" if chosen == AUTO else f"labels of the {chosen} layout"
    raise SegtrainError(
        f"{tree.root} holds pictures ({some(tree.pictures, 2)}) but no {wanted}. Point data.root at the folder above "
        "images/ and masks/, name an unusual masks folder with data.mask_folder, or a COCO file with data.annotations."
    )
