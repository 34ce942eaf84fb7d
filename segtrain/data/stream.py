"""The endless sequence of training samples. Sample n depends on the seed and n alone, so any run can be rejoined."""

from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from segtrain.batch import Sample
from segtrain.config import AugmentConfig
from segtrain.data.augment import augmented
from segtrain.data.dataset import Images
from segtrain.data.profile import Profile
from segtrain.structures import Resize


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
        steps = 1 if self.augment.crop else min(max(len(self.epoch) // batch_size, 1), 8)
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
