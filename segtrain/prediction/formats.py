"""Objects in the forms that other tools read."""

from collections.abc import Sequence

import numpy as np

from segtrain import rle
from segtrain.rle import Entry
from segtrain.structures import Instances, Size


def coco_entries(
    found: Instances, size: Size, image_id: int | str, category_ids: Sequence[int | str | None]
) -> list[Entry]:
    """What COCO's annotations and results share. Objects whose label has no category id are left out."""
    found = found[np.array([label > 0 and category_ids[label - 1] is not None for label in found.labels], bool)]
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[label - 1],
            "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
            "segmentation": rle.encode(mask, size),
            "area": mask.area,
            "iscrowd": int(crowd),
            "score": round(score, 6),
        }
        for (x0, y0, x1, y1), label, mask, crowd, score in zip(
            found.boxes.tolist(), found.labels.tolist(), found.masks, found.crowd, found.scores.tolist()
        )
    ]


def id_masks(found: Instances, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Object numbers and class labels, each uint16 [H, W]. Where objects overlap, the smaller is on top."""
    numbers = np.zeros(size, np.uint16)
    for i in sorted(range(len(found)), key=lambda i: -found.masks[i].area):
        numbers[found.masks[i].slices][found.masks[i].pixels.astype(bool)] = i + 1
    return numbers, np.append(0, found.labels).astype(np.uint16)[numbers]
