"""The endless sequence of augmented training samples.

Sample n depends on the seed and n alone, so any run can be rejoined. A picture and its masks always move together.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from segtrain.batch import Sample
from segtrain.config.run_config import AugmentConfig
from segtrain.data.dataset import Images
from segtrain.data.profile import Profile
from segtrain.pictures import decoding
from segtrain.structures import Box, Instances, Resize, Size, Turn, scaled

AIMED_CROPS = 0.7  # the share of crops placed over an object; the rest fall anywhere
MOST_STEPS_SORTED = 8  # Whole images are dealt out by shape among this many steps.
COARSE_FACTOR = 0.4  # Below this scale, masks are made coarser too.
_TRANSPOSES = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.TRANSPOSE


class SampleStream:
    def __init__(
        self,
        images: Images,
        resize: Resize,
        augment: AugmentConfig,
        seed: int,
        repeat_threshold: float = 0.0,
        cache_bytes: int = 0,
    ) -> None:
        """Decoded pictures are kept, up to `cache_bytes`."""
        self.images, self.resize, self.augment, self.seed = images, resize, augment, seed
        repeats = repeat_factors(Profile.of(images), repeat_threshold) + np.random.default_rng(seed).random(len(images))
        self.epoch = np.repeat(np.arange(len(images)), repeats.astype(int))
        self._order: tuple[int, np.ndarray] = -1, self.epoch
        self._pictures: dict[int, Image.Image] = {}
        self._room = cache_bytes

    def positions(self, step: int, batch_size: int) -> np.ndarray:
        """The samples of a step. Whole images are dealt out by shape among a few steps, to save padding."""
        steps = 1 if self.augment.crop else min(max(len(self.epoch) // batch_size, 1), MOST_STEPS_SORTED)
        group, place = divmod(step, steps)
        positions = group * steps * batch_size + np.arange(steps * batch_size)
        shapes = [round(2 * np.log2(np.divide(*self.images.size(self._image(n))))) for n in positions.tolist()]
        batches = positions[np.argsort(shapes, kind="stable")].reshape(steps, batch_size)
        return np.random.default_rng([self.seed, 2, group]).permutation(batches)[place]

    def __getitem__(self, n: int) -> Sample:
        i, catalog = self._image(n), self.images.catalog
        objects = catalog.objects[catalog.rows(self.images.indices[i])]
        random = np.random.default_rng([self.seed, 1, n])
        truth_in = partial(self.images.truth, i)
        sample = augmented(
            self._picture(i), truth_in, objects["box"][~objects["crowd"]], self.resize, self.augment, random
        )
        return replace(sample, name=self.images.name(i))

    def _image(self, n: int) -> int:
        number, place = divmod(n, len(self.epoch))
        if self._order[0] != number:
            self._order = number, np.random.default_rng([self.seed, 0, number]).permutation(self.epoch)
        return int(self._order[1][place])

    def _picture(self, i: int) -> Image.Image:
        picture = self._pictures.get(i) or self.images.picture(i)
        cost = 4 * picture.width * picture.height
        if i not in self._pictures and cost <= self._room:
            self._pictures[i] = picture
            self._room -= cost
        return picture


def repeat_factors(profile: Profile, threshold: float) -> np.ndarray:
    """How often an epoch shows each image: sqrt(threshold / its rarest class's share of images), and at least once."""
    share = profile.class_images / len(profile.image_sizes)
    factors = np.ones(len(profile.image_sizes))
    np.maximum.at(factors, profile.owners, np.sqrt(threshold / share[profile.labels - 1]))
    return factors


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
    picture, truth = decoding.resample(picture, (height, width), window), truth_in(window)
    if factor < COARSE_FACTOR:  # Masks need be no finer than twice the picture, and large ones are slow to send.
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
