"""The labelling loop's commands, with a model that has learned."""

import csv
import json
import shutil

import numpy as np
import pytest
from scenes import NAMES, TINY, arguments, call, curved_scenes, save, train_tiny, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import segtrain
from segtrain.checkpoint import Checkpoint
from segtrain.commands.evaluate import evaluate
from segtrain.commands.predict import predict
from segtrain.commands.review import review
from segtrain.prediction.duplicates import never_overlap
from segtrain.structures import Mask


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_review_ranks_planted_errors_first_and_near_copies_last(learned, tmp_path):
    made = curved_scenes(seed=7, count=12)
    made[1].boxes.pop(), made[1].masks.pop(), made[1].labels.pop()
    made[2].labels[0] = made[2].labels[0] % 3 + 1
    made[3].masks[0] = np.roll(made[3].masks[0], 1, 0) & (
        np.arange(len(made[3].image))[:, None] < np.mean(made[3].boxes[0][1::2])
    )
    made[5].image[made[5].masks[0]] = 20
    root = write_classes(tmp_path / "data", made)
    new = curved_scenes(seed=8, count=3)
    doubtful = (new[2].image * 0.45).astype(np.uint8)
    for name, image in (("clear", new[0].image), ("copy", made[0].image), ("=dim", doubtful), ("dim again", doubtful)):
        save(tmp_path / f"new/{name}.png", image)

    out = call(
        review, checkpoint=learned, data__root=root, input=tmp_path / "new", run__dir=tmp_path / "out", device="cpu"
    )
    suspects = rows(out / "suspects.csv")
    first = {
        kind: next(one for one in suspects if one["kind"] == kind)
        for kind in ("missing", "class", "outline", "spurious")
    }
    assert [one["image"] for one in first.values()] == [f"images/shot{n}.png" for n in (2, 3, 4, 6)]
    assert tuple(int(first["spurious"][key]) for key in ("x0", "y0", "x1", "y1")) == Mask.tight(made[5].masks[0]).box
    assert first["class"]["labelled_as"] == NAMES[made[2].labels[0] - 1] != first["class"]["found_as"]
    assert [one["score"] for one in suspects] == sorted((one["score"] for one in suspects), reverse=True)
    copies = {one["image"]: one["near_copy_of"] for one in rows(out / "label_next.csv")}
    assert sorted(list(copies)[:2]) == ["'=dim.png", "clear.png"]
    assert (copies["copy.png"], copies["dim again.png"]) == ("images/shot1.png (labelled)", "'=dim.png")
    assert (out / "report.html").read_text(encoding="utf-8").count('alt="Labels"') >= 4


def test_a_sweep_ends_with_a_comparison(learned, curved, tmp_path, command_line, capsys):
    config = Checkpoint.load(learned).config
    settings = TINY | {key: config[key] for key in ("data.image_size", "data.scale", "model.anchor_sizes")}
    settings |= {"data.root": curved, "train.max_steps": 1, "train.lr": 1e-9, "run.dir": tmp_path}
    del settings["model.weights"], settings["model.test_proposals"]
    command_line("train", *arguments(settings), f"model.weights=imagenet,{learned}", "--multirun")
    assert "better" in capsys.readouterr().out.splitlines()[-5]
    comparison = json.loads((tmp_path / "comparison/comparison.json").read_text())
    first, second = comparison["runs"]
    assert (first["name"], second["name"], second["verdict"]) == ("0", "1", "better")
    assert second["score"] == pytest.approx(json.loads((tmp_path / "1/metrics.json").read_text())["segm"]["AP"])
    assert "model.weights" in comparison["settings"] and "seed" not in comparison["settings"]

    command_line("compare", f"runs=[{learned},{tmp_path}/1]", "device=cpu", f"run.dir={tmp_path}/same")
    assert json.loads((tmp_path / "same/comparison.json").read_text())["runs"][1]["verdict"] == "no clear difference"
    with pytest.raises(SystemExit):
        command_line("compare", f"runs=[{learned},{tmp_path}/1]", f"data.root={curved}/train")
    assert "share no validation image" in capsys.readouterr().err


