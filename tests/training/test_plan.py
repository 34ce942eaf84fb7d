import re
from dataclasses import asdict

import numpy as np
import pytest
import yaml
from scenes import dotted

from segtrain.config.options import AUTO, configure
from segtrain.data.profile import Profile
from segtrain.data.samples import repeat_factors
from segtrain.training.cost import Hardware
from segtrain.training.optimiser import rate_factor
from segtrain.training.plan import plan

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
    made = plan(configure(length | {"train.lr": 0.123}), data, data, hardware, trained_heads=None)
    settings = made.config.as_settings()
    assert settings["train.lr"] == 0.123
    assert all(made.reasons.values())
    assert [key for key, value in settings.items() if value == AUTO] == ["model.weights"]  # not the plan's to settle
    assert "numpy" not in yaml.dump(asdict(made.config))  # A checkpoint cannot hold its numbers.
    saved = yaml.safe_load(yaml.safe_dump(settings))
    assert plan(configure(saved), data, data, hardware, trained_heads=None).config == made.config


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
