"""Objects of the classes that are taken from the pixels: each connected part of such a class's map is one."""

from dataclasses import replace

import numpy as np

from segtrain.data.masks.codes import SPECK_AREA, components
from segtrain.pictures.preprocess import resample
from segtrain.prediction.tiling import Tile
from segtrain.structures import Instances, Mask, Size

CERTAIN = 255  # Probabilities are kept as bytes.


class ClassMaps:
    """The probabilities of these `labels` over a picture that the network sees at `scaled`, put together from tiles."""

    def __init__(self, labels: tuple[int, ...], scaled: Size) -> None:
        self.labels = labels
        self.values = np.zeros((*scaled, len(labels)), np.uint8)

    def add(self, probabilities: np.ndarray, tile: Tile) -> None:
        """Keep the tile's core, of `probabilities` [h, w, K]."""
        left, top, right, bottom = tile.window
        x0, y0, x1, y1 = np.clip(tile.core, (left, top) * 2, (right, bottom) * 2).astype(int).tolist()
        self.values[y0:y1, x0:x1] = np.rint(CERTAIN * probabilities[y0 - top : y1 - top, x0 - left : x1 - left])

    def objects(self, size: Size) -> Instances:
        """In a picture of `size`. An object's score is the mean probability of its pixels."""
        masks, labels, scores = [], [], []
        for channel, label in enumerate(self.labels):
            values = resample(self.values[..., [channel]], size)[..., 0]
            for mask in components(Mask.tight(values > CERTAIN / 2)):
                if mask.area >= SPECK_AREA:
                    masks.append(mask)
                    labels.append(label)
                    scores.append(values[mask.slices][mask.pixels.view(bool)].mean() / CERTAIN)
        return replace(Instances.from_masks(masks, labels), scores=np.array(scores, np.float32))