def test_thresholds_by_class_and_outlines_from_the_command_line(learned, curved, tmp_path, command_line, capsys):
    words = "predict", f"checkpoint={learned}", f"input={curved}/val/images", f"run.dir={tmp_path}/out", "device=cpu"
    command_line(*words, "predict.score_threshold={ÉCROU: 1, bolt:1}", "predict.formats=[geojson,imagej]")
    assert {one["class"] for one in rows(tmp_path / "out/objects.csv")} == {"washer"}
    totals = rows(tmp_path / "out/images.csv")
    assert [int(one["count_washer"]) for one in totals] == [scene.labels.count(3) for scene in curved_scenes()]
    for folder in ("geojson", "rois"):
        root = shutil.copytree(tmp_path / "out" / folder, tmp_path / folder / folder).parent
        shutil.copytree(curved / "val/images", root / "images")
        areas = [int(target["area"].sum()) for _, target in segtrain.load_dataset(root)]
        assert areas == [int(one["area_washer"]) for one in totals]
    with pytest.raises(SystemExit):
        command_line(*words, "predict.score_threshold={nut:0.5}")
    assert "names nut, but the classes are bolt" in capsys.readouterr().err


def test_a_corrected_folder_trains_and_the_run_evaluates(learned, labelled, curved, tmp_path):
    """Every training picture is corrected, so that none of data.root's own labels trains."""
    root = shutil.copytree(curved / "val", tmp_path / "first")
    found = call(predict, checkpoint=learned, input=root / "images", run__dir=tmp_path / "found", predict__masks=True)
    settings = {"data.val_root": labelled, "data.extra_roots": [found / "dataset"], "train.max_steps": 1}
    run = train_tiny(root, tmp_path / "run", **settings)
    assert [name.split("/")[0] for name in json.loads((run / "split.json").read_text())["train"]] == ["dataset"] * 6

    def scored(**settings):
        metrics = call(evaluate, checkpoint=run, run__dir=tmp_path / "scores", device="cpu", **settings)
        return metrics, len(json.loads((tmp_path / "scores/ground_truth.json").read_text())["images"])

    assert scored(data__split="train")[1] == 6
    assert scored(data__root=write_classes(tmp_path / "other", curved_scenes(seed=3, count=2)))[1] == 2
    shutil.rmtree(found)
    assert scored()[0]["segm"] == json.loads((run / "metrics.json").read_text())["segm"]


def test_the_validation_loss_falls_and_is_shown_everywhere(learned):
    first, last = Checkpoint.load(learned / "checkpoints/last.pt").progress.scores
    events = EventAccumulator(str(learned / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx([first["loss"], last["loss"]])
    assert first["loss"] > last["loss"] > 0
    assert json.loads((learned / "metrics.json").read_text())["val_loss"] in (first["loss"], last["loss"])
    assert {"val/count_error", "val_matching/iou_0.5"} <= set(events.Tags()["scalars"])
    assert "Training and validation loss" in (learned / "report.html").read_text(encoding="utf-8")


def test_duplicates_are_suppressed_only_if_validation_agrees_and_labels_never_overlap(learned, curved, tmp_path):
    saved, settings = Checkpoint.load(learned), {"run.dir": tmp_path, "device": "cpu"}
    plain, suppressed = (
        segtrain.evaluate(learned, settings=settings | {"predict.suppress_duplicates": on})["segm"]["AP"]
        for on in (False, True)
    )
    assert saved.spec.suppress_duplicates == (suppressed >= plain)
    assert saved.mask_ap == max(plain, suppressed)

    for number, shift in enumerate((0, 4)):
        save(tmp_path / "data/images/a.png", np.zeros((30, 30, 3), np.uint8))
        save(tmp_path / f"data/masks/a/{number}.png", np.roll(np.pad(np.full((10, 10), 255, np.uint8), 10), shift, 0))
    overlapping = segtrain.load_dataset(tmp_path / "data", masks="binary").images
    assert never_overlap(segtrain.load_dataset(curved).images) and not never_overlap(overlapping)


def test_without_validation_objects_ap_is_undefined_and_the_latest_is_best(tmp_path):
    empty = curved_scenes(seed=2, count=2)
    for scene in empty:
        scene.masks = [np.zeros_like(mask) for mask in scene.masks]
    write_classes(tmp_path / "data/train", curved_scenes())
    write_classes(tmp_path / "data/val", empty)
    settings = {"train.max_steps": 3, "train.validations": 3, "train.val_time_share": 1, "train.patience": 1}
    run = train_tiny(tmp_path / "data", tmp_path / "run", **settings)
    text = (run / "train.log").read_text(encoding="utf-8")
    assert "AP is undefined" in text and "the best so far" not in text
    assert (Checkpoint.load(run).step, Checkpoint.load(run).mask_ap) == (3, None)
