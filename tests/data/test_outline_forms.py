"""VIA, GeoJSON, ImageJ, run-length CSV and NumPy masks: write objects in each, and read them back."""

import csv
import zipfile

import numpy as np
import pytest
from roifile import ROI_TYPE, ImagejRoi
from scenes import NAMES, assert_reads, dump, only, opened, save, scenes

from segtrain import SegtrainError, load_dataset

Y, X = np.mgrid[:72, :96] + 0.5  # the centres of the first scene's pixels


def with_pictures(root, made, pattern="{}.png"):
    for scene in made:
        save(root / pattern.format(scene.name), scene.image)
    return made


def corners(scene, i):
    return np.reshape(scene.polygon(i), (4, 2))


def iou(ours, wanted):
    return (ours.numpy() & wanted).sum() / (ours.numpy() | wanted).sum()


def via_entries(made, attributes=lambda label: {"part": NAMES[label - 1]}, numbered=False):
    entries = {}
    for scene in made:
        regions = []
        for i, label in enumerate(scene.labels):
            xs, ys = corners(scene, i).T.tolist()
            shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
            regions.append({"shape_attributes": shape, "region_attributes": attributes(label)})
        regions = dict(enumerate(regions)) if numbered else regions
        entries[f"{scene.name}.png99"] = {"filename": f"{scene.name}.png", "size": 99, "regions": regions}
    return entries


def test_via_versions_and_projects_in_the_tutorials_layout(tmp_path):
    made = scenes()
    dump(
        tmp_path / "train/via_region_data.json", via_entries(with_pictures(tmp_path / "train", made[:4]), numbered=True)
    )
    ticked = via_entries(with_pictures(tmp_path / "val", made[4:]), lambda label: {"part": {NAMES[label - 1]: True}})
    dump(tmp_path / "val/export.json", ticked)
    dump(tmp_path / "val/project.json", {"_via_settings": {}, "_via_img_metadata": ticked})
    assert_reads(load_dataset(tmp_path, "train"), made[:4], NAMES)
    assert_reads(load_dataset(tmp_path, "val"), made[4:], NAMES)


def test_via_asks_which_attribute_is_the_class_and_about_objects_without_one(tmp_path):
    made, file = with_pictures(tmp_path, scenes()), tmp_path / "via.json"
    dump(file, via_entries(made, lambda _label: {}))
    assert_reads(load_dataset(tmp_path), made)
    assert_reads(load_dataset(tmp_path, classes=["balloon"]), made, ["balloon"] * 3)
    dump(file, via_entries(made, lambda label: {"part": NAMES[label - 1], "light": "dim"}))
    with pytest.raises(SegtrainError, match=r"data\.class_field=part or data\.class_field=light"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, class_field="part"), made, NAMES)
    dump(file, via_entries(made, lambda label: {"part": ["bolt", "écrou", ""][label - 1]}))
    with pytest.raises(SegtrainError, match=r"no class.*data\.only_classes=\[bolt,écrou\]"):
        load_dataset(tmp_path)
    assert_reads(load_dataset(tmp_path, only_classes=["bolt", "écrou"]), only(made, 1, 2), NAMES)


def test_via_shapes(tmp_path):
    with_pictures(tmp_path, scenes()[:1])
    drawn = [
        {"name": "circle", "cx": 20, "cy": 20, "r": 12},
        {"name": "ellipse", "cx": 60, "cy": 40, "rx": 24, "ry": 8, "theta": np.pi / 4},
        {"name": "rect", "x": 5, "y": 50, "width": 10, "height": 7},
        {"name": "point", "cx": 3, "cy": 3},
    ]
    regions = [{"shape_attributes": shape, "region_attributes": {}} for shape in drawn]
    dump(tmp_path / "via.json", {"a": {"filename": "shot1.png", "regions": regions}})
    circle, ellipse, box = load_dataset(tmp_path)[0][1]["masks"].bool()
    along, across = (X - 60 + Y - 40) / 2**0.5, (Y - 40 - X + 60) / 2**0.5
    assert iou(circle, np.hypot(X - 20, Y - 20) < 12) > 0.96
    assert iou(ellipse, np.hypot(along / 24, across / 8) < 1) > 0.93
    assert box[50:57, 5:15].all() and box.sum() == 70
    assert "1 points and lines" in opened(tmp_path).warnings()[0]


def test_outlines_drawn_on_a_larger_picture_are_a_fault(tmp_path):
    made = scenes()
    dump(tmp_path / "via.json", via_entries(made))
    for scene in made:
        save(tmp_path / f"{scene.name}.png", scene.image[::2, ::2])
    with pytest.raises(SegtrainError, match=r"via\.json: has \d of \d outlines outside shot1\.png"):
        load_dataset(tmp_path)


def feature(rings, name=None, kind="Polygon", **properties):
    properties |= {"classification": {"name": name}} if name else {}
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": rings}, "properties": properties}


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


