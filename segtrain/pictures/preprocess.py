"""From a picture's stored values to what the network sees: its channels, its intensity and its scale.

A checkpoint saves its `Preprocess`, and training, validation, prediction and the exports all pass through it.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segtrain.errors import BadFile, OutOfMemory, SegtrainError
from segtrain.pictures import decoding
from segtrain.pictures.decoding import Decoded
from segtrain.structures import Resize, Size

RGB = 3  # the channels that the network takes, unless the data has more
SAMPLE_SIDE = 256  # A picture's range is measured on a grid of this many pixels each way.
TAIL = 0.002  # The darkest and the brightest of these are clipped, as StarDist's 99.8th percentile does.
FAR_TAIL = 0.0001  # what still finds a few small objects in a large field
NOISE_GAP = 2  # pixels between the pairs that noise is measured on; neighbours share some of it
NOISE_ROUNDS, NOISE_CLIP = 3, 3.0  # Differences past this many times their mean are edges.
SIGMA_PER_DIFFERENCE = math.sqrt(math.pi) / 2  # for Gaussian noise
ROUNDING_NOISE = 12**-0.5  # of whole numbers
LEAST_CONTRAST = 16.0, 40.0  # limits of what is learned; noise alone spans 6 of its deviations
NO_DATA = -9999, -32767, -32768  # what mapping tools put in empty pixels, besides NaN and the largest floats
LARGEST_VALUE = 1e30
UNIT_SLACK = 0.25  # how far resampling may take floats past 0 and 1
VALUES_AT_ONCE = 2**22
_OTHER_KIND = (
    "has {} channel(s), and the model takes {}. Give it pictures like those that it trains on, or say with "
    "data.channels where these pictures hold the model's channels."
)
Window = tuple[float, float, float, float]


@dataclass(frozen=True)
class Intensity:
    """How values are brought to 8 bits: by a fixed range, or else by each picture's and channel's own percentiles."""

    deep: bool = False  # training had pictures past 8 bits
    fixed: tuple[float, float] | None = None
    # A range is at least this many times the noise, so empty fields stay flat.
    least_contrast: float = LEAST_CONTRAST[1]
    # Where in its range a picture's median usually lies: low for bright objects, and high for dark ones.
    ground: float = 0.1

    @classmethod
    def learned(cls, pictures: Iterable[np.ndarray]) -> "Intensity":
        """From deep pictures [H, W, C] that hold objects. In each, the channel with most contrast counts."""
        contrasts, grounds = [], []
        for values in pictures:
            sample, noise = _measured(*_sampled(values))
            low, high = _tails(sample, FAR_TAIL)
            contrast = (high - low) / noise.clamp(min=1e-30)
            best = int(contrast.argmax())
            if high[best] > low[best]:
                contrasts.append(float(contrast[best]))
                grounds.append(float((sample[:, best].median() - low[best]) / (high[best] - low[best])))
        if not contrasts:
            return cls(deep=True)
        least = np.clip(np.quantile(contrasts, 0.1), *LEAST_CONTRAST)
        return cls(deep=True, least_contrast=round(float(least), 1), ground=round(float(np.median(grounds)), 2))

    def own_range(self, sample: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """The start [C] and the length [C] of a picture's range, from float32 pixels [S, C] and those beside them."""
        sample, noise = _measured(sample, neighbours)
        low, high = _tails(sample, TAIL)
        least = torch.maximum(self.least_contrast * noise, 1e-6 * low.abs() + 1e-30)
        span = torch.maximum(high - low, least)
        return low - self.ground * (span - (high - low)), span

    def to_eight_bits(self, values: np.ndarray, in_memory: bool) -> np.ndarray:
        """[H, W, C] to uint8. `in_memory` says that floats from 0 to 1 may be a picture as torchvision holds one."""
        known = self._known_range(values, in_memory)
        if values.dtype == np.uint8 and known == (0, 255):
            return values
        low, span = (known[0], known[1] - known[0]) if known else self.own_range(*_sampled(values))
        result, rows = np.empty(values.shape, np.uint8), max(VALUES_AT_ONCE // values[0].size, 1)
        for top in range(0, len(values), rows):
            band = torch.from_numpy(values[top : top + rows].astype(np.float32))
            result[top : top + rows] = levels(band, low, span).numpy()
        return result

    def described(self) -> str | None:
        if self.fixed:
            return f"Values are stretched from {self.fixed[0]:g} to {self.fixed[1]:g}."
        if self.deep:
            return (
                "Each picture and channel past 8 bits is stretched by its own percentiles, over at least "
                f"{self.least_contrast:g} times its noise."
            )
        return None

    def _known_range(self, values: np.ndarray, in_memory: bool) -> tuple[float, float] | None:
        if values.dtype == np.uint8:
            return self.fixed if self.fixed and not self.deep else (0, 255)
        if values.dtype == bool:
            return 0, 1
        if (self.deep and not self.fixed) or (self.fixed and not in_memory):
            return self.fixed
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        in_unit = values.dtype.kind == "f" and low >= -UNIT_SLACK and high <= 1 + UNIT_SLACK
        if self.fixed:  # Where raw values lie from 0 to 1 too, only 8-bit levels show that a picture is ready.
            is_ready = in_unit and (self.fixed[1] > 2 or _are_levels(values))
            return (0, 1) if is_ready else self.fixed
        if in_unit:
            return 0, 1
        return (0, 255) if low >= 0 and high <= 255 and values.dtype != np.uint16 else None  # 8 bits in a wider type


@dataclass(frozen=True)
class Preprocess:
    resize: Resize = Resize()  # noqa: RUF009 (it is immutable)
    channels: tuple[int, ...] | None = None  # of the file, in order; None takes grey or RGB, without alpha
    file_depths: tuple[int, ...] = ()  # how many channels the training files had, if known; others are of another kind
    intensity: Intensity = Intensity()

    @property
    def depth(self) -> int:
        """The channels that the network takes."""
        return max(len(self.channels or ()), RGB)

    @property
    def all_channels(self) -> bool:
        return self.file_depths == (len(self.channels or ()),)

    def read(self, path: str | Path) -> np.ndarray:
        """A file's picture at its own size: uint8 [H, W, depth]."""
        return self.prepare(decoding.decode(path), path)

    def prepare(self, picture: Decoded, path: str | Path | None = None) -> np.ndarray:
        """uint8 [H, W, depth]. Without a `path`, the picture is the caller's own array."""
        try:
            values = self.intensity.to_eight_bits(self.chosen(picture, path), in_memory=path is None)
            return filled_to_rgb(values)
        except MemoryError:
            raise OutOfMemory(path or "a picture") from None

    def chosen(self, picture: Decoded, path: str | Path | None) -> np.ndarray:
        """[H, W, C], the channels in use. The caller's own array may hold just those, as `prepare` gives them."""
        values, wanted, source = picture.values, self.channels, path or "This picture"
        count, colours = values.shape[2], values.shape[2] - picture.alpha
        if wanted is None:
            if picture.is_all_in_alpha():
                raise BadFile(
                    source, "shows its content only in its alpha channel, which this model does not use. Flatten it."
                )
            if colours in (1, RGB):
                return values[..., :colours]
            raise BadFile(source, _OTHER_KIND.format(count, "grey or RGB"))

        are_the_first = wanted == tuple(range(len(wanted)))
        is_like_training = count > max(wanted) and (not self.file_depths or {count, colours} & set(self.file_depths))
        is_filled = not path and len(wanted) == 2 and count == RGB and not values[..., 2].any()
        if is_like_training and not is_filled:
            return values[..., : len(wanted)] if are_the_first else values[..., list(wanted)]
        if is_filled or (count == len(wanted) and (are_the_first or not path)):
            return values[..., : len(wanted)]
        is_grey = colours == 1 or (colours == RGB and (values[..., :1] == values[..., 1:RGB]).all())
        if is_grey and (len(wanted) == 1 or wanted == tuple(range(RGB))):
            return values[..., :1]
        among = f" of pictures that have {' or '.join(map(str, self.file_depths))}" if self.file_depths else ""
        raise BadFile(source, _OTHER_KIND.format(count, f"the channels [{','.join(map(str, wanted))}]{among}"))

    def overridden(self, channels: list[int] | None, intensity: list[float] | None) -> "Preprocess":
        """For pictures that hold the model's channels in other places, or are calibrated in another way."""
        changed = self
        if channels:
            if max(len(channels), RGB) != self.depth:
                raise SegtrainError(
                    f"data.channels lists {len(channels)} channel(s), and the model takes {self.depth}. Correct it."
                )
            changed = replace(changed, channels=tuple(channels), file_depths=())
        if intensity:
            changed = replace(changed, intensity=replace(self.intensity, fixed=(intensity[0], intensity[1])))
        return changed

    def described(self) -> list[str]:
        lines = [f"Channels: {', '.join(map(str, self.channels))}."] if self.channels else []
        return lines + [line for line in (self.intensity.described(),) if line]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Preprocess":
        channels, intensity = values["channels"], values["intensity"]
        return cls(
            resize=Resize(**values["resize"]),
            channels=tuple(channels) if channels else None,
            file_depths=tuple(values["file_depths"]),
            intensity=Intensity(**intensity | {"fixed": tuple(intensity["fixed"]) if intensity["fixed"] else None}),
        )


def levels(values: Tensor, low: Tensor | float, span: Tensor | float) -> Tensor:
    """float32 values [..., C] as whole numbers from 0 to 255. NaN is 0."""
    return ((values - low) * (255 / span)).nan_to_num(0.0).clamp(0, 255).round()


def sample_grid(height: Any, width: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The rows [n, 1] and columns [n] that a picture is measured on, and the columns [n] beside those."""
    middles = 2 * torch.arange(SAMPLE_SIDE) + 1
    rows, columns = middles * height // (2 * SAMPLE_SIDE), middles * width // (2 * SAMPLE_SIDE)
    beside = torch.where(columns + NOISE_GAP < width, columns + NOISE_GAP, (columns - NOISE_GAP).clamp(min=0))
    return rows[:, None], columns, beside


def filled_to_rgb(values: np.ndarray) -> np.ndarray:
    """One channel is repeated, and two get an empty third."""
    if values.shape[2] == 1:
        return values.repeat(RGB, 2)
    return np.dstack((values, np.zeros_like(values[..., :1]))) if values.shape[2] == 2 else values


def resample(picture: np.ndarray, size: Size, window: Window | None = None) -> np.ndarray:
    """`window` of a uint8 picture [H, W, C], or all of it, at `size`. Training and prediction both resize here."""
    return joined(resampled_planes(picture, size, window))


def resampled_planes(picture: np.ndarray, size: Size, window: Window | None) -> list[Image.Image]:
    """As `resample`, but left as Pillow's images. Only the window and what the filter reaches are read."""
    x0, y0, x1, y1 = window or (0, 0, picture.shape[1], picture.shape[0])
    reach = math.ceil(max((x1 - x0) / size[1], (y1 - y0) / size[0], 1)) + 1
    left, top = max(int(x0) - reach, 0), max(int(y0) - reach, 0)
    part = picture[top : math.ceil(y1) + reach, left : math.ceil(x1) + reach]
    box = x0 - left, y0 - top, min(x1 - left, part.shape[1]), min(y1 - top, part.shape[0])
    return [plane.resize((size[1], size[0]), Image.Resampling.BILINEAR, box) for plane in planes(part)]


def planes(picture: np.ndarray) -> list[Image.Image]:
    """uint8 [H, W, C] as Pillow's images: three channels to each, and then one."""
    whole = picture.shape[2] // RGB * RGB
    parts = [picture[..., first : first + RGB] for first in range(0, whole, RGB)]
    parts += [picture[..., channel] for channel in range(whole, picture.shape[2])]
    return [Image.fromarray(np.ascontiguousarray(part)) for part in parts]


def joined(images: list[Image.Image]) -> np.ndarray:
    arrays = [np.asarray(image) for image in images]
    return arrays[0] if len(arrays) == 1 and arrays[0].ndim == 3 else np.dstack(arrays)


def _sampled(values: np.ndarray) -> tuple[Tensor, Tensor]:
    rows, columns, beside = (index.numpy() for index in sample_grid(*values.shape[:2]))
    sample, neighbours = (values[rows, index].astype(np.float32) for index in (columns, beside))
    return torch.from_numpy(sample).flatten(0, 1), torch.from_numpy(neighbours).flatten(0, 1)


def _measured(sample: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """The sample with its no-data pixels made harmless, and the standard deviation [C] of its noise."""
    valid = _is_data(sample)
    paired = valid & _is_data(neighbours)
    differences = torch.where(paired, (sample - neighbours).abs(), torch.zeros_like(sample))
    pairs = paired.float().sum(0).clamp(min=1)
    mean = differences.sum(0) / pairs
    for _ in range(NOISE_ROUNDS):
        mean = torch.minimum(differences, NOISE_CLIP * mean).sum(0) / pairs

    data = torch.where(valid, sample, torch.zeros_like(sample))
    is_whole = (data - data.round()).abs().amax(0) == 0
    noise = torch.maximum(SIGMA_PER_DIFFERENCE * mean, ROUNDING_NOISE * is_whole.float())
    return torch.where(valid, sample, data.sum(0) / valid.float().sum(0).clamp(min=1)), noise


def _is_data(values: Tensor) -> Tensor:
    valid = values.abs() < LARGEST_VALUE
    for marker in NO_DATA:
        valid = valid & (values != marker)
    return valid


def _tails(sample: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The values [C] that this share of the sample lies below, and above."""
    count = math.ceil(share * SAMPLE_SIDE**2)
    return sample.topk(count, 0, largest=False).values[-1], sample.topk(count, 0).values[-1]


def _are_levels(values: np.ndarray) -> bool:
    sample = _sampled(values)[0].nan_to_num() * 255
    return bool((sample - sample.round()).abs().max() < 1e-3)
