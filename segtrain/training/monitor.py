"""Showing a run as it goes: the progress bar, log lines and TensorBoard."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from segtrain.console import duration, log, on_terminal, some
from segtrain.distributed import World
from segtrain.training.progress import Progress

MOST_CURVE_POINTS = 1000


class StepRecord(NamedTuple):
    number: int
    names: list[str]
    values: Tensor  # each loss, then the gradient's norm; still on the device
    waited: float


class Monitor:
    def __init__(self, folder: Path, progress: Progress, world: World, scaled: bool) -> None:
        """`scaled` says that the loss is scaled for fp16, where a few skipped steps are routine."""
        self.progress, self.world, self.scaled = progress, world, scaled
        self.records: list[StepRecord] = []
        self.loss_names: list[str] = []
        self.logged = progress.images, progress.seconds
        self.board: Any = None
        if world.leads:
            from torch.utils.tensorboard import SummaryWriter

            # What a killed run logged after its last checkpoint is dropped, so that curves do not overlap.
            self.board = SummaryWriter(folder / "tensorboard", purge_step=progress.steps + 1, flush_secs=10)
        shown = world.leads and on_terminal()
        self.bar = tqdm(
            total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=not shown, leave=False, dynamic_ncols=True
        )

    def record(self, names: list[str], losses: dict[str, Tensor], norm: Tensor, waited: float) -> None:
        self.loss_names = [name.removeprefix("loss_") for name in losses]
        self.records.append(StepRecord(self.progress.steps, names, torch.stack([*losses.values(), norm]), waited))

    def flush(self, done: float, rate: float) -> None:
        """Read the recorded steps back from the device, in one go, and log them. All ranks call this together."""
        records, self.records, progress = self.records, [], self.progress
        if not records:
            return
        shared = self.world.gather(
            (torch.stack([record.values for record in records]).cpu().numpy(), [r.names for r in records])
        )
        values = np.stack([own for own, _ in shared])  # [ranks, steps, losses + 1]
        good = np.isfinite(values[0, :, -1])
        for i, record in enumerate(records):
            progress.bad_in_a_row = 0 if good[i] else progress.bad_in_a_row + 1
            if not good[i]:
                progress.skipped += 1
                cause = (
                    "loss"
                    if not np.isfinite(values[:, i, :-1]).all()
                    else "fp16 gradient"
                    if self.scaled
                    else "gradient"
                )
                log.warning(
                    f"Step {record.number} was skipped: its {cause} is not finite. Images: "
                    f"{some([n for _, names in shared for n in names[i]], 64)}"
                )

        seconds = max(progress.seconds - self.logged[1], 1e-9)
        speed, self.logged = (progress.images - self.logged[0]) / seconds, (progress.images, progress.seconds)
        scalars = {
            "train/lr": rate,
            "train/images_per_second": speed,
            "train/data_wait_share": sum(r.waited for r in records) / seconds,
        }
        total = math.nan
        if good.any():
            losses = dict(zip(self.loss_names, values[:, good, :-1].sum(0).mean(0).tolist()))
            total = sum(losses.values())
            scalars |= {f"loss/{name}": value for name, value in (losses | {"total": total}).items()}
            scalars["train/gradient_norm"] = float(values[0, good, -1].mean())
            self._add_point({"step": progress.steps, **losses})
        self.scalars(scalars)
        left = duration(progress.elapsed * (1 - done) / max(done, 1e-9))
        status = f"step {progress.steps}  loss {total:.3f}  {speed:.1f} images/s  {left} left"
        self.bar.n = done
        self.bar.set_description_str(status)
        log.info(f"{done:4.0%}  {status}", extra={"drawn_as_bar": True})

    def scalars(self, values: Mapping[str, float | None]) -> None:
        for tag, value in values.items():
            if self.board and value is not None:
                self.board.add_scalar(tag, value, self.progress.steps)

    def validation(self, metrics: dict[str, Any], pictures: list[Image.Image]) -> None:
        for kind, key in (("mask", "segm"), ("box", "bbox")):
            self.scalars({f"val/{kind}_{name}": value for name, value in metrics[key].items() if name.startswith("AP")})
            self.scalars(
                {f"val_{kind}_AP_per_class/{name}": value for name, value in metrics[key]["per_class"].items()}
            )
        for number, picture in enumerate(pictures, 1):
            self.board.add_image(
                f"truth_and_prediction/{number}", np.asarray(picture), self.progress.steps, dataformats="HWC"
            )

    def hyperparameters(self, settings: dict[str, Any]) -> None:
        """Written into this run's own events; `add_hparams` would make a second run of them."""
        if self.board:
            from torch.utils.tensorboard.summary import hparams

            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
            start, session, _ = hparams(plain, {"val/mask_AP": 0, "val/box_AP": 0})
            self.board.file_writer.add_summary(start)
            self.board.file_writer.add_summary(session)

    def sync(self) -> None:
        if self.board:
            self.board.flush()

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    def _add_point(self, point: dict[str, float]) -> None:
        """The curve that the report draws. It is thinned as it grows, evenly over the run."""
        curve = self.progress.losses
        if not curve or point["step"] - curve[-1]["step"] >= point["step"] // MOST_CURVE_POINTS:
            curve.append(point)
        if len(curve) > 2 * MOST_CURVE_POINTS:
            del curve[1::2]
