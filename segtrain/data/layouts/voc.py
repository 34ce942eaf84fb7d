"""Pascal VOC: JPEGImages, SegmentationObject and SegmentationClass."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from segtrain.data import label_maps, mask_files
from segtrain.data.layouts.mask_folders import MaskFile
from segtrain.data.mask_values import Reading
from segtrain.data.records import OBJECT, Drawn, Labelled, Labels, Listing, Record, no_picture
from segtrain.data.tree import Tree, folder_role, parts, split_of
from segtrain.errors import BadFile
from segtrain.structures import Mask, Size

_PASCAL_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant "
    "sheep sofa train tvmonitor"
).split()


@dataclass(slots=True)
class ObjectMask(Labels):
    """Object ids. Each takes its class from the class mask, which the data set's `Reading` explains."""

    path: str
    class_path: str | None

    def value_files(self) -> list[str]:
        return [self.class_path] if self.class_path else []

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        ids = mask_files.read_codes(self.path)
        void = np.isin(ids.codes, (255, mask_files.VOC_VOID_COLOUR))
        if self.class_path:
            coded = mask_files.read_codes(self.class_path)
            classes = (coded.by_colour() if reading.by_colour else coded).codes
            if classes.shape != ids.size:
                raise BadFile(self.class_path, f"is not the size of {self.path}. Export both again.")
            void = (classes == reading.void) | (void & (classes == reading.background))
        objects = []
        for number, mask in mask_files.by_value(np.where(void, 0, ids.codes), (0,)):
            name = reading.only_name or OBJECT
            if self.class_path:
                codes, counts = mask_files.histogram(classes[mask.slices][mask.pixels.view(bool)])
                counts[codes == reading.background] = 0
                if not counts.any():
                    raise BadFile(
                        self.class_path, f"gives no class to object {number} of {self.path}. Paint it in both."
                    )
                name = reading.names[int(codes[counts.argmax()])]
            objects.append(Labelled(name, mask))
        return Drawn(ids.size, objects + [Labelled(None, Mask.tight(void), True)] * bool(void.any()))


def find(tree: Tree) -> Listing | None:
    found: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)  # by kind, then by (home folder, name)
    for name in tree.pictures:
        folder, stem = parts(name)
        steps = folder.split("/")
        for at, step in enumerate(steps):
            kind = step.lower() if step.lower() in ("segmentationobject", "segmentationclass") else folder_role(step)
            if kind:
                found[kind]["/".join(steps[:at]), "/".join([*steps[at + 1 :], stem]).casefold()] = name
    objects, classes, pictures = found["segmentationobject"], found["segmentationclass"], found["image"]
    if not objects and not classes:
        return None

    listing = Listing("Pascal VOC", [], class_masks=True)
    for key, name in pictures.items():
        labels: Labels | None = None
        if key in objects and classes and key not in classes:
            listing.problems.append(f"{tree.path(objects[key])}: has no class mask in SegmentationClass. Put it back.")
            continue
        if key in objects:
            labels = ObjectMask(tree.path(objects[key]), tree.path(classes[key]) if classes else None)
        elif key in classes:
            labels = MaskFile(tree.path(classes[key]))
        listing.records.append(Record(tree.path(name), name, split_of(parts(name)[0]), labels))
    listing.problems += [
        no_picture(tree.path(name)) for key, name in (classes | objects).items() if key not in pictures
    ]
    if any(year in tree.path(home) for home, _ in pictures for year in ("VOC2007", "VOC2012")):
        listing.label_map = label_maps.LabelMap("Pascal VOC", False, ["background", *_PASCAL_CLASSES])
    return listing
