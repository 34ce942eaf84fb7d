"""Putting a model to labelled images: the truth and its answers as COCO entries, one image at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from segtrain.console import log, progress, some
from segtrain.data.dataset import Images
from segtrain.data.records import OBJECT
from segtrain.errors import SegtrainError
from segtrain.machine import read_ahead
from segtrain.prediction.detector import Detector
from segtrain.prediction.results import Entry, coco_entries


class Exam:
    def __init__(self, images: Images, model_classes: list[str]) -> None:
        self.images = images
        own = _as_the_model_names_them(images.class_names, model_classes)
        ids = dict(zip(own, images.category_ids))
        self._model_ids = [ids.get(name) for name in model_classes]
        known = [ids[name] if name in model_classes else None for name in own]
        self.truth: dict[str, Any] = {
            "info": {"description": "Ground truth, as segtrain read it"},
            "images": [],
            "categories": [{"id": number, "name": name} for name, number in zip(own, known) if number is not None],
            "annotations": [],
        }
        for i, image_id in enumerate(images.ids):
            height, width = images.size(i)
            self.truth["images"].append({"id": image_id, "file_name": images.name(i), "height": height, "width": width})
            for entry in coco_entries(images.truth(i), (height, width), image_id, known):
                del entry["score"]
                self.truth["annotations"].append({"id": len(self.truth["annotations"]) + 1, **entry})

    def answers(
        self, detector: Detector, positions: Sequence[int], stop: Callable[[], object] = bool
    ) -> dict[int, list[Entry]]:
        """The results for each of the images at `positions`, until `stop` says so. Only RLE is kept."""
        images, answers = self.images, {}
        for i, picture in zip(positions, progress(read_ahead(images.picture, positions), "Scoring", len(positions))):
            if stop():
                break
            found = detector(picture).instances[: detector.spec.max_detections]
            entries = coco_entries(found, images.size(i), images.ids[i], self._model_ids)
            answers[i] = [entry | {"file_name": images.name(i)} for entry in entries]
        return answers


def _as_the_model_names_them(own: list[str], model_classes: list[str]) -> list[str]:
    """Classes match by name, in any letter case. A single class with no name matches any single class."""
    if len(own) <= len(model_classes) == 1 and (not own or OBJECT in own + model_classes):
        return model_classes[: len(own)]
    folded = {name.casefold(): name for name in model_classes if name not in own}
    names = [name if name in model_classes else folded.pop(name.casefold(), name) for name in own]
    unknown = [name for name in names if name not in model_classes]
    if len(unknown) == len(names):
        raise SegtrainError(
            f"The data's classes ({some(own, 6) or 'none'}) are not the model's ({some(model_classes, 6)}). "
            "Give them the same names, with data.classes for masks."
        )
    if unknown:
        log.warning(f"The model does not know these classes, which are left out of the scores: {some(unknown, 12)}")
    return names
