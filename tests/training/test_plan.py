import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import yaml
from scenes import dotted, opened

from segtrain.config.options import AUTO, configure
from segtrain.data.loading import StepBatches
from segtrain.data.profile import Profile
from segtrain.data.samples import SampleStream, repeat_factors
from segtrain.model.spec import STOCK, ModelSpec
from segtrain.model.weights import coco_heads
from segtrain.pictures.preprocess import Preprocess
from segtrain.structures import Resize
from segtrain.training.cost import Hardware
from segtrain.training.optimiser import rate_factor
from segtrain.training.plan import plan
from segtrain.training.preflight import largest_shape, padded_shapes

CPU, GPU = Hardware(False, 1, 300, 300), Hardware(True, 1, 50_000, 50_000)


def profile(image=(512, 512), side=20, objects=30, images=100, tall=1.0, seed=0):
    random = np.random.default_rng(seed)
    sides = side * random.lognormal(0, 0.3, (images * objects, 1)) * [tall**0.5, tall**-0.5]
    sizes = np.minimum(np.ceil(sides), image).astype(int)
    labels, owners = np.ones(len(sizes), int), np.arange(len(sizes)) % images
    return Profile(["a"], np.tile(image, (images, 1)), sizes, labels, owners, sizes.min(1) / 2)


def with_class(data, name, size, thickness):
    """With one object of a new class in each image."""
    count = len(data.image_sizes)
    return Profile(
        [*data.class_names, name],
        data.image_sizes,
        np.vstack((data.object_sizes, np.tile(size, (count, 1)))),
        np.append(data.labels, [len(data.class_names) + 1] * count),
        np.append(data.owners, np.arange(count)),
        np.append(data.thickness, [thickness] * count),
    )


def planned(data, hardware=CPU, **settings):
    return plan(configure(dotted(settings)), data, data, hardware, trained_heads=None).config.as_settings()


def test_small_objects_get_crops_and_small_anchors_and_large_ones_whole_images():
    small, large = (
        planned(profile((3000, 4000), side, objects), train__max_minutes=5) for side, objects in ((14, 300), (1500, 3))
    )
    assert small["augment.crop"] and small["data.scale"] >= 1
    assert small["model.anchor_sizes"][0] <= 16
    assert small["model.max_detections"] >= 300
    assert (large["augment.crop"], large["data.scale"], large["model.max_detections"]) == (None, None, 100)
    assert 192 <= large["data.image_size"] <= 512


def test_a_long_thin_class_is_cut_by_crops_and_not_erased():
    data = with_class(profile((3000, 4000), 40, 5), "crack", (900, 3000), 4)
    made = plan(configure({"train.max_minutes": 5}), data, data, CPU, trained_heads=None)
    config = made.config
    assert 4 * config.resize.factor((3000, 4000)) >= 3
    assert (config.cut_labels, config.validation.tile_size, made.warnings) == ((2,), config.augment.crop, [])
    assert config.augment.crop <= 256 and config.model.anchor_sizes[-1] <= 512
    assert plan(configure(config.as_settings()), data, data, CPU, trained_heads=None).config == config


def test_a_class_that_a_short_run_cannot_afford_is_named_with_what_it_takes():
    data = with_class(profile((3000, 4000), 2000, 2), "rivet", (30, 30), 12)
    (warning,) = plan(configure({"train.max_minutes": 5}), data, data, CPU, trained_heads=None).warnings
    side, minutes = re.search(r"of rivet .*data\.image_size=(\d+), and train\.max_minutes=(\d+)", warning).groups()
    assert int(minutes) > 5
    assert not plan(configure({"data.image_size": int(side)}), data, data, CPU, trained_heads=None).warnings


def test_anchors_follow_the_objects_shape():
    assert min(planned(profile(tall=5))["model.anchor_ratios"]) > 2
    assert min(planned(profile(tall=5), augment__rotate90=0.5)["model.anchor_ratios"]) < 0.5


