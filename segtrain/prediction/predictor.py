"""Prediction from Python."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from segtrain.config.options import configure
from segtrain.errors import SegtrainError
from segtrain.pictures import decoding, drawing
from segtrain.prediction.detector import Found
from segtrain.prediction.trained import detector_for, limits_for, load_trained, preprocess_for, threshold_for
from segtrain.runtime.console import log
from segtrain.runtime.devices import choose_device
from segtrain.structures import Instances

Picture = str | os.PathLike | Image.Image | np.ndarray | torch.Tensor


@dataclass(frozen=True, repr=False)
class Prediction(Instances):
    """The objects found in one picture, best first. Label n is `class_names[n - 1]`."""

    class_names: list[str]
    picture: Callable[[], np.ndarray] = field(compare=False)  # A file is read again, so that results stay small.

    def draw(self) -> Image.Image:
        """The objects on their picture, at its own size."""
        return drawing.overlay(self.picture(), self, self.class_names, scores=True)

    def __repr__(self) -> str:
        counts = np.bincount(self.labels, minlength=len(self.class_names) + 1)[1:].tolist()
        return f"Prediction({ {name: count for name, count in zip(self.class_names, counts) if count} })"

    def _repr_jpeg_(self) -> bytes:
        """What a notebook shows."""
        encoded = io.BytesIO()
        drawing.for_viewing(self.picture(), self, self.class_names).save(encoded, "JPEG", quality=90)
        return encoded.getvalue()


class Predictor:
    """Finds objects in pictures of any size, with the preprocessing of training.

    `options` are the `predict.*` settings, such as `score_threshold=0.3`. `channels` and `intensity` are the
    `data.*` settings, for pictures that are stored or calibrated otherwise than the training pictures were.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike,
        device: str | torch.device = "auto",
        engine: str | None = None,
        max_detections: int | None = None,
        *,
        channels: Sequence[int] | None = None,
        intensity: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        named = {
            "device": str(device),
            "model.engine": engine,
            "model.max_detections": max_detections,
            "data.channels": channels,
            "data.intensity": intensity,
        }
        settings = {key: value for key, value in named.items() if value is not None}
        checked = configure(settings | {f"predict.{key}": value for key, value in options.items()})
        if for_files := sorted(checked.given & {"predict.masks", "predict.overlays", "predict.formats"}):
            raise SegtrainError(f"Predictor does not use {for_files[0]}, since it writes no files. Leave it out.")
        saved = load_trained(checkpoint)
        threshold, self.class_names = threshold_for(saved, checked), saved.spec.class_names
        self.score_threshold, self.preprocess = threshold.plain(self.class_names), preprocess_for(saved, checked)
        with torch.random.fork_rng([]):
            limits = limits_for(saved, checked)
            self.detector = detector_for(saved, checked, choose_device(checked.device), limits, threshold)

    @overload
    def __call__(self, image: Picture) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, image: Sequence[Picture]) -> list[Prediction]: ...
    def __call__(self, image: Picture | Sequence[Picture]) -> Prediction | list[Prediction]:
        """For a path, a PIL image, an array [H, W] or [H, W, C], or a tensor [C, H, W]. A list gives a list."""
        is_list = isinstance(image, list | tuple)
        images: Any = image if is_list else [image]
        results = list(self.detector.each(map(_pinned_down, images), self._read, self._prediction))
        return results if is_list else results[0]

    def _read(self, image: Any) -> np.ndarray:
        if isinstance(image, str):
            return self.preprocess.read(image)
        return self.preprocess.prepare(image).copy()  # The caller may change their own.

    def _prediction(self, image: Any, pixels: np.ndarray, found: Found) -> Prediction:
        if found.hit_limit:
            log.warning("The limit on detections was reached, so this picture may hold more objects than were found.")
        picture: Callable[[], np.ndarray] = (
            partial(self.preprocess.read, image) if isinstance(image, str) else pixels.view
        )
        return Prediction(**vars(found.instances), class_names=self.class_names, picture=picture)


def _pinned_down(image: Picture) -> str | decoding.Decoded:
    """A path that holds from any folder, or the values. A PIL image loads lazily, which two threads must not do."""
    if isinstance(image, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(image))
    return decoding.from_memory(image)
