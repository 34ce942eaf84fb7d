"""Box and mask AP of 20 generated images of 300 objects, by each scorer that is installed."""

import contextlib
import importlib
import io
import time
from typing import Any

import numpy as np
from measuring import row

from segtrain.model.parity import random_sample
from segtrain.prediction.formats import coco_entries

SIZE = 512, 512
SCORERS = {  # the homes of COCO and COCOeval
    "pycocotools": ("pycocotools.coco.COCO", "pycocotools.cocoeval.COCOeval"),
    "faster-coco-eval": ("faster_coco_eval.COCO", "faster_coco_eval.COCOeval_faster"),
    "hotcoco": ("hotcoco.COCO", "hotcoco.COCOeval"),
}


def entries(shift: int) -> list[dict[str, Any]]:
    random, found = np.random.default_rng(0), []
    for n in range(20):
        truth = random_sample(SIZE, 300, 1, seed=n, largest=0.06).truth
        moved = truth.with_masks(mask._replace(x=max(mask.x - shift, 0)) for mask in truth.masks)
        found += coco_entries(moved, SIZE, n + 1, [1])
    return [entry | {"id": number, "score": random.random()} for number, entry in enumerate(found, 1)]


def main() -> None:
    images = [{"id": n + 1, "height": SIZE[0], "width": SIZE[1], "file_name": str(n)} for n in range(20)]
    for name, homes in SCORERS.items():
        try:
            index, evaluator = (
                getattr(importlib.import_module(home.rpartition(".")[0]), home.rpartition(".")[2]) for home in homes
            )
        except ImportError:
            continue
        sets = [
            {"images": images, "categories": [{"id": 1, "name": "a"}], "annotations": entries(shift)}
            for shift in (0, 2)
        ]
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            indexes = [index(), index()]
            for one, content in zip(indexes, sets):
                one.dataset = content
                one.createIndex()
            for kind in ("bbox", "segm"):
                scorer = evaluator(*indexes, kind)
                scorer.params.maxDets = [1, 10, 400]
                scorer.evaluate()
                scorer.accumulate()
        row(
            name,
            f"{time.perf_counter() - began:.2f} s",
            f"mask AP {np.mean(scorer.eval['precision'][..., 0, -1]):.12f}",
        )


if __name__ == "__main__":
    main()
