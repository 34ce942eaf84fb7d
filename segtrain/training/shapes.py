"""Measuring, on a sample of each class's masks, how they fare on the mask head's grid and whether they touch."""

import math

import numpy as np
import torch
from scipy import ndimage

from segtrain.data.catalog import Catalog
from segtrain.data.dataset import Images
from segtrain.data.masks.codes import EIGHT_WAYS, union
from segtrain.data.profile import ClassShape
from segtrain.model import mask_geometry
from segtrain.model.spec import STOCK_MASK_POOL
from segtrain.prediction.pasting import paste
from segtrain.structures import Mask, scaled

OBJECTS_TRIED, LEAST_TRIED_OF_A_CLASS, TRIED_OF_A_THIN_CLASS = 300, 5, 60
MOST_SIDE = 2048  # Larger masks go through the grid on fewer pixels.
THIN_CEILING = 0.8
PICTURES_TRIED, PIXELS_TRIED = 30, 200_000_000  # of a thin class, for whether its objects touch
SAME_OBJECT = 0.9  # of an object's area, and of the area of the connected part that it lies in
NEARLY_ALL = 0.95  # of a class's objects, by area


def class_shapes(images: Images) -> dict[int, ClassShape]:
    catalog, (rows, owners) = images.catalog, images.objects()
    labels, shapes = catalog.objects["label"][rows], {}
    each = max(OBJECTS_TRIED // len(images.class_names), LEAST_TRIED_OF_A_CLASS)
    for label in np.unique(labels).tolist():
        own, own_owners = rows[labels == label], owners[labels == label]
        ceiling, area_ceiling = _ceilings(catalog, _spread_evenly(own, each))
        if area_ceiling < THIN_CEILING and each < min(TRIED_OF_A_THIN_CLASS, len(own)):  # Much hangs on it.
            ceiling, area_ceiling = _ceilings(catalog, _spread_evenly(own, TRIED_OF_A_THIN_CLASS))
        thin = area_ceiling < THIN_CEILING
        shapes[label] = ClassShape(ceiling, area_ceiling, thin, thin and _are_separate(images, own, own_owners))
    return shapes


def round_trip_iou(mask: Mask) -> float:
    """The IoU that a perfect mask head would reach on this object, given its exact box."""
    if not mask.area:
        return 0.0
    height, width = mask.pixels.shape
    box, layout = torch.tensor([[0.0, 0.0, width, height]]), torch.tensor([[0, height, width]])
    truth = mask_geometry.RoiTruth(box, torch.tensor([0]), box, layout, torch.from_numpy(mask.pixels.flatten()))
    grids = mask_geometry.targets(truth, 2 * STOCK_MASK_POOL)
    (back,) = paste(grids.numpy(), box.numpy(), (height, width))
    shared = int((mask.pixels[back.slices] & back.pixels).sum())
    return shared / (mask.area + back.area - shared)


def _ceilings(catalog: Catalog, rows: np.ndarray) -> tuple[float, float]:
    """The mean round-trip IoU of these objects: plain, and weighted by area."""
    ious = []
    for row in rows:
        x0, y0, x1, y1 = catalog.objects["box"][row].tolist()
        size = scaled((y1 - y0, x1 - x0), min(MOST_SIDE / max(y1 - y0, x1 - x0), 1))
        ious.append(round_trip_iou(union(catalog.instances_within(row[None], (x0, y0, x1, y1), size).masks)))
    return float(np.mean(ious)), float(np.average(ious, weights=catalog.objects["area"][rows]))


def _are_separate(images: Images, rows: np.ndarray, owners: np.ndarray) -> bool:
    """At full size, since shrinking would break a thin line into dots."""
    separate = area = pixels = 0
    for owner in _spread_evenly(np.unique(owners), PICTURES_TRIED).tolist():
        masks = images.catalog.instances(rows[owners == owner]).masks
        separate += _separate_area(masks)
        area += sum(mask.area for mask in masks)
        pixels += math.prod(images.size(owner))
        if pixels > PIXELS_TRIED:
            break
    return separate >= NEARLY_ALL * area


def _separate_area(masks: list[Mask]) -> int:
    """The area of those masks that are each one connected part of them all."""
    whole = union(masks)
    numbers, _ = ndimage.label(whole.pixels, EIGHT_WAYS)
    areas, separate = np.bincount(numbers[numbers > 0]), 0
    for mask in masks:
        under = numbers[Mask(mask.x - whole.x, mask.y - whole.y, mask.pixels).slices][mask.pixels.astype(bool)]
        counts = np.bincount(under)
        if counts.max() >= SAME_OBJECT * max(len(under), areas[counts.argmax()]):
            separate += len(under)
    return separate


def _spread_evenly(values: np.ndarray, most: int) -> np.ndarray:
    return values[:: len(values) // most + 1]
