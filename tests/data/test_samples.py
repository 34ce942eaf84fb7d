"""Splits, augmentation, collating and loading."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import save, scenes, write
from torch.utils.data import DataLoader

import segtrain
from segtrain.config.run_config import AugmentConfig
from segtrain.data.loading import StepBatches, loading
from segtrain.data.profile import Profile
from segtrain.data.samples import SampleStream, density_factors
from segtrain.structures import Mask, Resize

STILL = AugmentConfig(hflip=0, vflip=0, rotate90=0, crop=None, scale_jitter=0, colour=0)
WILD = AugmentConfig(hflip=0.5, vflip=0.5, rotate90=0.5, crop=48, scale_jitter=0.7, colour=0)


@pytest.mark.parametrize("resize", [Resize(scale=1.0), Resize(long_side=200), Resize(scale=0.5)])
@pytest.mark.parametrize("crop", [None, 48])
def test_any_augmentation_keeps_boxes_tight_and_masks_on_their_objects(labelled, resize, crop):
    stream = SampleStream(segtrain.load_dataset(labelled).images, resize, replace(WILD, crop=crop), seed=0)
    checked = 0
    for sample in map(stream.__getitem__, range(40)):
        size = sample.image.shape[:2]
        assert abs(size[0] / size[1] * sample.grid[1] / sample.grid[0] - 1) < 0.08
        assert (sample.boxes()[:, 2:] > sample.boxes()[:, :2]).all()
        for box, label, mask, full in zip(
            sample.truth.boxes, sample.truth.labels, sample.truth.masks, sample.truth.full_masks(sample.grid)
        ):
            assert tuple(box) == Mask.tight(full).box
            shown = mask.resized(sample.grid, size)
            if min(shown.pixels.shape) > 3:
                assert sample.image[shown.slices].mean((0, 1)).argmax() == label % 3
                checked += 1
    assert checked > 20


@pytest.mark.parametrize(
    ("change", "views"),
    [
        ({}, [lambda a: a]),
        ({"hflip": 1}, [np.fliplr]),
        ({"vflip": 1}, [np.flipud]),
        ({"rotate90": 1}, [np.rot90, lambda a: np.rot90(a, 3)]),
    ],
)
def test_each_turn_has_its_own_probability(tmp_path, change, views):
    (scene,) = scenes(count=1)
    stream = SampleStream(segtrain.load_dataset(write(tmp_path, [scene])).images, Resize(), replace(STILL, **change), 0)
    for sample in map(stream.__getitem__, range(6)):
        (view,) = (view for view in views if np.array_equal(view(scene.image), sample.image))
        assert np.array_equal(sample.truth.full_masks(sample.grid).sum(0) * 255, view(scene.binary))


def test_batches_do_not_depend_on_workers_shared_memory_or_the_first_step(labelled, monkeypatch):
    steps = StepBatches(SampleStream(segtrain.load_dataset(labelled).images, Resize(), WILD, 0), batch_size=2)
    wanted = [steps[n][0][0] for n in range(3, 9)]
    for free in (0, 2**30):
        monkeypatch.setattr("shutil.disk_usage", lambda _path, free=free: type("Usage", (), {"free": free}))
        with loading(steps, 3, 2, torch.device("cpu")) as loaded:
            for ((batch, _),), other in zip(itertools.islice(loaded, 6), wanted):
                assert isinstance(batch.images, torch.Tensor) == bool(free)
                assert torch.equal(batch.to("cpu").images, other.images)
                assert torch.equal(batch.to("cpu").mask_pixels, other.mask_pixels)


def test_ranks_and_passes_share_out_one_batch(labelled):
    stream = SampleStream(segtrain.load_dataset(labelled).images, Resize(), STILL, 0)
    (whole, _), *_ = StepBatches(stream, 5)[1]
    for ranks in (2, 7):
        parts = [part for rank in range(ranks) for part in StepBatches(stream, 5, rank, ranks, passes=2)[1]]
        assert sorted(name for batch, share in parts if share for name in batch.names) == sorted(whole.names)
        assert sum(share for _, share in parts) == pytest.approx(1)


# The four errors that a hand-written loop runs into.


def first_batch(root):
    return next(iter(DataLoader(segtrain.load_dataset(root), batch_size=6, collate_fn=segtrain.collate)))


def test_tuple_has_no_attribute_to(labelled):
    images, targets = segtrain.to_device(*map(tuple, first_batch(labelled)), "meta")
    assert {
        value.device.type
        for value in [*images, *(t[key] for t in targets for key in ("boxes", "labels", "masks", "area"))]
    } == {"meta"}
    assert [target["image_id"] for target in targets] == [1, 2, 3, 4, 5, 6]


def test_images_of_different_sizes_in_one_batch(labelled):
    images, _ = first_batch(labelled)
    assert [image.shape[1:] for image in images] == [scene.ids.shape for scene in scenes()]


def test_targets_of_different_lengths_and_of_none(tmp_path):
    write(tmp_path, scenes())
    save(tmp_path / "masks/shot1.png", 0 * scenes()[0].ids)
    _, targets = first_batch(tmp_path)
    assert [tuple(target["boxes"].shape) for target in targets] == [(n, 4) for n in (0, 5, 6, 7, 4, 5)]
    assert (targets[0]["masks"].shape, targets[0]["masks"].dtype) == ((0, 72, 96), torch.uint8)


def test_numpy_subclasses_and_negative_strides_reach_collate():
    odd = np.arange(12, dtype=np.uint8).reshape(1, 3, 4).view(type("Array", (np.ndarray,), {}))[:, :, ::-1]
    (image,), (target,) = segtrain.collate([(odd, {"masks": odd})])
    assert image.tolist() == target["masks"].tolist() == odd.tolist()


def test_crops_follow_objects_more_than_area_and_no_picture_is_left_out():
    owners = np.repeat([0, 1], [90, 10])
    data = Profile(["a"], np.full((3, 2), 500), np.ones((100, 2), int), np.ones(100, int), owners, np.ones(100))
    shares = density_factors(data, np.full(3, 4.0)) / 3
    assert shares.tolist() == pytest.approx([0.7 * 0.9 + 0.1, 0.7 * 0.1 + 0.1, 0.1])
