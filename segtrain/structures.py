"""Objects in a picture, for truth and predictions alike. Plain NumPy, on the host."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # x0, y0, x1, y1, far edges exclusive
Objects = TypeVar("Objects", bound="Instances")


class Mask(NamedTuple):
    """One object's pixels, cropped to its box: uint8 [h, w] of 0 and 1, with the top left corner at (x, y)."""

    x: int
    y: int
    pixels: np.ndarray

    @classmethod
    def empty(cls) -> "Mask":
        return cls(0, 0, np.zeros((0, 0), np.uint8))

    @classmethod
    def tight(cls, pixels: np.ndarray, x: int = 0, y: int = 0) -> "Mask":
        """Crop `pixels` (bool or uint8, corner at x, y) to what is set in it. Nothing set gives a 0 x 0 mask."""
        rows = np.flatnonzero(pixels.any(1))
        if not len(rows):
            return cls.empty()
        band = pixels[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(band.any(0))
        return cls(x + int(columns[0]), y + int(rows[0]), band[:, columns[0] : columns[-1] + 1].astype(np.uint8))

    @property
    def box(self) -> Box:
        return self.x, self.y, self.x + self.pixels.shape[1], self.y + self.pixels.shape[0]

    @property
    def slices(self) -> tuple[slice, slice]:
        x0, y0, x1, y1 = self.box
        return slice(y0, y1), slice(x0, x1)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    @property
    def thickness(self) -> float:
        """Twice the area over the outline's length: the width of a long strip, and half the side of a square."""
        pixels = self.pixels
        steps = np.count_nonzero(pixels[1:] != pixels[:-1]) + np.count_nonzero(pixels[:, 1:] != pixels[:, :-1])
        rim = sum(map(np.count_nonzero, (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])))
        return float(2 * self.area / (steps + rim))

    def cropped(self, window: Box) -> "Mask":
        """What lies inside `window`, in the window's coordinates."""
        x0, y0, x1, y1 = self.box
        left, top, right, bottom = window
        if left <= x0 and top <= y0 and x1 <= right and y1 <= bottom:
            return Mask(x0 - left, y0 - top, self.pixels)
        inside = self.pixels[max(top - y0, 0) : max(bottom - y0, 0), max(left - x0, 0) : max(right - x0, 0)]
        return Mask.tight(inside, max(x0 - left, 0), max(y0 - top, 0))

    def turned(self, turn: "Turn", size: Size) -> "Mask":
        """This mask after its picture, of `size`, has been turned."""
        x0, y0, x1, y1 = self.box
        x = size[1] - x1 if turn.hflip else x0
        y = size[0] - y1 if turn.vflip else y0
        return Mask(*((y, x) if turn.transpose else (x, y)), turn.apply(self.pixels))

    def resized(self, size: Size, new_size: Size) -> "Mask":
        """This mask after its picture has gone from `size` to `new_size`, by nearest neighbour."""
        if size == new_size:
            return self
        y, rows = nearest_sources(self.y, self.pixels.shape[0], size[0], new_size[0])
        x, columns = nearest_sources(self.x, self.pixels.shape[1], size[1], new_size[1])
        return Mask.tight(self.pixels[rows][:, columns], x, y)


