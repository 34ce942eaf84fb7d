"""Cropped masks and RLE, against full-size arrays and pycocotools."""

import itertools

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from segtrain import rle
from segtrain.structures import Instances, Mask, Turn


def random_masks(count=200):
    random = np.random.default_rng(0)
    for _ in range(count):
        full = (random.random(random.integers(1, 40, 2)) < random.choice([0, 0.02, 0.5, 0.97, 1])).astype(np.uint8)
        full[: random.integers(2) * random.integers(len(full))] = 0
        yield full


def spread(mask, size):
    return Instances.from_masks([mask], [1]).full_masks(size).sum(0)


def test_rle_is_pycocotools_own_both_ways():
    large = np.zeros((700, 900), np.uint8)
    large[5:600, 400:880] = large[650:, 3] = 1
    for full in [*random_masks(), large]:
        wanted = coco_mask.encode(np.asfortranarray(full))
        assert rle.encode(Mask.tight(full), full.shape)["counts"] == wanted["counts"].decode()
        assert rle.decode(wanted).box == Mask.tight(full).box
        assert np.array_equal(spread(rle.decode(wanted), full.shape), full)


@pytest.mark.parametrize("counts", [[3, 4], [20, -5, 1], "0", "P", ""])
def test_runs_that_do_not_fill_the_picture_are_refused(counts):
    with pytest.raises(ValueError, match="run lengths"):
        rle.decode({"size": [4, 4], "counts": counts})


def test_turning_cropping_and_resizing_agree_with_full_arrays():
    random = np.random.default_rng(1)
    for full, flags in zip(random_masks(), itertools.cycle(itertools.product([False, True], repeat=3))):
        mask, turn = Mask.tight(full), Turn(*flags)
        assert np.array_equal(spread(mask.turned(turn, full.shape), turn.size(full.shape)), turn.apply(full))
        (y0, y1), (x0, x1) = (sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in full.shape)
        assert np.array_equal(spread(mask.cropped((x0, y0, x1, y1)), (y1 - y0, x1 - x0)), full[y0:y1, x0:x1])
        size = 3 * full.shape[0], 2 * full.shape[1]
        wanted = Image.fromarray(full).resize(size[::-1], Image.Resampling.NEAREST)
        assert np.array_equal(spread(mask.resized(full.shape, size), size), wanted)
        assert np.array_equal(spread(mask.resized(full.shape, size).resized(size, full.shape), full.shape), full)


def test_one_pixel_has_a_valid_box_and_nothing_has_none():
    found = Instances.from_masks([Mask.tight(np.eye(1, dtype=np.uint8), 4, 7), Mask.tight(np.zeros((3, 3)))], [1, 2])
    assert found.boxes.tolist() == [[4, 7, 5, 8]]