@pytest.mark.parametrize(
    ("picture", "labels"),
    [
        ("{}.png", "{}.geojson"),
        ("images/{}.tif", "geojson/{}.tif.json"),
        ("images/{}.png", "labels/{}_annotations.geojson"),
    ],
)
def test_geojson(tmp_path, picture, labels):
    for n, scene in enumerate(made := with_pictures(tmp_path, scenes(), picture)):
        features = [feature([corners(scene, i).tolist()], NAMES[label - 1]) for i, label in enumerate(scene.labels)]
        dump(
            tmp_path / labels.format(scene.name),
            features if n % 2 else {"type": "FeatureCollection", "features": features},
        )
    assert_reads(load_dataset(tmp_path), made, NAMES)


def test_geojson_holes_parts_and_qupaths_regions(tmp_path):
    with_pictures(tmp_path, scenes()[:1])
    features = [
        feature([square(0, 0, 70)], objectType="annotation"),
        feature([square(2, 2, 20), square(8, 8, 6)], objectType="cell"),
        feature([[square(30, 2, 5)], [square(40, 20, 4)]], kind="MultiPolygon", objectType="cell"),
        feature([square(50, 50, 9)], "Ignore*", objectType="annotation"),
    ]
    dump(tmp_path / "shot1.geojson", features)
    dataset = load_dataset(tmp_path)
    assert (dataset.class_names, dataset[0][1]["area"].tolist()) == (["object"], [400 - 36, 25 + 16])
    assert dataset.images.truth(0).crowd.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "ring", [square(11.5, 48.1, 0.001), square(-115.2, 36.1, 0.001), square(691_000, 5_334_000, 20)]
)
def test_map_coordinates_are_refused(tmp_path, ring):
    with_pictures(tmp_path, scenes()[:1])
    dump(tmp_path / "shot1.geojson", feature([ring]))
    with pytest.raises(SegtrainError, match=r"shot1\.geojson.*map coordinates"):
        load_dataset(tmp_path)


def save_rois(path, rois):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".roi":
        for n, roi in enumerate(rois):
            path.with_stem(f"{n:04}-0012").write_bytes(roi.tobytes())
        return
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._0.roi", "clutter")
        for n, roi in enumerate(rois):
            archive.writestr(f"{n}.roi", roi.tobytes())


@pytest.mark.parametrize(
    ("picture", "labels"),
    [
        ("{}.png", "{}_RoiSet.zip"),
        ("{}.tif", "RoiSet_{}.zip"),
        ("images/{}.tif", "rois/{}.tif.zip"),
        ("{}/image.png", "{}/RoiSet.zip"),
        ("images/{}.png", "ROIs/{}/x.roi"),
    ],
)
@pytest.mark.parametrize("classes", [None, "name", "group"])
def test_imagej(tmp_path, picture, labels, classes):
    for scene in (made := with_pictures(tmp_path, scenes(), picture)):
        rois = [ImagejRoi.frompoints(corners(scene, i), name=f"0001-00{i}") for i in range(len(scene.labels))]
        for n, (roi, label) in enumerate(zip(rois, scene.labels)):
            roi.name = f"{NAMES[label - 1]}-{n}" if classes == "name" else roi.name
            roi.group = label if classes == "group" else 0
        save_rois(tmp_path / labels.format(scene.name), rois)
    assert_reads(load_dataset(tmp_path, classes=NAMES if classes == "group" else None), made, classes and NAMES)


def test_imagej_ovals_composites_and_damage(tmp_path):
    with_pictures(tmp_path, scenes()[:1])
    path = [
        value
        for ring in (square(40, 4, 20), square(45, 9, 5))
        for n, point in enumerate(ring)
        for value in (min(n, 1), *point)
    ]
    ring = ImagejRoi(roitype=ROI_TYPE.RECT, shape_roi_size=len(path), multi_coordinates=np.array(path, np.float32))
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, left=4, top=10, right=34, bottom=30)
    save_rois(tmp_path / "shot1.zip", [oval, ring, ImagejRoi(roitype=ROI_TYPE.LINE, x2=9.0, y2=9.0)])
    masks = load_dataset(tmp_path)[0][1]["masks"].bool()
    assert iou(masks[0], np.hypot((X - 19) / 15, (Y - 20) / 10) < 1) > 0.96
    assert masks[1:].sum((1, 2)).tolist() == [400 - 25]
    (tmp_path / "shot1.zip").rename(file := tmp_path / "shot1_RoiSet.zip")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SegtrainError, match=r"shot1_RoiSet\.zip: cannot be read"):
        load_dataset(tmp_path)


