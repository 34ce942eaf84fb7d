"""Scoring the model during a run, with the images shared out among the ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from segtrain import draw
from segtrain.config import Config
from segtrain.data.dataset import Images
from segtrain.distributed import World
from segtrain.evaluation.exam import Exam
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.scoring import Entry, Scored, score
from segtrain.model.engine import Engine
from segtrain.prediction.detector import Detector
from segtrain.report.scores_page import truth_and_prediction

PICTURES = 4


@dataclass(frozen=True)
class Validation:
    results: list[Entry]
    scored: Scored
    threshold: float

    @property
    def mask_ap(self) -> float:
        return self.scored.metrics["segm"]["AP"] or 0.0


class Validator:
    def __init__(self, images: Images, config: Config, world: World) -> None:
        self.exam, self.config, self.world = Exam(images, images.class_names), config, world

    def __call__(self, engine: Engine, stop: Callable[[], object] = bool) -> Validation | None:
        """The same on every rank, and None if any was stopped. Shards are not padded, so no image counts twice."""
        world, count = self.world, len(self.exam.images)
        detector = Detector(engine, self.config.predict)
        tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False  # Shapes vary too much here.
        try:
            own = world.together(lambda: self.exam.answers(detector, range(world.rank, count, world.size), stop))
        finally:
            torch.backends.cudnn.benchmark = tuning
        answers = {i: entries for shard in world.gather(own) for i, entries in shard.items()}
        if len(answers) < count:
            return None
        results = [entry for i in range(count) for entry in answers[i]]
        scored = score(self.exam.truth, results, engine.spec.max_detections, self.config.evaluate.scorer)
        return Validation(results, scored, Matches.of(scored).best_threshold())

    def pictures(self, validation: Validation) -> list[Image.Image]:
        """Truth beside prediction, for the same few images each time."""
        count = len(self.exam.images)
        chosen = np.unique(np.linspace(0, count - 1, PICTURES).astype(int)).tolist()
        return [
            draw.side_by_side(*truth_and_prediction(validation.scored, self.exam.images, i, validation.threshold))
            for i in chosen
        ]
