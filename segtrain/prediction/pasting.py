"""From what the network gives for one tile to objects in the picture's own pixels."""

from dataclasses import dataclass

import numpy as np

from segtrain.model.engine import Detections
from segtrain.model.mask_geometry import Correction, corrected, paste, spread
from segtrain.model.spec import ModelSpec
from segtrain.structures import Box, Instances, Size


@dataclass(frozen=True)
class Paster:
    """For one picture of `size`, which the network sees at `scaled`."""

    spec: ModelSpec
    size: Size
    scaled: Size

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """[..., 4], from the network's pixels."""
        return boxes * np.tile(np.divide(self.size, self.scaled)[::-1], 2)

    def clipped(self, boxes: np.ndarray) -> np.ndarray:
        """Rounding can take a box past the picture's far corner."""
        return np.minimum(boxes, np.tile(self.size[::-1], 2))

    def __call__(self, found: Detections, bases: np.ndarray, window: Box) -> Instances:
        """`found` is in the scaled picture's coordinates, and `bases` [h, w, K] cover that `window` of it."""
        boxes = self.clipped(self.to_original(found.boxes)).astype(np.float32)
        masks, scores = [], found.scores.copy()
        for i, (grid, label) in enumerate(zip(found.grids, found.labels.tolist())):
            correction, probabilities = None, grid
            if bases.size:
                correction, probabilities = self._refined(grid, found.blends[i], found.boxes[i], bases, window)
            masks.append(paste(grid, self._grown(boxes[i]), self.size, self.spec.mask_geometry, correction))
            # A piece of a long object is left as it is, since it must score well to be joined.
            if self.spec.quality_scores and label not in self.spec.joined_labels:
                scores[i] *= expected_iou(probabilities)
        return Instances(boxes, found.labels, masks, np.zeros(len(found), bool), scores)

    def _grown(self, box: np.ndarray) -> np.ndarray:
        """What the mask's grid spans."""
        margin = self.spec.mask_margin * (box[2:] - box[:2])
        return box + np.concatenate((-margin, margin))

    def _refined(
        self, grid: np.ndarray, blends: np.ndarray, box: np.ndarray, bases: np.ndarray, window: Box
    ) -> tuple[Correction, np.ndarray]:
        """The outline head's correction to one mask, and the probabilities [h, w] that it leads to."""
        x0, y0, x1, y1 = (self._grown(box) - np.tile(window[:2], 2)).tolist()
        top, rows = spread(y0, y1, bases.shape[0], len(grid))
        left, columns = spread(x0, x1, bases.shape[1], len(grid))
        bottom, right = top + len(rows), left + len(columns)
        logits = np.einsum("kyx,yxk->yx", rows @ blends @ columns.T, bases[top:bottom, left:right], order="C")
        left, top, right, bottom = self.to_original(np.tile(window[:2], 2) + np.array((left, top, right, bottom)))
        return Correction(logits, (left, top, right, bottom)), corrected(rows @ grid @ columns.T, logits)


def expected_iou(probabilities: np.ndarray) -> float:
    """Of a mask with the truth, if each pixel belongs to the object with its probability."""
    inside = probabilities > 0.5
    shared = float(probabilities[inside].sum())
    return shared / max(np.count_nonzero(inside) + float(probabilities.sum()) - shared, 1e-6)
