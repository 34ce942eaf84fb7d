"""What `model.pt` holds, and the loader that ships with it."""

from dataclasses import asdict
from importlib import resources
from typing import Any

from segtrain.checkpoint import Checkpoint
from segtrain.model.spec import Limits
from segtrain.model.transform import TrainedTransform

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
