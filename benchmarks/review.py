"""How many planted errors `segtrain review` finds, and whether its doubt about a picture follows its mistakes.

python benchmarks/review.py DATA_DIR FOLDER [--minutes 5] [--seed 0]

It copies the data set into FOLDER as COCO JSON with 20 errors of each kind, trains on that, and reviews it. Run it
again with the same FOLDER to review without training.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from measuring import row, run
from scipy.stats import spearmanr
from torchvision.ops import box_iou

import segtrain
from segtrain.data.dataset import Images
from segtrain.data.masks.codes import union
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.mistakes import sort_mistakes
from segtrain.evaluation.scoring import score
from segtrain.prediction.formats import coco_entries
from segtrain.structures import Instances, Mask, Size, Threshold

PLANTED, TOP = 20, 60
SHIFT = 0.35  # A poor outline is the true one, moved by this share of its width.
FOUND_IOU = 0.3  # between a suspect's box and the planted error's
Planted = dict[str, list[tuple[str, list[int]]]]  # by kind, each one's image and box


def moved(mask: Mask, x: int, y: int, size: Size) -> Mask:
    return Mask(x, y, mask.pixels).cropped((0, 0, size[1], size[0]))


def plant(kind: str, truth: Instances, size: Size, classes: int, random: np.random.Generator) -> tuple[Instances, Mask]:
    """One error, on an object drawn without regard to its size or class. An empty mask says that it did not fit."""
    masks, labels, k = list(truth.masks), truth.labels.tolist(), int(random.integers(len(truth)))
    mask, (height, width) = masks[k], masks[k].pixels.shape
    if kind == "missing":
        del masks[k], labels[k]
    elif kind == "class":
        labels[k] = (labels[k] + int(random.integers(classes - 1))) % classes + 1
    elif kind == "outline":
        mask = masks[k] = moved(mask, mask.x + int(random.choice([-1, 1])) * max(round(SHIFT * width), 1), mask.y, size)
    else:  # a copy of the object, where none of its class is
        mask = moved(mask, int(random.integers(size[1] - width + 1)), int(random.integers(size[0] - height + 1)), size)
        if union(truth[truth.labels == labels[k]].masks).cropped(mask.box).area:
            return truth, Mask.empty()
        masks, labels = [*masks, mask], [*labels, labels[k]]
    return Instances.from_masks(masks, labels), mask


def write_with_errors(splits: dict[str, Images], root: Path, seed: int) -> Planted:
    random, names = np.random.default_rng(seed), splits["train"].class_names
    places = [(split, i) for split, images in splits.items() for i in range(len(images))]
    truths = {(split, i): splits[split].truth(i) for split, i in places}
    chances = np.array([len(truths[place]) for place in places], float)
    kinds = ["missing", "spurious", "outline", *(["class"] if len(names) > 1 else [])]
    planted: Planted = {kind: [] for kind in kinds}
    for kind in kinds:
        while len(planted[kind]) < PLANTED:
            split, i = place = places[random.choice(len(places), p=chances / chances.sum())]
            name = f"{split}_{i}{Path(splits[split].path(i)).suffix}"
            changed, mask = plant(kind, truths[place], splits[split].size(i), len(names), random)
            earlier = [box for own in planted.values() for image, box in own if image == name]
            if mask.area and not _fits(list(mask.box), earlier):
                truths[place] = changed
                planted[kind].append((name, list(mask.box)))

    for split, images in splits.items():
        (root / split).mkdir(parents=True)
        listed, entries = [], []
        for i in range(len(images)):
            name, size = f"{split}_{i}{Path(images.path(i)).suffix}", images.size(i)
            shutil.copy(images.path(i), root / split / name)
            listed.append({"id": i + 1, "file_name": name, "height": size[0], "width": size[1]})
            entries += coco_entries(truths[split, i], size, i + 1, range(1, len(names) + 1))
        content = {
            "images": listed,
            "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
            "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
        }
        (root / split / "annotations.json").write_text(json.dumps(content))
    return planted


def _fits(box: list[int], others: list[list[int]]) -> bool:
    return bool(others) and bool(box_iou(torch.tensor([box]), torch.tensor(others)).max() >= FOUND_IOU)


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def report(folder: Path) -> None:
    suspects = _rows(folder / "review/suspects.csv")
    for kind, errors in json.loads((folder / "planted.json").read_text()).items():
        top = [one for one in suspects if one["kind"] == kind][:TOP]
        boxes = [(one["image"], [int(one[key]) for key in ("x0", "y0", "x1", "y1")]) for one in top]
        found = sum(_fits(box, [other for image, other in boxes if image == name]) for name, box in errors)
        row(kind, f"{found} of {PLANTED} in the top {TOP}")

    # The validation pictures stand in for unlabelled ones, since their mistakes can be counted.
    doubts = {one["image"]: float(one["score"]) for one in _rows(folder / "review/label_next.csv")}
    truth, results = (json.loads((folder / f"run/{name}.json").read_text()) for name in ("ground_truth", "predictions"))
    metrics = json.loads((folder / "run/metrics.json").read_text())
    scored = score(truth, results, metrics["max_detections"])
    mistakes = sort_mistakes(scored, Matches.of(scored), Threshold(metrics["at_threshold"]["score_threshold"]))
    wrong = mistakes.true + mistakes.found - 2 * mistakes.right
    ranked = [doubts[image["file_name"]] for image in scored.truth["images"]]
    row(
        "Rank correlation with a picture's mistakes",
        f"doubt {spearmanr(ranked, wrong)[0]:.2f}",
        f"objects found {spearmanr(mistakes.found, wrong)[0]:.2f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", default="5")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    place = arguments.folder
    if not (place / "run/metrics.json").exists():
        parts = {split: segtrain.load_dataset(arguments.data, split).images for split in ("train", "val")}
        errors = write_with_errors(parts, place / "data", arguments.seed)
        (place / "planted.json").write_text(json.dumps(errors))
        run(
            "train",
            f"data.root={place}/data",
            f"run.dir={place}/run",
            f"train.max_minutes={arguments.minutes}",
            "model.weights=imagenet",
        )
    seconds, _ = run("review", f"checkpoint={place}/run", f"input={place}/data/val", f"run.dir={place}/review")
    row("review", f"{seconds:.0f} s")
    report(place)
