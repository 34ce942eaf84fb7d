"""Sets that are easy to read wrongly. Each is read rightly, or refused with an override that works."""

import io
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scenes import NAMES, assert_reads, only, opened, save, scenes, write

from data import make_curves
from segtrain import SegtrainError, load_dataset

COLOURS = np.array([[0, 0, 0], [0, 200, 0], [90, 90, 255], [200, 0, 0]], np.uint8)


def through_jpeg(values, quality=75):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def smoothed(values, method=Image.Resampling.BILINEAR):
    image = Image.fromarray(values)
    return np.asarray(image.resize((image.width * 3 // 2, image.height * 3 // 2), method).resize(image.size, method))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "values",
    [
        lambda s: through_jpeg(s.binary),
        lambda s: through_jpeg(s.binary, 98),
        lambda s: through_jpeg(s.binary // 2),
        lambda s: through_jpeg(COLOURS[s.binary // 255], 90),
        lambda s: through_jpeg(s.binary) if s.name == "shot2" else s.binary,
        lambda s: smoothed(s.binary, Image.Resampling.LANCZOS),
    ],
)
def test_spoilt_binary_masks_are_recovered(tmp_path, values, seed):
    assert_reads(load_dataset(write(tmp_path, scenes(seed), values=values)), scenes(seed), slack=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("values", "names"),
    [
        (lambda s: smoothed(s.classes * 4), NAMES),
        (lambda s: smoothed(s.classes * 80), NAMES),
        (lambda s: smoothed(np.array([0, 200, 230, 255], np.uint8)[s.classes] // 2), NAMES),
        (lambda s: smoothed(COLOURS[s.classes]), NAMES),
        (lambda s: smoothed(s.ids), None),
        (lambda s: smoothed(s.ids) if s.name == "shot4" else s.ids, None),
    ],
)
def test_smoothed_ids_and_classes_stop_and_the_override_mends_them(tmp_path, values, names, seed):
    write(tmp_path, scenes(seed), values=values)
    for options in ({}, {"masks": "classes" if names else "instances"}):
        with pytest.raises(SegtrainError, match=r"smoothing \(see .*shot.*data\.smoothed=true"):
            load_dataset(tmp_path, **options)
    assert_reads(load_dataset(tmp_path, smoothed=True, classes=names), scenes(seed), names, slack=1)


def test_a_thin_class_that_crosses_another_is_not_taken_for_its_fringe(tmp_path):
    dataset = load_dataset(make_curves.write(tmp_path, side=128, train=12, val=3))
    assert all(set(dataset[i][1]["labels"].tolist()) == {1, 2} for i in range(15))


def test_thin_classes_that_were_drawn_are_not_taken_for_smoothing(tmp_path):
    def lines(scene):
        values = np.zeros_like(scene.ids)
        values[4:70:6, 5:60] = np.arange(11)[:, None] % 3 * 85 + 85
        return values

    dataset = load_dataset(write(tmp_path, scenes(), values=lines))
    assert (dataset.class_names, dataset[0][1]["area"].tolist()) == (["85", "170", "255"], [55] * 11)


def test_a_few_inverted_masks_are_named_and_can_be_turned_back(tmp_path):
    made = scenes()
    made[1].boxes[0] = (0, 0, 20, 20)  # so that its border is not all object once inverted
    made[1].boxes = [box for n, box in enumerate(made[1].boxes) if n == 0 or min(box[:2]) > 24]
    made[1].image[:20, :20] = 250
    write(tmp_path, made, values=lambda s: 255 - s.binary if s.name in ("shot2", "shot5") else s.binary)
    with pytest.raises(SegtrainError, match=r"(?s)2 faults.*shot2\.png.*shot5\.png.*data\.inverted=true"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, inverted=True), made)
    assert len(load_dataset(tmp_path, inverted=False)[4][1]["boxes"]) == 1


def test_tiles_of_every_fullness_are_not_taken_for_inverted(tmp_path):
    made = scenes(count=12)
    for n, scene in enumerate(made):
        scene.boxes = [(0, 0, scene.ids.shape[1] * max(n - 2, 1) // 9, scene.ids.shape[0])] * (n > 1)
    assert len(load_dataset(write(tmp_path, made))) == 12


def test_specks_are_asked_about_in_any_form(tmp_path):
    def dusty(scene):
        values = scene.binary
        values[0, ::3] = values[-1, ::3] = values[::3, -1] = 255
        return values

    with pytest.raises(SegtrainError, match=r"are specks.*masks/shot.*data\.min_area=10"):
        load_dataset(write(tmp_path, scenes(), values=dusty))
    assert_reads(load_dataset(tmp_path, min_area=10), scenes())


def test_street_scenes_and_repeating_palettes(tmp_path):
    write(tmp_path, made := scenes(), values=lambda scene: np.array([7, 26, 24, 0], np.uint8)[scene.classes])
    with pytest.raises(SegtrainError, match=r"data\.only_classes"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, only_classes=[26, 0]), only(made, 1, 3), ["26", "", "0"])
    names = {7: "road", 26: "car", 24: "person", 0: "sky"}
    assert_reads(load_dataset(tmp_path, classes=names, only_classes=["car"]), only(made, 1), ["car"])
    assert_reads(load_dataset(write(tmp_path, made, values=lambda s: COLOURS[s.classes]), single_class=True), made)


def test_every_file_is_used_or_passed_over_for_a_reason(tmp_path):
    made = [replace(scene, name=f"asphalt_overlay_{n}") if n % 2 else scene for n, scene in enumerate(scenes())]
    write(tmp_path, made)
    for name in ("overlays/shot1.png", "masks/shot3_viz.png", "images/later.png"):
        save(tmp_path / name, made[0].image)
    for name in ("images/phone.heic", "boxes.xml", "README.md"):
        (tmp_path / name).write_text("")
    assert_reads(load_dataset(tmp_path), made)
    assert {reason.partition(" (")[0]: names for reason, names in opened(tmp_path).findings.passed_over.items()} == {
        "previews of labels": ["masks/shot3_viz.png", "overlays/shot1.png"],
        "pictures without labels": ["images/later.png"],
        "pictures in a format that is not read": ["images/phone.heic"],
        "files that may hold labels, but not of this layout": ["boxes.xml"],
        "files that are neither pictures nor labels": ["README.md"],
    }


@pytest.mark.parametrize(
    ("image", "wanted", "other"),
    [
        ("01/t{}.tif", "01_GT/SEG/man_seg{}.tif", "01_GT/TRA/man_track{}.tif"),
        ("images/{}.png", "masks/rater_a/{}.png", "masks/rater_b/{}.png"),
        ("images/{}_test.png", "1st_manual/{}_manual1.png", "2nd_manual/{}_manual2.png"),
        ("plant{}_rgb.png", "plant{}_label.png", "plant{}_fg.png"),
        ("images/{}.png", "masks/{}_label.png", "masks/{}_fg.png"),
        ("Image_{}.jpg", "Image_{}_1stHO.png", "Image_{}_2ndHO.png"),
        ("images/{}.png", "masks/{}_anna.png", "masks/{}_bert.png"),
        ("images/{}.png", "masks/{}.tif", "masks/{}.png"),
    ],
)
def test_a_second_set_of_masks_is_a_choice_that_works(tmp_path, image, wanted, other):
    made = [replace(scene, name=f"{n:03}") for n, scene in enumerate(scenes())]
    write(tmp_path, made, image, other, values=lambda scene: np.roll(scene.binary, 3, 1))
    with pytest.raises(SegtrainError) as raised:
        load_dataset(write(tmp_path, made, image, wanted))
    offers = set(re.findall(r"data\.(mask_folder|mask_suffix)=(\.?\w+)", str(raised.value)))
    assert len(offers) == 2
    assert_reads(load_dataset(tmp_path, **{key: value for key, value in offers if value in wanted}), made)


def test_folders_that_may_be_classes_below_a_stray_figure(tmp_path):
    made = scenes()
    for n, scene in enumerate(made):
        scene.labels = [n % 2 + 1] * len(scene.labels)
        write(tmp_path / NAMES[n % 2] / "Imgs", [scene], "{}.jpg", "{}.png")
    for extension in ("jpg", "png"):
        save(tmp_path / f"dataset.{extension}", made[0].image)
    assert_reads(load_dataset(tmp_path), made)
    assert re.search(r"bolt, écrou may be classes.*data\.class_folders=true", opened(tmp_path).warnings()[0])
    assert_reads(load_dataset(tmp_path, class_folders=True), made, NAMES)


def test_mvtec(tmp_path):
    made = scenes(count=8)
    for n, scene in enumerate(made[:6]):
        scene.labels, kind = [n % 2 + 1] * len(scene.labels), NAMES[n % 2]
        scene.name = f"{n // 2:03}"
        write(tmp_path / "bottle", [scene], f"test/{kind}/{{}}.png", f"ground_truth/{kind}/{{}}_mask.png")
    for scene, split in zip(made[6:], ("train", "test")):
        scene.boxes = []
        save(tmp_path / f"bottle/{split}/good/000.png", scene.image)
    assert_reads(load_dataset(tmp_path), made, NAMES)
    assert sum(len(load_dataset(tmp_path, split)) for split in ("train", "val")) == 8


def test_the_summary_says_what_makes_an_object(tmp_path):
    for scene in scenes():
        save(tmp_path / f"files/images/{scene.name}.png", scene.image)
        for n in range(len(scene.boxes)):
            save(tmp_path / f"files/masks/{scene.name}/{n}.png", scene.ids == n + 1)
    write(tmp_path / "voc", scenes(), "JPEGImages/{}.png", "SegmentationObject/{}.png", lambda scene: scene.ids)
    write(tmp_path / "voc", scenes(), "JPEGImages/{}.png", "SegmentationClass/{}.png", lambda scene: scene.classes)
    for root, said in (("files", "each file is one object"), ("voc", "each value in SegmentationObject is one object")):
        summary = " ".join(opened(tmp_path / root).summary())
        assert said in summary and "merged" not in summary


@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        ("classes.txt", "bottle, glass\nratio 1:2\n7 up", None),
        ("classes.txt", "1 euro\n2 euro\n50 cent", None),
        ("classes.txt", "10 cent\n20 pence\n50 yen", None),
        ("classes.txt", "type 1\ntype 2\ntype 3", None),
        ("classes.txt", "class_name\na\nb\nc", "abc"),
        ("classes.txt", "id name\n2 b\n1 a\n3 c", "abc"),
        ("classes.txt", "a: 1\nb: 2\nc: 3", "abc"),
        ("classes.csv", 'id,supercategory,name\n3,x,"c, d"\n1,x,a\n2,x,b', ["a", "b", "c, d"]),
        ("classes.csv", "My classes\n\nName;Class\na;1,0\nb;2,0\nc, d;3,0\n;", ["a", "b", "c, d"]),
        ("classes.csv", "Wert;Klasse\n1;a\n2;b\n3;c", "abc"),
        ("classes.csv", "name\na\nb\nc", "abc"),
        ("classes.yaml", "names: [no, 1e3, 010]", ["no", "1e3", "010"]),
        ("classes.yaml", "1: no\n2: on\n3: 3.10", ["no", "on", "3.10"]),
    ],
)
def test_class_lists_keep_names_whole(tmp_path, file, text, names):
    write(tmp_path, scenes(), values=lambda scene: scene.classes)
    (tmp_path / file).write_text(text)
    assert_reads(load_dataset(tmp_path), scenes(), names or text.splitlines())


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.txt", "a\n\nb\nc"),
        ("classes.txt", "1 a\n2 b\nx c"),
        ("classes.txt", "a,b,c"),
        ("classes.csv", "id,name\n1,a\ntwo,b\n3,c"),
        ("classes.csv", "id,name\n1,a\n2,\n3,c"),
        ("classes.csv", "id,name\n1,a\n2,b,c\n3,d"),
        ("classes.csv", "id,name\n1,a\n1,b\n2,c\n3,d"),
        ("classes.json", '["a", null, "c"]'),
        ("classes.json", '["a", "b", "c"'),
    ],
)
def test_a_bad_class_list_is_a_fault_that_names_it(tmp_path, file, text):
    write(tmp_path, scenes(), values=lambda scene: scene.classes)
    (tmp_path / file).write_text(text)
    with pytest.raises(SegtrainError, match=re.escape(file)):
        load_dataset(tmp_path)


@pytest.mark.parametrize("error", [MemoryError(), OSError(5, "Input/output error")], ids=repr)
def test_a_passing_fault_of_the_machine_is_not_remembered(tmp_path, monkeypatch, error):
    def fail(*_arguments):
        raise error

    write(tmp_path, scenes())
    with monkeypatch.context() as patched, pytest.raises(SegtrainError, match=r"Memory ran out|Input/output"):
        patched.setattr(Image, "open", fail)
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path), scenes())


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    made = scenes()
    made[0].name = os.fsdecode(b"caf\xe9")
    data = opened(write(tmp_path, made))
    assert data.all.name(0).encode() == rb"images/caf\udce9.png"
    assert data.all.picture(0).shape == (72, 96, 3)


def test_noise_in_mask_values_does_not_become_a_class(tmp_path):
    def noisy(scene):
        values = scene.binary // 255
        for x0, y0, _, _ in scene.boxes[1:]:
            values[y0 + 1, x0 + 1] = 2
        return values

    with pytest.raises(SegtrainError, match="class 2 are specks"):
        load_dataset(write(tmp_path, scenes(), values=noisy))
