"""One training sample from one labelled image. The picture and its masks always move together."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from segtrain import pictures
from segtrain.batch import Sample
from segtrain.config import AugmentConfig
from segtrain.structures import Box, Instances, Resize, Size, Turn, scaled

_TRANSPOSES = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.TRANSPOSE
AIMED_CROPS = 0.7  # the share of crops placed over an object; the rest fall anywhere


def augmented(
    picture: Image.Image,
    truth_in: Callable[[Box], Instances],
    boxes: np.ndarray,
    resize: Resize,
    config: AugmentConfig,
    random: np.random.Generator,
) -> Sample:
    """Scale, crop, turn and tint. `truth_in` gives the objects inside a window, and `boxes` [N, 4] is where all lie."""
    size = picture.height, picture.width
    factor = resize.factor(size) * (1 + config.scale_jitter) ** random.uniform(-1, 1)
    # Without crops, a picture that jitter has enlarged is still cut to its usual size.
    limit = (config.crop, config.crop) if config.crop else resize.size(size)
    window = _window(size, scaled(limit, 1 / factor), boxes, random)
    grid = window[3] - window[1], window[2] - window[0]
    height, width = (min(side, most) for side, most in zip(scaled(grid, factor), limit))
    picture, truth = pictures.resample(picture, (height, width), window), truth_in(window)
    if factor < 0.4:  # Masks need be no finer than twice the picture, and large ones are slow to send.
        truth = truth.with_masks(mask.resized(grid, (2 * height, 2 * width)) for mask in truth.masks)
        grid = 2 * height, 2 * width

    turn = _turn(config, random)
    for wanted, transpose in zip(turn, _TRANSPOSES):
        picture = picture.transpose(transpose) if wanted else picture
    if config.colour:
        picture = picture.point(_tint(config.colour, random))
    return Sample(
        np.asarray(picture), truth.with_masks(mask.turned(turn, grid) for mask in truth.masks), turn.size(grid)
    )


def _window(size: Size, wanted: Size, boxes: np.ndarray, random: np.random.Generator) -> Box:
    """A window of the `wanted` size, or as much as the picture has."""
    whole, extent = np.array(size[::-1]), np.minimum(size, wanted)[::-1]
    corner = random.integers(whole - extent + 1)
    if len(boxes) and random.random() < AIMED_CROPS:
        box = boxes[random.integers(len(boxes))]
        corner = np.clip((box[:2] + box[2:]) // 2 - random.integers(extent), 0, whole - extent)
    x0, y0, x1, y1 = np.concatenate((corner, corner + extent)).tolist()
    return x0, y0, x1, y1


def _turn(config: AugmentConfig, random: np.random.Generator) -> Turn:
    hflip, vflip, quarter, clockwise = (random.random(4) < (config.hflip, config.vflip, config.rotate90, 0.5)).tolist()
    # A quarter turn is a transpose after one flip.
    return Turn(hflip ^ (quarter and not clockwise), vflip ^ (quarter and clockwise), quarter)


def _tint(strength: float, random: np.random.Generator) -> list[int]:
    """A look-up table, 256 entries for each channel, that changes contrast, brightness and colour balance."""
    gamma, gain = np.exp(strength * random.uniform(-1, 1, 2))
    balance = np.exp(strength / 4 * random.uniform(-1, 1, (3, 1)))
    return (255 * np.linspace(0, 1, 256) ** gamma * gain * balance).round().clip(0, 255).astype(int).ravel().tolist()
