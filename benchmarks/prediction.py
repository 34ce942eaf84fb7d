"""Prediction and the exports, with a trained model on real pictures.

python benchmarks/prediction.py RUN_DIR [DATA_DIR] [--only predictor command scores folder memory]

The pictures are the validation images of DATA_DIR, which is by default the run's own data.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import alone, gigabytes, row, run, side_by_side
from PIL import Image
from stock import Stock

import segtrain
from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.commands.model_data import ModelData
from segtrain.config.options import configure
from segtrain.model.spec import PROPOSALS_PER_DETECTION, STOCK_PROPOSALS, detection_limit

MANY_PICTURES = 1000


class Bench:
    def __init__(self, run_dir: str, data: str | None, scratch: Path) -> None:
        self.checkpoint, self.scratch, self.data = (
            str(checkpoint_file(run_dir)),
            scratch,
            {"data.root": data} if data else {},
        )
        self.saved = Checkpoint.load(run_dir)
        images, _ = ModelData.open(self.saved, configure(self.data)).images("val")
        self.paths = [images.path(i) for i in range(len(images))]
        self.exported = cache(self._exported)

    def predictor(self) -> None:
        """From a file to its masks, a picture at a time. The sides take turns on each picture."""
        sides: dict[str, Callable[[str], Any]] = {
            "stock": Stock(self.checkpoint),
            "defaults": segtrain.Predictor(self.checkpoint),
            "float32": segtrain.Predictor(self.checkpoint, amp=False),
            "ONNX": segtrain.Predictor(self.exported("onnx")),
            "ONNX in int8": segtrain.Predictor(self.exported("onnx", "export.int8=true")),
        }
        for side in sides.values():
            side(self.paths[0])
        seconds = np.array([side_by_side([partial(one, path) for one in sides.values()], 1, 0) for path in self.paths])
        for name, own in zip(sides, seconds.T):
            ratios = f"{seconds[:, 0].sum() / own.sum():.2f}x", f"worst picture {(seconds[:, 0] / own).min():.2f}x"
            row(f"Predictor, {name}" if name != "stock" else name, f"{own.sum():.1f} s", *ratios)

    def command(self) -> None:
        """Whole commands, start-up included. Stock's script writes only results, and so does segtrain at first."""
        began = time.perf_counter()
        script = Path(__file__).with_name("stock.py")
        subprocess.run([sys.executable, script, self.checkpoint, self.scratch / "stock.json", *self.paths], check=True)
        stock = time.perf_counter() - began
        row("stock's script", f"{stock:.1f} s")
        plain, int8 = "predict.overlays=false", self.exported("onnx", "export.int8=true")
        for name, model, *settings in (
            ("defaults, without overlays", self.checkpoint, plain),
            ("defaults", self.checkpoint),
            ("float32", self.checkpoint, "predict.amp=false"),
            ("ONNX in int8", int8),
        ):
            seconds, _ = self._predicted(model, len(self.paths), *settings)
            row(f"predict, {name}", f"{seconds:.1f} s", f"{stock / seconds:.2f}x")

    def folder(self) -> None:
        """With overlays and tables, on one picture and on many."""
        for count in (1, MANY_PICTURES):
            row(f"predict, {count} pictures", f"{self._predicted(self.checkpoint, count)[0]:.1f} s")

    def scores(self) -> None:
        proposals = max(STOCK_PROPOSALS, PROPOSALS_PER_DETECTION * self.saved.spec.max_detections)
        slow = {"predict.amp": False, "predict.min_objectness": 0, "model.test_proposals": proposals}
        for name, model, settings in (
            ("slow settings", self.checkpoint, slow),
            ("defaults", self.checkpoint, {}),
            ("float32", self.checkpoint, {"predict.amp": False}),
            ("predict.flip=true", self.checkpoint, {"predict.flip": True}),
            ("ONNX", self.exported("onnx"), {}),
            ("ONNX in int8", self.exported("onnx", "export.int8=true"), {}),
        ):
            given = [f"{key}={value}" for key, value in (self.data | settings).items()]
            run("evaluate", f"checkpoint={model}", f"run.dir={self.scratch}/scores", *given)
            metrics = json.loads((self.scratch / "scores/metrics.json").read_text())
            row(name, f"mask AP {metrics['segm']['AP']:.4f}", f"Dice {metrics['pixels']['dice']:.4f}")
        scores = torch.load(self.exported("torchvision"), weights_only=True)["scores"]["export"]
        row("the torchvision loader", f"mask AP {scores['mask_AP']:.4f}", f"Dice {scores['dice']:.4f}")

    def memory(self) -> None:
        """Of one 1000 px picture, as if the fullest training picture had held more objects."""
        picture = np.asarray(Image.open(self.paths[0]).convert("RGB"))
        repeated = np.pad(picture, [(0, 1000), (0, 1000), (0, 0)], "symmetric")[:1000, :1000]
        for objects in (100, 5000, 20_000):
            limit = detection_limit(objects)
            spec = replace(self.saved.spec, max_detections=limit, test_proposals=PROPOSALS_PER_DETECTION * limit)
            replace(self.saved, spec=spec).save(self.scratch / "crowded.pt")
            row(f"{objects} objects in training", f"{alone(_peak, self.scratch / 'crowded.pt', repeated):.2f} GB")

    def _exported(self, kind: str, *settings: str) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        data = [f"{key}={value}" for key, value in self.data.items()]
        seconds, _ = run(
            "export", f"checkpoint={self.checkpoint}", f"format={kind}", f"run.dir={folder}", *data, *settings
        )
        (model,) = folder.glob("model.*")
        row(" ".join([f"export format={kind}", *settings]), f"{seconds:.0f} s", f"{model.stat().st_size / 1e6:.0f} MB")
        return str(model)

    def _predicted(self, model: str, count: int, *settings: str) -> tuple[float, float]:
        """On `count` copies of the pictures, taken in turn."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            Path(folder, "in").mkdir()
            for number, path in enumerate(islice(cycle(self.paths), count)):
                shutil.copy(path, Path(folder, "in", f"{number}{Path(path).suffix}"))
            return run("predict", f"checkpoint={model}", f"input={folder}/in", f"run.dir={folder}/out", *settings)


def _peak(checkpoint: Path, picture: np.ndarray) -> float:
    segtrain.Predictor(checkpoint)(picture)
    return gigabytes()


if __name__ == "__main__":
    parts = "predictor", "command", "scores", "folder", "memory"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("data", nargs="?")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.run_dir, arguments.data, Path(scratch))
        for part in arguments.only:
            getattr(bench, part)()
