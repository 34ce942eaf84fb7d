"""Running an export as its user will, with nothing of segtrain before it, to see what it finds in a picture's file."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from segtrain.model.network import Detections, Output
from segtrain.model.spec import ModelSpec
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import RGB, Preprocess
from segtrain.prediction.assembly import Assembly
from segtrain.prediction.duplicates import without_duplicates
from segtrain.prediction.export import loader
from segtrain.prediction.export.for_onnx import INPUT
from segtrain.structures import Instances, Mask


def found_by_onnxruntime(session: Any, spec: ModelSpec, path: str) -> Instances:
    """The whole graph gives its results in the picture's own pixels, so they are pasted at a scale of 1."""
    image = _image(spec.preprocess, path)
    boxes, labels, scores, _, grids, bases, class_maps = session.run(None, {INPUT: image})
    found = Detections(boxes, labels, scores, grids[:, 0], grids[:, 1:])
    output = Output(found, bases.transpose(1, 2, 0), class_maps.transpose(1, 2, 0))
    assembly = Assembly(image.transpose(1, 2, 0), replace(spec, preprocess=Preprocess(), cut_labels=()), None)
    objects = assembly.objects([assembly.pasted(assembly.tiles[0], output)])
    return without_duplicates(objects, assembly.size) if spec.suppress_duplicates else objects


def found_by_loader(model: loader.Model, spec: ModelSpec, path: str) -> Instances:
    objects = model.objects(torch.from_numpy(_image(spec.preprocess, path)))
    return Instances(
        boxes=np.array([one.box.numpy() for one in objects], np.float32).reshape(-1, 4),
        labels=np.array([one.label for one in objects], np.int64),
        masks=[Mask.tight(one.mask.numpy() > 0.5, one.left, one.top) for one in objects],
        crowd=np.zeros(len(objects), bool),
        scores=np.array([one.score for one in objects], np.float32),
    )


def _image(preprocess: Preprocess, path: str) -> np.ndarray:
    """float32 [C, H, W], as docs/export.md asks for it."""
    if preprocess.intensity.deep or preprocess.intensity.fixed:
        values = preprocess.chosen(decoding.decode(path), path).astype(np.float32)
    else:
        values = preprocess.read(path) / np.float32(255)
    channels = len(preprocess.channels or range(RGB))
    return np.broadcast_to(values[..., :channels], (*values.shape[:2], channels)).transpose(2, 0, 1).copy()
