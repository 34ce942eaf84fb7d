"""Labelled images as a COCO data set, on which plain pycocotools gives segtrain's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

from segtrain.data.dataset import Images
from segtrain.data.masks.codes import components, union
from segtrain.data.records import OBJECT
from segtrain.errors import SegtrainError
from segtrain.prediction.formats import coco_entries
from segtrain.rle import Entry
from segtrain.runtime.console import log, some
from segtrain.structures import Instances, Size

CategoryId = int | str
SOLID = 0.3  # of its box, that a part of the void must fill for that box to be void too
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
        ids |= dict(zip(lacking, _new_ids(lacking, images.category_ids)))

    listed, annotations = [], []
    for i, image_id in enumerate(images.ids):
        truth, size = images.truth(i), images.size(i)
        listed.append({"id": image_id, "file_name": images.name(i), "height": size[0], "width": size[1]})
        annotations += coco_entries(truth, size, image_id, known)
        void = _void_entries(truth[truth.labels == 0], size, image_id)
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


def _void_entries(void: Instances, size: Size, image_id: CategoryId) -> list[Entry]:
    """Void is a crowd of every class. A crowd's box excuses every detected box inside it, and the box round a thin
    border would excuse far too many. So the whole void has an empty box, and each solid part is listed with its own."""
    if not len(void):
        return []
    whole = union(void.masks)
    solid = [part for part in components(whole) if part.area >= SOLID * part.pixels.size]
    parts = [whole, *sorted(solid, key=lambda part: -part.area)[:MOST_VOID_BOXES]]
    regions = Instances.from_masks(parts, [1] * len(parts), [True] * len(parts))
    regions.boxes[0, 2:] = regions.boxes[0, :2]
    return coco_entries(regions, size, image_id, [0])


def _new_ids(names: list[str], taken: Sequence[CategoryId]) -> Iterator[CategoryId]:
    """Of the same type as the data's own, since the scorers sort them."""
    numbers = [number for number in taken if isinstance(number, int)]
    for count, name in enumerate(names, 1):
        yield max(numbers, default=0) + count if len(numbers) == len(taken) else f"model: {name}"


def as_the_model_names_them(own: list[str], model_classes: list[str]) -> list[str]:
    """Classes match by name, in any letter case. A single class with no name matches any single class."""
    if len(own) <= len(model_classes) == 1 and (not own or OBJECT in own + model_classes):
        return model_classes[: len(own)]
    folded = {name.casefold(): name for name in model_classes if name not in own}
    names = [name if name in model_classes else folded.pop(name.casefold(), name) for name in own]
    unknown = [name for name in names if name not in model_classes]
    if len(unknown) == len(names):
        raise SegtrainError(
            f"The data's classes ({some(own, 6) or 'none'}) are not the model's ({some(model_classes, 6)}). "
            "Give them the same names with data.classes, or join them with data.single_class=true."
        )
    if unknown:
        log.warning(f"The model does not know these classes, which are left out of the scores: {some(unknown, 12)}")
    return names
