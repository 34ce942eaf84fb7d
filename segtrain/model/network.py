"""What prediction asks of a model, whichever forward pass or runtime runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from segtrain.batch import Batch
from segtrain.model.spec import Limits, ModelSpec


@dataclass(frozen=True)
class Detections:
    """One image's objects as the network gives them, on the host, best first."""

    boxes: np.ndarray  # [D, 4]
    labels: np.ndarray  # [D]
    scores: np.ndarray  # [D]
    grids: np.ndarray  # [D, G, G], the masks' probabilities
    blends: np.ndarray  # [D, K, G, G], their weights on the outline head's bases; K is 0 without one

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Detections":
        return Detections(*(values[chosen] for values in vars(self).values()))

    def best_first(self) -> "Detections":
        return self[np.argsort(-self.scores, kind="stable")]

    @staticmethod
    def joined(parts: list["Detections"]) -> "Detections":
        return Detections(*map(np.concatenate, zip(*(vars(part).values() for part in parts)))).best_first()


class Output(NamedTuple):
    """All that the network gives for one image of h x w pixels."""

    found: Detections
    bases: np.ndarray  # [h, w, K]
    class_maps: np.ndarray  # [h, w, classes taken from the pixels], probabilities


class Network(Protocol):
    spec: ModelSpec

    @property
    def device(self) -> torch.device: ...

    def detect(self, batch: Batch, limits: Limits) -> list[Output]:
        """Each image's objects, in its own pixels. `batch` is on the host."""


def by_image(arrays: Sequence[np.ndarray], sizes: Sequence[Sequence[int]]) -> list[Output]:
    """From what `FastNetwork.forward` gives for a batch of images of these `sizes`."""
    image, boxes, labels, scores, grids, maps = arrays
    found, bases = Detections(boxes, labels, scores, grids[:, 0], grids[:, 1:]), grids.shape[1] - 1
    return [
        Output(found[image == i].best_first(), maps[i, :height, :width, :bases], maps[i, :height, :width, bases:])
        for i, (height, width) in enumerate(sizes)
    ]
