"""Outlines for QuPath and ImageJ, read back by our own readers."""

import numpy as np
import pytest
from scenes import save
from scipy import ndimage

import segtrain
from segtrain.prediction import outlines
from segtrain.structures import Instances, Mask

SIZE, NAMES = (50, 70), ["CD4", "tumour cell/é"]


def ragged(seed):
    """Objects with holes, islands in holes, single pixels and corners that touch, some at the picture's edge."""
    random = np.random.default_rng(seed)
    noise = [ndimage.gaussian_filter(random.normal(size=SIZE), blur) for blur in (0, 0.7, 2, 9)]
    return Instances.from_masks([Mask.tight(values > np.median(values)) for values in noise], [1, 2, 1, 2])


@pytest.mark.parametrize(
    ("write", "name"), [(outlines.as_geojson, "geojson/{}.geojson"), (outlines.as_roi_set, "rois/{}_RoiSet.zip")]
)
def test_outlines_read_back_to_the_same_masks(write, name, tmp_path):
    made = [ragged(0), ragged(1), Instances.from_masks([], [])]
    for number, objects in enumerate(made):
        save(tmp_path / f"images/shot{number}.png", np.full((*SIZE, 3), number, np.uint8))
        (file := tmp_path / name.format(f"shot{number}")).parent.mkdir(exist_ok=True)
        file.write_bytes(write(objects, NAMES))
    dataset = segtrain.load_dataset(tmp_path, min_area=0)
    assert (len(dataset), dataset.class_names) == (3, NAMES)
    for (_, target), objects in zip(dataset, made):
        np.testing.assert_array_equal(target["masks"], objects.full_masks(SIZE))
        assert target["labels"].tolist() == objects.labels.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_rings_are_simple_and_enclose_the_masks_area(seed):
    def area(ring):
        x, y = ring.T
        return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2

    for mask in ragged(seed).masks:
        parts = outlines.polygons(mask)
        assert sum(area(outer) - sum(map(area, holes)) for outer, *holes in parts) == mask.area
        assert all(len(np.unique(ring, axis=0)) == len(ring) for part in parts for ring in part)
