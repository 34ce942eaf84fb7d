"""Labelled images as a COCO data set, on which plain pycocotools gives segtrain's figures."""

from typing import Any

import numpy as np

from segtrain.data.classes import as_named_in, new_category_ids
from segtrain.data.dataset import Images
from segtrain.data.masks.codes import components, union
from segtrain.errors import SegtrainError
from segtrain.prediction.formats import coco_entries
from segtrain.rle import Entry
from segtrain.runtime.console import log, some
from segtrain.structures import Instances, Mask, Size

CategoryId = int | str
SOLID = 0.5  # of its box, that a part of the void must fill for that box to be void too
MOST_VOID_BOXES = 200  # in an image


def coco_truth(
    images: Images, model_classes: list[str], every_class: bool
) -> tuple[dict[str, Any], list[CategoryId | None]]:
    """The data set, and the category id of each of the model's classes.

    With `every_class`, those that the data lacks get categories too, so that their detections count as mistakes.
    """
    names = as_the_model_names_them(images.class_names, model_classes)
    ids = {name: number for name, number in zip(names, images.category_ids) if name in model_classes}
    known = [ids.get(name) for name in names]
    if every_class:
        lacking = [name for name in model_classes if name not in ids]
        ids |= dict(zip(lacking, new_category_ids(lacking, images.category_ids)))

    listed, annotations = [], []
    for i, image_id in enumerate(images.ids):
        truth, size = images.truth(i), images.size(i)
        listed.append({"id": image_id, "file_name": images.name(i), "height": size[0], "width": size[1]})
        annotations += coco_entries(truth, size, image_id, known)
        void = _void_entries(truth, size, image_id)
        annotations += [entry | {"category_id": number} for entry in void for number in ids.values()]
    return {
        "info": {"description": "Ground truth, as segtrain read it"},
        "images": listed,
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"id": number} | {key: value for key, value in entry.items() if key != "score"}
            for number, entry in enumerate(annotations, 1)
        ],
    }, [ids.get(name) for name in model_classes]


def _void_entries(truth: Instances, size: Size, image_id: CategoryId) -> list[Entry]:
    """Void is a crowd of every class. A crowd's box excuses every detected box inside it, and the box round a thin
    border would excuse far too many. So the whole void has an empty box, and each solid part is listed with its own."""
    void, boxes = truth[truth.labels == 0], truth.boxes[~truth.crowd]
    if not len(void):
        return []
    whole = union(void.masks)
    solid = [part for part in components(whole) if _is_solid(part, (boxes[:, :2] + boxes[:, 2:]) / 2)]
    parts = [whole, *sorted(solid, key=lambda part: -part.area)[:MOST_VOID_BOXES]]
    regions = Instances.from_masks(parts, [1] * len(parts), [True] * len(parts))
    regions.boxes[0, 2:] = regions.boxes[0, :2]
    return coco_entries(regions, size, image_id, [0])


def _is_solid(part: Mask, centres: np.ndarray) -> bool:
    """A frame or a ring is not, however thick. Nor is a part whose box holds one of the objects' `centres` [N, 2]."""
    height, width = part.pixels.shape
    holds_an_object = ((centres > part.box[:2]) & (centres < part.box[2:])).all(1).any()
    return bool(part.area >= SOLID * height * width and part.pixels[height // 2, width // 2] and not holds_an_object)


def as_the_model_names_them(own: list[str], model_classes: list[str]) -> list[str]:
    """`as_named_in`, with a word about the classes that the model lacks."""
    names = as_named_in(own, model_classes)
    unknown = [name for name in names if name not in model_classes]
    if len(unknown) == len(names) and (names or len(model_classes) > 1):
        raise SegtrainError(
            f"The data's classes ({some(own, 6) or 'none'}) are not the model's ({some(model_classes, 6)}). "
            "Give them the same names with data.classes, or join them with data.single_class=true."
        )
    if unknown:
        log.warning(f"The model does not know these classes, which are left out of the scores: {some(unknown, 12)}")
    return names
