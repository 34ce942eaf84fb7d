"""Suppressing duplicates by their masks, whatever their classes. It suits data in which no pixel has two objects."""

import numpy as np

from segtrain.data.dataset import Images
from segtrain.structures import Instances, Size

MOST_COVERED = 0.5  # of an object's pixels may belong to better objects
PICTURES_TRIED, PIXELS_TRIED = 100, 200_000_000
ROUNDING_SHARE = 0.2  # Neighbours that were drawn as polygons share a line of pixels.
MOST_OVERLAPPING = 0.002  # of the labelled objects, which is taken for slips


def without_duplicates(found: Instances, size: Size, most_covered: float = MOST_COVERED) -> Instances:
    """`found` is best first."""
    taken, kept = np.zeros(size, np.uint8), np.zeros(len(found), bool)
    for i, mask in enumerate(found.masks):
        if np.count_nonzero(taken[mask.slices] & mask.pixels) <= most_covered * mask.area:
            taken[mask.slices] |= mask.pixels
            kept[i] = True
    return found[kept]


def never_overlap(images: Images) -> bool:
    """Of the labelled objects in a sample of the images."""
    objects = overlapping = pixels = 0
    for i in np.random.default_rng(0).permutation(len(images))[:PICTURES_TRIED].tolist():
        truth, size = images.truth(i), images.size(i)
        truth = truth[~truth.crowd]
        largest_first = truth[np.argsort([-mask.area for mask in truth.masks]).astype(int)]
        objects += len(truth)
        overlapping += len(truth) - len(without_duplicates(largest_first, size, ROUNDING_SHARE))
        if (pixels := pixels + size[0] * size[1]) > PIXELS_TRIED:
            break
    return overlapping <= MOST_OVERLAPPING * objects
