"""From an 8-bit picture to its objects at the original size. Validation, evaluate and predict all come here."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from segtrain.batch import Batch, Sample
from segtrain.checkpoint import Checkpoint
from segtrain.config.options import AUTO, Options
from segtrain.model.build import engine_for, restored_model, warn_of_stock_forward_pass
from segtrain.model.engine import Engine, Output
from segtrain.model.spec import LOWEST_SCORE, PROPOSALS_PER_DETECTION, Limits, ModelSpec
from segtrain.pictures.preprocess import Preprocess, resample
from segtrain.prediction import joining, tiling
from segtrain.prediction.class_maps import ClassMaps
from segtrain.prediction.mirroring import averaged_with_mirror
from segtrain.prediction.pasting import Paster
from segtrain.runtime.devices import autocast, precision
from segtrain.structures import Instances

ROOM_IN_A_TILE, MOST_IN_A_TILE = 4, 2000  # A tile may be larger than any training image, so its limit is higher.


@dataclass(frozen=True)
class Inference:
    """How a model is run."""

    limits: Limits
    dtype: torch.dtype = torch.float32
    tile_size: int | None = None
    flip: bool = False
    fixed_proposals: bool = False  # by the user, so that they do not grow with a tile's limit


class Found(NamedTuple):
    instances: Instances
    hit_limit: bool  # there may be more objects than these


class Detector:
    def __init__(self, engine: Engine, inference: Inference) -> None:
        self.engine, self.spec, self.inference = engine.eval(), engine.spec, inference

    @classmethod
    def of(
        cls, saved: Checkpoint, options: Options, device: torch.device, min_score: float = LOWEST_SCORE
    ) -> "Detector":
        """A checkpoint's model, run as it was in validation but for what `options` ask."""
        asked = options.predict
        inference = Inference(
            limits=replace(limits_for(saved.spec, options), min_score=min_score),
            dtype=precision(asked.amp, device),
            tile_size=saved.spec.tile_size if asked.tile_size == AUTO else asked.tile_size,
            flip=asked.flip,
            fixed_proposals=options.model.test_proposals != AUTO,
        )
        return cls(
            engine_of(saved, device, options.model.engine if "model.engine" in options.given else None), inference
        )

    def __call__(self, picture: np.ndarray) -> Found:
        """`picture` is uint8 [H, W, C], as `preprocess.prepare` gives it."""
        size = picture.shape[0], picture.shape[1]
        scaled = self.spec.preprocess.resize.size(size)
        paster = Paster(self.spec, size, scaled)
        class_maps = ClassMaps(self.spec.pixel_labels, scaled)
        tiles = tiling.tiles(scaled, self.inference.tile_size, self.spec.tile_overlap)
        limits = self._tile_limits() if len(tiles) > 1 else self.inference.limits

        parts, pieces, hit_limit = [], [], False
        for tile in tiles:
            x0, y0, x1, y1 = tile.window
            left, top, right, bottom = paster.clipped(paster.to_original(np.array(tile.window))).tolist()
            output = self._one_pass(resample(picture, (y1 - y0, x1 - x0), (left, top, right, bottom)), limits)
            class_maps.add(output.class_maps, tile)
            found = tiling.in_picture(output.found, tile)
            pasted = partial(paster, bases=output.bases, window=tile.window)
            hit_limit |= len(found[found.scores > self.inference.limits.min_score]) >= limits.detections

            is_cut = np.isin(found.labels, self.spec.joined_labels)
            inner, rim = tiling.claimed(found[~is_cut], tile)
            parts.append((pasted(inner), pasted(rim)))
            cut, window = found[is_cut], (int(left), int(top), int(right), int(bottom))
            for mask, label, score, in_core in zip(
                pasted(cut).masks, cut.labels, cut.scores, tiling.in_core(cut, tile)
            ):
                pieces.append(joining.Piece(mask, int(label), float(score), window, bool(in_core)))
        objects = Instances.joined([tiling.joined(parts), joining.joined(pieces), class_maps.objects(size)])
        return Found(objects[objects.scores > self.inference.limits.min_score], hit_limit)

    def _tile_limits(self) -> Limits:
        limits, is_fixed = self.inference.limits, self.inference.fixed_proposals
        if self.spec.joined_labels:  # Its tiles are as small as its crops, and weak pieces may join strong ones.
            proposals = limits.proposals if is_fixed else min(limits.proposals, self.spec.proposals // 2)
            return Limits(proposals, limits.detections, min(limits.min_score, joining.LEAST_SCORE))
        detections = min(ROOM_IN_A_TILE * limits.detections, MOST_IN_A_TILE)
        if is_fixed or detections <= limits.detections:
            return replace(limits, detections=detections)
        proposals = max(limits.proposals, PROPOSALS_PER_DETECTION * detections)
        return replace(limits, detections=detections, proposals=proposals)

    def _one_pass(self, image: np.ndarray, limits: Limits) -> Output:
        views, view_limits = [image], limits
        if self.inference.flip:  # A weak score in one view may still average to a good one.
            views, view_limits = [image, image[:, ::-1]], replace(limits, min_score=min(limits.min_score, LOWEST_SCORE))
        batch = Batch.of([Sample.unlabelled(view) for view in views]).to(self.engine.device)
        with autocast(self.engine.device, self.inference.dtype):
            output, *mirrored = self.engine.detect(batch, view_limits)
        if mirrored:
            output = averaged_with_mirror(output, mirrored[0])
        return output._replace(found=output.found[output.found.scores > limits.min_score][: limits.detections])


def limits_for(spec: ModelSpec, options: Options) -> Limits:
    detections, proposals = options.model.max_detections, options.model.test_proposals
    return spec.limits(None if detections == AUTO else detections, None if proposals == AUTO else proposals)


def preprocess_for(saved: Checkpoint, options: Options) -> Preprocess:
    """The checkpoint's, but for the channels and the range that the user gives for these pictures."""
    data = options.data
    channels = data.channels if "data.channels" in options.given else None
    intensity = data.intensity if "data.intensity" in options.given and data.intensity != AUTO else None
    return saved.spec.preprocess.overridden(channels, intensity)


def threshold_for(saved: Checkpoint, options: Options) -> float:
    asked = options.predict.score_threshold
    return saved.score_threshold if asked == AUTO else asked


def engine_of(checkpoint: Checkpoint, device: torch.device, engine: str | None = None) -> Engine:
    """A checkpoint's model, on the named engine or the one that trained it."""
    model = restored_model(checkpoint.spec, checkpoint.weights).requires_grad_(False)
    if engine == "torchvision":
        warn_of_stock_forward_pass(checkpoint.spec, "model.engine=torchvision")
    return engine_for(engine or checkpoint.config["model.engine"], model, checkpoint.spec, device)
