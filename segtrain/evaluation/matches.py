"""What follows from the scorer's own mask matches: the best threshold, and how sure the AP is."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segtrain.evaluation.scoring import Scored

UNMEASURED_THRESHOLD = 0.5
VALUES_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Matches:
    """D scored detections, best first, at COCO's 10 IoU thresholds. Images and classes count from 0."""

    result: np.ndarray  # [D], the index into the results
    image: np.ndarray  # [D]
    label: np.ndarray  # [D]
    score: np.ndarray  # [D]
    truth: np.ndarray  # [10, D], the index of the matched annotation, or -1
    ignored: np.ndarray  # [10, D], matched to a crowd
    objects: np.ndarray  # [images, classes], true objects

    @classmethod
    def of(cls, scored: Scored) -> "Matches":
        cells = [
            cell
            for cell in scored.mask_scorer.evalImgs
            if cell and cell["dtIds"] and cell["aRng"][0] == 0 and cell["aRng"][1] > 1e9
        ]
        cells.sort(key=lambda cell: cell["image_id"])
        result = np.array([number - 1 for cell in cells for number in cell["dtIds"]], int)
        truth, ignored = (
            np.concatenate([np.zeros((10, 0)), *(cell[key] for cell in cells)], 1) for key in ("dtMatches", "dtIgnore")
        )
        image, label, score = (
            np.array([scored.results[i][key] for i in result], float) for key in ("image_id", "category_id", "score")
        )
        objects = np.zeros((len(scored.truth["images"]), len(scored.truth["categories"])), int)
        for entry in scored.truth["annotations"]:
            objects[entry["image_id"] - 1, entry["category_id"] - 1] += not entry["iscrowd"]
        order = np.argsort(-score, kind="stable")
        image, label, truth = (values[..., order].astype(int) - 1 for values in (image, label, truth))
        return cls(result[order], image, label, score[order], truth, ignored[:, order] > 0, objects)

    def best_threshold(self) -> float:
        """The score above which detections give the best F1, at mask IoU 0.5."""
        counted = ~self.ignored[0]
        score, hits = self.score[counted], np.cumsum(self.truth[0, counted] >= 0)
        if not hits.any():
            return UNMEASURED_THRESHOLD
        following = np.append(score[1:], 0.999 * score[-1])
        f1 = 2 * hits / (np.arange(1, len(score) + 1) + self.objects.sum())
        best = np.argmax(f1 * (score > following))  # a cut cannot fall between equal scores
        return float(score[best] + following[best]) / 2

    def f1(self, thresholds: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[T], of the classes with these `labels` together, at mask IoU 0.5."""
        counted = ~self.ignored[0] & np.isin(self.label, labels)
        shown = np.searchsorted(-self.score[counted], -thresholds)
        hits = np.append(0, np.cumsum(self.truth[0, counted] >= 0))[shown]
        return 2 * hits / np.maximum(shown + self.objects[:, labels].sum(), 1)

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Mask AP [R] with each image counted `weights` [R, images] times."""
        return self.class_precisions(weights).sum(1) / np.maximum((weights @ self.objects > 0).sum(1), 1)

    def class_precisions(self, weights: np.ndarray) -> np.ndarray:
        """Likewise each class's [R, classes], which is 0 where it has no object."""
        totals = weights @ self.objects  # [R, classes]
        per_class = np.zeros(totals.shape)
        for label in np.unique(self.label):
            mine = self.label == label
            counts = weights[:, self.image[mine]]
            for hit, ignored in zip(self.truth[:, mine] >= 0, self.ignored[:, mine]):
                hit = hit & ~ignored
                hits, seen = counts[:, hit].cumsum(1), (counts * ~ignored).cumsum(1)[:, hit]
                envelope = np.maximum.accumulate((hits / np.maximum(seen, 1))[:, ::-1], 1)[:, ::-1]
                reached = np.searchsorted(np.linspace(0, 1, 101), hits / np.maximum(totals[:, [label]], 1), "right")
                per_class[:, label] += (envelope * np.diff(reached, prepend=0)).sum(1) / 1010
        return per_class

    def interval(self, resamples: int = 500) -> tuple[float, float] | None:
        """Where mask AP falls on 95% of sets of images drawn from these with replacement."""
        count = len(self.objects)
        if count < 2 or not self.objects.any():
            return None
        draws = resampled(count, resamples, len(self.score))
        values = np.concatenate(
            [self.average_precision(weights[weights @ self.objects.sum(1) > 0]) for weights in draws]
        )
        low, high = np.percentile(values, [2.5, 97.5])
        return float(low), float(high)


def resampled(images: int, resamples: int, detections: int) -> Iterator[np.ndarray]:
    """How often each image is drawn [R, images], with replacement, in parts that suit that many detections."""
    random, at_once = np.random.default_rng(0), min(max(VALUES_AT_ONCE // (detections + images), 1), resamples)
    for _ in range(-(-resamples // at_once)):
        yield random.multinomial(images, np.full(images, 1 / images), at_once)
