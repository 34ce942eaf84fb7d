"""Prediction from Python."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from segtrain import pictures
from segtrain.checkpoint import Checkpoint
from segtrain.config import AUTO, configure
from segtrain.console import log
from segtrain.devices import choose_device
from segtrain.errors import SegtrainError
from segtrain.prediction.detector import Detector, engine_of
from segtrain.structures import Instances

Picture = str | os.PathLike | Image.Image | np.ndarray | torch.Tensor


class Predictor:
    """Finds objects in a picture of any size, with the preprocessing of training.

    `options` are the `predict.*` settings, such as `score_threshold=0.3`.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike,
        device: str | torch.device = AUTO,
        engine: str | None = None,
        max_detections: int | None = None,
        **options: Any,
    ) -> None:
        settings = {f"predict.{key}": value for key, value in options.items()}
        config = configure(
            settings | {"model.engine": engine or "fast", "model.max_detections": max_detections or AUTO}
        ).predict
        saved = Checkpoint.load(checkpoint)
        self.class_names, self.category_ids = saved.spec.class_names, saved.data["category_ids"]
        self.score_threshold = saved.score_threshold if config.score_threshold == AUTO else config.score_threshold
        self.detector = Detector(
            engine_of(saved, choose_device(str(device)), engine), config, self.score_threshold, max_detections
        )

    def __call__(self, image: Picture) -> Instances:
        """The objects in a path, a PIL image, an array [H, W] or [H, W, C], or a tensor [C, H, W]; best first."""
        found = self.detector(self.prepared(image))
        if found.hit_limit:
            log.warning("The limit on detections was reached, so this picture may hold more objects than were found.")
        return found.instances

    def prepared(self, image: Picture) -> Image.Image:
        """`image` as the model sees it: upright, 8-bit RGB."""
        intensity = self.detector.spec.intensity
        if isinstance(image, str | os.PathLike):
            return pictures.read(os.fspath(image), intensity)
        if isinstance(image, Image.Image):
            return pictures.to_rgb(pictures.from_pillow(image).values, intensity)
        if not isinstance(image, torch.Tensor | np.ndarray):
            raise SegtrainError(f"A {type(image).__name__} is not a picture. Give a path, PIL image, array or tensor.")
        is_tensor = isinstance(image, torch.Tensor)
        if isinstance(image, torch.Tensor):
            image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        values = np.asarray(image)
        if values.ndim == 3 and values.shape[0] <= 4 and (is_tensor or values.shape[2] > 4):
            values = np.moveaxis(values, 0, -1)
        if values.ndim not in (2, 3) or not values.size or values.shape[2:] > (4,):
            raise SegtrainError(
                f"An array of shape {image.shape} is not one picture. Give [H, W], [H, W, C] or [C, H, W]."
            )
        in_unit = values.dtype.kind == "f" and np.nanmin(values) >= 0 and np.nanmax(values) <= 1
        if in_unit and (is_tensor or not intensity or intensity[1] > 2):  # ready, as torchvision holds pictures
            intensity = 0, 1
        elif not intensity and values.min() >= 0 and values.max() <= 255 and values.dtype not in (np.uint16, bool):
            intensity = 0, 255  # 8-bit values in a wider type
        return pictures.to_rgb(values, intensity)
