"""Mask AP against training time, for recipe=auto and for stock settings on the stock engine.

Each point is a run of its own, since the schedule fits the length. Runs already in --out are not repeated.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from measuring import row, run

SIDES = {"auto": [], "stock": ["recipe=torchvision", "model.engine=torchvision", "train.validations=1"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--auto", type=float, nargs="*", default=[2, 5, 15], metavar="MINUTES")
    parser.add_argument("--stock", type=float, nargs="*", default=[5, 15], metavar="MINUTES")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    options = parser.parse_args()

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    row("Settings", "Minutes", "Steps", "Mask AP", "AP50", "Box AP", "Dice")
    row(*["---"] * 7)
    for side, settings in SIDES.items():
        scores = []
        for minutes in getattr(options, side):
            folder = options.out / f"{options.data.name}_{side}_{minutes:g}"
            if not (folder / "metrics.json").exists():
                given = f"data.root={options.data}", f"train.max_minutes={minutes}", f"model.weights={options.weights}"
                run("train", *given, *settings, f"run.dir={folder}", "resume=auto")
            metrics = json.loads((folder / "metrics.json").read_text())
            scores.append(metrics["segm"]["AP"])
            figures = scores[-1], metrics["segm"]["AP50"], metrics["bbox"]["AP"], metrics["pixels"]["dice"]
            row(side, f"{minutes:g}", metrics["train"]["steps"], *(f"{value:.3f}" for value in figures))
        axes.plot(getattr(options, side), scores, "o-", label={"auto": "recipe=auto", "stock": "stock settings"}[side])
    axes.set(xlabel="minutes of training", ylabel="mask AP", title=options.data.name, xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(options.out / f"{options.data.name}.png", dpi=110)


if __name__ == "__main__":
    main()
