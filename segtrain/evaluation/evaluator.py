"""Scoring a model on labelled images, for validation and for `evaluate` alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segtrain.data.dataset import Images
from segtrain.data.records import OBJECT
from segtrain.errors import SegtrainError
from segtrain.evaluation.pixels import pixel_scores
from segtrain.evaluation.scoring import Scored, score
from segtrain.evaluation.selection import best_threshold, model_score
from segtrain.model.spec import ModelSpec
from segtrain.prediction.detector import Detector, Found
from segtrain.prediction.formats import coco_entries
from segtrain.rle import Entry
from segtrain.runtime.console import log, progress, some
from segtrain.runtime.distributed import World
from segtrain.runtime.stopping import StopRequest
from segtrain.structures import Instances


@dataclass(frozen=True)
class Evaluation:
    """COCO results, their truth and their scores. `images` are None where only a file was scored."""

    truth: dict[str, Any]
    results: list[Entry]
    scored: Scored
    threshold: float  # of scores, above which detections are shown and counted
    images: Images | None = None
    pixel_classes: Sequence[str] = ()  # that the model takes from the pixels, and that Dice therefore judges

    @classmethod
    def of(
        cls,
        truth: dict[str, Any],
        results: list[Entry],
        limit: int,
        scorer: str,
        threshold: float | None,
        images: Images | None = None,
        pixel_classes: Sequence[str] = (),
    ) -> "Evaluation":
        """Without a `threshold`, the best is taken."""
        scored = score(truth, results, limit, scorer)
        if threshold is None:
            threshold = best_threshold(scored, pixel_classes)
        pixels = pixel_scores(scored, threshold) if scored.mask_scorer else None
        scored = replace(scored, metrics=scored.metrics | {"pixels": pixels})
        return cls(truth, results, scored, threshold, images, pixel_classes)

    @property
    def model_score(self) -> float:
        return model_score(self.scored.metrics, self.pixel_classes)

    @property
    def dice(self) -> float | None:
        return self.scored.metrics["pixels"]["dice"]

    @property
    def mask_ap(self) -> float:
        return self.scored.metrics["segm"]["AP"] or 0.0

    @property
    def box_ap(self) -> float:
        return self.scored.metrics["bbox"]["AP"] or 0.0


class DatasetEvaluator:
    """Holds the truth of some images as COCO entries. Only RLE is kept of what a model finds in them."""

    def __init__(self, images: Images, model_classes: list[str], scorer: str = "hotcoco") -> None:
        self.images, self.scorer = images, scorer
        names = _as_the_model_names_them(images.class_names, model_classes)
        ids = dict(zip(names, images.category_ids))
        self._model_ids = [ids.get(name) for name in model_classes]
        known = [ids[name] if name in model_classes else None for name in names]
        self.truth: dict[str, Any] = {
            "info": {"description": "Ground truth, as segtrain read it"},
            "images": [],
            "categories": [{"id": number, "name": name} for name, number in zip(names, known) if number is not None],
            "annotations": [],
        }
        for i, image_id in enumerate(images.ids):
            height, width = images.size(i)
            self.truth["images"].append({"id": image_id, "file_name": images.name(i), "height": height, "width": width})
            for entry in coco_entries(images.truth(i), (height, width), image_id, known):
                del entry["score"]
                self.truth["annotations"].append({"id": len(self.truth["annotations"]) + 1, **entry})

    def evaluate(
        self, detector: Detector, threshold: float | None, world: World | None = None, stop: StopRequest | None = None
    ) -> Evaluation | None:
        """The same on every rank, and None if any was stopped. Shares are not padded, so no image counts twice."""
        world, request, count = world or World(), stop or StopRequest(), len(self.images)
        positions = range(world.rank, count, world.size)
        own = world.together(lambda: self._results(detector, positions, request))
        by_image = {i: entries for share in world.gather(own) for i, entries in share.items()}
        if len(by_image) < count:
            return None
        results = [entry for i in range(count) for entry in by_image[i]]
        return self.scored(results, detector.spec, detector.inference.limits.detections, threshold)

    def entries(self, i: int, found: Instances, spec: ModelSpec, limit: int) -> list[Entry]:
        """The results that count, of those `found` in image `i`, best first."""
        is_detected = ~np.isin(found.labels, spec.pixel_labels)  # The others have no limit.
        found = found[is_detected * is_detected.cumsum() <= limit]
        entries = coco_entries(found, self.images.size(i), self.images.ids[i], self._model_ids)
        return [entry | {"file_name": self.images.name(i)} for entry in entries]

    def scored(self, results: list[Entry], spec: ModelSpec, limit: int, threshold: float | None) -> Evaluation:
        return Evaluation.of(self.truth, results, limit, self.scorer, threshold, self.images, spec.pixel_classes)

    def _results(self, detector: Detector, positions: range, stop: StopRequest) -> dict[int, list[Entry]]:
        def entries(i: int, _picture: np.ndarray, found: Found) -> tuple[int, list[Entry]]:
            return i, self.entries(i, found.instances, detector.spec, detector.inference.limits.detections)

        return dict(progress(detector.each(positions, self.images.picture, entries, stop), "Scoring", len(positions)))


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
            "Give them the same names with data.classes, or join them with data.single_class=true."
        )
    if unknown:
        log.warning(f"The model does not know these classes, which are left out of the scores: {some(unknown, 12)}")
    return names