def runs_of(pixels, order):
    edges = np.flatnonzero(np.diff(np.r_[0, pixels.ravel(order), 0])) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def save_table(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows(rows)


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize("squares", [False, True])
def test_run_lengths_by_columns_or_rows(tmp_path, order, squares):
    made = scenes()
    for n, scene in enumerate(made if squares else []):
        scene.image = np.pad(scene.image, ((0, 24 + n), (0, 0), (0, 0)))
    with_pictures(tmp_path, made, "train/{}.png")
    rows = [(s.name, NAMES[label - 1], runs_of(s.ids == i, order)) for s in made for i, label in enumerate(s.labels, 1)]
    save_table(tmp_path / "train.csv", [("id", "cell_type", "annotation"), *rows], delimiter=";")
    save_table(tmp_path / "sample_submission.csv", [("id", "rle"), ("other", "1 1")])
    assert_reads(load_dataset(tmp_path), made, NAMES)


def test_a_row_for_each_class_holds_several_objects(tmp_path):
    made = with_pictures(tmp_path, scenes())
    made[0].boxes, made[0].labels = [], []
    rows = [(f"{s.name}.png_{label}", runs_of(s.classes == label, "F")) for s in made for label in (1, 2, 3)]
    save_table(tmp_path / "masks.csv", [("ImageId_ClassId", "EncodedPixels"), *rows])
    assert_reads(load_dataset(tmp_path, classes=NAMES), made, NAMES)
    save_table(tmp_path / "masks.csv", [("ImageId_ClassId", "EncodedPixels"), *rows, ("shot1.png_1", "5 3 x")])
    with pytest.raises(SegtrainError, match=r"masks\.csv: line 20 is malformed"):
        load_dataset(tmp_path)


def test_an_order_that_the_pictures_cannot_show_is_asked(tmp_path):
    pixels = np.zeros((600, 600), bool)
    pixels[::2, :100] = True  # more than the csv module's limit on a cell
    save(tmp_path / "a.png", np.zeros((600, 600), np.uint8))
    save_table(tmp_path / "labels.csv", [("img", "rle_mask"), ("a.png", runs_of(pixels, "F"))])
    with pytest.raises(SegtrainError, match=r"data\.rle_order=columns"):
        load_dataset(tmp_path)
    assert np.array_equal(load_dataset(tmp_path, rle_order="columns", masks="instances")[0][1]["masks"][0], pixels)


@pytest.mark.parametrize("mask", ["masks/{}.npy", "{}.npy", "{}_seg.npy"])
@pytest.mark.parametrize(
    "values", [lambda s: s.ids > 0, lambda s: s.ids.astype(">u8")[None], lambda s: s.ids.astype(float)[..., None]]
)
def test_numpy_masks(tmp_path, mask, values):
    (tmp_path / "masks").mkdir()
    for scene in (made := with_pictures(tmp_path, scenes())):
        np.save(tmp_path / mask.format(scene.name), values(scene))
    assert_reads(load_dataset(tmp_path), made)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_pickled_arrays_are_never_opened(tmp_path):
    for scene in (made := with_pictures(tmp_path, scenes())):
        np.save(tmp_path / f"{scene.name}_seg.npy", {"masks": Trap()})
    with pytest.raises(SegtrainError, match=r"shot1_seg\.npy.*Cellpose.*PNG"):
        load_dataset(tmp_path)
    for scene in made:
        save(tmp_path / f"{scene.name}_cp_masks.png", scene.ids)
    assert_reads(load_dataset(tmp_path), made)


@pytest.mark.parametrize(("pattern", "names"), [("CD{label}-{n}", ["CD1", "CD2", "CD3"]), ("cell{n}", ["cell"] * 3)])
def test_imagej_digits_may_name_a_class_or_count_objects(tmp_path, pattern, names):
    for scene in (made := with_pictures(tmp_path, scenes())):
        labels = enumerate(scene.labels)
        rois = [ImagejRoi.frompoints(corners(scene, n), name=pattern.format(label=label, n=n)) for n, label in labels]
        save_rois(tmp_path / f"{scene.name}.zip", rois)
    assert_reads(load_dataset(tmp_path), made, names)


def test_run_lengths_of_pictures_that_were_resized_since_are_asked_about(tmp_path):
    made = scenes()
    rows = [(s.name, runs_of(s.ids == i + 1, "F"), *s.ids.shape) for s in made for i in range(len(s.boxes))]
    for scene in made:
        save(tmp_path / f"{scene.name}.png", scene.image.repeat(2, 0).repeat(2, 1))
    save_table(tmp_path / "labels.csv", [("id", "rle"), *(row[:2] for row in rows)])
    with pytest.raises(SegtrainError, match="do not clearly follow"):
        load_dataset(tmp_path)
    save_table(tmp_path / "labels.csv", [("id", "rle", "height", "width"), *rows])
    assert load_dataset(tmp_path)[0][1]["boxes"].tolist() == np.multiply(made[0].boxes, 2).tolist()
