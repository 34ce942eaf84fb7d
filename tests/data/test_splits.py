"""Which pictures validate."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import SHARED, assert_reads, needs_shared, opened, save, scenes, write

from segtrain import SegtrainError, load_dataset
from segtrain.data.dataset import DataSet
from segtrain.data.splits import History


def sides(data, group=lambda name: name):
    """The groups on each side."""
    return [{group(name.rpartition("/")[2]) for name in data.names()[split]} for split in ("train", "val")]


@pytest.mark.parametrize("seed", range(3))
def test_a_picture_keeps_its_side_as_the_set_grows(tmp_path, seed):
    made = scenes(seed, 70)
    before = sides(opened(write(tmp_path, made[30:], values=lambda scene: scene.classes), split_seed=seed))
    after = sides(opened(write(tmp_path, made[:30], values=lambda scene: scene.classes), split_seed=seed))
    assert before[0] < after[0] and before[1] <= after[1]
    assert 6 <= len(after[1]) <= 24


@pytest.mark.parametrize("seed", range(10))
def test_twins_stay_together_and_rare_classes_are_shared_out(tmp_path, seed):
    made = scenes(count=12)
    for scene in made[2:]:
        scene.labels = [min(label, 2) for label in scene.labels]
    copies = [replace(scene, name=f"copy_{scene.name}") for scene in made[:8]]
    data = opened(write(tmp_path, made + copies, values=lambda scene: scene.classes), split_seed=seed)
    train, val = data.splits["train"], data.splits["val"]
    assert len(train) + len(val) == 20
    assert not set(train.digests) & set(val.digests)
    assert all(3 in part.catalog.objects["label"][part.objects()[0]] for part in (train, val))


def shifted(scene):
    boxes = [(x0 + 1, y0, x1 + 1, y1) for x0, y0, x1, y1 in scene.boxes]
    noise = np.random.default_rng(0).integers(0, 5, scene.image.shape, np.uint8)
    return replace(scene, image=np.roll(scene.image, 1, 1) + noise, boxes=boxes)


COPIES = {
    "with alpha": ("{}", "z_{}", lambda s: replace(s, image=np.dstack((s.image, 0 * s.ids + 255)))),
    "the next frame": ("{}", "z_{}", shifted),
    "Roboflow's": ("{}_jpg.rf.0a1b", "{}_jpg.rf.ff2c", lambda s: replace(s, image=s.image[::-1])),
}


@pytest.mark.parametrize("kind", COPIES)
def test_near_copies_stay_on_one_side_and_are_reported_across_given_ones(tmp_path, kind):
    first, second, change = COPIES[kind]
    made = scenes(count=30)
    originals = [replace(scene, name=first.format(scene.name)) for scene in made]
    copies = [replace(change(scene), name=second.format(scene.name)) for scene in made]
    data = opened(write(tmp_path / "mixed", originals + copies))
    train, val = sides(data, lambda name: name.removeprefix("z_").replace("_", ".").partition(".")[0])
    assert len(set(data.groups.numbers.tolist())) == 30
    assert val and not train & val
    write(tmp_path / "given/train", originals)
    write(tmp_path / "given/val", copies[:4])
    assert "4 val images are near-copies of training images" in "".join(opened(tmp_path / "given").warnings())


def test_groups_by_a_pattern(tmp_path):
    made = [replace(scene, name=f"patient{n % 8}_{n}") for n, scene in enumerate(scenes(count=32))]
    train, val = sides(opened(write(tmp_path, made), group=r"patient\d+"), lambda name: name.partition("_")[0])
    assert val and len(train) + len(val) == 8
    for pattern, message in ((r"slide\d", "matches no picture"), ("(", "not a regular expression")):
        with pytest.raises(SegtrainError, match=message):
            opened(tmp_path, group=pattern)


def test_what_trained_the_first_weights_never_validates(tmp_path):
    data = opened(write(tmp_path / "a", scenes(count=30)))
    val, train = data.splits["val"].digests, data.splits["train"].digests
    again = DataSet.of(data.all.catalog, data.options, History(val, train[:3], "the start"))
    assert set(again.splits["val"].digests) == set(train[:3])
    given = opened(tmp_path / "a", val_root=write(tmp_path / "b", scenes(seed=1)))
    seen = History(given.splits["val"].digests[:2], train[:0], "the start")
    assert "2 val images trained the start" in "".join(DataSet.of(given.all.catalog, given.options, seen).warnings())


def test_a_test_folder_is_never_split_and_given_twins_are_reported(tmp_path):
    made = scenes()
    write(tmp_path / "train", made[:5])
    write(tmp_path / "test", made)
    data = opened(tmp_path)
    folders = {split: {name.split("/")[0] for name in names} for split, names in data.names().items()}
    assert folders == {"train": {"train"}, "val": {"train"}, "test": {"test"}}
    assert f"{len(data.splits['train'])} test images are identical to training images" in "".join(data.warnings())


@pytest.mark.parametrize("wrapper", ["", "training_data"])
def test_the_outermost_folder_that_separates_pictures_gives_the_split(tmp_path, wrapper):
    made = scenes()
    for scene, place in zip(made, ["train/{}/test_track", "train/{}/park", "val/{}/train_station", "val/{}/train"] * 2):
        write(tmp_path / wrapper, [scene], *(place.format(role) + "/{}.png" for role in ("images", "masks")))
    assert_reads(load_dataset(tmp_path, "val"), made[2:4])
    assert len(load_dataset(tmp_path, "train")) == 4


@pytest.mark.parametrize("line", ["{n:03}.jpg", '"{n:03}.png"', "{n}", "data\\img\\{n:03}.JPG,cat", "'{n:03}'"])
def test_lists_that_have_drifted_from_the_files_still_match(tmp_path, line):
    write(tmp_path, made := [replace(scene, name=f"{n:03}") for n, scene in enumerate(scenes())])
    for split, numbers in (("train", (0, 1, 2)), ("val", (3,)), ("test", (4,))):
        (tmp_path / f"{split}.txt").write_text("\n".join(line.format(n=n) for n in numbers))
    for split, part in (("train", made[:3]), ("val", made[3:4]), ("test", made[4:5])):
        assert_reads(load_dataset(tmp_path, split), part)
    assert "pictures in no split list (data.unlisted=train trains on them), 1 in all" in opened(tmp_path).summary()[-1]
    assert_reads(load_dataset(tmp_path, "train", unlisted="train"), made[:3] + made[5:])


def test_a_list_that_matches_nothing_stops_the_run_and_a_log_does_not(tmp_path):
    write(tmp_path, scenes())
    (tmp_path / "training_log.txt").write_text("epoch 1")
    assert len(load_dataset(tmp_path)) == 6
    (tmp_path / "test.txt").write_text("photo_a\nshot2")
    with pytest.raises(SegtrainError, match=r"test\.txt: lists photo_a, which no picture is called"):
        load_dataset(tmp_path)


def test_a_list_takes_pictures_out_of_a_train_folder(tmp_path):
    write(tmp_path / "train", made := scenes())
    (tmp_path / "test.csv").write_text("file,site\nshot2.png,north")
    save(tmp_path / "figure.png", made[0].image)
    assert_reads(load_dataset(tmp_path, "test"), made[1:2])


@needs_shared
def test_different_retinas_are_not_twins():
    assert len(set(opened(SHARED / "data/vessels").groups.numbers.tolist())) == 28


def test_different_objects_on_one_background_are_not_twins(tmp_path):
    ground = np.kron(np.random.default_rng(0).integers(0, 200, (12, 16, 3), np.uint8), np.ones((6, 6, 1), np.uint8))
    made = [replace(scene, image=ground + scene.binary[..., None] // 40) for n in range(12) for scene in scenes(n, 1)]
    made = [replace(scene, name=f"part{n}") for n, scene in enumerate(made)]
    assert len(set(opened(write(tmp_path, made)).groups.numbers.tolist())) == 12


def test_one_large_group_stays_in_training(tmp_path):
    made = [replace(scene, name=f"video{max(n - 9, 0)}_{n}") for n, scene in enumerate(scenes(count=12))]
    for seed in range(8):
        assert len(opened(write(tmp_path, made), group=r"video\d", split_seed=seed).splits["val"]) <= 2


def test_folds_are_refused_and_a_held_out_folder_is_left_out(tmp_path):
    made = scenes()
    write(tmp_path / "folds", made)
    for fold, names in enumerate((["shot1", "shot2"], ["shot2", "shot1"])):
        for split, name in zip(("train", "val"), names):
            (tmp_path / f"folds/{split}_fold{fold}.txt").write_text(name)
    with pytest.raises(SegtrainError, match="several folds"):
        load_dataset(tmp_path / "folds")
    write(tmp_path / "held/train", made[:4])
    write(tmp_path / "held/eval", made[4:])
    assert_reads(load_dataset(tmp_path / "held"), made[:4])
