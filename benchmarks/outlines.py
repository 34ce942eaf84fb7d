"""Thin curves with and without the outline head, as a picture: `python benchmarks/outlines.py docs/outlines.png`."""

import json
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from measuring import REPO, row, run
from PIL import Image

import segtrain

sys.path.append(str(REPO / "data"))
import make_curves

STEPS, SIDE = 250, 192
SIDES = {"Without the outline head": ["model.outline_head=false"], "With it": []}


def main(scratch: Path, out: str) -> None:
    root = make_curves.write(scratch / "curves", SIDE)
    example = root / "val/images/00.png"
    pictures = {"The picture": Image.open(example).convert("RGB")}
    row("", "Dice of the curves", "Mask AP of the spots")
    for number, (title, settings) in enumerate(SIDES.items()):
        folder = scratch / f"run{number}"
        same = f"data.root={root}", f"train.max_steps={STEPS}", "model.weights=imagenet", "train.validations=1"
        run("train", *same, *settings, f"run.dir={folder}")
        metrics = json.loads((folder / "metrics.json").read_text())
        row(title, f"{metrics['pixels']['per_class']['curve']:.3f}", f"{metrics['segm']['per_class']['spot']:.3f}")
        found = segtrain.Predictor(folder)(example)
        masks = Image.new("RGB", (SIDE, SIDE), "white")
        for mask, label in zip(found.masks, found.labels):
            masks.paste(make_curves.COLOURS[label], mask.box, Image.fromarray(255 * mask.pixels))
        pictures[title] = masks

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items()):
        axes.imshow(picture, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1])
