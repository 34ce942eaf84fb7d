"""Scoring a model on labelled images, for validation and for `evaluate` alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segtrain.data.dataset import Images
from segtrain.evaluation import counts
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.pixels import pixel_scores
from segtrain.evaluation.scoring import Scored, score
from segtrain.evaluation.selection import best_threshold, model_score
from segtrain.evaluation.truth import coco_truth
from segtrain.model.spec import ModelSpec
from segtrain.prediction.detector import Detector, Found
from segtrain.prediction.duplicates import without_duplicates
from segtrain.prediction.formats import coco_entries
from segtrain.rle import Entry
from segtrain.runtime.console import progress
from segtrain.runtime.distributed import World
from segtrain.runtime.stopping import StopRequest
from segtrain.structures import Instances, Threshold


@dataclass(frozen=True)
class Evaluation:
    """COCO results, their truth and their scores. `images` are None where only a file was scored."""

    truth: dict[str, Any]
    results: list[Entry]
    scored: Scored
    matches: Matches | None  # if the results have masks
    threshold: Threshold  # of scores, above which detections are shown and counted
    images: Images | None = None
    pixel_classes: Sequence[str] = ()  # that the model takes from the pixels, and that Dice therefore judges
    duplicates_suppressed: bool = False

    @classmethod
    def of(
        cls,
        truth: dict[str, Any],
        results: list[Entry],
        limit: int,
        scorer: str,
        threshold: Threshold | None,
        images: Images | None = None,
        pixel_classes: Sequence[str] = (),
    ) -> "Evaluation":
        """Without a `threshold`, the best is taken."""
        scored = score(truth, results, limit, scorer)
        matches = Matches.of(scored) if scored.mask_scorer else None
        threshold = threshold or Threshold(best_threshold(scored, matches, pixel_classes))
        at_threshold = dict.fromkeys(("pixels", "matching", "count_error"))
        if matches:
            least = threshold.of(scored.class_names)
            at_threshold = {
                "pixels": pixel_scores(scored, least),
                "matching": counts.matching(matches, least),
                "count_error": counts.count_error(matches, least, scored),
            }
        scored = replace(scored, metrics=scored.metrics | at_threshold)
        return cls(truth, results, scored, matches, threshold, images, pixel_classes)

    @property
    def model_score(self) -> float | None:
        """This and the APs are None if the truth holds no object."""
        return model_score(self.scored.metrics, self.pixel_classes)

    @property
    def dice(self) -> float | None:
        return self.scored.metrics["pixels"]["dice"]

    @property
    def mask_ap(self) -> float | None:
        return self.scored.metrics["segm"]["AP"]

    @property
    def box_ap(self) -> float | None:
        return self.scored.metrics["bbox"]["AP"]


class DatasetEvaluator:
    """Holds the truth of some images as COCO entries. Only RLE is kept of what a model finds in them."""

    def __init__(
        self, images: Images, model_classes: list[str], scorer: str = "hotcoco", every_class: bool = True
    ) -> None:
        """Without `every_class`, the model's classes that the data lacks are left out."""
        self.images, self.scorer = images, scorer
        self.truth, self._model_ids = coco_truth(images, model_classes, every_class)

    def evaluate(
        self,
        detector: Detector,
        threshold: Threshold | None,
        world: World | None = None,
        stop: StopRequest | None = None,
        try_suppressing: bool = False,
    ) -> Evaluation | None:
        """The same on every rank, and None if any was stopped. Shares are not padded, so no image counts twice.

        With `try_suppressing`, the results are also scored without their duplicates, which stands unless it is worse.
        """
        world, request, count = world or World(), stop or StopRequest(), len(self.images)
        spec, limit = detector.spec, detector.inference.limits.detections

        def entries(i: int, _picture: np.ndarray, found: Found) -> tuple[int, list[list[Entry]]]:
            suppressed = [without_duplicates(found.instances, self.images.size(i))] if try_suppressing else []
            return i, [self.entries(i, objects, spec, limit) for objects in (found.instances, *suppressed)]

        positions = range(world.rank, count, world.size)
        results = detector.each(positions, self.images.picture, entries, request)
        own = world.together(lambda: dict(progress(results, "Scoring", len(positions))))
        by_image = {i: entries for share in world.gather(own) for i, entries in share.items()}
        if len(by_image) < count:
            return None
        plain, *suppressed = (
            self.scored([entry for i in range(count) for entry in by_image[i][kind]], spec, limit, threshold)
            for kind in range(1 + try_suppressing)
        )
        if suppressed and plain.model_score and (suppressed[0].model_score or 0) >= plain.model_score:
            return replace(suppressed[0], duplicates_suppressed=True)
        return replace(plain, duplicates_suppressed=detector.inference.suppress_duplicates)

    def entries(self, i: int, found: Instances, spec: ModelSpec, limit: int) -> list[Entry]:
        """The results that count, of those `found` in image `i`, best first."""
        is_detected = ~np.isin(found.labels, spec.pixel_labels)  # The others have no limit.
        found = found[is_detected * is_detected.cumsum() <= limit]
        entries = coco_entries(found, self.images.size(i), self.images.ids[i], self._model_ids)
        return [entry | {"file_name": self.images.name(i)} for entry in entries]

    def scored(self, results: list[Entry], spec: ModelSpec, limit: int, threshold: Threshold | None) -> Evaluation:
        return Evaluation.of(self.truth, results, limit, self.scorer, threshold, self.images, spec.pixel_classes)
