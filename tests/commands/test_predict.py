import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import NAMES, call, curved_scenes, mask_ious, save

import segtrain
from segtrain.commands.predict import predict
from segtrain.model.engine import Detections
from segtrain.prediction import tiling


@pytest.fixture(scope="module")
def predictor(learned):
    return segtrain.Predictor(learned / "checkpoints/best.pt", "cpu")


def test_every_kind_of_input_gives_the_same_objects(predictor, curved):
    scene = curved_scenes()[1]
    wanted, chw = predictor(curved / "val/images/shot2.png"), torch.from_numpy(scene.image).permute(2, 0, 1)
    assert len(wanted) == len(scene.boxes)
    backwards = scene.image[:, ::-1].copy().view(type("Array", (np.ndarray,), {}))[:, ::-1]
    for image in (
        Image.fromarray(scene.image).convert("RGBA"),
        backwards,
        scene.image / 255,
        scene.image.astype(int),
        chw,
        chw / 255,
    ):
        assert np.array_equal(predictor(image).boxes, wanted.boxes)
    with pytest.raises(segtrain.SegtrainError, match="not one picture"):
        predictor(chw[None])


def test_predict_writes_results_that_read_back_and_survives_a_bad_file(learned, tmp_path):
    made = curved_scenes()
    made[0].name = "=SUM(1)"
    for scene in made:
        save(tmp_path / f"in/{scene.name}.png", scene.image)
    (tmp_path / "in/broken.jpg").write_text("no")
    with pytest.raises(segtrain.SegtrainError, match=r"broken\.jpg"):
        call(
            predict,
            checkpoint=learned,
            input=tmp_path / "in",
            run__dir=tmp_path / "out",
            predict__masks=True,
            device="cpu",
        )
    rows = list(csv.DictReader((tmp_path / "out/objects.csv").read_text(encoding="utf-8").splitlines()))
    assert (
        len(rows)
        == len(json.loads((tmp_path / "out/predictions.json").read_text()))
        == sum(len(scene.boxes) for scene in made)
    )
    assert rows[0]["image"] == "'=SUM(1).png"
    centroids = np.array([[float(row["centroid_y"]), float(row["centroid_x"])] for row in rows[: len(made[0].masks)]])
    for mask in made[0].masks:
        assert np.abs(centroids - (np.argwhere(mask).mean(0) + 0.5)).max(1).min() < 1.5
    assert len(list((tmp_path / "out/overlays").iterdir())) == len(made)
    dataset, by_size = segtrain.load_dataset(tmp_path / "out/dataset"), {one.image.shape[:2]: one for one in made}
    assert (len(dataset), dataset.class_names) == (len(made), NAMES)
    for image, target in dataset:
        scene = by_size[image.shape[1:]]
        ious = mask_ious(scene.masks, target["masks"])
        assert ious.max(1).mean() > 0.7
        assert target["labels"][ious.argmax(1)].tolist() == scene.labels


def test_images_at_the_limit_are_named(learned, curved, tmp_path, caplog):
    call(
        predict,
        checkpoint=learned,
        input=f"{curved}/val/images/shot[14].png",
        run__dir=tmp_path,
        model__max_detections=5,
        device="cpu",
    )
    assert "shot4.png" in caplog.text
    assert "shot1.png" not in caplog.text


@pytest.mark.parametrize("options", [{"tile_size": 192}, {"flip": True}])
def test_tiles_and_flips_find_each_object_once_and_whole(learned, options):
    made, size = curved_scenes(), (2 * 64, 3 * 96)
    mosaic, masks = np.zeros((*size, 3), np.uint8), []
    for n, scene in enumerate(made):
        top, left = 64 * (n % 2), 96 * (n // 2)
        mosaic[top : top + 64, left : left + 96] = scene.image[:64, :96]
        margins = (top, size[0] - top - 64), (left, size[1] - left - 96)
        masks += [np.pad(mask[:64, :96], margins) for mask in scene.masks]
    found = segtrain.Predictor(learned, "cpu", max_detections=150, score_threshold=0.05, **options)(mosaic)
    same_class = np.concatenate([scene.labels for scene in made])[:, None] == found.labels
    ious = mask_ious(masks, found.full_masks(size)) * same_class
    assert ious.max(1).min() > 0.55
    assert ious.max(1).mean() > 0.7
    times = (ious[:, found.scores > 0.5] > 0.5).sum(1)
    assert (times > 1).sum() <= 2  # The model has never seen a mosaic. The seams are held exactly below.


def test_flipping_gives_a_mirror_image_the_mirrored_masks(learned):
    image = curved_scenes()[0].image
    predictor = segtrain.Predictor(learned, "cpu", flip=True)
    plain, mirrored = (predictor(one).full_masks(image.shape[:2]) for one in (image, image[:, ::-1]))
    assert len(plain) == len(mirrored) >= 3
    assert mask_ious(plain, mirrored[..., ::-1]).max(1).min() > 0.99


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_seams_each_object_is_reported_once(seed):
    random = np.random.default_rng(seed)
    size, overlap = tuple(random.integers(100, 1500, 2).tolist()), 64
    cells = np.stack(np.meshgrid(*(np.arange(0, side - 50, 47) for side in size[::-1])), -1).reshape(-1, 2)
    truth = np.hstack((cells, cells + random.integers(8, 46, cells.shape))).astype(np.float32)
    parts = []
    for tile in tiling.tiles(size, int(random.integers(128, 600)), overlap):
        corner, extent = np.tile(tile.window[:2], 2), np.tile(np.subtract(tile.window[2:], tile.window[:2]), 2)
        seen = (truth - corner + random.uniform(-0.5, 0.5, truth.shape)).clip(0, extent).astype(np.float32)
        seen = seen[(seen[:, 2:] > seen[:, :2]).all(1)]  # cut objects too, as a model would report them
        parts.append(tiling.claimed(Detections(seen, np.ones(len(seen), int), random.random(len(seen)), seen), tile))
    found = tiling.joined(parts).boxes
    assert len(found) == len(truth)
    assert (np.abs(found[:, None] - truth).max(-1).min(0) <= 0.51).all()
