"""Showing a run as it goes: the progress bar, log lines and TensorBoard. It decides nothing."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from segtrain.checkpoint import Progress
from segtrain.runtime.console import Bar, duration, log, on_terminal, printable


class Interval(NamedTuple):
    """The steps since the last log line. Without a good one, there are no losses and no gradient norm."""

    losses: dict[str, float]
    gradient_norm: float | None
    rate: float
    waited: float  # seconds, for data


class Monitor:
    def __init__(self, folder: Path, progress: Progress, shown: bool) -> None:
        """`progress` is only read. Ranks other than the first are not `shown`."""
        self.progress = progress
        self._images_before, self._seconds_before = progress.images, progress.seconds
        self._warmed_up: tuple[float, float] | None = None  # the seconds elapsed and the share done, at the first line
        self._board: Any = None
        if shown:
            from torch.utils.tensorboard import SummaryWriter

            # What a killed run logged after its last checkpoint is dropped, so that curves do not overlap.
            self._board = SummaryWriter(folder / "tensorboard", purge_step=progress.steps + 1, flush_secs=10)
        self._bar = Bar(
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=not (shown and on_terminal()),
            leave=False,
            dynamic_ncols=True,
        )

    def show_steps(self, interval: Interval, done: float) -> None:
        progress = self.progress
        seconds = max(progress.seconds - self._seconds_before, 1e-9)
        speed = (progress.images - self._images_before) / seconds
        self._images_before, self._seconds_before = progress.images, progress.seconds
        total = sum(interval.losses.values()) if interval.losses else math.nan
        self._scalars(
            {
                "train/lr": interval.rate,
                "train/images_per_second": speed,
                "train/data_wait_share": interval.waited / seconds,
                "train/gradient_norm": interval.gradient_norm,
            }
        )
        if interval.losses:
            self._scalars({f"loss/{name}": value for name, value in interval.losses.items()} | {"loss/total": total})

        status = f"step {progress.steps}  loss {total:.3f}  {speed:.1f} images/s"
        # The first steps are slow, with workers starting and cuDNN tuning, so the pace is taken after them.
        elapsed_before, done_before = self._warmed_up = self._warmed_up or (progress.elapsed, done)
        if done > done_before:
            status += f"  {duration((progress.elapsed - elapsed_before) * (1 - done) / (done - done_before))} left"
        self._bar.n = done
        self._bar.set_description_str(status)
        log.info(f"{done:4.0%}  {status}", extra={"drawn_as_bar": True})

    def show_validation(self, metrics: dict[str, Any], losses: dict[str, float], pictures: list[Image.Image]) -> None:
        for kind, scores in (("mask", metrics["segm"]), ("box", metrics["bbox"])):
            self._scalars({f"val/{kind}_{name}": value for name, value in scores.items() if name.startswith("AP")})
            self._scalars({f"val_{kind}_AP_per_class/{name}": value for name, value in scores["per_class"].items()})
        pixels = metrics["pixels"]
        self._scalars({"val/pixel_dice": pixels["dice"], "val/pixel_iou": pixels["iou"]})
        self._scalars({f"val_dice_per_class/{name}": value for name, value in pixels["per_class"].items()})
        self._scalars({f"val_matching/iou_{iou}": value for iou, value in metrics["matching"].items()})
        self._scalars({"val/count_error": metrics["count_error"]["mean_absolute"]})
        self._scalars({"val/loss": sum(losses.values()) if losses else None})
        self._scalars({f"val_loss/{name}": value for name, value in losses.items()})
        for number, picture in enumerate(pictures, 1):
            tag = f"truth_and_prediction/{number}"
            self._board.add_image(tag, np.asarray(picture), self.progress.steps, dataformats="HWC")

    def show_settings(self, settings: dict[str, Any]) -> None:
        """Written into this run's own events; `add_hparams` would make a second run of them."""
        if self._board:
            from torch.utils.tensorboard.summary import hparams

            plain = {key: one if isinstance(one, int | float) else printable(str(one)) for key, one in settings.items()}
            start, session, _ = hparams(plain, {"val/mask_AP": 0, "val/box_AP": 0})
            self._board.file_writer.add_summary(start)
            self._board.file_writer.add_summary(session)

    def flush(self) -> None:
        if self._board:
            self._board.flush()

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()

    def _scalars(self, values: Mapping[str, float | None]) -> None:
        for tag, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(tag, value, self.progress.steps)
