"""The store of decoded pictures, windows of large objects, and epochs that cover the area."""

import os
import resource
from dataclasses import replace

import numpy as np
import pytest
from scenes import opened, save, scenes, write
from scipy import ndimage

from segtrain import SegtrainError
from segtrain.config.run_config import AugmentConfig
from segtrain.data import samples
from segtrain.data.samples import SampleStream
from segtrain.data.store import PictureStore
from segtrain.pictures import decoding
from segtrain.structures import Resize

CROPS = AugmentConfig(hflip=0.5, vflip=0, rotate90=0, crop=32, scale_jitter=0.2, colour=0)
SHAPE = 100, 100, 3


def filled(value):
    return lambda: np.full(SHAPE, value, np.uint8)


def held(store):
    return sorted(path for path in store.folder.iterdir() if not path.name.startswith(".lock"))


@pytest.mark.parametrize("scale", [1.0, 0.2])
def test_stored_pictures_give_the_same_samples_and_are_decoded_once(tmp_path, monkeypatch, scale):
    monkeypatch.setattr(samples, "LARGE_PIXELS", 0)
    images, store = opened(write(tmp_path / "data", scenes())).all, PictureStore(tmp_path / "store", 10**9)
    plain, first, second = (SampleStream(images, Resize(scale), CROPS, 0, store=own) for own in (None, store, store))
    wanted = [plain[n] for n in range(20)]
    first.fill_store(range(20))
    monkeypatch.setattr(decoding, "decode", None)
    for n, sample in enumerate(wanted):
        assert np.array_equal(second[n].image, sample.image)
        for mask in sample.truth.masks:
            shown = mask.resized(sample.grid, sample.image.shape[:2])
            assert min(shown.pixels.shape) < 3 or sample.image[shown.slices].mean() > 100


def test_a_picture_that_changed_after_the_scan_is_never_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "LARGE_PIXELS", 0)
    (scene,) = scenes(count=1)
    images, store = opened(write(tmp_path / "data", [scene])).all, PictureStore(tmp_path / "store", 10**9)
    save(tmp_path / "data/images/shot1.png", 255 - scene.image)
    with pytest.raises(SegtrainError, match=r"shot1\.png: has changed"):
        SampleStream(images, Resize(), CROPS, 0, store=store)[0]
    assert not held(store)


def test_the_store_stays_within_its_bound_and_drops_only_idle_pictures(tmp_path):
    store = PictureStore(tmp_path, 2 * np.prod(SHAPE))
    assert [store.get(str(n), SHAPE, filled(n))[0, 0, 0] for n in range(3)] == [0, 1, 2]
    kept = held(store)
    assert len(kept) == 2
    os.utime(kept[0], (0, 0))
    store.get("2", SHAPE, filled(2))
    assert len(held(store)) == 2 and kept[1] in held(store)
    assert store.get("2", SHAPE, None)[0, 0, 0] == 2


def test_a_full_disk_a_cut_file_and_a_killed_writer_do_no_harm(tmp_path):
    store, limits = PictureStore(tmp_path, 10**9), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert (store.get("a", SHAPE, filled(7)) == 7).all()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not held(store)
    store.get("a", SHAPE, filled(7))
    os.truncate(held(store)[0], 500)
    (tmp_path / ".b.raw.99.partial").write_bytes(b"left by a kill")
    assert (store.get("a", SHAPE, filled(7)) == 7).all()
    assert [path.stat().st_size for path in held(store)] == [np.prod(SHAPE)]


@pytest.mark.parametrize("seed", range(10))
def test_a_window_of_a_large_object_is_that_of_its_whole_mask(tmp_path, seed):
    random = np.random.default_rng(seed)
    pixels = ndimage.gaussian_filter(random.normal(size=(300, 400)), 6) > 0.01
    save(tmp_path / "images/a.png", pixels)
    save(tmp_path / "masks/a.png", pixels)
    images = opened(tmp_path, masks="instances", background=0).all
    (x0, y0), (width, height) = random.integers(0, 150, 2).tolist(), random.integers(90, 150, 2).tolist()
    window, grid = (x0, y0, x0 + width, y0 + height), tuple(random.integers(20, 90, 2).tolist())
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(grid, (height, width)))
    assert np.array_equal(images.truth(0, window, grid).full_masks(grid)[0], pixels[y0 + rows][:, x0 + columns])


def test_crops_of_a_long_object_hold_it_in_pieces(tmp_path):
    pixels = np.zeros((400, 400), np.uint8)
    pixels[20:380, 20:23] = pixels[20:380, 30:33] = pixels[20:23, 20:380] = 255  # Its box is nearly all empty.
    write(tmp_path, [replace(scenes()[0], image=pixels)], values=lambda _scene: pixels)
    stream = SampleStream(opened(tmp_path).all, Resize(), replace(CROPS, scale_jitter=0), 0, cut_labels=[1])
    counts = [len(stream[n].truth) for n in range(40)]
    assert np.count_nonzero(counts) > 20 and max(counts) == 2


def test_an_epoch_gives_each_picture_crops_by_its_area(tmp_path):
    for name, side in (("small", 64), ("large", 320)):
        save(tmp_path / f"images/{name}.png", np.full((side, side), side % 256, np.uint8))
        save(tmp_path / f"masks/{name}.png", np.pad(np.ones((8, 8), bool), (8, side - 16)))
    stream = SampleStream(opened(tmp_path).all, Resize(), CROPS, 0)
    names = [stream[n].name for n in range(len(stream.epoch))]
    assert (names.count("images/small.png"), names.count("images/large.png")) == (4, 100)
