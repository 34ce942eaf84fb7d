"""More folders to train on."""

import json
from dataclasses import replace

import numpy as np
import pytest
import roifile
from scenes import NAMES, opened, save, scenes, write, write_classes

from segtrain import SegtrainError
from segtrain.prediction.outlines import as_geojson, as_roi_set
from segtrain.structures import Instances, Mask


def write_geojson(root, made, names):
    for scene in made:
        masks = [Mask(x0, y0, np.ones((y1 - y0, x1 - x0), np.uint8)) for x0, y0, x1, y1 in scene.boxes]
        save(root / f"{scene.name}.png", scene.image)
        (root / f"{scene.name}.geojson").write_bytes(as_geojson(Instances.from_masks(masks, scene.labels), names))
    return str(root)


def objects(images, name):
    (i,) = (i for i in range(len(images)) if images.name(i) == name)
    truth = images.truth(i)
    return sorted((images.class_names[label - 1], *mask.box) for label, mask in zip(truth.labels, truth.masks))


@pytest.mark.parametrize("only_classes", [None, ["bolt", "washer"]])
def test_another_layout_only_trains_and_its_classes_join_by_name(tmp_path, only_classes):
    root, more = write_classes(tmp_path / "first", scenes(count=10)), scenes(seed=5)
    extra = write_geojson(tmp_path / "more", more, ["WASHER", "rivet", "bolt"])
    alone, both = (opened(root, only_classes=only_classes, extra_roots=roots) for roots in ([], [extra]))
    assert both.names()["val"] == alone.names()["val"]
    assert len(both.splits["train"]) == len(alone.splits["train"]) + 6
    assert both.all.class_names == (only_classes or [*NAMES, "rivet"])
    for scene in more:
        wanted = [(["washer", "rivet", "bolt"][label - 1], *box) for label, box in zip(scene.labels, scene.boxes)]
        kept = sorted(one for one in wanted if one[0] in both.all.class_names)
        assert objects(both.splits["train"], f"more/{scene.name}.png") == kept
    assert objects(both.all, "images/shot2.png") == objects(alone.all, "images/shot2.png")


def test_corrected_labels_replace_a_training_pictures_and_never_leak_a_validation_picture(tmp_path):
    made = scenes(count=10)
    root = write_classes(tmp_path / "first", made)
    alone, both = opened(root), opened(root, extra_roots=[write_geojson(tmp_path / "fixed", made, NAMES[::-1])])
    assert both.names()["val"] == alone.names()["val"]
    assert sorted(both.names()["train"]) == sorted(name.replace("images/", "fixed/") for name in alone.names()["train"])
    assert "are not trained on" in " ".join(both.warnings())


def test_a_near_copy_or_a_group_mate_of_a_validation_picture_never_trains(tmp_path):
    made = scenes(count=10)
    root = write_classes(tmp_path / "first", made)
    noise = np.random.default_rng(0).integers(0, 4, (len(made), 1, 1, 3), np.uint8)
    saved_again = [
        replace(one, image=one.image - np.minimum(one.image, own * (one.image % 2))) for one, own in zip(made, noise)
    ]
    for folder, more, group in (("copies", saved_again, None), ("round2", scenes(seed=5, count=10), r"\d+")):
        names = opened(root, group=group, extra_roots=[write_geojson(tmp_path / folder, more, NAMES)]).names()
        assert names["val"] == opened(root, group=group).names()["val"]
        left_out = {f"{folder}/{one.name}.png" for one in more} - set(names["train"])
        assert left_out == {name.replace("images/", f"{folder}/") for name in names["val"]}


def test_two_turns_folders_have_names_of_their_own(tmp_path):
    roots = [write_geojson(tmp_path / f"{seed}/dataset", scenes(seed=seed), NAMES) for seed in (5, 6)]
    names = opened(write_classes(tmp_path / "first", scenes()), extra_roots=roots).names()["train"]
    assert {"5/dataset/shot1.png", "6/dataset/shot1.png"} <= set(names)


@pytest.mark.parametrize("names", [["CD8+", "CD8-"], ["type-2", "type"], ["1", "2"]])
def test_imagej_keeps_any_class_name_and_follows_a_renamed_roi(tmp_path, names):
    found = Instances.from_masks([Mask(10 * n, 0, np.tril(np.ones((8, 8), np.uint8))) for n in range(3)], [1, 2, 1])
    (tmp_path / "a_RoiSet.zip").write_bytes(as_roi_set(found, names))
    rois = roifile.roiread(tmp_path / "a_RoiSet.zip")
    rois[2].name = f"{names[1]}-3"
    roifile.roiwrite(tmp_path / "a_RoiSet.zip", rois, mode="w")
    save(tmp_path / "a.png", np.zeros((40, 40, 3), np.uint8))
    by_place = sorted(objects(opened(tmp_path).all, "a.png"), key=lambda one: one[1])
    assert [one[0] for one in by_place] == [names[0], names[1], names[1]]


def test_object_255_of_many_needs_painting_only_once(tmp_path):
    ids = np.arange(300, dtype=np.uint16).reshape(15, 20).repeat(4, 0).repeat(4, 1)
    save(tmp_path / "images/0.png", np.zeros((60, 80, 3), np.uint8))
    save(tmp_path / "SegmentationObject/0.png", ids)
    save(tmp_path / "SegmentationClass/0.png", ((ids > 0) & (ids < 200)).astype(np.uint16))
    (tmp_path / "classes.json").write_text(json.dumps({0: "background", 1: "cell"}))
    assert opened(tmp_path).all.truth(0).labels.tolist() == [1] * 299


def test_folders_that_cannot_be_joined_are_named(tmp_path):
    root, nameless = write_classes(tmp_path / "first", scenes()), write(tmp_path / "nameless", scenes(seed=5))
    for extra, cause in (
        (nameless, "cannot be joined by name"),
        (root / "images", "overlaps"),
        (tmp_path / "x", "not a folder"),
    ):
        with pytest.raises(SegtrainError, match=cause):
            opened(root, extra_roots=[extra])
    assert opened(root, extra_roots=[nameless], single_class=True).all.class_names == ["object"]


@pytest.mark.parametrize("names", [["cell"], ["cell", "debris"]])
def test_with_one_class_an_object_is_painted_once(tmp_path, names):
    ids = np.zeros((40, 40), np.uint16)
    ids[2:12, 2:12], ids[20:30, 20:30] = 1, 2
    for number in range(2):
        save(tmp_path / f"images/{number}.png", np.full((40, 40, 3), number, np.uint8))
        save(tmp_path / f"SegmentationObject/{number}.png", ids)
        save(tmp_path / f"SegmentationClass/{number}.png", (ids == 1).astype(np.uint16))
    (tmp_path / "classes.json").write_text(json.dumps(dict(enumerate(["background", *names]))))
    if len(names) > 1:
        with pytest.raises(SegtrainError, match="Paint it in both"):
            opened(tmp_path)
    else:
        assert objects(opened(tmp_path).all, "images/0.png") == [("cell", 2, 2, 12, 12), ("cell", 20, 20, 30, 30)]
