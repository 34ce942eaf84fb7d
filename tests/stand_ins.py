"""Networks that need no training, for the code round them."""

from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from segtrain.data.masks.codes import components
from segtrain.model.network import Detections, Output
from segtrain.structures import Mask


def stand_in(spec, on_image):
    """A network that gives `on_image(uint8 [h, w, C])` for each image."""

    def detect(batch, _limits):
        return [on_image(image[:h, :w].numpy()) for image, (h, w) in zip(batch.images, batch.sizes.tolist())]

    return SimpleNamespace(spec=spec, device=torch.device("cpu"), detect=detect)


def bright_pieces(image):
    """The first two channels show cracks, which may cross, and the third shows spots."""
    planes = image.transpose(2, 0, 1) > 0
    found = [(label, piece) for label, plane in zip((1, 1, 2), planes) for piece in components(Mask.tight(plane))]
    grids = [
        np.asarray(Image.fromarray(piece.pixels * np.float32(1)).resize((28, 28), Image.BOX)) for _, piece in found
    ]
    detections = Detections(
        boxes=np.array([piece.box for _, piece in found], np.float32).reshape(-1, 4),
        labels=np.array([label for label, _ in found], np.int64),
        scores=np.full(len(found), 0.9, np.float32),
        grids=np.array(grids, np.float32).reshape(-1, 28, 28),
        blends=np.zeros((len(found), 0, 28, 28), np.float32),
    )
    no_maps = np.zeros((*image.shape[:2], 0), np.float32)
    return Output(detections, no_maps, no_maps)
