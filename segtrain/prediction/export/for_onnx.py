"""Tracing a model into an ONNX graph."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from segtrain.batch import SIZE_MULTIPLE
from segtrain.checkpoint import Checkpoint
from segtrain.errors import SegtrainError
from segtrain.model.build import restored_model
from segtrain.model.fast_network import FastNetwork
from segtrain.model.frozen import Freezer
from segtrain.model.outline import BASES
from segtrain.model.spec import Limits, ModelSpec
from segtrain.pictures.preprocess import RGB
from segtrain.prediction.export.stages import Detect, Finish, Prepare
from segtrain.prediction.onnx_model import NETWORK_INPUTS, NETWORK_OUTPUTS, network_inputs, onnx_package
from segtrain.runtime.threads import ignoring_warnings

OPSET = 18  # the first whose Resize can antialias
LEAST_ONNXSCRIPT = 0, 7
INPUT, OUTPUTS = "image", ["boxes", "labels", "scores", "spans", "grids", "bases", "class_maps"]
_MOST_CELLS = 4096  # along a side. The tracer needs a bound to keep its own sums within 64 bits.
# Of the example that is traced. They all differ, so that none is taken for another.
_HEIGHT, _WIDTH, _OBJECTS = 5 * SIZE_MULTIPLE, 7 * SIZE_MULTIPLE, 11


def network_graph(saved: Checkpoint, for_int8: bool = False) -> Any:
    """The middle stage, as an onnx.ModelProto."""
    spec = saved.spec
    network = FastNetwork(restored_model(spec, saved.weights), spec, Freezer(torch.float32, fused=False))
    network.rough_pooling = for_int8
    padded, size = torch.zeros(_HEIGHT, _WIDTH, spec.preprocess.depth, dtype=torch.uint8), torch.tensor([150, 200])
    example = network_inputs(padded.numpy(), size.numpy(), Limits(100, 100))
    sides = {1: SIZE_MULTIPLE * Dim("rows", max=_MOST_CELLS), 2: SIZE_MULTIPLE * Dim("columns", max=_MOST_CELLS)}
    inputs = {name: torch.from_numpy(values) for name, values in example.items()}
    return traced(Detect(network), inputs, {"padded": sides}, NETWORK_OUTPUTS)


def whole_graph(network: Any, spec: ModelSpec, limits: Limits) -> Any:
    """The `network_graph` between the two other stages."""
    onnx = onnx_package("onnx")
    image = torch.zeros(len(spec.preprocess.channels or range(RGB)), 90, 110)
    sides = {INPUT: {1: Dim.DYNAMIC, 2: Dim.DYNAMIC}}
    prepare = traced(Prepare(spec.preprocess, limits), {INPUT: image}, sides, NETWORK_INPUTS)

    bases, cells = BASES * spec.outline_head, 2 * spec.mask_pool
    found = {
        "found_boxes": torch.zeros(_OBJECTS, 4),
        "found_labels": torch.zeros(_OBJECTS, dtype=torch.int64),
        "found_scores": torch.zeros(_OBJECTS),
        "found_grids": torch.zeros(_OBJECTS, 1 + bases, cells, cells),
    }
    inputs = {INPUT: image, "sizes": torch.tensor([[150, 200]]), "min_score": torch.zeros(1), **found}
    inputs["found_maps"] = torch.zeros(1, _HEIGHT, _WIDTH, bases + len(spec.pixel_labels))
    varying = sides | {"found_maps": sides[INPUT]} | {name: {0: Dim.DYNAMIC} for name in found}
    finish = traced(Finish(spec), inputs, varying, OUTPUTS)

    stages = [
        onnx.compose.add_prefix_graph(model.graph, f"{name}/", rename_inputs=False, rename_outputs=False, inplace=True)
        for name, model in (("prepare", prepare), ("network", network), ("finish", finish))
    ]
    graph = onnx.helper.make_graph(
        nodes=[node for stage in stages for node in stage.node],
        name="segtrain",
        inputs=[_described(onnx, prepare.graph.input[0], [len(image), "height", "width"])],
        outputs=[_described(onnx, *pair) for pair in zip(finish.graph.output, _output_shapes(spec))],
        initializer=[weight for stage in stages for weight in stage.initializer],
        value_info=[*network.graph.input, *network.graph.output],
    )
    return onnx.helper.make_model(graph, opset_imports=network.opset_import, ir_version=network.ir_version)


def serialised(graph: Any, metadata: dict[str, Any]) -> bytes:
    onnx_package("onnx").helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    return graph.SerializeToString()


def traced(module: nn.Module, inputs: dict[str, Tensor], varying: dict[str, Any], outputs: list[str]) -> Any:
    """`varying` gives the axes of the named `inputs` that take any length."""
    if tuple(map(int, onnx_package("onnxscript").__version__.split(".")[:2])) < LEAST_ONNXSCRIPT:
        raise SegtrainError("This onnxscript is too old. Run: pip install --upgrade onnxscript")
    with torch.no_grad(), quietly():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=tuple(varying.get(name) for name in inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    del model.graph.value_info[:]  # Some are wrong; see `stages._operator`.
    for part in (*model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]  # They hold stack traces, with this machine's paths.
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser report on their own workings, which tells a user nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with ignoring_warnings():
            yield
    finally:
        logging.disable(before)


def _output_shapes(spec: ModelSpec) -> list[list[int | str]]:
    bases, cells, count, sides = BASES * spec.outline_head, 2 * spec.mask_pool, "objects", ["height", "width"]
    for_objects: list[list[int | str]] = [[count, 4], [count], [count], [count, 4], [count, 1 + bases, cells, cells]]
    return [*for_objects, [bases, *sides], [len(spec.pixel_labels), *sides]]


def _described(onnx: Any, value: Any, shape: list[int | str]) -> Any:
    return onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape)
