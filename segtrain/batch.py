"""What the data side hands to the model side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segtrain.structures import Instances, Mask, Size, round_up, scaled

IGNORE_STRIDE = 4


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
    """

    images: Tensor
    sizes: Tensor
    boxes: Tensor
    labels: Tensor
    mask_pixels: Tensor
    mask_layout: Tensor
    ignored: Tensor | None
    names: list[str]

    @classmethod
    def of(cls, samples: Sequence[Sample], multiple: int = 32) -> "Batch":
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
        arrays = images, sizes, boxes, labels, np.concatenate(pixels), layout
        regions = torch.from_numpy(ignored) if ignored.any() else None
        return cls(*map(torch.from_numpy, arrays), regions, [sample.name for sample in samples])  # type: ignore

    def __len__(self) -> int:
        return len(self.names)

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
