"""Write objects in each form of mask folder, and read them back."""

import json

import numpy as np
import pytest
from PIL import Image
from scenes import NAMES, assert_reads, save, scenes, write
from scipy import ndimage

import segtrain
from segtrain import SegtrainError, load_dataset

COLOURS = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0], [90, 90, 255]], np.uint8)
MANY_COLOURS = np.vstack([[0, 0, 0], np.random.default_rng(0).integers(1, 255, (255, 3))]).astype(np.uint8)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Images/{}.JPG", "Masks/{}.PNG"),
        ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
        ("img_dir/img_{}.png", "ann_dir/mask_{}.tif"),
        ("images/{}_training.tif", "ground_truth/{}_manual1.gif"),
        ("images/{}.jpg", "labels/{}.jpg.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("{}.png", "masks/{}.png"),
        ("images/{}/frame.png", "masks/{}/frame.png"),
        ("{}/image.png", "{}/mask.png"),
        ("set/train/{}.png", "set/trainannot/{}.png"),
        ("imagesTr/{}_0000.png", "labelsTr/{}.png"),
        ("rgb/{}.png", "masks/{}.png"),
        ("images/train/{}.png", "masks/{}.png"),
        ("leaf_segmentation/{}.tif", "leaf_segmentation/{}_mask.tif"),
        ("{}.jpg", "{}.png"),
        ("images/mask_{}.png", "masks/mask_{}.png"),
    ],
)
def test_folder_and_file_names(tmp_path, image, mask):
    write(tmp_path, scenes(), image, mask)
    for clutter in (
        "Thumbs.db",
        "._shot1.png",
        "__MACOSX/images/shot1.png",
        ".ipynb_checkpoints/shot1.png",
        "notes.txt",
    ):
        (tmp_path / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / clutter).write_text("clutter")
    assert_reads(load_dataset(tmp_path), scenes())


@pytest.mark.parametrize("pattern", ["{split}/{role}", "{role}/{split}", "{split}_{role}"])
@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "Validation", "Testing"), ("train_v2", "valid_v2", "testA")]
)
def test_splits_above_or_below(tmp_path, pattern, names):
    made = scenes()
    for k, split in enumerate(names):
        made[2 * k].name, made[2 * k + 1].name = "a", "b"
        folders = (pattern.format(split=split, role=role) + "/{}.png" for role in ("images", "masks"))
        write(tmp_path, made[2 * k : 2 * k + 2], *folders)
    for k, split in enumerate(["train", "val", "test"]):
        assert_reads(load_dataset(tmp_path, split), made[2 * k : 2 * k + 2])


def test_splits_from_lists(tmp_path):
    write(tmp_path, made := scenes())
    (tmp_path / "val.txt").write_bytes(b"\xef\xbb\xbfshot4\r\nC:\\data\\images\\SHOT5.png\r\n")
    (tmp_path / "test_list.txt").write_text("images/shot6.png masks/shot6.png")
    for split, part in (("train", made[:3]), ("val", made[3:5]), ("test", made[5:])):
        assert_reads(load_dataset(tmp_path, split), part)


def test_a_stray_copy_of_a_mask_is_a_fault_and_changes_no_other(tmp_path):
    write(tmp_path, made := scenes(), mask="masks/{}_mask.png", values=lambda scene: scene.ids)
    save(tmp_path / "masks/shot1_mask (1).png", made[0].ids)
    with pytest.raises(SegtrainError, match=r"shot1_mask \(1\)"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, skip_bad=True), made[1:])


def test_two_unrelated_folders(tmp_path):
    made = scenes()
    root, val_root = write(tmp_path / "a", made[:4]), write(tmp_path / "b", made[4:], "{}.png", "{}_gt.png")
    assert_reads(load_dataset(root, "train", val_root=val_root), made[:4])
    assert_reads(load_dataset(root, "val", val_root=val_root), made[4:])


def test_rival_mask_folders_are_refused_until_one_is_named(tmp_path):
    write(write(tmp_path, scenes()), scenes(), mask="labels/{}.png", values=lambda scene: 0 * scene.ids)
    with pytest.raises(SegtrainError, match=r"data\.mask_folder"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, mask_folder="masks"), scenes())
    (tmp_path / "masks").rename(tmp_path / "outlines")
    assert_reads(load_dataset(tmp_path, mask_folder="outlines"), scenes())


