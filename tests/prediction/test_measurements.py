"""The tables' figures, on shapes whose measures are known."""

import numpy as np
import pytest
import tifffile
from skimage.measure import regionprops

from segtrain.pictures import drawing
from segtrain.pictures.pixel_size import PixelSize, pixel_size
from segtrain.prediction import measurements
from segtrain.prediction.duplicates import without_duplicates
from segtrain.structures import Instances, Mask

ROWS, COLUMNS = np.indices((100, 160)) + 0.5
DISC, OVAL = np.hypot(ROWS - 50, COLUMNS - 40) < 20, np.hypot((ROWS - 50) / 10, (COLUMNS - 130) / 30) < 1
SHAPES = Instances.from_masks([Mask.tight(DISC), Mask.tight(OVAL)], [1, 2])
RAW = np.dstack((1000 * DISC + 60000 * OVAL, COLUMNS)).astype(np.uint16)


def rows(pixel):
    listed = measurements.object_rows(SHAPES, "a.tif", ["disc", "oval"], RAW, pixel)
    return [dict(zip(measurements.object_columns(2), row, strict=True)) for row in listed]


def test_shapes_and_raw_intensities():
    disc, oval = rows(PixelSize(0.5, 0.5, "um"))
    measured = [float(disc[key]) for key in ("perimeter", "perimeter_in_units", "area_in_units")]
    assert measured == pytest.approx([40 * np.pi, 20 * np.pi, 100 * np.pi], rel=0.02)
    assert [float(oval[key]) for key in ("length", "width", "mean_0", "mean_1")] == pytest.approx(
        [60, 20, 60000, 129.5], rel=0.02
    )
    assert (disc["touches_border"], oval["touches_border"], disc["unit"]) == (0, 1, "um")


@pytest.mark.parametrize("seed", range(5))
def test_any_shape_measures_as_in_regionprops(seed):
    random = np.random.default_rng(seed)
    pixels = (random.random(RAW.shape[:2]) < 0.5) & (abs(ROWS - random.random() * COLUMNS - 20) < 9)
    found = Instances.from_masks([Mask.tight(pixels)], [1])
    (listed,) = measurements.object_rows(found, "a", ["a"], RAW, PixelSize(3, 2, "nm"))
    row = dict(zip(measurements.object_columns(2), listed, strict=True))
    plain, spaced = (regionprops(pixels.astype(int), RAW, spacing=spacing)[0] for spacing in ((1, 1), (3, 2)))
    wanted = {
        "centroid_y": plain.centroid[0] + 0.5,
        "centroid_x": plain.centroid[1] + 0.5,
        "perimeter": plain.perimeter_crofton,
        "length": plain.axis_major_length,
        "width": plain.axis_minor_length,
        "mean_1": plain.intensity_mean[1],
        "area_in_units": spaced.area,
        "length_in_units": spaced.axis_major_length,
        "width_in_units": spaced.axis_minor_length,
    }
    assert {key: float(row[key]) for key in wanted} == pytest.approx(wanted, abs=0.006)


def test_pixels_that_are_not_square_or_have_no_size():
    _, oval = rows(PixelSize(3, 1, "nm"))
    assert [float(oval[key]) for key in ("length_in_units", "width_in_units")] == pytest.approx([60, 60], rel=0.02)
    assert oval["perimeter_in_units"] == rows(None)[1]["area_in_units"] == ""


def test_an_images_row_counts_shared_pixels_once():
    row = measurements.image_row(SHAPES[np.array([0, 0, 1])], "a", 3, (100, 160), None)
    found = dict(zip(measurements.image_columns(["disc", "oval", "=none"]), row, strict=True))
    assert (found["count_disc"], found["area_disc"], found["count_=none"]) == (2, DISC.sum(), 0)
    assert (found["objects"], found["area"]) == (3, DISC.sum() + OVAL.sum())


GEO_KEYS = [(34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3076, 0, 1, 9001)), (33550, "d", 3, (0.3, 0.2, 0))]
WEB_MERCATOR = 34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 3072, 0, 1, 3857, 3076, 0, 1, 9001)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"imagej": True, "resolution": (4, 2), "metadata": {"unit": "micron"}}, (0.5, 0.25, "um")),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}}, (0.5, 0.25, "um")),
        ({"resolution": (100, 100), "resolutionunit": "centimeter"}, (0.01, 0.01, "cm")),
        ({"extratags": GEO_KEYS}, (0.2, 0.3, "m")),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"imagej": True, "resolution": (0, 0), "metadata": {"unit": "um"}}, None),
        ({"imagej": True}, None),
        ({"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, None),
        ({"imagej": True, "resolution": (72, 72), "metadata": {"unit": "inch"}}, None),
        ({"extratags": [WEB_MERCATOR, GEO_KEYS[1]]}, None),
    ],
)
def test_pixel_sizes(options, wanted, tmp_path):
    tifffile.imwrite(tmp_path / "a.TIF", RAW[..., 0], **options)
    assert pixel_size(str(tmp_path / "a.TIF")) == wanted


def test_an_object_that_lies_mostly_on_better_ones_is_a_duplicate_whatever_its_class():
    def bar(start, end):
        return Mask(start, 0, np.ones((4, end - start), np.uint8))

    found = Instances.from_masks([bar(0, 10), bar(10, 20), bar(0, 20), bar(2, 6), bar(16, 30)], [1, 1, 1, 2, 2])
    assert [mask.x for mask in without_duplicates(found, (4, 30)).masks] == [0, 10, 16]


@pytest.mark.parametrize("seed", range(5))
def test_captions_hide_no_small_object(seed):
    corners = np.random.default_rng(seed).integers(0, 110, (12, 2)).tolist()
    found = Instances.from_masks([Mask(x, y, np.ones((9, 9), np.uint8)) for x, y in [[0, 0], *corners[1:]]], [1, 2] * 6)
    picture = np.zeros((120, 120, 3), np.uint8)
    plain, captioned = (
        np.asarray(drawing.overlay(picture, found, ["a", "b"], captions=shown)) for shown in (False, True)
    )
    changed = (plain != captioned).any(-1)
    assert changed.any() and not (changed & found.full_masks((120, 120)).any(0)).any()
