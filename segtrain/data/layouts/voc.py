"""Pascal VOC: JPEGImages, SegmentationObject and SegmentationClass."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data.label_maps import LabelMap
from segtrain.data.layouts.mask_files import MaskFile
from segtrain.data.masks import codes, smoothing
from segtrain.data.masks.reading import Reading
from segtrain.data.names import folder_of, folder_role, stem_of
from segtrain.data.records import OBJECT, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree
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

    def files(self) -> list[str]:
        return [self.path, *self.value_files()]

    def meanings(self, reading: Reading) -> set[str]:
        source = ", and SegmentationClass gives its class" if self.class_path else ""
        return {f"each value in SegmentationObject is one object{source}"}

    def value_files(self) -> list[str]:
        return [self.class_path] if self.class_path else []

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        ids = codes.read_codes(self.path)
        if reading.smoothed:
            ids = ids._replace(codes=smoothing.sharpened(ids.codes))
        counts_past_254 = bool((ids.codes == 254).any())  # Then 255 is one more object.
        void = (ids.codes == codes.VOC_VOID_COLOUR) | ((ids.codes == 255) & (not counts_past_254))
        if self.class_path:
            classes = reading.read(self.class_path).codes
            if classes.shape != ids.size:
                raise BadFile(self.class_path, f"is not the size of {self.path}. Export both again.")
            void = (classes == reading.void) | (void & (classes == reading.background))
        objects = []
        for number, mask in codes.by_value(np.where(void, 0, ids.codes), (0,)):
            name = OBJECT
            if self.class_path:
                values, counts = np.unique(classes[mask.slices][mask.pixels.view(bool)], return_counts=True)
                counts[values == reading.background] = 0
                if counts.any():
                    name = reading.names[int(values[counts.argmax()])]
                elif reading.only_class:
                    name = reading.only_class
                else:
                    raise BadFile(
                        self.class_path, f"gives no class to object {number} of {self.path}. Paint it in both."
                    )
            objects.append(Labelled(name, mask))
        if void.any():
            objects.append(Labelled(None, Mask.tight(void), True))
        return Drawn(ids.size, objects)


def find(tree: Tree, _options: DataOptions) -> Listing | None:
    found: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)  # by kind, then by (home folder, name)
    for name in tree.pictures:
        steps, stem = folder_of(name).split("/"), stem_of(name)
        for at, step in enumerate(steps):
            kind = step.lower() if step.lower() in ("segmentationobject", "segmentationclass") else folder_role(step)
            if kind:
                found[kind]["/".join(steps[:at]), "/".join([*steps[at + 1 :], stem]).casefold()] = name
    objects, classes, pictures = found["segmentationobject"], found["segmentationclass"], found["image"]
    if not objects and not classes:
        return None

    listing = Listing("Pascal VOC", class_masks=True)
    for key, name in pictures.items():
        labels: Labels | None = None
        if key in objects and classes and key not in classes:
            listing.fault(tree.path(objects[key]), "has no class mask in SegmentationClass. Put it back.")
            listing.consulted.append(tree.path(name))
            continue
        if key in objects:
            labels = ObjectMask(tree.path(objects[key]), tree.path(classes[key]) if classes else None)
        elif key in classes:
            labels = MaskFile(tree.path(classes[key]))
        listing.records.append(Record.of(tree, name, labels))
    for key, name in (classes | objects).items():
        if key not in pictures:
            listing.lacks_picture(tree.path(name))
    if any(year in tree.path(home) for home, _ in pictures for year in ("VOC2007", "VOC2012")):
        listing.label_map = LabelMap("Pascal VOC", False, ["background", *_PASCAL_CLASSES])
    return listing
