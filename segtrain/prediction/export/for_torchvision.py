"""What `model.pt` holds, and trying it through the loader that ships with it."""

from dataclasses import asdict
from importlib import resources
from typing import Any

import numpy as np
import torch

from segtrain.checkpoint import Checkpoint
from segtrain.model.spec import Limits
from segtrain.model.transform import TrainedTransform
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import RGB, Preprocess
from segtrain.prediction.export import loader
from segtrain.structures import Instances, Mask

STOCK_EPS = 1e-5
LOADER = "loader.py"


def content(saved: Checkpoint, limits: Limits) -> dict[str, Any]:
    spec, weights, transform = saved.spec, dict(saved.model), TrainedTransform(saved.spec.preprocess)
    if spec.norm_eps != STOCK_EPS:  # A stock model built without weights has stock's, so the rest joins the variance.
        for key in weights:
            if key.startswith("backbone.body.") and key.endswith("running_var"):
                weights[key] = weights[key] + (spec.norm_eps - STOCK_EPS)
    options = {
        "box_score_thresh": limits.min_score,
        "image_mean": transform.image_mean,
        "image_std": transform.image_std,
    }
    return {
        "model": weights,
        "outline": saved.outline,
        "architecture": spec.name,
        "options": spec.stock_options() | options,
        "limits": asdict(limits),
        "anchors": spec.stock_anchors(),
        "mask_pool": spec.mask_pool,
        "mask_margin": spec.mask_margin,
        "mask_geometry": spec.mask_geometry,
        "quality_scores": spec.quality_scores,
    }


def loader_source() -> str:
    return resources.files(__package__).joinpath(LOADER).read_text(encoding="utf-8")


def found_by_loader(model: loader.Model, preprocess: Preprocess, path: str) -> Instances:
    """In a picture's file, which is read as the loader's own docstring asks."""
    if preprocess.intensity.deep or preprocess.intensity.fixed:
        values = preprocess.chosen(decoding.decode(path), path).astype(np.float32)
    else:
        values = preprocess.read(path)[..., : len(preprocess.channels or range(RGB))] / np.float32(255)
    objects = model.objects(torch.from_numpy(values).permute(2, 0, 1))
    return Instances(
        boxes=np.array([one.box.numpy() for one in objects], np.float32).reshape(-1, 4),
        labels=np.array([one.label for one in objects], np.int64),
        masks=[Mask.tight(one.mask.numpy() > 0.5, one.left, one.top) for one in objects],
        crowd=np.zeros(len(objects), bool),
        scores=np.array([one.score for one in objects], np.float32),
    )
