"""The data set in torchvision's terms, for those who write their own loop."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segtrain.config.options import configure
from segtrain.data.dataset import Images, open_data

Target = dict[str, Any]


class TorchvisionDataset(torch.utils.data.Dataset):
    """Items are an image, float32 [C, H, W] in 0 to 1, and a target as torchvision's detection models take it."""

    def __init__(self, images: Images) -> None:
        self.images = images
        self.class_names = images.class_names

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        truth = self.images.truth(index)
        truth = truth[~truth.crowd]
        image = _as_tensor(self.images.picture(index).transpose(2, 0, 1)) / 255
        return image, {
            "boxes": torch.from_numpy(truth.boxes),
            "labels": torch.from_numpy(truth.labels),
            "masks": torch.from_numpy(truth.full_masks(self.images.size(index))),
            "image_id": self.images.ids[index],
            "area": torch.tensor([mask.area for mask in truth.masks], dtype=torch.float32),
            "iscrowd": torch.zeros(len(truth), dtype=torch.int64),
        }


def load_dataset(root: str | os.PathLike, split: str | None = None, **options: Any) -> TorchvisionDataset:
    """Every labelled image under `root`, or one split of them. `options` are the `data.*` settings."""
    settings = {"root": root, "split": split or "val", **options}
    data = open_data(configure({f"data.{key}": value for key, value in settings.items()}).data)
    data.announce()
    return TorchvisionDataset(data.splits[split] if split else data.all)


def collate(items: Iterable[tuple[Any, Target]]) -> tuple[list[Tensor], list[Target]]:
    """Keep a batch as two lists, so that sizes and object counts may differ. NumPy arrays become tensors."""
    images, targets = zip(*items)
    return [_as_tensor(image) for image in images], [{k: _as_tensor(v) for k, v in one.items()} for one in targets]


def to_device(
    images: Sequence[Tensor], targets: Sequence[Target], device: torch.device | str
) -> tuple[list[Tensor], list[Target]]:
    """Move every tensor of a batch, through pinned memory and without waiting. Other values stay as they are."""
    to_gpu = torch.device(device).type == "cuda"

    def move(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return (value.pin_memory() if to_gpu and value.is_cpu else value).to(device, non_blocking=to_gpu)

    return [move(image) for image in images], [{key: move(value) for key, value in one.items()} for one in targets]


def _as_tensor(value: Any) -> Any:
    # The copy sheds what torch refuses: a subclass, negative strides, read-only memory.
    return torch.from_numpy(np.array(value, order="C")) if isinstance(value, np.ndarray) else value
