"""Channels and intensity."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scenes import opened, save, scenes

from segtrain import SegtrainError, load_dataset
from segtrain.model.transform import TrainedTransform
from segtrain.pictures import decoding, drawing
from segtrain.pictures.preprocess import Intensity, Preprocess, resample

STORED = {
    "hyperstack": lambda path, planes: tifffile.imwrite(path, planes, imagej=True, metadata={"axes": "CYX"}),
    "OME": lambda path, planes: tifffile.imwrite(
        path, planes, ome=True, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "planar": lambda path, planes: tifffile.imwrite(path, planes, photometric="minisblack", planarconfig="separate"),
    "bands": lambda path, planes: tifffile.imwrite(
        path, planes.transpose(1, 2, 0), photometric="minisblack", planarconfig="contig"
    ),
}
AUTO = Preprocess(intensity=Intensity(deep=True))


def with_channels(root, count, store=STORED["hyperstack"]):
    """8 bits, so that nothing is stretched. Returns the planes of the first picture."""
    (root / "images").mkdir(parents=True)
    for scene in scenes()[::-1]:
        planes = np.random.default_rng(0).integers(0, 256, (count, *scene.ids.shape), np.uint8)
        store(root / f"images/{scene.name}.tif", planes)
        save(root / f"masks/{scene.name}.png", scene.binary)
    return planes


def first_picture(root, **options):
    return (255 * load_dataset(root, **options)[0][0]).round().byte().numpy()


@pytest.mark.parametrize("count", [2, 3, 4, 16])
@pytest.mark.parametrize("form", STORED)
def test_every_channel_arrives_in_its_place(tmp_path, form, count):
    planes = with_channels(tmp_path, count, STORED[form])
    found = first_picture(tmp_path)
    assert len(found) == max(count, 3)
    assert np.array_equal(found[:count], planes) and not found[count:].any()


def test_channels_are_chosen_and_a_picture_with_others_is_a_fault(tmp_path):
    planes = with_channels(tmp_path, 5)
    assert np.array_equal(first_picture(tmp_path, channels=[4, 0, 2]), planes[[4, 0, 2]])
    assert np.array_equal(first_picture(tmp_path, channels=[3]), planes[[3, 3, 3]])
    with pytest.raises(SegtrainError, match="lacks channel 5"):
        load_dataset(tmp_path, channels=[5])
    STORED["hyperstack"](tmp_path / "images/shot1.tif", planes[:4])
    with pytest.raises(SegtrainError, match=r"shot1\.tif: has 4 channels, and most pictures have 5"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("count", "channels"), [(5, [2, 0]), (5, [2, 0, 1]), (5, [3, 1]), (5, [1]), (5, [4, 0, 1, 2]), (3, [2, 0])]
)
def test_chosen_channels_are_not_chosen_twice(tmp_path, count, channels):
    planes = with_channels(tmp_path, count)
    dataset = load_dataset(tmp_path, channels=channels)
    preprocess, wanted = dataset.images.preprocess, dataset.images.picture(0)
    for given in (planes, planes[channels], dataset[0][0]):
        assert np.array_equal(preprocess.prepare(decoding.from_memory(given)), wanted)


@pytest.mark.parametrize("channels", [[3, 1], [2, 0], [1], [0, 1, 4]])
def test_a_file_of_another_kind_is_refused_unless_its_channels_are_named(tmp_path, channels):
    planes = with_channels(tmp_path / "data", 5)
    preprocess = load_dataset(tmp_path / "data", channels=channels).images.preprocess
    STORED["hyperstack"](tmp_path / "three.tif", planes[:3])
    with pytest.raises(SegtrainError, match=r"three\.tif: has 3 channel.*that have 5"):
        preprocess.read(tmp_path / "three.tif")
    named = preprocess.overridden([2, 1, 0][: len(channels)], None)
    assert np.array_equal(named.read(tmp_path / "three.tif")[..., 0], planes[2])


def test_ome_and_plain_tiffs_pair_in_one_folder(tmp_path):
    with_channels(tmp_path, 4)
    for path in sorted((tmp_path / "images").iterdir())[::2]:
        path.rename(path.with_suffix(".ome.tif"))
    assert len(load_dataset(tmp_path)) == len(scenes())


def test_a_fixed_range_may_not_blank_a_labelled_picture(tmp_path):
    planes = with_channels(tmp_path, 2, lambda path, planes: STORED["hyperstack"](path, planes * np.uint16(30)))
    STORED["hyperstack"](tmp_path / f"images/{scenes()[0].name}.tif", planes / np.float32(255))
    with pytest.raises(SegtrainError, match="would leave it blank: its values go from 0 to 1"):
        load_dataset(tmp_path, intensity=[300, 8000])
    assert len(load_dataset(tmp_path, intensity=[300, 8000], skip_bad=True)) == len(scenes()) - 1


@pytest.mark.parametrize(
    ("rgba", "channels"),
    [
        (lambda s: np.dstack((s.image, 0 * s.ids + 255)), 3),
        (lambda s: np.dstack((s.image, np.tri(*s.ids.shape, 40, np.uint8) * 255)), 3),  # an empty corner
        (lambda s: np.dstack((s.image, 40 + s.binary // 2)), 4),  # a fourth band
        (lambda s: np.dstack((0 * s.image, s.binary)), 4),  # a drawing
    ],
)
def test_alpha_is_kept_only_if_it_shows_something(tmp_path, rgba, channels):
    for scene in scenes():
        save(tmp_path / f"images/{scene.name}.png", rgba(scene))
        save(tmp_path / f"masks/{scene.name}.png", scene.binary)
    assert np.array_equal(first_picture(tmp_path), rgba(scenes()[0]).transpose(2, 0, 1)[:channels])


def test_a_drawing_never_becomes_a_black_picture(tmp_path):
    for n, scene in enumerate(scenes()):
        save(tmp_path / f"images/{scene.name}.png", scene.image if n else np.dstack((0 * scene.image, scene.binary)))
        save(tmp_path / f"masks/{scene.name}.png", scene.binary)
    with pytest.raises(SegtrainError, match=r"shot1\.png.*alpha.*data\.channels"):
        load_dataset(tmp_path)
    with pytest.raises(SegtrainError, match="only in its alpha"):
        Preprocess().read(tmp_path / "images/shot1.png")


def field(seed=0, contrast=1000, share=0.05, size=(300, 400)):
    """Noise of deviation 10 round 2000, with that share of the pixels brighter by `contrast`."""
    values = np.random.default_rng(seed).normal(2000, 10, (*size, 1))
    values[: size[0] // 4, : round(4 * share * size[1])] += contrast
    return values


def stretched(values, preprocess=AUTO):
    return preprocess.prepare(decoding.from_memory(values))[..., 0].astype(int)


def test_the_range_is_numpys_percentiles_whatever_the_exposure_or_a_speck():
    values = field()
    low, high = np.percentile(values, [0.2, 99.8])
    wanted = (255 * (values[..., 0] - low) / (high - low)).clip(0, 255)
    specked, holed = values.astype(np.uint16), values.astype(np.float32)
    specked[200:203, 200:203], holed[250:, :100], holed[250:, 300:] = 65535, np.nan, -9999
    for same in (values, (20 * values).astype(np.uint16), values / 1e6, values.astype(">u2"), specked, holed):
        assert np.abs(stretched(same) - wanted)[:200].max() <= 2


@pytest.mark.parametrize("contrast", [1000, -1000])
def test_an_empty_field_stays_flat_and_a_nearly_empty_one_shows_its_object(contrast):
    learned = Preprocess(intensity=Intensity.learned(field(seed, contrast) for seed in range(4)))
    ground = np.median(stretched(field(contrast=contrast), learned))
    empty, sparse = stretched(field(share=0), learned), stretched(field(contrast=contrast, share=0.001), learned)
    assert empty.std() < 8 and abs(np.median(empty) - ground) < 25
    assert abs(sparse[0, 0] - np.median(sparse)) > 200


def test_a_fixed_range_is_the_same_for_every_picture(tmp_path):
    for n, scene in enumerate(scenes()):
        save(tmp_path / f"images/{scene.name}.tif", scene.binary.astype(np.float32) + 100 * n - 500)
        save(tmp_path / f"masks/{scene.name}.png", scene.binary)
    dataset = load_dataset(tmp_path, intensity=[-500, 520])
    assert [round(255 * float(image.min())) for image, _ in dataset] == [25 * n for n in range(6)]
    assert "from -500 to 520" in " ".join(opened(tmp_path, intensity=[-500, 520]).summary())
    with pytest.raises(SegtrainError, match="low under high"):
        load_dataset(tmp_path, intensity=[5, 5])


@pytest.mark.parametrize(
    ("intensity", "values"),
    [
        *(
            (intensity, field().astype(np.int32))
            for intensity in (Intensity(), Intensity(True), Intensity(True, (9, 4e3)))
        ),
        *(
            (intensity, field().astype(np.float32) / 4000)
            for intensity in (Intensity(), Intensity(True), Intensity(True, (0, 0.5)), Intensity(True, (9, 4e3)))
        ),
    ],
)
def test_arrays_tensors_and_load_model_agree(intensity, values):
    preprocess, tensor = Preprocess(intensity=intensity), torch.from_numpy(values).permute(2, 0, 1)
    wanted = stretched(values, preprocess)
    assert np.ptp(wanted) > 0
    assert np.array_equal(stretched(tensor, preprocess), wanted)
    assert np.array_equal((255 * TrainedTransform(preprocess).stretch(tensor)[0]).round(), wanted)


@pytest.mark.parametrize("seed", range(10))
def test_resampling_a_window_of_any_channels_is_pillows(seed):
    random = np.random.default_rng(seed)
    picture = random.integers(0, 256, (90, 120, random.integers(3, 9)), np.uint8)
    (x0, y0), (width, height) = random.integers(0, 50, 2).tolist(), random.integers(5, 40, 2).tolist()
    size, window = tuple(random.integers(3, 70, 2).tolist()), (x0, y0, x0 + width, y0 + height)
    planes = (Image.fromarray(plane) for plane in picture.transpose(2, 0, 1))
    wanted = np.dstack([plane.resize(size[::-1], Image.Resampling.BILINEAR, window) for plane in planes])
    assert np.abs(resample(picture, size, window).astype(int) - wanted).max() <= 1


def test_a_composite_shows_every_channel():
    shown = drawing.composite(255 * np.eye(16, dtype=np.uint8)[None])[0]
    assert shown.max(1).tolist() == [255] * 16
    assert shown[:3].tolist() == (255 * np.eye(3)).tolist()
