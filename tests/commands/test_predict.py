import csv
import json
import pickle
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import NAMES, arguments, call, contents, curved_scenes, mask_ious, save, shell
from torchvision.ops import box_iou

import segtrain
from segtrain.commands.predict import predict
from segtrain.model.fast_network import FastNetwork
from segtrain.model.network import Detections
from segtrain.prediction import tiling
from segtrain.structures import Instances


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


def test_predict_writes_results_that_read_back_and_survives_a_bad_file(learned, predictor, tmp_path):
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
    for row, mask in zip(rows, predictor(made[0].image).full_masks(made[0].image.shape[:2])):
        centroid = float(row["centroid_y"]), float(row["centroid_x"])
        assert centroid == pytest.approx(np.argwhere(mask).mean(0) + 0.5, abs=0.01)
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


def counts(folder):
    """The number of objects in each picture, on which the three tables must agree."""
    images = json.loads((folder / "images.json").read_text())["images"]
    results = json.loads((folder / "predictions.json").read_text())
    rows = list(csv.DictReader((folder / "objects.csv").read_text(encoding="utf-8").splitlines()))
    names = [image["file_name"] for image in images for _ in range(image["objects"])]
    assert [entry["file_name"] for entry in results] == [row["image"] for row in rows] == names
    return {image["file_name"]: image["objects"] for image in images}


def test_the_number_of_proposals_is_honoured(learned, curved, tmp_path):
    settings = {"checkpoint": learned, "input": curved / "val/images/shot4.png", "run__dir": tmp_path}
    assert counts(call(predict, **settings))["shot4.png"] >= 5
    assert counts(call(predict, **settings, model__test_proposals=2))["shot4.png"] <= 2


def test_pictures_of_one_stem_get_their_own_files_and_those_passed_over_are_named(learned, tmp_path, caplog):
    made = curved_scenes()
    for scene, name in zip(made, ("a.jpg", "a.png", "b.png", "manual/c.png")):
        save(tmp_path / "in" / name, scene.image)
    for name in ("d.avif", "notes.txt"):
        (tmp_path / "in" / name).write_text("other")
    out = call(predict, checkpoint=learned, input=tmp_path / "in", run__dir=tmp_path / "out", predict__masks=True)
    assert list(counts(out)) == ["a.jpg", "a.png", "b.png"]
    assert sorted(contents(out / "overlays")) == ["a.jpg.jpg", "a.png.jpg", "b.jpg"]
    read_back = segtrain.load_dataset(out / "dataset")
    assert [image.shape[1:] for image, _ in read_back] == [scene.image.shape[:2] for scene in made[:3]]
    for name in ("manual/c.png", "d.avif", "notes.txt"):
        assert name in caplog.text


@pytest.fixture
def job(learned, curved, tmp_path):
    """Settings for six pictures, less run.dir."""
    pictures = shutil.copytree(curved / "val/images", tmp_path / "in")
    return {"checkpoint": learned, "input": pictures, "device": "cpu", "predict.masks": True}


def counting_pictures(monkeypatch, stop_at=None):
    """Returns a list that grows with each picture that reaches the model. SIGTERM comes during number `stop_at`."""
    calls, detect = [], FastNetwork.detect

    def counted(network, batch, limits):
        calls.extend(batch.names)
        if len(calls) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return detect(network, batch, limits)

    monkeypatch.setattr(FastNetwork, "detect", counted)
    monkeypatch.setattr("segtrain.prediction.detector.PIXELS_ON_CPU", 0)  # one picture to a batch
    return calls


def assert_as_if_never_stopped(job, folder):
    whole = call(predict, **job, run__dir=folder.with_name("whole"))
    found, wanted = ({**contents(one), ".segtrain-predict": None} for one in (folder, whole))  # It holds times.
    assert found == wanted


def test_a_stopped_predict_keeps_its_tables_and_goes_on(job, tmp_path, command_line, capsys, monkeypatch):
    calls, out = counting_pictures(monkeypatch, stop_at=3), tmp_path / "out"
    with pytest.raises(SystemExit, match="143"):
        command_line("predict", *arguments(job), f"run.dir={out}")
    assert "3 of 6 pictures done" in capsys.readouterr().err
    assert list(counts(out)) == ["shot1.png", "shot2.png", "shot3.png"]
    command_line("predict", *arguments(job), f"run.dir={out}")
    assert len(calls) == 6
    assert_as_if_never_stopped(job, out)


def test_what_has_changed_since_a_stop_is_done_again(job, tmp_path, command_line, monkeypatch):
    job, out = job | {"predict.masks": False}, tmp_path / "out"
    calls = counting_pictures(monkeypatch, stop_at=3)
    with pytest.raises(SystemExit, match="143"):
        command_line("predict", *arguments(job), f"run.dir={out}")
    other = shutil.copytree(out, tmp_path / "other")
    call(predict, **job, run__dir=other, predict__score_threshold=1)
    assert list(counts(other).values()) == [0] * 6

    save(tmp_path / "in/shot1.png", curved_scenes(seed=4)[3].image)
    (tmp_path / "in/shot2.png").unlink()
    call(predict, **job, run__dir=out)
    assert len(calls) == 3 + 6 + 4
    whole = call(predict, **job, run__dir=tmp_path / "whole")
    assert counts(out) == counts(whole)
    assert contents(out / "overlays") == contents(whole / "overlays")


KILLED_AS_THE_FOURTH_OVERLAY_TAKES_ITS_NAME = """
import signal, sys
from segtrain.cli.app import main

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("overlays/shot4.jpg"):
        signal.raise_signal(signal.SIGKILL)

sys.addaudithook(kill)
main()
"""


def test_a_killed_predict_goes_on(job, tmp_path, monkeypatch):
    out = tmp_path / "out"
    done = shell("-c", KILLED_AS_THE_FOURTH_OVERLAY_TAKES_ITS_NAME, "predict", *arguments(job), f"run.dir={out}")
    assert done.returncode == -signal.SIGKILL, done.stderr
    done_before = len((out / ".segtrain-journal").read_text().splitlines()) - 1  # as far as its threads had come
    calls = counting_pictures(monkeypatch)
    call(predict, **job, run__dir=out)
    assert len(calls) == 6 - done_before >= 3
    assert_as_if_never_stopped(job, out)


def test_a_predictor_can_be_pickled(predictor):
    image = curved_scenes()[1].image
    wanted = predictor(image)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor))(image).scores, wanted.scores)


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
    sure = found[found.scores > 0.5]
    overlaps = box_iou(torch.from_numpy(sure.boxes), torch.from_numpy(sure.boxes)).triu(1).numpy()
    assert overlaps[sure.labels[:, None] == sure.labels].max() < 0.8  # as one object from two tiles or views would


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
        found = tiling.in_picture(Detections(seen, np.ones(len(seen), int), random.random(len(seen)), seen, seen), tile)
        parts.append(
            [
                Instances(own.boxes, own.labels, [None] * len(own), own.labels < 0, own.scores)
                for own in tiling.claimed(found, tile)
            ]
        )
    found = tiling.joined(parts).boxes
    assert len(found) == len(truth)
    assert (np.abs(found[:, None] - truth).max(-1).min(0) <= 0.51).all()
