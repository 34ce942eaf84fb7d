import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import NAMES, assert_reads, call, save, scenes
from torchvision.ops import box_iou

import segtrain
from segtrain.commands.predict import predict
from segtrain.model.engine import Detections
from segtrain.prediction import tiling


@pytest.fixture(scope="module")
def predictor(learned):
    return segtrain.Predictor(learned / "checkpoints/best.pt", "cpu")


def test_every_kind_of_input_gives_the_same_objects(predictor, labelled):
    scene = scenes()[1]
    wanted, chw = predictor(labelled / "images/shot2.png"), torch.from_numpy(scene.image).permute(2, 0, 1)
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
    made = scenes()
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
    assert all(abs(float(row["centroid_x"]) - (float(row["x0"]) + float(row["x1"])) / 2) < 1.5 for row in rows)
    assert len(list((tmp_path / "out/overlays").iterdir())) == len(made)
    assert_reads(segtrain.load_dataset(tmp_path / "out/dataset"), made, NAMES, slack=4)


def test_images_at_the_limit_are_named(learned, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr("segtrain.commands.predict.log.warning", (said := []).append)
    call(
        predict,
        checkpoint=learned,
        input=f"{labelled}/images/shot[14].png",
        run__dir=tmp_path,
        model__max_detections=6,
        device="cpu",
    )
    assert "shot4.png" in said[0]
    assert "shot1.png" not in said[0]


@pytest.mark.parametrize("options", [{"tile_size": 192}, {"flip": True}])
def test_tiles_and_flips_find_each_object_once_and_whole(learned, options):
    made = scenes()[:6]
    mosaic = np.vstack([np.hstack([scene.image[:72, :96] for scene in made[row::2]]) for row in (0, 1)])
    wanted = [np.add(box, [96 * (n // 2), 72 * (n % 2)] * 2) for n, scene in enumerate(made) for box in scene.boxes]
    found = segtrain.Predictor(learned, "cpu", max_detections=150, **options)(mosaic)
    fits = box_iou(torch.tensor(np.array(wanted)), torch.from_numpy(found.boxes)) > 0.6
    same_class = torch.tensor([label for scene in made for label in scene.labels])[:, None] == torch.from_numpy(
        found.labels
    )
    times = (fits & same_class).sum(1)
    assert times.min() == 1
    assert (times > 1).sum() <= 2  # The model has never seen a mosaic. The next test holds the seams to be exact.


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
