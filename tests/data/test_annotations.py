"""Write objects in each annotation format, and read them back."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scenes import NAMES, SHARED, assert_reads, dump, needs_shared, only, opened, save, scenes, shell, write

from segtrain import SegtrainError, load_dataset

IDS = [0, 7, 90]


def coco(made, folder, form="polygons", prefix=""):
    content = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "bolt"}]}
    content["categories"] += [{"id": number, "name": name} for number, name in zip(IDS, NAMES)]
    for image_id, scene in enumerate(made):
        save(folder / f"{scene.name}.png", scene.image)
        size = list(scene.ids.shape)
        content["images"].append(
            {"id": image_id, "file_name": f"{prefix}{scene.name}.png", "height": size[0], "width": size[1]}
        )
        for i, label in enumerate(scene.labels):
            pixels = np.asfortranarray(scene.ids == i + 1, np.uint8)
            runs = np.diff([0, *np.flatnonzero(np.diff(pixels.ravel("F"))) + 1, pixels.size]).tolist()
            packed = coco_mask.encode(pixels)["counts"].decode()
            outline = {
                "polygons": [scene.polygon(i)],
                "runs": {"size": size, "counts": runs},
                "packed": {"size": size, "counts": packed},
                "boxes": [],
            }
            content["annotations"].append(
                {
                    "id": len(content["annotations"]),
                    "image_id": image_id,
                    "category_id": IDS[label - 1],
                    "segmentation": outline[form],
                }
            )
    return content


@pytest.mark.parametrize("form", ["polygons", "runs", "packed"])
@pytest.mark.parametrize(
    ("file", "folder", "prefix"),
    [
        ("annotations/instances_{}2017.json", "{}2017", ""),
        ("{}/_annotations.coco.json", "{}", ""),
        ("{}.json", "images/{}", "C:\\Users\\me\\"),
    ],
)
def test_coco(tmp_path, form, file, folder, prefix):
    made = scenes()
    for split, part in (("train", made[:3]), ("val", made[3:])):
        for scene, name in zip(part, "abc"):
            scene.name = name
        dump(tmp_path / file.format(split), coco(part, tmp_path / folder.format(split), form, prefix))
    assert_reads(load_dataset(tmp_path, "train"), made[:3], NAMES)
    assert_reads(val := load_dataset(tmp_path, "val"), made[3:], NAMES)
    assert (val.images.category_ids, val.images.ids) == (IDS, [0, 1, 2])

    (tmp_path / folder.format("val") / "a.png").unlink()  # Its namesake in train must not stand in.
    with pytest.raises(SegtrainError, match=r"a\.png, which is missing"):
        load_dataset(tmp_path)


def test_coco_files_kept_elsewhere(tmp_path):
    made = scenes()
    for name, part in (("a", made[:4]), ("b", made[4:])):
        dump(tmp_path / f"{name}.json", coco(part, tmp_path / "pictures"))
    options = {"annotations": tmp_path / "a.json", "val_annotations": tmp_path / "b.json"}
    assert_reads(load_dataset(tmp_path / "pictures", "train", **options), made[:4], NAMES)
    assert_reads(load_dataset(tmp_path / "pictures", "val", **options), made[4:], NAMES)


def test_coco_never_labels_a_namesake(tmp_path):
    content = coco(made := scenes(), tmp_path / "images")
    dump(tmp_path / "annotations/instances.json", content)
    for scene in made:
        for folder in ("annotations", "depth"):
            save(tmp_path / folder / f"{scene.name}.png", scene.ids)
    assert_reads(load_dataset(tmp_path), made, NAMES)
    (tmp_path / "images/shot1.png").unlink()
    with pytest.raises(SegtrainError, match=r"shot1\.png, which is missing"):
        load_dataset(tmp_path)


def test_a_set_of_nothing_but_crowds_is_asked_about(tmp_path):
    content = coco(scenes(), tmp_path, "runs")
    dump(tmp_path / "labels.json", content | {"annotations": [a | {"iscrowd": 1} for a in content["annotations"]]})
    with pytest.raises(SegtrainError, match=r"data\.crowds=objects"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, crowds="objects"), scenes(), NAMES)


def test_crowds_are_kept_but_are_not_objects(tmp_path):
    content = coco(made := scenes(), tmp_path, "runs")
    content["annotations"][0]["iscrowd"] = 1
    dump(tmp_path / "labels.json", content)
    made[0].boxes.pop(0), made[0].labels.pop(0)
    assert_reads(dataset := load_dataset(tmp_path), made, NAMES)
    assert dataset.images.truth(0).crowd.tolist() == [True, False, False, False]


def yolo(root, boxes_only=False):
    for n, scene in enumerate(scenes()):
        part = "first" if n < 4 else "second"
        save(root / f"images/{part}/{scene.name}.png", scene.image)
        rows = [
            np.divide(scene.polygon(i), scene.ids.shape[::-1] * 4)[: 4 if boxes_only else 8]
            for i in range(len(scene.boxes))
        ]
        (root / "labels" / part).mkdir(parents=True, exist_ok=True)
        lines = [f"{label - 1} " + " ".join(f"{value:.6f}" for value in row) for label, row in zip(scene.labels, rows)]
        (root / f"labels/{part}/{scene.name}.txt").write_bytes("\r\n".join(lines).encode())
    settings = f"path: /elsewhere\ntrain: ../set/images/first\nval: images/second/\nnames: [{', '.join(NAMES)}]"
    (root / "data.yaml").write_text(settings, encoding="utf-8")


def test_yolo(tmp_path):
    yolo(tmp_path)
    made = scenes()
    (tmp_path / "labels/first/shot1.txt").unlink()
    made[0].boxes = []
    save(tmp_path / "runs/val/val_batch0.jpg", made[0].image)
    assert_reads(load_dataset(tmp_path, "train"), made[:4], NAMES)
    assert_reads(load_dataset(tmp_path, "val"), made[4:], NAMES)
    (tmp_path / "labels/first/shot2.txt").write_text("0 10 10 30 10 30 30")
    with pytest.raises(SegtrainError, match=r"shot2.txt: line 1"):
        load_dataset(tmp_path)


def test_labelme_groups_are_one_object(tmp_path):
    for scene in scenes():
        save(tmp_path / f"{scene.name}.png", scene.image)
        shapes = [
            {"label": NAMES[label - 1], "points": np.reshape(scene.polygon(i), (4, 2)).tolist()}
            for i, label in enumerate(scene.labels)
        ]
        (x0, y0, x1, y1), first = scene.boxes[0], shapes.pop(0)
        for points in ([[x0, y0], [x0 + 5, y1]], [[x0 + 5, y0], [x1, y1]]):
            shapes.append(first | {"points": points, "shape_type": "rectangle", "group_id": 0})
        dump(tmp_path / f"{scene.name}.json", {"shapes": shapes})
    assert_reads(load_dataset(tmp_path), scenes(), NAMES)


def test_boxes_only_is_said(tmp_path):
    yolo(tmp_path / "yolo", boxes_only=True)
    dump(tmp_path / "coco/labels.json", coco(scenes(), tmp_path / "coco", "boxes"))
    for name in ("yolo", "coco"):
        with pytest.raises(SegtrainError, match="boxes only"):
            load_dataset(tmp_path / name)


def test_voc(tmp_path):
    home, made = tmp_path / "VOCdevkit/VOC2012", scenes()
    for scene in made:
        save(home / f"JPEGImages/{scene.name}.jpg", scene.image)
        for kind, values in (("Object", scene.ids), ("Class", scene.classes)):
            values[0] = 255
            save(
                home / f"Segmentation{kind}/{scene.name}.png",
                values,
                np.random.default_rng(0).integers(0, 255, (256, 3)),
            )
    (home / "ImageSets/Segmentation").mkdir(parents=True)
    for name, part in (("train", made[:4]), ("val", made[4:]), ("trainval", made)):
        (home / f"ImageSets/Segmentation/{name}.txt").write_text("\n".join(scene.name for scene in part))
    assert_reads(val := load_dataset(tmp_path, "val"), made[4:], ["aeroplane", "bicycle", "bird"])
    void = val.images.truth(0)[-1]
    assert (void.labels.tolist(), void.crowd.tolist(), void.boxes[0, 3]) == ([0], [True], 1)


def test_cityscapes(tmp_path):
    for scene in scenes():
        ids = np.where(scene.ids, (23 + scene.classes.astype(np.uint16)) * 1000 + scene.ids, 7).astype(np.uint16)
        ids[0] = 26  # a group of cars
        save(tmp_path / f"leftImg8bit/train/ulm/{scene.name}_leftImg8bit.png", scene.image)
        save(tmp_path / f"gtFine/train/ulm/{scene.name}_gtFine_instanceIds.png", ids)
        save(tmp_path / f"gtFine/train/ulm/{scene.name}_gtFine_color.png", scene.image)
    assert_reads(dataset := load_dataset(tmp_path), scenes(), ["person", "rider", "car"])
    assert dataset.images.truth(0).crowd.sum() == 1


@needs_shared
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("root", "file"),
    [("facades", "valid/_annotations.coco.json"), ("coco-sample", "annotations/instances_val2017.json")],
)
def test_real_masks_are_pycocotools_own(root, file):
    oracle, images = COCO(SHARED / "data" / root / file), load_dataset(SHARED / "data" / root, "val").images
    assert len(images) == len(oracle.imgs)
    for i, image_id in enumerate(images.ids):
        wanted = [
            (mask, entry["category_id"])
            for entry in oracle.imgToAnns[image_id]
            if (mask := oracle.annToMask(entry)).any()
        ]
        truth = images.truth(i)
        assert [images.category_ids[label - 1] for label in truth.labels] == [number for _, number in wanted]
        assert all(np.array_equal(ours, mask) for ours, (mask, _) in zip(truth.full_masks(images.size(i)), wanted))


@needs_shared
def test_shared_cases():
    done = shell(SHARED / "cases/check.py")
    assert done.returncode == 0, done.stdout


def test_coco_pictures_beside_their_file_and_in_a_folder(tmp_path):
    for home in (tmp_path / "flat", tmp_path / "nested/valid"):
        dump(home / "_annotations.coco.json", coco(made := scenes(), home))
        (home / "images").mkdir()
        (home / "shot2.png").rename(home / "images/shot2.png")
    for root in ("flat", "nested"):
        assert_reads(load_dataset(tmp_path / root), made, NAMES)


def test_polygons_from_0_to_1_are_shares_of_the_picture(tmp_path):
    content = coco(made := scenes(), tmp_path)
    for entry in content["annotations"]:
        if entry["image_id"] != 2:  # as in a file merged from two exports
            entry["segmentation"] = [
                np.divide(entry["segmentation"][0], made[entry["image_id"]].ids.shape[::-1] * 4).tolist()
            ]
    dump(tmp_path / "labels.json", content)
    assert_reads(load_dataset(tmp_path), made, NAMES)


def test_polygons_at_another_scale_are_caught_by_their_result(tmp_path):
    content = coco(scenes(), tmp_path)
    for entry in content["annotations"]:
        entry["segmentation"] = [np.divide(entry["segmentation"][0], 12).tolist()]
    dump(tmp_path / "labels.json", content)
    with pytest.raises(SegtrainError, match=r"objects are specks.*labels\.json.*data\.min_area=0"):
        load_dataset(tmp_path)


def test_yolo_names_stay_text_and_can_be_given(tmp_path):
    yolo(tmp_path)
    assert_reads(load_dataset(tmp_path, classes=["x", "y", "z"]), scenes(), "xyz")
    (tmp_path / "data.yaml").write_text("names: [no, 1e3, 010]\ntest:")
    assert_reads(load_dataset(tmp_path), scenes(), ["no", "1e3", "010"])
    (tmp_path / "data.yaml").write_text("names:\n  0: a\n  1:\n  2: c")
    with pytest.raises(SegtrainError, match=r"data\.yaml: class 1 has no name"):
        load_dataset(tmp_path)


def test_yolo_folders_that_the_settings_leave_out_are_not_trained_on(tmp_path):
    yolo(tmp_path)
    for kind, extension in (("images", "png"), ("labels", "txt")):
        for name, folder in (("shot1", "held_out"), ("shot2", "first/deeper")):
            (tmp_path / kind / folder).mkdir()
            (tmp_path / f"{kind}/first/{name}.{extension}").rename(tmp_path / f"{kind}/{folder}/{name}.{extension}")
    assert_reads(load_dataset(tmp_path, "train"), scenes()[1:4], NAMES)
    assert "data.yaml does not name" in "".join(opened(tmp_path).summary())
    assert_reads(load_dataset(tmp_path, "train", unlisted="train"), scenes()[:4], NAMES)


def test_classes_are_chosen_joined_or_refused_where_the_labels_name_them(tmp_path):
    dump(tmp_path / "labels.json", coco(made := scenes(), tmp_path))
    assert_reads(load_dataset(tmp_path, single_class=True), made)
    assert load_dataset(tmp_path, classes=NAMES[::-1]).class_names == NAMES[::-1]
    with pytest.raises(SegtrainError, match=r"data\.classes gives x, y, z, but the labels name their own"):
        load_dataset(tmp_path, classes=["x", "y", "z"])
    with pytest.raises(SegtrainError, match=r"only_classes has nut.*bolt, écrou, washer"):
        load_dataset(tmp_path, only_classes=["nut"])
    assert_reads(chosen := load_dataset(tmp_path, only_classes=["Washer", "bolt"]), only(made, 1, 3), NAMES)
    assert chosen.images.category_ids == [0, 90]


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        (
            "annotations.xml",
            '<annotations>\n<image id="0" name="shot1.png"><polygon/></image></annotations>',
            "CVAT.*COCO",
        ),
        ("project-1.json", '[{"annotations": [{"result": [{"from_name": "label"}]}]}]', "Label Studio.*COCO"),
        ("ann/shot1.png.json", '{"objects": [{"classTitle": "a", "geometryType": "bitmap"}]}', "Supervisely.*COCO"),
        ("outlines.mat", "", "no form that is read"),
    ],
)
def test_forms_that_are_not_read_are_named(tmp_path, file, text, said):
    for scene in scenes():
        save(tmp_path / f"img/{scene.name}.png", scene.image)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    with pytest.raises(SegtrainError, match=f"{file}.*{said}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["panoptic_val.json", "labels.json"])
def test_panoptic_masks_do_not_pass_for_one_class(tmp_path, name):
    write(tmp_path, scenes(), mask="annotations/{}.png", values=lambda scene: scene.ids)
    entries = [{"image_id": 1, "file_name": "shot1.png", "segments_info": []}]
    dump(tmp_path / name, {"images": [], "annotations": entries, "categories": []})
    with pytest.raises(SegtrainError, match=f"{name}: is COCO panoptic.*instances"):
        load_dataset(tmp_path)