def test_longer_runs_get_more_of_everything():
    short, long = (planned(profile(side=200, objects=4), train__max_minutes=minutes) for minutes in (4, 600))
    for key in (
        "data.image_size",
        "model.mask_rois",
        "augment.scale_jitter",
        "augment.colour",
        "train.average",
        "train.validations",
    ):
        assert long[key] > short[key], key


def test_the_classic_job_and_the_stock_recipe():
    classic = planned(profile(), data__image_size=1024, train__batch_size=8)
    assert [classic[key] for key in ("data.image_size", "data.scale", "augment.crop", "train.batch_size")] == [
        1024,
        None,
        None,
        8,
    ]
    stock = planned(profile(), recipe="torchvision")
    keys = (
        "data.short_side",
        "data.image_size",
        "model.box_rois",
        "model.proposals",
        "model.test_proposals",
        "train.optimizer",
        "train.lr",
    )
    assert [stock[key] for key in keys] == [800, 1333, 512, 2000, 1000, "sgd", 0.005]


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_is_valid_explained_and_its_own_fixed_point(seed):
    random = np.random.default_rng(seed)
    image, side, objects, images = np.exp(random.uniform([2.5, 0, 0, 0], [9, 7, 6, 6])).astype(int).tolist()
    data, hardware = profile((image, 2 * image), side, objects, images, seed=seed), [CPU, GPU][seed % 2]
    length = [{}, {"train.epochs": 3}, {"train.max_steps": 1}, {"train.max_minutes": 90}][seed // 2 % 4]
    start = [None, COCO, ModelSpec(["a"], preprocess=Preprocess(Resize(scale=1.5)))][seed % 3]
    made = plan(configure(length | {"train.lr": 0.123}), data, data, hardware, start)
    settings = made.config.as_settings()
    assert settings["train.lr"] == 0.123
    assert all(made.reasons.values())
    assert [key for key, value in settings.items() if value == AUTO] == ["model.weights"]  # not the plan's to settle
    assert "numpy" not in yaml.dump(asdict(made.config))  # A checkpoint cannot hold its numbers.
    saved = yaml.safe_load(yaml.safe_dump(settings))
    assert plan(configure(saved), data, data, hardware, start).config == made.config


T4, H100 = Hardware(True, 1, 8_000, 8_000), Hardware(True, 1, 52_800, 52_800)
EIGHT_H100 = Hardware(True, 8, 8 * 52_800, 8 * 52_800)
COCO = coco_heads(STOCK.name)


def from_start(start, data, hardware=CPU, **settings):
    return plan(configure(dotted(settings)), data, data, hardware, start).config


@pytest.mark.parametrize("hardware", [T4, H100, EIGHT_H100], ids=["T4", "H100", "8 x H100"])
def test_a_gpu_gets_what_an_experienced_person_would_choose(hardware):
    """Detectron2's own recipes, and the usual advice for fine-tuning, stand for that person."""
    photos, cells, many = (
        from_start(COCO, data, hardware)
        for data in (profile((480, 640), 90, 7, 200), profile((520, 696), 18, 60), profile((480, 640), 160, 2, 118_000))
    )
    for config in (photos, cells, many):
        model = config.model
        assert (model.proposals, model.box_rois, model.positive_fraction, model.mask_rois) == (2000, 512, 0.25, 128)
        assert (model.mask_pool, model.anchor_sizes, model.anchor_ratios) == (14, [32, 64, 128, 256, 512], [0.5, 1, 2])
        assert config.optimiser.optimizer == "adamw" and 3e-5 <= config.optimiser.lr <= 3e-4
    assert photos.resize == many.resize == Resize(long_side=1333, short_side=800)
    assert 2 <= cells.resize.scale <= 3 and 512 <= cells.augment.crop <= 1024
    for config in (photos, cells):
        assert config.loop.validations >= 10
        assert 8 <= config.loop.batch_size <= 16 and 2000 <= config.length.max_steps <= 10_000
    assert many.loop.batch_size == 8 * hardware.ranks
    assert 12 <= many.length.max_steps * many.loop.batch_size / 118_000 <= 37  # from the 1x schedule to the 3x


def test_on_a_gpu_only_a_short_time_lowers_the_effort():
    data = profile((480, 640), 90, 7, 200)
    best = from_start(None, data, T4).model
    assert (
        from_start(None, data, T4, train__epochs=2).model
        == from_start(None, data, H100, train__max_minutes=20).model
        == best
    )
    assert from_start(None, data, T4, train__max_minutes=5).model.mask_rois < best.mask_rois


def test_a_start_that_knows_the_objects_keeps_its_scale_and_anchors_however_short_the_run():
    old = profile(side=25)
    first = from_start(None, old, train__max_minutes=200)
    start = ModelSpec(["A"], anchor_sizes=tuple(first.model.anchor_sizes), preprocess=Preprocess(first.resize))
    alike, large = (with_class(old, "b", (side, side), 9) for side in (20, 120))
    assert from_start(None, alike, train__max_minutes=1).resize != first.resize
    for data in (alike, large):
        config = from_start(start, data, train__max_minutes=1)
        assert (config.resize, config.model.anchor_sizes) == (first.resize, first.model.anchor_sizes)
    assert from_start(replace(start, preprocess=Preprocess(Resize(scale=1.0))), old, H100).resize == Resize(scale=1.0)
    assert from_start(replace(start, class_names=["z"]), alike, train__max_minutes=1).resize != first.resize


def test_objects_that_fall_outside_a_start_get_a_scale_or_anchors_of_their_own():
    start = ModelSpec(["a"], preprocess=Preprocess(Resize(long_side=512)))
    tiny = from_start(start, profile((3000, 4000), 14, 300), train__max_minutes=5)
    assert tiny.resize.scale >= 1 and tiny.augment.crop
    small = from_start(start, with_class(profile(side=200, objects=1), "b", (9, 9), 4), data__image_size=512)
    assert small.model.anchor_sizes == [8, 32, 128, 256, 512]
    assert min(from_start(COCO, profile(tall=5)).model.anchor_ratios) > 2


def test_a_start_at_a_fine_scale_is_never_trained_on_huge_whole_pictures():
    start = ModelSpec(["a"], preprocess=Preprocess(Resize(scale=1.0)))
    config = from_start(start, with_class(profile((3000, 4000), 600, 2), "crack", (900, 3000), 4), train__max_minutes=2)
    assert config.augment.crop or max(config.resize.size((3000, 4000))) <= 1333


@pytest.mark.parametrize("augment", [{}, {"augment.rotate90": 0.5}, {"augment.crop": 128}], ids=str)
def test_the_count_of_padded_shapes_is_about_that_of_real_batches(labelled, augment):
    images = opened(labelled).all
    data, settings = Profile.of(images), {"data.image_size": 256, "augment.scale_jitter": 0.7} | augment
    config = plan(configure(settings), data, data, CPU, None).config
    batches = StepBatches(SampleStream(images, config.resize, config.augment, 0), batch_size=2)
    real = {tuple(batches[step][0][0].images.shape[1:3]) for step in range(250)}
    assert 0.9 * len(real) <= len(padded_shapes(data, config, 2, 32)) <= 1.6 * len(real)
    assert largest_shape(data, config, 32) == tuple(np.max(list(real), 0))


def test_rare_classes_are_repeated():
    data = Profile(
        ["common", "rare"],
        np.ones((100, 2), int),
        np.ones((101, 2), int),
        np.array([1] * 100 + [2]),
        np.arange(101) % 100,
        np.ones(101),
    )
    assert repeat_factors(data, 0.09).tolist() == pytest.approx([3] + [1] * 99)


def test_the_rate_warms_up_holds_and_decays():
    assert [rate_factor(step, step / 100, 9) for step in (0, 9, 50, 75, 100)] == pytest.approx([0.1, 1, 1, 0.5, 0])
