"""The endless sequence of augmented training samples.

Sample n depends on the seed and n alone, so any run can be rejoined. A picture and its masks always move together.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from segtrain.batch import Sample
from segtrain.config.run_config import AugmentConfig
from segtrain.data.dataset import Images
from segtrain.data.masks.codes import SPECK_AREA, components
from segtrain.data.profile import Profile
from segtrain.data.store import PictureStore
from segtrain.errors import BadFile
from segtrain.pictures import decoding, preprocess
from segtrain.runtime.console import progress
from segtrain.runtime.machine import workers_for
from segtrain.structures import Box, Instances, Resize, Size, Turn, scaled

AIMED_CROPS = 0.7  # the share of crops placed over an object; the rest fall anywhere
MOST_DENSITY_FACTOR = 8
MOST_STEPS_SORTED = 8  # Whole images are dealt out by shape among this many steps.
COARSE_FACTOR = 0.4  # Below this scale, masks are made coarser too.
FINENESS = 2  # Masks and stored pictures need be no finer than this many times the sample.
LARGE_PIXELS = 2_000_000  # Larger pictures go through the store.
_TRANSPOSES = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.TRANSPOSE


class SampleStream:
    def __init__(
        self,
        images: Images,
        resize: Resize,
        augment: AugmentConfig,
        seed: int,
        repeat_threshold: float = 0.0,
        cut_labels: Sequence[int] = (),
        cache_bytes: int = 0,
        store: PictureStore | None = None,
    ) -> None:
        """Each piece that a crop leaves of an object of the `cut_labels` is an object of its own.

        Decoded pictures are kept in memory up to `cache_bytes`, and large ones in the `store`.
        """
        self.images, self.resize, self.augment, self.seed = images, resize, augment, seed
        self.cut_labels, self.store = cut_labels, store
        profile = Profile.of(images)
        repeats = repeat_factors(profile, repeat_threshold) * profile.views(resize, augment.crop)
        if augment.crop and augment.crops_by_objects:
            repeats *= density_factors(profile, profile.views(resize, augment.crop))
        repeats += np.random.default_rng(seed).random(len(images))
        self.epoch = np.repeat(np.arange(len(images)), repeats.astype(int))
        self._order: tuple[int, np.ndarray] = -1, self.epoch
        self._pictures: dict[int, np.ndarray] = {}
        self._room = cache_bytes

    def positions(self, step: int, batch_size: int) -> np.ndarray:
        """The samples of a step. Whole images are dealt out by shape among a few steps, to save padding."""
        steps = 1 if self.augment.crop else min(max(len(self.epoch) // batch_size, 1), MOST_STEPS_SORTED)
        group, place = divmod(step, steps)
        positions = group * steps * batch_size + np.arange(steps * batch_size)
        shapes = [round(2 * np.log2(np.divide(*self.images.size(self._image(n))))) for n in positions.tolist()]
        batches = positions[np.argsort(shapes, kind="stable")].reshape(steps, batch_size)
        return np.random.default_rng([self.seed, 2, group]).permutation(batches)[place]

    def fill_store(self, positions: range) -> None:
        """Decode the large pictures of these samples now, on all cores, and not one by one as steps ask for them."""
        large = [i for i in dict.fromkeys(map(self._image, positions)) if self._is_large(i)]
        if not self.store or not large:
            return
        fitting = np.cumsum([np.prod(self._kept_shape(i)) for i in large]) <= self.store.most_bytes
        most_values = max(np.prod(self.images.size(i)) for i in large) * self.images.preprocess.depth

        def fill(i: int) -> None:
            try:
                self._picture(i)
            except BadFile:
                return  # It is reported by the step that needs it.

        with ThreadPoolExecutor(workers_for(int(most_values) * decoding.BYTES_PER_VALUE)) as threads:
            wanted = large[: fitting.sum()]
            list(progress(threads.map(fill, wanted), "Decoding large pictures", len(wanted)))

    def __getitem__(self, n: int) -> Sample:
        """Scale, crop, turn and tint."""
        i, config, random = self._image(n), self.augment, np.random.default_rng([self.seed, 1, n])
        size = self.images.size(i)
        factor = self.resize.factor(size) * (1 + config.scale_jitter) ** random.uniform(-1, 1)
        # Without crops, a picture that jitter has enlarged is still cut to its usual size.
        limit = (config.crop, config.crop) if config.crop else self.resize.size(size)
        window = _window(size, scaled(limit, 1 / factor), partial(self._target, i), random)
        grid = window[3] - window[1], window[2] - window[0]
        height, width = (min(side, most) for side, most in zip(scaled(grid, factor), limit))
        if factor < COARSE_FACTOR:  # Large masks are slow to make and to send.
            grid = FINENESS * height, FINENESS * width
        truth = _in_pieces(self.images.truth(i, window, grid), self.cut_labels)
        x0, y0, x1, y1 = (side / self._reduction(i) for side in window)
        planes = preprocess.resampled_planes(self._picture(i), (height, width), (x0, y0, x1, y1))

        turn = _turn(config, random)
        for wanted, transpose in zip(turn, _TRANSPOSES):
            planes = [plane.transpose(transpose) for plane in planes] if wanted else planes
        if config.colour:
            planes = _tinted(planes, config.colour, random)
        truth = truth.with_masks(mask.turned(turn, grid) for mask in truth.masks)
        return Sample(preprocess.joined(planes), truth, turn.size(grid), self.images.name(i))

    def _image(self, n: int) -> int:
        number, place = divmod(n, len(self.epoch))
        if self._order[0] != number:
            self._order = number, np.random.default_rng([self.seed, 0, number]).permutation(self.epoch)
        return int(self._order[1][place])

    def _target(self, i: int, random: np.random.Generator) -> np.ndarray | None:
        """A point, x and y, for a crop to hold: the centre of an object's box, or anywhere along a long object."""
        catalog = self.images.catalog
        rows = catalog.rows(self.images.indices[i])
        rows = rows[~catalog.objects["crowd"][rows]]
        if not len(rows) or random.random() >= AIMED_CROPS:
            return None
        row = rows[random.integers(len(rows))]
        label, box = catalog.objects["label"][row], catalog.objects["box"][row]
        if label not in self.cut_labels:
            return (box[:2] + box[2:]) // 2
        rows = rows[catalog.objects["label"][rows] == label]
        areas = catalog.objects["area"][rows]
        row = random.choice(rows, p=areas / areas.sum())
        return catalog.pixel_of(row, int(random.integers(catalog.objects["area"][row])))

    def _is_large(self, i: int) -> bool:
        height, width = self.images.size(i)
        return height * width > LARGE_PIXELS

    def _reduction(self, i: int) -> int:
        """A large picture is kept at one pixel for each square of this side."""
        largest_factor = self.resize.factor(self.images.size(i)) * (1 + self.augment.scale_jitter)
        return max(int(1 / (FINENESS * largest_factor)), 1) if self._is_large(i) else 1

    def _kept_shape(self, i: int) -> tuple[int, int, int]:
        height, width = (-(-side // self._reduction(i)) for side in self.images.size(i))
        return height, width, self.images.preprocess.depth

    def _picture(self, i: int) -> np.ndarray:
        if i in self._pictures:
            return self._pictures[i]
        if self.store and self._is_large(i):
            rules = replace(self.images.preprocess, resize=Resize())
            identity = f"{self.images.digests[i]} {rules} {self._reduction(i)}"
            return self.store.get(identity, self._kept_shape(i), partial(self._decoded, i))
        picture = self._decoded(i)
        if picture.nbytes <= self._room:
            self._pictures[i] = picture
            self._room -= picture.nbytes
        return picture

    def _decoded(self, i: int) -> np.ndarray:
        path = self.images.path(i)
        decoded = decoding.decode(path)
        if decoded.size != self.images.size(i) or (self._is_large(i) and decoded.digest() != self.images.digests[i]):
            raise BadFile(path, "has changed since the run began. Put it back.")
        picture = self.images.preprocess.prepare(decoded, path)
        if self._reduction(i) == 1:
            return np.ascontiguousarray(picture)
        return preprocess.joined([plane.reduce(self._reduction(i)) for plane in preprocess.planes(picture)])


def repeat_factors(profile: Profile, threshold: float) -> np.ndarray:
    """Repeat factor sampling (Gupta et al. 2019, LVIS): sqrt(threshold / the rarest class's share of images), or 1."""
    share = profile.class_images / len(profile.image_sizes)
    factors = np.ones(len(profile.image_sizes))
    np.maximum.at(factors, profile.owners, np.sqrt(threshold / share[profile.labels - 1]))
    return factors


def density_factors(profile: Profile, views: np.ndarray) -> np.ndarray:
    """[I], by which to multiply the `views` [I] that cover each image, keeping their sum.

    AP counts objects and not area, so the aimed crops are shared out by objects, with more for those of rare classes.
    """
    if not len(profile.labels):
        return np.ones(len(views))
    objects = np.bincount(profile.owners, profile.class_objects[profile.labels - 1] ** -0.5, len(views))
    density = objects / objects.sum() / (views / views.sum())
    factors = np.minimum(1 - AIMED_CROPS + AIMED_CROPS * density, MOST_DENSITY_FACTOR)
    return factors / np.average(factors, weights=views)


def _window(
    size: Size, wanted: Size, target: Callable[[np.random.Generator], np.ndarray | None], random: np.random.Generator
) -> Box:
    """A window of the `wanted` size, or as much as the picture has. It holds the `target`, if that gives a point."""
    whole, extent = np.array(size[::-1]), np.minimum(size, wanted)[::-1]
    corner = random.integers(whole - extent + 1)
    if (point := target(random)) is not None:
        corner = np.clip(point - random.integers(extent), 0, whole - extent)
    x0, y0, x1, y1 = np.concatenate((corner, corner + extent)).tolist()
    return x0, y0, x1, y1


def _in_pieces(truth: Instances, cut_labels: Sequence[int]) -> Instances:
    """A long object may leave a window and come back. Nothing in the window shows that the two pieces are one."""
    if not np.isin(truth.labels, cut_labels).any():
        return truth
    masks, owners = [], []
    for i, mask in enumerate(truth.masks):
        is_cut = truth.labels[i] in cut_labels and not truth.crowd[i]
        pieces = [piece for piece in components(mask) if piece.area >= SPECK_AREA] if is_cut else [mask]
        masks += pieces
        owners += [i] * len(pieces)
    return Instances.from_masks(masks, truth.labels[owners], truth.crowd[owners])


def _turn(config: AugmentConfig, random: np.random.Generator) -> Turn:
    hflip, vflip, quarter, clockwise = (random.random(4) < (config.hflip, config.vflip, config.rotate90, 0.5)).tolist()
    # A quarter turn is a transpose after one flip.
    return Turn(hflip ^ (quarter and not clockwise), vflip ^ (quarter and clockwise), quarter)


def _tinted(planes: list[Image.Image], strength: float, random: np.random.Generator) -> list[Image.Image]:
    """With another contrast, brightness and balance among the channels."""
    gamma, gain = np.exp(strength * random.uniform(-1, 1, 2))
    tinted = []
    for plane in planes:
        balance = np.exp(strength / 4 * random.uniform(-1, 1, (len(plane.getbands()), 1)))
        table = (255 * np.linspace(0, 1, 256) ** gamma * gain * balance).round().clip(0, 255)
        tinted.append(plane.point(table.astype(int).ravel().tolist()))
    return tinted
