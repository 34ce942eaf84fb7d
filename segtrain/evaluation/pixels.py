"""Dice and IoU of pixels, whichever objects they belong to. They are counted on run lengths, with no canvas."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segtrain import rle
from segtrain.evaluation.scoring import Scored, by_class_name
from segtrain.rle import Entry

NO_RUNS = np.zeros((0, 2), np.int64)


class Overlap(NamedTuple):
    """Counts of pixels."""

    true: Any
    found: Any
    shared: Any

    def scores(self) -> dict[str, float | None]:
        total = int(self.true + self.found)
        if not total:
            return {"dice": None, "iou": None}
        return {"dice": 2 * int(self.shared) / total, "iou": int(self.shared) / (total - int(self.shared))}


@dataclass(frozen=True)
class Region:
    """Some of a picture's pixels, as runs [n, 2] of start and end that are in order and do not touch."""

    runs: np.ndarray

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Region":
        distinct = {id(entry["segmentation"]): entry["segmentation"] for entry in entries}  # Classes share their void.
        return cls.joined(map(rle.filled_runs, distinct.values()))

    @classmethod
    def joined(cls, parts: Iterable[np.ndarray]) -> "Region":
        runs = np.concatenate([NO_RUNS, *parts])
        if not len(runs):
            return cls(runs)
        starts, ends = np.sort(runs, 0).T
        is_gap = starts[1:] > ends[:-1]
        return cls(np.stack((starts[np.append(True, is_gap)], ends[np.append(is_gap, True)]), 1))

    @property
    def area(self) -> int:
        return int(np.diff(self.runs).sum())

    def __or__(self, other: "Region") -> "Region":
        return Region.joined((self.runs, other.runs))


def pixel_scores(scored: Scored, least: np.ndarray) -> dict[str, Any]:
    """Of all object pixels together, and the Dice of each class, over all images. Crowds count for nothing.

    `least` [classes] is the score that each class's detections must pass.
    """
    categories = scored.truth["categories"]
    together, each = np.zeros(3, np.int64), np.zeros((len(categories), 3), np.int64)
    for truth, results in _by_image(scored):
        found = passing(results, least)
        together += _overlap(truth, found)
        for number in {entry["category_id"] for entry in truth + found if not entry.get("iscrowd")}:
            each[number - 1] += _overlap(_of_class(truth, number), _of_class(found, number))
    dice = [Overlap(*counts).scores()["dice"] for counts in each]
    return Overlap(*together).scores() | {"per_class": by_class_name(categories, dice)}


def dice_by_image(scored: Scored, least: np.ndarray) -> np.ndarray:
    """[images], of all object pixels together. An image with none on either side has 1."""
    dice = np.ones(len(scored.truth["images"]))
    for truth, results in _by_image(scored):
        overlap = _overlap(truth, passing(results, least))
        if (value := overlap.scores()["dice"]) is not None:
            dice[(truth + results)[0]["image_id"] - 1] = value
    return dice


def overlaps_by_image(scored: Scored, category: int, least: np.ndarray) -> np.ndarray:
    """[images, 3]: one class's `Overlap` in each."""
    counts = np.zeros((len(scored.truth["images"]), 3), np.int64)
    for truth, results in _by_image(scored):
        found = _of_class(passing(results, least), category)
        counts[(truth + results)[0]["image_id"] - 1] = _overlap(_of_class(truth, category), found)
    return counts


def passing(results: list[Entry], least: np.ndarray) -> list[Entry]:
    return [entry for entry in results if entry["score"] > least[entry["category_id"] - 1]]


def dice_by_threshold(scored: Scored, category: int, thresholds: np.ndarray) -> np.ndarray:
    """One class's Dice [T] at each of the `thresholds` [T], which rise."""
    counts = np.zeros((len(thresholds), 3), np.int64)
    for truth, results in _by_image(scored):
        objects, crowds = _objects_and_crowds(_of_class(truth, category))
        waiting = sorted(_of_class(results, category), key=lambda entry: entry["score"])
        found, overlap = Region(NO_RUNS), _counted(objects, crowds, Region(NO_RUNS))
        for i in reversed(range(len(thresholds))):
            passed = []
            while waiting and waiting[-1]["score"] > thresholds[i]:
                passed.append(waiting.pop())
            if passed:
                found |= Region.of(passed)
                overlap = _counted(objects, crowds, found)
            counts[i] += overlap
    true, found_area, shared = counts.T
    return 2 * shared / np.maximum(true + found_area, 1)


def _overlap(truth: list[Entry], found: list[Entry]) -> Overlap:
    return _counted(*_objects_and_crowds(truth), Region.of(found))


def _counted(objects: Region, crowds: Region, found: Region) -> Overlap:
    true, found = objects | crowds, found | crowds
    shared = true.area + found.area - (true | found).area
    return Overlap(true.area - crowds.area, found.area - crowds.area, shared - crowds.area)


def _objects_and_crowds(truth: list[Entry]) -> tuple[Region, Region]:
    objects = Region.of(entry for entry in truth if not entry["iscrowd"])
    return objects, Region.of(entry for entry in truth if entry["iscrowd"])


def _of_class(entries: list[Entry], category: int) -> list[Entry]:
    return [entry for entry in entries if entry["category_id"] == category]


def _by_image(scored: Scored) -> Iterable[tuple[list[Entry], list[Entry]]]:
    """The truth and the results of each image that has either."""
    images: dict[int, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((scored.truth["annotations"], scored.results)):
        for entry in entries:
            images[entry["image_id"]][side].append(entry)
    return images.values()
