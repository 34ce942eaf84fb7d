"""`load_model`: a trained model as a torchvision `MaskRCNN`."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from segtrain.checkpoint import Checkpoint
from segtrain.config.options import AUTO, configure
from segtrain.errors import SegtrainError
from segtrain.model import outline
from segtrain.model.build import network_for, restored_model
from segtrain.model.spec import BY_AREA
from segtrain.pictures import decoding
from segtrain.prediction.detector import Detector, Found, Inference
from segtrain.prediction.trained import inference_precision, limits_for

NO_LIMIT = 1_000_000  # in place of stock's 100 detections


class TrainedMaskRCNN(MaskRCNN):
    """In eval mode it finds what `Predictor` finds. In training mode it is stock's."""

    def __init__(self, model: MaskRCNN, saved: Checkpoint) -> None:
        GeneralizedRCNN.__init__(self, model.backbone, model.rpn, model.roi_heads, model.transform)
        self.spec, self.engine = saved.spec, saved.config["model.engine"]
        self.class_names, self.score_threshold = saved.spec.class_names, saved.score_threshold
        self.min_objectness = limits_for(saved, configure({})).min_objectness
        self.roi_heads.detections_per_img = NO_LIMIT
        if saved.spec.outline_head:  # It is no submodule, so that the state dict has stock's keys alone.
            object.__setattr__(self, outline.NAME, model.get_submodule(outline.NAME))

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> Any:
        if self.training:
            return super().forward(images, targets)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise SegtrainError("A trace would hold one picture's results. Use: segtrain export format=onnx")
        device = next(self.parameters()).device

        def as_stock(_image: Tensor, picture: Any, found: Found) -> dict[str, Tensor]:
            objects = found.instances
            masks = torch.from_numpy(objects.full_masks(picture.shape[:2])).to(device)[:, None].float()
            arrays = {"boxes": objects.boxes, "labels": objects.labels, "scores": objects.scores}
            return {key: torch.from_numpy(values).to(device) for key, values in arrays.items()} | {"masks": masks}

        prepare = self.spec.preprocess.prepare
        return list(self._detector(device).each(images, lambda image: prepare(decoding.from_memory(image)), as_stock))

    def _detector(self, device: torch.device) -> Detector:
        """Made anew for each call, since the caller may have trained the model, moved it or changed its settings."""
        heads = self.roi_heads
        limits = self.spec.limits(BY_AREA if heads.detections_per_img == NO_LIMIT else heads.detections_per_img)
        limits = replace(limits, min_score=heads.score_thresh, min_objectness=self.min_objectness)
        network = network_for(self.engine, self, self.spec, inference_precision(AUTO, device, self.engine))
        return Detector(
            network, Inference(limits, self.spec.tile_size, suppress_duplicates=self.spec.suppress_duplicates)
        )


def load_model(checkpoint: str | os.PathLike) -> MaskRCNN:
    """A torchvision model, on the CPU and in eval mode, that gives `Predictor`'s objects in stock's form."""
    saved = Checkpoint.load(checkpoint)
    return TrainedMaskRCNN(restored_model(saved.spec, saved.weights), saved).eval()
