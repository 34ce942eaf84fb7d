"""From an 8-bit picture to its objects at the original size. Validation, evaluate and predict all come here."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from segtrain import pictures
from segtrain.batch import Batch, Sample
from segtrain.checkpoint import Checkpoint
from segtrain.config import AUTO, SIZE_KEYS, Config, PredictConfig
from segtrain.devices import autocast, precision
from segtrain.errors import SegtrainError
from segtrain.model.build import engine_for, restored_model
from segtrain.model.engine import Detections, Engine
from segtrain.model.mask_geometry import paste
from segtrain.prediction import tiling
from segtrain.prediction.flipping import averaged
from segtrain.structures import Instances

LOWEST_SCORE = 0.05  # stock torchvision's, and what AP is measured down to
MOST_IN_A_TILE = 2000


class Found(NamedTuple):
    instances: Instances
    hit_limit: bool  # there may be more objects than these


class Detector:
    def __init__(
        self, engine: Engine, options: PredictConfig, min_score: float = LOWEST_SCORE, limit: int | None = None
    ) -> None:
        """`limit` replaces the model's own limit on detections."""
        self.engine, self.spec = engine.eval(), engine.spec.finding(limit or engine.spec.max_detections)
        self.dtype = precision(options.amp, engine.device)
        self.tile_size = self.spec.tile_size if options.tile_size == AUTO else options.tile_size
        self.flip, self.min_score = options.flip, min_score

    def __call__(self, picture: Image.Image) -> Found:
        size = picture.height, picture.width
        scaled = self.spec.resize.size(size)
        to_original = np.tile(np.divide(size, scaled)[::-1], 2)
        tiles = tiling.tiles(scaled, self.tile_size, self.spec.tile_overlap)
        limit = self.spec.max_detections
        if len(tiles) > 1:  # A tile may be larger than any training image.
            limit = min(4 * limit, MOST_IN_A_TILE)
        parts, hit_limit = [], False
        for tile in tiles:
            x0, y0, x1, y1 = tile.window
            left, top, right, bottom = np.minimum(tile.window * to_original, 2 * picture.size).tolist()
            found = self._one_pass(
                np.asarray(pictures.resample(picture, (y1 - y0, x1 - x0), (left, top, right, bottom))), limit
            )
            hit_limit |= len(found) >= limit
            parts.append(tiling.claimed(found, tile))
        found = tiling.joined(parts)
        boxes = np.minimum(found.boxes * to_original, 2 * picture.size).astype(np.float32)
        masks = [paste(grid, box, size, self.spec.mask_geometry) for grid, box in zip(found.grids, boxes)]
        return Found(Instances(boxes, found.labels, masks, np.zeros(len(found), bool), found.scores), hit_limit)

    def _one_pass(self, image: np.ndarray, limit: int) -> Detections:
        model, proposals = self.engine.model, self.spec.finding(limit).test_proposals
        model.rpn._pre_nms_top_n["testing"] = model.rpn._post_nms_top_n["testing"] = proposals
        model.roi_heads.detections_per_img = limit
        model.roi_heads.score_thresh = min(self.min_score, LOWEST_SCORE) if self.flip else self.min_score
        views = [image, image[:, ::-1]] if self.flip else [image]
        with autocast(self.engine.device, self.dtype):
            found, *mirrored = self.engine.detect(
                Batch.of([Sample.unlabelled(view) for view in views]).to(self.engine.device)
            )
        if mirrored:
            found = averaged(found, mirrored[0], image.shape[1])
        return found[found.scores > self.min_score][:limit]


def engine_of(checkpoint: Checkpoint, device: torch.device, engine: str | None = None) -> Engine:
    """A checkpoint's model, on the named engine or the one that trained it."""
    model = restored_model(checkpoint.spec, checkpoint.model).requires_grad_(False)
    return engine_for(engine or checkpoint.config["model.engine"], model, checkpoint.spec, device)


def require_trained_size(config: Config) -> None:
    """A setting that would be ignored is refused."""
    for key in SIZE_KEYS:
        if config.flat()[key] != AUTO:
            raise SegtrainError(
                f"{key} is for training: a checkpoint resizes pictures as it was trained to. Leave it out."
            )
