"""What only a long run shows, on the bundled sample with a small step.

python benchmarks/long_run.py memory    # resident memory and open files over 2,000 steps and 40 validations
python benchmarks/long_run.py kills     # 20 kill -9s at random moments, half of them aimed at a save
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from measuring import gigabytes, row, run, start

SMALL = [
    *(
        "model.weights=imagenet",
        "model.trainable_layers=0",
        "data.image_size=64",
        "train.batch_size=1",
        "train.workers=1",
    ),
    *("model.box_rois=16", "model.mask_rois=1", "model.proposals=100", "model.test_proposals=5", "resume=auto"),
]


def logged_step(folder: Path) -> int:
    log = folder / "train.log"
    lines = [line for line in log.read_text().splitlines() if "%  step " in line] if log.exists() else []
    return int(lines[-1].split("step ")[1].split()[0]) if lines else 0


def memory(folder: Path) -> None:
    process = start(
        "train",
        *SMALL,
        f"run.dir={folder}",
        "train.max_steps=2000",
        "train.validations=40",
        "train.val_time_share=1",
        "train.save_every_seconds=30",
    )
    samples = []
    while process.poll() is None:
        if 0 < (step := logged_step(folder)) < 2000:
            samples.append((step, gigabytes("VmRSS", process.pid), len(os.listdir(f"/proc/{process.pid}/fd"))))
        time.sleep(1)
    row("Steps", "Most resident memory", "Most open files")
    row(*["---"] * 3)
    for first in range(0, 2000, 500):
        _, resident, files = zip(*(sample for sample in samples if first <= sample[0] < first + 500))
        row(f"{first} to {first + 500}", f"{max(resident):.2f} GB", max(files))


def kills(folder: Path) -> None:
    settings, during_a_save = [*SMALL, "train.max_steps=150", "train.log_every_steps=1", "train.validations=1"], 0
    for kill in range(20):
        began, process = (
            time.time(),
            start("train", *settings, f"run.dir={folder}/killed", "train.save_every_seconds=0.2"),
        )
        saving = folder / f"killed/checkpoints/.last.pt.{process.pid}.partial"
        while not saving.exists():
            assert process.poll() is None and time.time() - began < 300, "the run did not resume"
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.2 if kill % 2 else 2))
        process.kill()
        process.wait()
        during_a_save += saving.exists()
    weights = []
    for name in ("killed", "whole"):
        run("train", *settings, f"run.dir={folder}/{name}")
        weights.append(torch.load(folder / name / "checkpoints/last.pt", weights_only=True)["model"])
    same = all(torch.equal(value, weights[1][key]) for key, value in weights[0].items())
    print(
        f"Resumed after all 20 kills, {during_a_save} of them during a save. Same bits as a run never stopped: {same}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"memory": memory, "kills": kills}[sys.argv[1]](Path(scratch))
