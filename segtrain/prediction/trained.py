"""A trained model, from a checkpoint or an ONNX file, and the detector that the user's settings make of it."""

import os
from dataclasses import replace

import torch

from segtrain.checkpoint import Checkpoint, checkpoint_file, is_onnx
from segtrain.config.options import AUTO, Options
from segtrain.errors import SegtrainError
from segtrain.model.build import network_for, restored_model
from segtrain.model.network import Network
from segtrain.model.spec import BY_AREA, LOWEST_SCORE, Limits
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction.detector import Detector, Inference
from segtrain.prediction.onnx_model import OnnxModel, OnnxNetwork
from segtrain.runtime.console import log, some
from segtrain.runtime.devices import precision
from segtrain.structures import Threshold

Trained = Checkpoint | OnnxModel
LIMIT_KEYS = "model.max_detections", "model.test_proposals", "predict.min_objectness"


def load_trained(path: str | os.PathLike | None) -> Trained:
    file = checkpoint_file(path)
    return OnnxModel.load(file) if is_onnx(file) else Checkpoint.load(file)


def detector_for(
    saved: Trained, options: Options, device: torch.device, limits: Limits, threshold: Threshold | None = None
) -> Detector:
    """The model, run as it was in validation but for what `options` ask."""
    asked, spec = options.predict, saved.spec
    inference = Inference(
        limits=replace(limits, min_score=threshold.lowest) if threshold else limits,
        tile_size=spec.tile_size if asked.tile_size == AUTO else asked.tile_size,
        flip=asked.flip,
        suppress_duplicates=spec.suppress_duplicates
        if asked.suppress_duplicates == AUTO
        else asked.suppress_duplicates,
        threshold=threshold,
    )
    return Detector(_network(saved, options, device), inference)


def limits_for(saved: Trained, options: Options, detections: int = BY_AREA, min_score: float = LOWEST_SCORE) -> Limits:
    """The user's; or else those that the model was validated or exported with; or else `detections`."""
    keys = LIMIT_KEYS if isinstance(saved, OnnxModel) else ["predict.min_objectness"]
    options = options.updated({key: saved.config[key] for key in keys if key in saved.config.keys() - options.given})
    asked = options.model
    limits = saved.spec.limits(
        detections if asked.max_detections == AUTO else asked.max_detections,
        None if asked.test_proposals == AUTO else asked.test_proposals or BY_AREA,
    )
    return replace(limits, min_score=min_score, min_objectness=options.predict.min_objectness)


def preprocess_for(saved: Trained, options: Options) -> Preprocess:
    """The model's, but for the channels and the range that the user gives for these pictures."""
    data = options.data
    channels = data.channels if "data.channels" in options.given else None
    intensity = data.intensity if "data.intensity" in options.given and data.intensity != AUTO else None
    return saved.spec.preprocess.overridden(channels, intensity)


def threshold_for(saved: Trained, options: Options) -> Threshold:
    return asked_threshold(options, saved.spec.class_names, saved.score_threshold)


def asked_threshold(options: Options, class_names: list[str], usual: float) -> Threshold:
    """`usual` is for the classes that the user gives none for. Names match in any letter case."""
    asked = options.predict.score_threshold
    if not isinstance(asked, dict):
        return Threshold(usual if asked == AUTO else asked)
    names = {name.casefold(): name for name in class_names} | {name: name for name in class_names}
    if unknown := [name for name in asked if name.casefold() not in names]:
        raise SegtrainError(
            f"predict.score_threshold names {some(unknown)}, but the classes are {some(class_names, 40)}. Correct it."
        )
    return Threshold(usual, {names.get(name) or names[name.casefold()]: value for name, value in asked.items()})


def inference_precision(amp: bool | str, device: torch.device, engine: str) -> torch.dtype:
    return precision(amp, device, auto_on_cpu=engine == "fast")


def _network(saved: Trained, options: Options, device: torch.device) -> Network:
    if isinstance(saved, OnnxModel):
        if options.model.engine != "fast" or options.predict.amp not in (AUTO, False):
            raise SegtrainError("An ONNX model runs as it was exported. Leave model.engine and predict.amp out.")
        return OnnxNetwork(saved, device, must_use_device=options.device != AUTO)
    engine = options.model.engine if "model.engine" in options.given else saved.config["model.engine"]
    if engine == "torchvision" and saved.spec.outline_head:
        missed = (
            f", and it finds little or nothing of: {some(saved.spec.pixel_classes)}" if saved.spec.pixel_labels else ""
        )
        log.warning(f"model.engine=torchvision does not run the outline head, so its masks are coarser{missed}.")
    model = restored_model(saved.spec, saved.weights).to(device)
    return network_for(engine, model, saved.spec, inference_precision(options.predict.amp, device, engine))
