"""What the data side hands to the model side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segtrain.structures import Instances, Mask, Size, round_up, scaled

IGNORE_STRIDE, SEMANTIC_STRIDE = 4, 8
SIZE_MULTIPLE = 32  # that the network takes


@dataclass(frozen=True)
class WantedMaps:
    """The truth that an outline head needs for whole images, besides their objects."""

    classes: int = 0
    pixel_labels: tuple[int, ...] = ()


NO_MAPS = WantedMaps()


@dataclass(frozen=True)
class Sample:
    """A picture at the network's scale, uint8 [h, w, C], and its truth.

    Masks are never enlarged or smoothed: `truth` stays on a pixel grid of its own, of size `grid`, which
    spans the same view as `image`.
    """

    image: np.ndarray
    truth: Instances
    grid: Size
    name: str = ""

    @classmethod
    def unlabelled(cls, image: np.ndarray) -> "Sample":
        return cls(image, Instances.from_masks([], []), image.shape[:2])

    def boxes(self) -> np.ndarray:
        """float32 [N, 4], in the pixels of `image`."""
        return self.truth.boxes * np.tile(np.divide(self.image.shape[:2], self.grid)[::-1], 2).astype(np.float32)


@dataclass(frozen=True)
class Batch:
    """Samples padded to one size and one object count G.

    images: uint8 [B, H, W, C]. sizes: int64 [B, 2], each image's own height and width.
    boxes: float32 [B, G, 4]. labels: int64 [B, G], where 0 marks a padding slot.
    mask_pixels: uint8 [P], every cropped mask, row by row. Each spans its object's box.
    mask_layout: int64 [B, G, 3], each mask's offset in `mask_pixels`, height and width.
    ignored: bool [B, H / 4, W / 4], crowd and void regions, if there are any.
    class_maps: uint8 [B, H, W, K], how much of each pixel, out of 255, is of each class that is taken from the pixels.
    semantic: bool [B, H / 8, W / 8, classes], where each class is, coarsely.
    """

    images: Tensor
    sizes: Tensor
    boxes: Tensor
    labels: Tensor
    mask_pixels: Tensor
    mask_layout: Tensor
    ignored: Tensor | None
    class_maps: Tensor
    semantic: Tensor
    names: list[str]

    @classmethod
    def of(cls, samples: Sequence[Sample], multiple: int = SIZE_MULTIPLE, maps: WantedMaps = NO_MAPS) -> "Batch":
        """Pad `samples` to a multiple of `multiple` pixels; a large one makes for few distinct shapes."""
        sizes = np.array([sample.image.shape[:2] for sample in samples], np.int64)
        height, width = (round_up(side, multiple) for side in sizes.max(0))
        count, slots = len(samples), max(1, *(int((~sample.truth.crowd).sum()) for sample in samples))
        images = np.zeros((count, height, width, samples[0].image.shape[2]), np.uint8)
        boxes, labels = np.zeros((count, slots, 4), np.float32), np.zeros((count, slots), np.int64)
        layout = np.tile(np.array([0, 1, 1], np.int64), (count, slots, 1))
        ignored = np.zeros((count, height // IGNORE_STRIDE, width // IGNORE_STRIDE), bool)
        pixels, offset = [np.zeros(1, np.uint8)], 1
        for i, sample in enumerate(samples):
            images[i, : sizes[i, 0], : sizes[i, 1]] = sample.image
            objects = np.flatnonzero(~sample.truth.crowd)
            boxes[i, : len(objects)], labels[i, : len(objects)] = sample.boxes()[objects], sample.truth.labels[objects]
            for slot, index in enumerate(objects):
                crop = sample.truth.masks[index].pixels
                layout[i, slot] = offset, *crop.shape
                pixels.append(crop.ravel())
                offset += crop.size
            for region in sample.truth[sample.truth.crowd].masks:
                coarse = region.resized(sample.grid, scaled(sample.image.shape[:2], 1 / IGNORE_STRIDE))
                ignored[i][coarse.slices] |= coarse.pixels.astype(bool)
        return cls(
            images=torch.from_numpy(images),
            sizes=torch.from_numpy(sizes),
            boxes=torch.from_numpy(boxes),
            labels=torch.from_numpy(labels),
            mask_pixels=torch.from_numpy(np.concatenate(pixels)),
            mask_layout=torch.from_numpy(layout),
            ignored=torch.from_numpy(ignored) if ignored.any() else None,
            class_maps=torch.from_numpy(_class_maps(samples, (height, width), maps.pixel_labels)),
            semantic=torch.from_numpy(_semantic(samples, (height, width), maps.classes)),
            names=[sample.name for sample in samples],
        )

    def __len__(self) -> int:
        return len(self.names)

    def inside(self, stride: int = 1) -> Tensor:
        """bool [B, H / stride, W / stride], the cells whose centres are not padding."""
        return not_padding(self.images, self.sizes, stride)

    def labelled(self, stride: int) -> Tensor:
        """Likewise, the cells that are neither padding nor on a crowd or void."""
        inside = self.inside(stride)
        if self.ignored is None:
            return inside
        rows, columns = (
            torch.arange(side, device=inside.device) * stride // IGNORE_STRIDE for side in inside.shape[1:]
        )
        return inside & ~self.ignored[:, rows[:, None], columns]

    def map(self, change: Callable[[Any], Any]) -> "Batch":
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, Tensor | np.ndarray)}
        return replace(self, **{name: change(value) for name, value in arrays.items()})

    def pin_memory(self) -> "Batch":
        return self.map(lambda array: torch.as_tensor(array).pin_memory())

    def to(self, device: torch.device | str) -> "Batch":
        return self.map(lambda array: torch.as_tensor(array).to(device, non_blocking=True))

    def stock_targets(self) -> list[dict[str, Tensor]]:
        """The truth as stock torchvision takes it, with full-size masks."""
        host, targets = self.map(lambda tensor: tensor.cpu().numpy()), []
        for boxes, labels, layout, size in zip(host.boxes, host.labels, host.mask_layout, host.sizes.tolist()):
            count = int((labels > 0).sum())
            masks = np.zeros((count, *size), np.uint8)
            for canvas, box, (offset, rows, columns) in zip(masks, boxes.round().tolist(), layout.tolist()):
                x0, y0 = min(int(box[0]), size[1] - 1), min(int(box[1]), size[0] - 1)
                crop = Mask(0, 0, np.asarray(host.mask_pixels[offset : offset + rows * columns]).reshape(rows, columns))
                mask = crop.resized((rows, columns), (max(int(box[3]) - y0, 1), max(int(box[2]) - x0, 1)))
                canvas[y0:, x0:][mask.slices] = mask.pixels
            target = {"boxes": boxes[:count], "labels": labels[:count], "masks": masks}
            targets.append({key: torch.as_tensor(value).to(self.images.device) for key, value in target.items()})
        return targets


def not_padding(images: Tensor, sizes: Tensor, stride: int = 1) -> Tensor:
    """bool [B, H / stride, W / stride], for padded `images` [B, H, W, C] that have their own `sizes` [B, 2]."""
    _, height, width, _ = images.shape
    rows = torch.arange(stride // 2, height, stride, device=sizes.device) < sizes[:, :1]
    columns = torch.arange(stride // 2, width, stride, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]


def _class_maps(samples: Sequence[Sample], padded: Size, labels: tuple[int, ...]) -> np.ndarray:
    maps = np.zeros((len(samples), *padded, len(labels)), np.uint8)
    for own, sample in zip(maps, samples):
        height, width = sample.image.shape[:2]
        for channel, label in enumerate(labels):
            canvas = np.zeros(sample.grid, np.uint8)
            for mask in sample.truth[(sample.truth.labels == label) & ~sample.truth.crowd].masks:
                canvas[mask.slices] |= 255 * mask.pixels
            resized = Image.fromarray(canvas).resize((width, height), Image.Resampling.BILINEAR)
            own[:height, :width, channel] = np.asarray(resized)
    return maps


def _semantic(samples: Sequence[Sample], padded: Size, classes: int) -> np.ndarray:
    maps = np.zeros((len(samples), *scaled(padded, 1 / SEMANTIC_STRIDE), classes), bool)
    for own, sample in zip(maps, samples if classes else ()):
        objects, cells = sample.truth[~sample.truth.crowd], scaled(sample.image.shape[:2], 1 / SEMANTIC_STRIDE)
        for mask, label in zip(objects.masks, objects.labels):
            coarse = mask.resized(sample.grid, cells)
            own[..., label - 1][coarse.slices] |= coarse.pixels.astype(bool)
    return maps
