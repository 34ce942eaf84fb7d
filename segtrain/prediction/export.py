"""A trained model as a file for torchvision alone, or for an ONNX runtime."""

import io
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.ops import box_iou

from segtrain.checkpoint import Checkpoint
from segtrain.errors import BadFile, SegtrainError
from segtrain.model.build import restored_model
from segtrain.model.parity import random_sample
from segtrain.model.transform import TrainedTransform
from segtrain.pictures.preprocess import RGB, resample
from segtrain.runtime.console import log
from segtrain.structures import scaled

STOCK_EPS = 1e-5
OPSET = 18  # the first whose Resize can antialias
EXAMPLE_SIDE = 768
OUTPUTS = ["boxes", "labels", "scores", "masks"]


def as_torchvision(saved: Checkpoint, min_score: float) -> bytes:
    spec, weights, transform = saved.spec, dict(saved.model), TrainedTransform(saved.spec.preprocess)
    if spec.norm_eps != STOCK_EPS:  # A stock model built without weights has stock's, so the rest joins the variance.
        for key in weights:
            if key.startswith("backbone.body.") and key.endswith("running_var"):
                weights[key] = weights[key] + (spec.norm_eps - STOCK_EPS)
    content = {
        "model": weights,
        "architecture": spec.name,
        "options": spec.stock_options()
        | {"box_score_thresh": min_score, "image_mean": transform.image_mean, "image_std": transform.image_std},
        "anchors": spec.stock_anchors(),
        "mask_pool": spec.mask_pool,
        "mask_margin": spec.mask_margin,
    }
    written = io.BytesIO()
    torch.save(content | _description(saved), written)
    return written.getvalue()


def as_onnx(saved: Checkpoint, min_score: float) -> bytes:
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise SegtrainError("format=onnx needs more packages. Run: pip install onnx onnxruntime") from None
    stock = restored_model(saved.spec.as_stock(), saved.model)
    stock.roi_heads.score_thresh = min_score
    model, written = _OneImage(stock).eval(), io.BytesIO()
    example = _example(saved)
    axes = {"image": {1: "height", 2: "width"}, "masks": {0: "objects", 2: "height", 3: "width"}}
    axes |= {name: {0: "objects"} for name in OUTPUTS[:3]}
    torch.onnx.register_custom_op_symbolic("aten::_upsample_bilinear2d_aa", _antialiased_resize, OPSET)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of every size that torchvision reads.
        torch.onnx.export(
            model,
            (example[:, : example.shape[1] * 3 // 4, : example.shape[2] * 2 // 3],),
            written,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=OUTPUTS,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # The newer exporter cannot follow Mask R-CNN's data-dependent shapes.
        )
    graph = onnx.load_from_string(written.getvalue())
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in _description(saved).items()})
    content = graph.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        compared = require_same(model(example), session.run(None, {"image": example.numpy()}))
    log.info(f"At another size than it was traced at, onnxruntime agrees with PyTorch on {compared} objects.")
    return content


def require_same(wanted: tuple[Tensor, ...], found: list[np.ndarray]) -> int:
    """How many objects the two runtimes agree on. Near-ties fall either way, so a tenth may differ."""
    boxes, labels, scores, masks = map(torch.from_numpy, found)
    agreed = 0
    if len(boxes) and len(wanted[0]) and masks.shape[1:] == wanted[3].shape[1:]:
        overlap, twin = (box_iou(wanted[0], boxes) * (wanted[1][:, None] == labels)).max(1)
        drift = torch.stack(
            [(mask - masks[i]).abs().sum() / mask.sum().clamp(min=1) for mask, i in zip(wanted[3], twin)]
        )
        agreed = int(((overlap > 0.95) & ((wanted[2] - scores[twin]).abs() < 0.01) & (drift < 0.1)).sum())
    if agreed < int(0.9 * max(len(boxes), len(wanted[0]))):
        raise SegtrainError(
            f"onnxruntime agrees with PyTorch on only {agreed} of {len(wanted[0])} objects, so nothing was written. "
            "Upgrade onnxruntime, or use format=torchvision."
        )
    return agreed


class _OneImage(nn.Module):
    """float32 [C, H, W] in, a tuple out. Values are from 0 to 1 for an 8-bit model, and otherwise raw."""

    def __init__(self, model: MaskRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.model([image])
        return tuple(found[name] for name in OUTPUTS)


def _description(saved: Checkpoint) -> dict[str, Any]:
    preprocess = saved.spec.preprocess
    intensity = preprocess.intensity
    percentiles = {"least_contrast": intensity.least_contrast, "ground": intensity.ground}
    return {
        "class_names": saved.spec.class_names,
        "score_threshold": saved.score_threshold,
        "channels": preprocess.channels,
        "intensity": intensity.fixed,
        "percentiles": percentiles if intensity.deep and not intensity.fixed else None,
        "resize": asdict(preprocess.resize),
    }


def _example(saved: Checkpoint) -> Tensor:
    """An input to trace and check with: a picture of the run's if it is still there, so that it holds objects."""
    preprocess = saved.spec.preprocess
    try:
        pixels = preprocess.read(Path(saved.config["data.root"], saved.data.example["path"]))
        pixels = resample(pixels, scaled(pixels.shape[:2], min(EXAMPLE_SIDE / max(pixels.shape), 1)))
    except BadFile:
        pixels = random_sample((256, 320), 8, 1, seed=0, depth=preprocess.depth).image
    low, high = preprocess.intensity.fixed or (0, 255 if preprocess.intensity.deep else 1)
    used = pixels[..., : len(preprocess.channels or range(RGB))]
    return torch.from_numpy(used.copy()).permute(2, 0, 1) / 255 * (high - low) + low


def _antialiased_resize(graph: Any, image: Any, size: Any, *_unused: Any) -> Any:
    """ONNX has the operator, and the exporter only lacks the translation."""
    leading = graph.op("Shape", image, end_i=2)
    sizes = graph.op("Concat", leading, graph.op("Cast", size, to_i=7), axis_i=0)
    nothing = graph.op("prim::Constant")
    nothing.setType(torch._C.OptionalType.ofTensor())
    return graph.op("Resize", image, nothing, nothing, sizes, mode_s="linear", antialias_i=1, exclude_outside_i=1)
