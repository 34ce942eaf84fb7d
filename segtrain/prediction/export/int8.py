"""Static 8-bit quantisation of the network's graph, by onnxruntime's own tool."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.batch import Batch, Sample
from segtrain.data.dataset import Images
from segtrain.model.spec import Limits, ModelSpec
from segtrain.prediction.assembly import Assembly
from segtrain.prediction.export.for_onnx import quietly
from segtrain.prediction.onnx_model import network_inputs, onnx_package
from segtrain.runtime.console import progress

CALIBRATION_PICTURES, CALIBRATION_SIDE = 32, 768  # A larger picture gives one tile of this size.
# Of `FastNetwork`. The stem, the predictors and the outline head are cheap, and need more than 256 levels.
LAYERS = (
    *("backbone.stages", "backbone.laterals", "backbone.smoothers"),
    *("rpn_head", "box_convs", "box_head", "mask_head", "mask_deconv"),
)
_BETWEEN_LAYERS = "Add", "MaxPool", "Relu", "Resize"


def quantised(network: Any, spec: ModelSpec, limits: Limits, images: Images) -> Any:
    """The range of each layer's outputs is measured on some of `images`."""
    onnx, tool = onnx_package("onnx"), onnx_package("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder, quietly():
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(network, source)
        tool.quantize_static(
            source,
            result,
            _Reader(_examples(spec, limits, images)),
            quant_format=tool.QuantFormat.QDQ,
            per_channel=True,
            reduce_range=True,  # With 8-bit weights, sums saturate on CPUs that lack VNNI.
            activation_type=tool.QuantType.QUInt8,
            weight_type=tool.QuantType.QInt8,
            op_types_to_quantize=["Conv", "Gemm", *_BETWEEN_LAYERS],
            nodes_to_quantize=_costly_nodes(network.graph),
            extra_options={"CalibMovingAverage": True},  # the mean of the pictures' ranges, so that one cannot widen it
        )
        return onnx.load(result)


class _Reader:
    """What the tool takes examples from."""

    def __init__(self, examples: Iterator[dict[str, np.ndarray]]) -> None:
        self.examples = examples

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.examples, None)


def _examples(spec: ModelSpec, limits: Limits, images: Images) -> Iterator[dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    chosen = random.permutation(len(images))[:CALIBRATION_PICTURES].tolist()
    for i in progress(chosen, "Calibrating"):
        assembly = Assembly(images.picture(i), spec, CALIBRATION_SIDE)
        batch = Batch.of([Sample.unlabelled(assembly.cut(assembly.tiles[_fullest_tile(assembly, images, i)]))])
        padded = batch.images[0].numpy()
        yield network_inputs(padded, batch.sizes[0].numpy(), limits.on(padded.shape[0] * padded.shape[1]))


def _fullest_tile(assembly: Assembly, images: Images, i: int) -> int:
    """Most tiles of a large picture may be empty, and would say nothing of the values that objects bring."""
    windows = assembly.paster.to_original(np.array([tile.window for tile in assembly.tiles]))
    boxes = images.truth(i).boxes
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return int(np.argmax([((centres >= window[:2]) & (centres < window[2:])).all(1).sum() for window in windows]))


def _costly_nodes(graph: Any) -> list[str]:
    """Those of the `LAYERS`, and those that lie between them, so that values stay in 8 bits."""
    prefixes = tuple(f"network.{layer}." for layer in LAYERS)
    names: list[str] = []
    outputs: set[str] = set()
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "Gemm") and node.input[1].startswith(prefixes)
        operands = node.input[: 2 if node.op_type == "Add" else 1]
        if is_layer or (node.op_type in _BETWEEN_LAYERS and outputs.issuperset(operands)):
            names.append(node.name)
            outputs.update(node.output)
    return names
