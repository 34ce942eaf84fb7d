import json
import os

import numpy as np
import pytest
import torch
import yaml
from scenes import NAMES, call, curved_scenes, mask_ious, opened, resume, scenes, train_tiny, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import segtrain
from segtrain.checkpoint import Checkpoint
from segtrain.commands.check import check
from segtrain.commands.predict import predict
from segtrain.config.options import AUTO, flatten
from segtrain.model import weights


def test_it_learns_shapes_on_pictures_that_it_has_not_seen(learned):
    metrics = json.loads((learned / "metrics.json").read_text())
    assert metrics["segm"]["AP"] >= 0.55
    assert metrics["segm"]["AP50"] >= 0.95
    assert list(metrics["segm"]["per_class"]) == NAMES
    assert (metrics["train"]["steps"], metrics["train"]["images"]) == (160, 320)
    predictor, own, mirrored, filled = segtrain.Predictor(learned, "cpu"), [], [], []
    for scene in curved_scenes():
        found = predictor(scene.image).full_masks(scene.image.shape[:2])
        for mask, (x0, y0, x1, y1) in zip(scene.masks, scene.boxes):
            mirror_image, box = np.zeros_like(mask), np.zeros_like(mask)
            mirror_image[y0:y1, x0:x1], box[y0:y1, x0:x1] = mask[y0:y1, x0:x1][:, ::-1], True
            for ious, iou in zip((own, mirrored, filled), mask_ious([mask, mirror_image, box], found).max(1)):
                ious.append(iou)
    assert np.mean(own) > 0.8
    assert np.mean(mirrored) < 0.65
    assert np.mean(filled) < 0.65


def test_what_a_run_writes(learned):
    settings = flatten(yaml.safe_load((learned / "config.yaml").read_text(encoding="utf-8")))
    assert not [key for key, value in settings.items() if value == AUTO and key.startswith(("model.", "augment."))]
    last, best = (torch.load(learned / f"checkpoints/{name}.pt", weights_only=True) for name in ("last", "best"))
    assert (last["step"], last["format_version"], last["class_names"], best["training"]) == (160, 2, NAMES, None)
    assert best["mask_ap"] == max(point["mask_AP"] for point in last["progress"]["scores"])
    events = EventAccumulator(str(learned / "tensorboard")).Reload()
    wanted = {
        "loss/mask",
        "loss/rpn_box_reg",
        "train/lr",
        "train/images_per_second",
        "train/data_wait_share",
        "val/mask_AP",
        "val_mask_AP_per_class/bolt",
    }
    assert wanted <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("val/mask_AP")] == [80, 160]
    assert events.Tags()["images"]
    assert events.PluginTagToContent("hparams")
    assert "mask AP" in (learned / "train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "torchvision", "model.engine": "torchvision"},
        {"model.name": "maskrcnn_resnet50_fpn_v2", "train.amp": True},
        {"model.name": "maskrcnn_resnet50_fpn_v2", "model.engine": "torchvision", "train.amp": True},
        {"model.weights": "none", "model.trainable_layers": 5, "train.amp": "bf16", "train.accumulate": 2},
        {"train.amp": "fp16", "data.image_size": 32, "train.batch_size": 1, "model.mask_rois": 1, "train.max_steps": 1},
    ],
    ids=str,
)
def test_other_recipes_models_and_precisions_train(tmp_path, monkeypatch, settings):
    first, load_start = {}, weights.load_start

    def noting_the_first_weights(model, *start):
        load_start(model, *start)
        first.update({key: weight.detach().clone() for key, weight in model.named_parameters()})

    monkeypatch.setattr(weights, "load_start", noting_the_first_weights)
    settings = {"train.weight_decay": 0} | settings  # so that only a gradient moves a weight
    made = scenes()
    root, val_root = write(tmp_path / "a", made[:5]), write(tmp_path / "b", made[5:])
    run = train_tiny(root, tmp_path / "run", **{"train.max_steps": 2, "data.val_root": val_root} | settings)
    saved = Checkpoint.load(run)
    assert saved.progress.skipped < saved.step
    assert all(value.isfinite().all() for value in saved.model.values())
    for layer in ("rpn.head.cls_logits", "roi_heads.box_head", "roi_heads.mask_predictor", "backbone.fpn"):
        assert any(not torch.equal(saved.model[key], first[key]) for key in first if key.startswith(layer)), layer


def test_patience_stops_a_run_that_is_not_improving(labelled, tmp_path):
    settings = {
        "train.max_steps": 40,
        "train.validations": 40,
        "train.val_time_share": 1,
        "train.patience": 2,
        "train.lr": 1e-12,
    }
    assert json.loads((train_tiny(labelled, tmp_path, **settings) / "metrics.json").read_text())["train"]["steps"] == 3


def test_file_names_that_are_not_utf_8_go_all_the_way(tmp_path):
    made = scenes()
    for scene in made:
        scene.name += os.fsdecode(b"caf\xe9")
    root = write(tmp_path / os.fsdecode(b"donn\xe9es"), made)
    run = train_tiny(root, tmp_path / "run", **{"train.max_steps": 1})
    assert resume(run, train__max_steps=2).metrics["train"]["steps"] == 2
    split = json.loads((run / "split.json").read_text())
    assert len(set(split["train"] + split["val"])) == len(made)
    scored = segtrain.evaluate(run, settings={"data.root": root, "run.dir": tmp_path / "scores"})["scored"]
    assert scored.startswith("the validation split that the run recorded")
    assert call(check, data__root=root, run__dir=tmp_path / "check")["splits"] == split
    out = call(predict, checkpoint=run, input=root / "images", run__dir=tmp_path / "found")
    assert len(list((out / "overlays").iterdir())) == len(made)


def test_pictures_that_trained_the_first_weights_never_validate_in_any_later_generation(tmp_path):
    def trained(name, made, first):
        settings = {
            "model.weights": first,
            "train.max_steps": 1,
            "data.val_fraction": 0.5,
            "data.split_seed": len(made),
        }
        run = train_tiny(write(tmp_path / "data" / name, made), tmp_path / name, **settings)
        return {side: set(names) for side, names in json.loads((run / "split.json").read_text()).items()}

    made = scenes(count=16)
    first = trained("first", made[:8], "imagenet")
    second = trained("second", made[6:13], tmp_path / "first")
    third = trained("third", made, tmp_path / "second")
    assert not second["val"] & first["train"]
    assert not third["val"] & (first["train"] | second["train"])
    unaware = set(opened(tmp_path / "data/third", val_fraction=0.5, split_seed=len(made)).names()["val"])
    assert unaware & second["train"]
    assert unaware & (first["train"] - second["train"])

    seen = [scene for scene in made if any(f"{scene.name}.png" in name for name in first["train"])]
    with pytest.raises(segtrain.SegtrainError, match=r"trained the first weights.*so none can validate"):
        trained("fourth", seen, tmp_path / "third")