@pytest.mark.parametrize(
    ("image", "mask", "names"),
    [
        ("{name}/images/{name}.png", "{name}/masks/f3a{n}9c.png", None),
        ("images/{name}.png", "masks/{name}/{n}.png", None),
        ("images/{name}.png", "masks/{name}_{n}.png", None),
        ("{name}.png", "{name}_mask_{n}.png", None),
        ("images/{name}.png", "masks/{name}_{label}_{n}.png", NAMES),
    ],
)
def test_one_file_per_object(tmp_path, image, mask, names):
    for scene in scenes():
        save(tmp_path / image.format(name=scene.name), scene.image)
        for n, label in enumerate(scene.labels, 1):
            save(tmp_path / mask.format(name=scene.name, n=n, label=NAMES[label - 1]), scene.ids == n)
    assert_reads(load_dataset(tmp_path), scenes(), names)


def test_one_folder_per_class(tmp_path):
    for label, name in enumerate(NAMES, 1):
        write(
            tmp_path, scenes(), mask=f"masks/{name}/{{}}.png", values=lambda scene, label=label: scene.classes == label
        )
    assert_reads(load_dataset(tmp_path), scenes(), NAMES)


def blurred(scene):
    return ndimage.gaussian_filter(scene.binary, 0.8)


FORMS = {
    "0 and 1": (lambda s: s.binary // 255, {}),
    "1-bit": (lambda s: s.ids > 0, {}),
    "0/1 and 0/255 mixed": (lambda s: s.binary // (255 if len(s.boxes) % 2 else 1), {}),
    "one colour": (lambda s: COLOURS[s.binary // 255], {}),
    "alpha": (lambda s: np.dstack([0 * s.image, s.binary]), {}),
    "white on transparent white": (lambda s: np.dstack([0 * s.image + 255, s.binary]), {}),
    "palette with white first": (lambda s: 1 - s.binary // 255, {"palette": [[255] * 3, [0] * 3]}),
    "a cut-out of the picture": (lambda s: np.dstack([np.roll(s.image, 12, (0, 1)), s.binary]), {}),
    "soft": (blurred, {"slack": 1}),
    "soft colour": (lambda s: np.dstack([blurred(s), blurred(s) // 2, 0 * s.ids]), {"slack": 1}),
    "JPEG": (lambda s: s.binary, {"mask": "masks/{}.jpg", "quality": 60, "slack": 1}),
    "JPEG colour": (lambda s: COLOURS[s.binary // 255], {"mask": "masks/{}.jpg", "slack": 1}),
    "twice the resolution": (lambda s: np.repeat(np.repeat(s.binary, 2, 0), 2, 1), {}),
    "8-bit ids": (lambda s: s.ids, {}),
    "16-bit ids": (lambda s: s.ids.astype(np.uint16) * 1000, {}),
    "32-bit ids": (lambda s: (s.ids > 0) * (s.ids + np.int32(70000 * len(s.image))), {"mask": "masks/{}.tif"}),
    "float ids": (lambda s: s.ids.astype(np.float32), {"mask": "masks/{}.tif"}),
    "palette ids": (lambda s: s.ids, {"palette": MANY_COLOURS}),
    "a colour each": (lambda s: MANY_COLOURS[(s.ids > 0) * (s.ids + 8 * (len(s.image) % 24))], {}),
    "class ids": (lambda s: s.classes, {"names": ["1", "2", "3"]}),
    "grey levels": (lambda s: s.classes * 85, {"names": ["85", "170", "255"]}),
    "class colours": (lambda s: COLOURS[s.classes], {"names": ["[200,0,0]", "[0,200,0]", "[90,90,255]"]}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_mask_values(tmp_path, form, seed):
    values, options = FORMS[form][0], dict(FORMS[form][1])
    names, slack = options.pop("names", None), options.pop("slack", 0)
    assert_reads(load_dataset(write(tmp_path, scenes(seed), values=values, **options)), scenes(seed), names, slack)


def test_ids_keep_touching_and_thin_objects_apart_and_binary_joins_corners(tmp_path):
    ids = np.zeros((40, 40), np.uint8)
    ids[2:30, 2:18], ids[5, 5] = np.arange(1, 17), 17
    save(tmp_path / "ids/images/a.png", ids)
    save(tmp_path / "ids/masks/a.png", ids)
    assert load_dataset(tmp_path / "ids")[0][1]["area"].tolist() == [28] * 3 + [27] + [28] * 12 + [1]
    save(tmp_path / "binary/images/a.png", ids)
    save(tmp_path / "binary/masks/a.png", np.eye(40, dtype=bool))
    assert load_dataset(tmp_path / "binary")[0][1]["boxes"].tolist() == [[0, 0, 40, 40]]


def with_void(scene):
    return np.where(ndimage.binary_dilation(scene.ids) & (scene.ids == 0), 255, scene.classes).astype(np.uint8)


@pytest.mark.parametrize(
    ("values", "override", "options", "names"),
    [
        (lambda s: 255 - s.binary, "data.background=255", {"background": 255}, None),
        (lambda s: s.classes + 1, "data.background=1", {"background": 1}, ["2", "3", "4"]),
        (with_void, "data.void=255", {"void": 255}, ["1", "2", "3"]),
    ],
)
def test_unclear_masks_stop_with_an_override_that_works(tmp_path, values, override, options, names):
    with pytest.raises(SegtrainError, match=override):
        load_dataset(write(tmp_path, scenes(), values=values))
    assert_reads(load_dataset(tmp_path, **options), scenes(), names)


def test_ids_or_classes_is_not_guessed(tmp_path):
    write(tmp_path, scenes(), values=lambda scene: scene.ids * (scene.ids < 3))
    with pytest.raises(SegtrainError, match=r"data\.masks=instances.*data\.masks=classes"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, masks="classes").class_names == ["1", "2"]
    assert load_dataset(tmp_path, masks="instances").class_names == ["object"]


@pytest.mark.parametrize("smooth", [False, True])
def test_classes_spoilt_by_jpeg_or_smoothing_are_refused(tmp_path, smooth):
    def values(scene):
        return ndimage.gaussian_filter(COLOURS[scene.classes], (0.7 * smooth, 0.7 * smooth, 0))

    with pytest.raises(SegtrainError, match=r"Export .* again"):
        load_dataset(write(tmp_path, scenes(), mask="masks/{}.png" if smooth else "masks/{}.jpg", values=values))


@pytest.mark.parametrize(
    ("file", "text", "coloured"),
    [
        ("classes.txt", "\ufeffbolt\r\nécrou\r\nwasher\r\n\r\n", False),
        ("Class_Names.txt", "_background_\nbolt\nécrou\nwasher", False),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, bolt\n2, écrou\n3, washer", False),
        ("labels.txt", "3 washer\n1 bolt\n2 écrou", False),
        ("labelmap.json", json.dumps(dict(zip(NAMES, [1, 2, 3]))), False),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\nbolt:200,0,0::\nécrou:0,200,0::\nwasher:90,90,255::",
            True,
        ),
        ("class_dict.csv", "b,g,r,name\n255,90,90,washer\n0,0,200,bolt\n0,200,0,e\u0301crou", True),
        ("class_dict.csv", 'name;r;g;b\n"washer";90;90;255\nbolt;200;0;0\nécrou;0;200;0', True),
    ],
)
def test_label_maps(tmp_path, file, text, coloured):
    write(tmp_path, scenes(), values=lambda scene: COLOURS[scene.classes] if coloured else scene.classes)
    (tmp_path / file).write_bytes(text.encode())
    assert_reads(load_dataset(tmp_path), scenes(), NAMES)
    if not coloured:
        assert_reads(load_dataset(tmp_path, classes=["x", "y", "z"]), scenes(), "xyz")


def test_every_fault_is_named_at_once_and_can_be_skipped(tmp_path):
    write(tmp_path, made := scenes(count=8))
    (tmp_path / "images/shot1.png").write_bytes((tmp_path / "images/shot1.png").read_bytes()[:900])
    (tmp_path / "masks/shot2.png").write_text("not a picture")
    Image.new("L", (50, 90)).save(tmp_path / "masks/shot3.png")
    (tmp_path / "images/shot4.png").unlink()
    (tmp_path / "masks/shot5.png").unlink()
    with pytest.raises(SegtrainError) as raised:
        load_dataset(tmp_path)
    assert [f"shot{n}.png" in str(raised.value) for n in range(1, 7)] == [True] * 4 + [False] * 2
    assert_reads(load_dataset(tmp_path, skip_bad=True), made[5:])
    made[4].boxes = []
    assert_reads(load_dataset(tmp_path, skip_bad=True, unlabelled="background"), made[4:])


def test_limits_on_objects(tmp_path, monkeypatch):
    write(tmp_path, scenes())
    assert sum(len(target["boxes"]) for _, target in load_dataset(tmp_path, min_area=19 * 19)) == 0
    monkeypatch.setattr(segtrain.data.inspection, "MAX_OBJECTS", 6)
    with pytest.raises(SegtrainError, match=r"shot4.png: has more than 6 objects"):
        load_dataset(tmp_path)


def test_a_scan_is_kept_until_a_file_changes(tmp_path, monkeypatch):
    made = scenes(count=40)  # enough to be scanned in parallel
    load_dataset(write(tmp_path, made))
    before = sorted(tmp_path.rglob("*"))
    with monkeypatch.context() as patched:
        patched.setattr(segtrain.data.scan, "inspect", None)
        assert_reads(load_dataset(tmp_path), made)
    made[0].boxes.pop()
    assert_reads(load_dataset(write(tmp_path, made[:1])), made)
    assert sorted(tmp_path.rglob("*")) == before
