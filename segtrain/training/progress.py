"""How far a run has come, and how far it is to go."""

import math
from dataclasses import dataclass, field

from segtrain.config import TrainConfig


@dataclass
class Progress:
    steps: int = 0
    images: int = 0
    elapsed: float = 0.0  # seconds since the first step, as train.max_minutes counts them
    seconds: float = 0.0  # of those, the ones in training steps
    validating: float = 0.0  # and in validations
    validated_at: float = 0.0  # the share of the run done when one was last due
    bad_in_a_row: int = 0
    skipped: int = 0
    losses: list[dict[str, float]] = field(default_factory=list)  # a point for each log line
    scores: list[dict[str, float]] = field(default_factory=list)  # and for each validation

    def done(self, config: TrainConfig, train_images: int) -> float:
        """From 0 to 1, by whichever limit is nearest. Time is up when another step would not fit."""
        shares = [0.0]
        if config.max_steps:
            shares.append(self.steps / config.max_steps)
        if config.epochs:
            shares.append(self.steps / math.ceil(config.epochs * train_images / config.batch_size))
        if config.max_minutes and self.steps:
            shares.append((self.elapsed + self.seconds / self.steps) / (60 * config.max_minutes))
        return min(max(shares), 1)

    def out_of_patience(self, patience: int | None) -> bool:
        scores = [point["mask_AP"] for point in self.scores]
        return bool(patience and scores and len(scores) - 1 - scores.index(max(scores)) >= patience)

    def validation_due(self, config: TrainConfig, done: float) -> bool:
        return int(done * config.validations + 1e-9) > int(self.validated_at * config.validations + 1e-9)

    def can_afford_validation(self, config: TrainConfig, done: float) -> bool:
        """Whether one more, and the last, stay within their share of the whole run's time."""
        each = self.validating / max(len(self.scores), 1)
        return config.val_time_share == 1 or self.validating + 2 * each <= config.val_time_share * self.elapsed / done