def nearest_sources(start: int, length: int, old: int, new: int) -> tuple[int, np.ndarray]:
    """An axis goes from `old` pixels to `new`, by nearest neighbour, and a stretch of it has `start` and `length`.

    Returns the first new pixel that is taken from the stretch, and where in it that and the later ones come from.
    """
    near = np.arange(max(start * new // old, 0), min(-(-(start + length) * new // old), new))
    source = (2 * near + 1) * old // (2 * new) - start
    inside = (source >= 0) & (source < length)
    return int(near[inside][0]) if inside.any() else 0, source[inside]


class Turn(NamedTuple):
    """One of the eight ways to lay a picture down: the flips come first, then rows and columns swap."""

    hflip: bool = False
    vflip: bool = False
    transpose: bool = False

    def apply(self, array: np.ndarray) -> np.ndarray:
        """A turned view of `array` [H, W, ...]."""
        array = array[:: -1 if self.vflip else 1, :: -1 if self.hflip else 1]
        return array.swapaxes(0, 1) if self.transpose else array

    def size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size


@dataclass(frozen=True)
class Instances:
    """The objects of one picture, indexed together.

    boxes: float32 [N, 4] as x0, y0, x1, y1 in pixels, far edges exclusive.
    labels: int64 [N], from 1. A crowd region with label 0 is void: it belongs to no class.
    masks: N masks, each cropped to its pixels.
    crowd: bool [N], regions that are trained neither as objects nor as background.
    scores: float32 [N]; 1 for truth.
    """

    boxes: np.ndarray
    labels: np.ndarray
    masks: list[Mask]
    crowd: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_masks(
        cls, masks: Sequence[Mask], labels: Sequence[int] | np.ndarray, crowd: Sequence[bool] | np.ndarray | None = None
    ) -> "Instances":
        """Truth, with boxes derived from the masks. Empty masks are left out, so every box is valid."""
        boxes = np.array([mask.box for mask in masks], np.float32).reshape(-1, 4)
        flags = np.zeros(len(masks), bool) if crowd is None else np.asarray(crowd, bool)
        found = cls(boxes, np.asarray(labels, np.int64), list(masks), flags, np.ones(len(masks), np.float32))
        return found[boxes[:, 2] > boxes[:, 0]]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self: Objects, chosen: np.ndarray | slice | int) -> Objects:
        index = np.atleast_1d(np.arange(len(self))[chosen])
        return replace(
            self,
            boxes=self.boxes[index],
            labels=self.labels[index],
            masks=[self.masks[i] for i in index],
            crowd=self.crowd[index],
            scores=self.scores[index],
        )

    def passes(self, least: np.ndarray) -> np.ndarray:
        """Which objects [N] score over their class's threshold, of `least` [classes]."""
        return self.scores > least[self.labels - 1]

    def with_masks(self, masks: Iterable[Mask]) -> "Instances":
        """The same truth after each mask has been changed."""
        return Instances.from_masks(list(masks), self.labels, self.crowd)

    @staticmethod
    def joined(parts: Sequence["Instances"]) -> "Instances":
        """All the parts' objects, best first."""
        whole = Instances(
            boxes=np.concatenate([part.boxes for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            masks=[mask for part in parts for mask in part.masks],
            crowd=np.concatenate([part.crowd for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
        )
        return whole[np.argsort(-whole.scores, kind="stable")]

    def full_masks(self, size: Size) -> np.ndarray:
        """uint8 [N, H, W], as stock torchvision holds masks."""
        full = np.zeros((len(self), *size), np.uint8)
        for canvas, mask in zip(full, self.masks):
            canvas[mask.slices] = mask.pixels
        return full


@dataclass(frozen=True)
class Threshold:
    """The score that a detection must pass. Some classes may have their own."""

    usual: float
    by_class: Mapping[str, float] = field(default_factory=dict)

    def of(self, class_names: Iterable[str]) -> np.ndarray:
        return np.array([self.by_class.get(name, self.usual) for name in class_names])

    @property
    def lowest(self) -> float:
        return min([self.usual, *self.by_class.values()])

    def plain(self, class_names: Sequence[str]) -> float | dict[str, float]:
        """One number, or one for each class."""
        return dict(zip(class_names, self.of(class_names).tolist())) if self.by_class else self.usual

    def __str__(self) -> str:
        own = ", ".join(f"{name} {value:.2f}" for name, value in self.by_class.items())
        return f"{self.usual:.2f} ({own})" if own else f"{self.usual:.2f}"


@dataclass(frozen=True)
class Resize:
    """How pictures are scaled for the network: by the smallest factor that any of the given rules asks for."""

    scale: float | None = None
    long_side: int | None = None
    short_side: int | None = None

    def factor(self, size: Size) -> float:
        rules = [(self.scale, 1), (self.long_side, max(size)), (self.short_side, min(size))]
        return min((wanted / side for wanted, side in rules if wanted), default=1.0)

    def size(self, size: Size) -> Size:
        return scaled(size, self.factor(size))


def scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple) * multiple)
