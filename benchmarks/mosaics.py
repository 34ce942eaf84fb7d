"""Large pictures: mosaics of a run's own validation images. The run must have trained at a fixed scale.

python benchmarks/mosaics.py RUN_DIR [tiles] [large]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measuring import alone, row, run
from PIL import Image

from segtrain.checkpoint import Checkpoint
from segtrain.config.options import configure
from segtrain.data.dataset import Images, open_data

CELL = 256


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tiles, large)}
    for wanted in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[wanted](sys.argv[1], validation_images(sys.argv[1]), Path(folder))
