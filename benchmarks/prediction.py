"""A trained model in use, on mosaics of its own validation images. The run must have trained at a fixed scale.

python benchmarks/prediction.py RUN_DIR [evaluate] [tiles] [large] [exports]
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import alone, row, run
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import segtrain
from segtrain.checkpoint import Checkpoint
from segtrain.config.options import configure
from segtrain.data.dataset import Images, open_data
from segtrain.evaluation.evaluator import DatasetEvaluator
from segtrain.evaluation.scoring import score
from segtrain.model.build import restored_model

CELL = 256
Found = dict[str, np.ndarray]


def validation_images(run_dir: str) -> Images:
    settings = {key: value for key, value in Checkpoint.load(run_dir).config.items() if key.startswith("data.")}
    return open_data(configure(settings).data).splits["val"]


def mosaics(images: Images, root: Path, cells: int, count: int, objects_per_cell: float | None = None) -> int:
    """Write square mosaics of the images' top left corners; return the objects in all.

    With `objects_per_cell`, each cell is drawn from those that keep the running count nearest to that rate.
    """
    window, random, total = (0, 0, CELL, CELL), np.random.default_rng(0), 0
    pieces = [(images.picture(i)[:CELL, :CELL], images.truth(i, window)) for i in range(len(images))]
    sizes = np.array([len(truth) for _, truth in pieces])
    for n in range(count):
        picture, ids, number = (
            np.zeros((cells * CELL, cells * CELL, 3), np.uint8),
            np.zeros((cells * CELL,) * 2, np.uint16),
            0,
        )
        for k in range(cells * cells):
            nearest = np.argsort(np.abs(number + sizes - (k + 1) * (objects_per_cell or 0)))[:4]
            pixels, truth = pieces[
                random.choice(nearest) if objects_per_cell else (n * cells * cells + k) % len(pieces)
            ]
            place = np.s_[k // cells * CELL : (k // cells + 1) * CELL, k % cells * CELL : (k % cells + 1) * CELL]
            picture[place] = pixels
            for mask in truth.masks:
                number += 1
                ids[place][mask.slices][mask.pixels > 0] = number
        for folder, values in (("images", picture), ("masks", ids)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / folder / f"{n}.png", compress_level=1)
        total += number
    return total


def evaluated(run_dir: str, out: Path, *settings: str) -> tuple[float, dict[str, Any]]:
    seconds, _ = run("evaluate", f"checkpoint={run_dir}", f"run.dir={out}", *settings)
    return seconds, json.loads((out / "metrics.json").read_text())


def as_results(found: Found, image_id: Any, category_ids: list) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[label - 1],
            "score": float(confidence),
            "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
            "segmentation": coco_mask.encode(np.asfortranarray(mask[0] > 0.5)),
        }
        for box, label, confidence, mask in zip(*(found[key] for key in ("boxes", "labels", "scores", "masks")))
    ]


def with_torch(model: torch.nn.Module) -> Callable[[torch.Tensor], Found]:
    return torch.no_grad()(lambda image: {key: value.numpy() for key, value in model([image])[0].items()})


def stock_evaluation(run_dir: str, root: Path, out: Path, limit: int) -> None:
    """What a user would write: torchvision's forward pass at the same scale and limits, then pycocotools."""
    saved, truth, results = Checkpoint.load(run_dir), COCO(), []
    spec = replace(saved.spec, max_detections=limit, test_proposals=saved.spec.limits(limit).proposals)
    detect = with_torch(restored_model(spec.as_stock(), saved.model).eval())
    truth.dataset = json.loads((out / "ground_truth.json").read_text())
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        for entry in truth.dataset["images"]:
            image = torch.from_numpy(np.array(Image.open(root / entry["file_name"]))).permute(2, 0, 1) / 255
            results += as_results(detect(image), entry["id"], saved.data.category_ids)
        for kind in ("segm", "bbox"):
            scorer = COCOeval(truth, truth.loadRes(results), kind)  # type: ignore[arg-type]
            scorer.params.maxDets = [1, 10, limit]
            scorer.evaluate()
            scorer.accumulate()


def evaluate(run_dir: str, images: Images, scratch: Path) -> None:
    objects = mosaics(images, scratch / "dense", cells=2, count=20, objects_per_cell=75)
    ours, metrics = evaluated(run_dir, scratch / "out", f"data.root={scratch}/dense")
    half, in_half = evaluated(run_dir, scratch / "out", f"data.root={scratch}/dense", "predict.amp=true")
    began = time.perf_counter()
    alone(stock_evaluation, run_dir, scratch / "dense", scratch / "out", metrics["max_detections"])
    stock = time.perf_counter() - began
    row(
        f"Evaluating 20 images of {objects // 20} objects",
        f"stock {stock:.1f} s",
        f"segtrain {ours:.1f} s",
        f"{stock / ours:.2f}x",
    )
    row(
        "with predict.amp=true",
        f"{half:.1f} s",
        f"{stock / half:.2f}x",
        f"mask AP {in_half['segm']['AP']:.4f} against {metrics['segm']['AP']:.4f}",
    )


def tiles(run_dir: str, images: Images, scratch: Path) -> None:
    objects = mosaics(images, scratch / "mosaic", cells=5, count=1)
    for size in ("null", 1024, 512):
        _, metrics = evaluated(run_dir, scratch / "out", f"data.root={scratch}/mosaic", f"predict.tile_size={size}")
        row(f"A 1280 px mosaic of {objects} objects, predict.tile_size={size}", f"mask AP {metrics['segm']['AP']:.4f}")


def large(run_dir: str, images: Images, scratch: Path) -> None:
    for cells in (10, 40):
        objects = alone(mosaics, images, scratch / f"{cells}", cells, 1, 10_000 / 40**2)
        seconds, peak = run(
            "predict",
            f"checkpoint={run_dir}",
            "predict.amp=true",
            f"input={scratch}/{cells}/images",
            f"run.dir={scratch}/out",
        )
        found = len(json.loads((scratch / "out/predictions.json").read_text()))
        row(
            f"Predicting {(cells * CELL) ** 2 / 1e6:.0f} megapixels",
            f"{found} objects found of {objects}",
            f"{seconds:.0f} s",
            f"{peak:.2f} GB",
        )


def exports(run_dir: str, images: Images, scratch: Path) -> None:
    import onnxruntime

    run("export", f"checkpoint={run_dir}", "format=onnx", f"run.dir={scratch}")
    session = onnxruntime.InferenceSession(scratch / "model.onnx")
    truth = DatasetEvaluator(images, images.class_names).truth
    names = [output.name for output in session.get_outputs()]
    models = {
        "load_model": with_torch(segtrain.load_model(run_dir)),
        "format=onnx": lambda image: dict(zip(names, session.run(None, {"image": image.numpy()}))),
    }
    figures = {
        "evaluate": evaluated(run_dir, scratch / "out")[1],
        "predict.flip=true": evaluated(run_dir, scratch / "out", "predict.flip=true")[1],
    }
    for name, detect in models.items():
        results = []
        for i, image_id in enumerate(images.ids):
            image = torch.from_numpy(np.array(images.picture(i))).permute(2, 0, 1) / 255
            results += as_results(detect(image), image_id, images.category_ids)
        figures[name] = score(truth, results, figures["evaluate"]["max_detections"]).metrics
    for name, metrics in figures.items():
        row(name, f"box AP {metrics['bbox']['AP']:.4f}", f"mask AP {metrics['segm']['AP']:.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (evaluate, tiles, large, exports)}
    for wanted in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[wanted](sys.argv[1], validation_images(sys.argv[1]), Path(folder))
