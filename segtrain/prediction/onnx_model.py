"""An exported ONNX model, run by onnxruntime behind segtrain's own preprocessing, tiling and pasting.

The file's graph has three stages: it prepares a picture, runs the network, and brings the results to the picture's
pixels. `Detector` does the first and the last itself, so only the network is cut out and run.
"""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segtrain.batch import Batch
from segtrain.checkpoint import DataRecord
from segtrain.errors import BadFile, SegtrainError
from segtrain.model.network import Output, by_image
from segtrain.model.spec import Limits, ModelSpec
from segtrain.runtime.console import log

RECORD_KEY, RECORD_VERSION = "segtrain", 1  # in the file's metadata
NETWORK_INPUTS = ["padded", "sizes", "most_proposals", "most_detections", "min_score", "min_objectness"]
NETWORK_OUTPUTS = ["found_image", "found_boxes", "found_labels", "found_scores", "found_grids", "found_maps"]
_DIGESTS = "train", "val", "inherited"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ONLY_ERRORS = 3


def onnx_package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise SegtrainError("ONNX needs more packages. Run: pip install onnx onnxruntime onnxscript") from None


@dataclass(frozen=True)
class OnnxModel:
    """What an ONNX file keeps of its checkpoint."""

    graph: Any  # an onnx.ModelProto
    spec: ModelSpec
    score_threshold: float
    config: dict[str, Any]  # the run's data.* settings, and the limits that it was exported with
    data: DataRecord

    def record(self) -> dict[str, Any]:
        """For the file's metadata."""
        return {
            "version": RECORD_VERSION,
            "spec": self.spec.to_dict(),
            "score_threshold": self.score_threshold,
            "config": self.config,
            "data": vars(self.data) | {name: getattr(self.data, name).tolist() for name in _DIGESTS},
        }

    @classmethod
    def load(cls, path: Path) -> "OnnxModel":
        onnx = onnx_package("onnx")
        if not path.is_file():
            raise BadFile(path, "there is no such file. Check the path.")
        try:
            graph = onnx.load_model_from_string(path.read_bytes())
        except onnx_package("google.protobuf.message").DecodeError:
            raise BadFile(path, "is cut short, damaged, or not an ONNX model. Copy it again.") from None
        metadata = {entry.key: entry.value for entry in graph.metadata_props}
        made = {name for node in graph.graph.node for name in node.output}
        if RECORD_KEY not in metadata or not made.issuperset(NETWORK_OUTPUTS):
            raise BadFile(path, "is not as this segtrain exports it. Export the run again, with format=onnx.")
        record = json.loads(metadata[RECORD_KEY])
        if record["version"] > RECORD_VERSION:
            raise BadFile(path, "was exported by a newer segtrain. Upgrade segtrain.")
        digests = {name: torch.tensor(record["data"][name], dtype=torch.int64) for name in _DIGESTS}
        data = DataRecord(**record["data"] | digests)
        return cls(graph, ModelSpec.from_dict(record["spec"]), record["score_threshold"], record["config"], data)


class OnnxNetwork:
    def __init__(self, model: OnnxModel, device: torch.device, must_use_device: bool = False) -> None:
        if device.type == "cuda" and _CUDA not in onnx_package("onnxruntime").get_available_providers():
            if must_use_device:
                raise SegtrainError("This onnxruntime cannot use a GPU. Install onnxruntime-gpu, or set device=cpu.")
            log.warning("This onnxruntime cannot use the GPU, so the model runs on the CPU. Install onnxruntime-gpu.")
            device = torch.device("cpu")
        self.spec, self.device = model.spec, device
        network = onnx_package("onnx.utils").Extractor(model.graph).extract_model(NETWORK_INPUTS, NETWORK_OUTPUTS)
        self.session = session_for(network, device)

    def detect(self, batch: Batch, limits: Limits) -> list[Output]:
        """The graph takes one image at a time."""
        outputs = []
        for image, size in zip(batch.images.numpy(), batch.sizes.numpy()):
            arrays = self.session.run(NETWORK_OUTPUTS, network_inputs(image, size, limits))
            outputs += by_image(arrays, [size])
        return outputs


def network_inputs(padded: np.ndarray, size: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
    """For one image, uint8 [H, W, C], whose own `size` is int64 [2]."""
    counts = (np.array([count], np.int64) for count in (limits.proposals, limits.detections))
    floors = (np.array([floor], np.float32) for floor in (limits.min_score, limits.min_objectness))
    return dict(zip(NETWORK_INPUTS, (padded[None], size[None], *counts, *floors)))


def session_for(graph: Any, device: torch.device) -> Any:
    runtime = onnx_package("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ONLY_ERRORS, torch.get_num_threads()
    options.enable_mem_pattern = False  # Its plans are for shapes that repeat, and ours follow the objects.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Pasting needs the cores after a run.
    providers = [(_CUDA, {"device_id": device.index or 0}), _CPU] if device.type == "cuda" else [_CPU]
    return runtime.InferenceSession(graph.SerializeToString(), options, providers=providers)
