"""A run's folder: one writer at a time, what it records about the run, and what a resumed run goes on from."""

import logging
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from segtrain.checkpoint import BEST, LAST, Checkpoint, checkpoint_file, migrated_settings, relocated
from segtrain.config.options import AUTO, LENGTH_KEYS, PIXEL_KEYS, SIZE_KEYS, TYPES, Options, configure, flatten, nest
from segtrain.data.dataset import DataSet
from segtrain.data.scan import located
from segtrain.errors import BadFile, SegtrainError
from segtrain.model.weights import PUBLISHED
from segtrain.runtime.console import log, some
from segtrain.runtime.files import own_version, read_json, read_yaml, write_json, write_text
from segtrain.runtime.outputs import RUN_RECORD
from segtrain.runtime.stopping import Invocation

RESULTS = "predictions.json", "ground_truth.json", "report.html", "metrics.json"  # A run that has the last is finished.
_PACKAGES = "torch", "torchvision", "numpy", "pillow", "pycocotools", "hotcoco", "hydra-core"
_OWN_FILES = "split.json", RUN_RECORD, *RESULTS

# What a resumed run may change. These do not alter what is learned, or the data's fingerprint vouches for them.
_READING_KEYS = {key for key in TYPES if key.startswith("data.")}
_READING_KEYS -= {*SIZE_KEYS, *PIXEL_KEYS, "data.val_fraction", "data.split_seed", "data.group"}
_FREE_KEYS = {
    *_READING_KEYS,
    *LENGTH_KEYS,
    *("device", "resume", "run.dir", "model.compile", "evaluate.scorer", "predict.amp", "predict.tile_size"),
    "predict.min_objectness",
    *("train.accumulate", "train.amp", "train.workers", "train.validations", "train.val_time_share"),
    *("train.patience", "train.cache_gb", "train.save_every_seconds", "train.log_every_steps"),
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / LAST

    @property
    def best(self) -> Path:
        return self.path / BEST

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    def holds_run(self) -> bool:
        return self.config.exists() or self.last.exists() or self.best.exists()

    def require_free(self) -> None:
        """A start that failed before config.yaml was written leaves our own run.json, and is no obstacle."""
        with suppress(BadFile, TypeError):
            if "data_fingerprint" in read_json(self.path / RUN_RECORD):
                return
        if taken := [name for name in _OWN_FILES if os.path.lexists(self.path / name)]:
            raise SegtrainError(f"{self.path} holds {some(taken)}, which a run would replace. Set another run.dir.")

    def checkpoints(self) -> tuple[Checkpoint | None, Checkpoint | None]:
        """The one to go on from, and the best. If one of the two is lost, the other serves, and the log says so."""
        best, best_fault = None, None
        try:
            best = Checkpoint.load(self.best) if self.best.exists() else None
        except BadFile as error:
            best_fault = error
        if not self.last.exists():
            if best_fault:
                raise best_fault
            if best:
                log.warning(f"{self.last} is missing, so the run goes on from best.pt, with a new optimiser state.")
            else:
                log.warning(f"{self.path} holds no checkpoint, so the run starts again from its first step.")
            return best, best
        try:
            last = Checkpoint.load(self.last)
        except BadFile as error:
            raise SegtrainError(f"{error} Or move it away, to go on from best.pt." if best else str(error)) from None
        if best_fault:
            aside = self.best.rename(self.best.with_suffix(".damaged"))
            log.warning(f"{self.best} cannot be read, and is now {aside.name}. The next validation writes a new one.")
        return last, best

    def resumed_options(self, asked: Options, saved: Checkpoint | None) -> Options:
        """The recorded settings, with those of the given that may change. A new length replaces the old one whole."""
        recorded = configure(saved.config if saved and not self.config.exists() else self._settings()).flat()
        wanted = asked.model_copy(update={"data": located(asked.data)}).flat()
        if wanted["model.weights"] not in (AUTO, *PUBLISHED):
            wanted["model.weights"] = str(checkpoint_file(wanted["model.weights"]).resolve())
        changes = {key: wanted[key] for key in asked.given if wanted[key] not in (AUTO, recorded[key])}
        if fixed := sorted(changes.keys() - _FREE_KEYS):
            conflicts = ", ".join(f"{key}={changes[key]} (the run has {recorded[key]})" for key in fixed)
            raise SegtrainError(
                f"These settings conflict with the run in {self.path}: {conflicts}. Leave them out to resume, "
                "or start a new run from its weights with model.weights=RUN_DIR."
            )
        if any(wanted[key] for key in LENGTH_KEYS):
            changes |= {key: wanted[key] for key in LENGTH_KEYS}
        changes["device"] = asked.device  # It belongs to the process, and not to the run.
        return configure(relocated(recorded, changes.get("data.root", recorded["data.root"])) | changes)

    def require_same_data(self, data: DataSet, saved: Checkpoint) -> None:
        if data.all.catalog.fingerprint() == saved.data.fingerprint:
            return
        changes = []
        with suppress(BadFile):
            before = {name for part in read_json(self.path / "split.json").values() for name in part}
            now = {name for part in data.names().values() for name in part}
            if gone := sorted(before - now):
                changes.append(f"gone: {some(gone)}")
            if new := sorted(now - before):
                changes.append(f"new: {some(new)}")
        raise SegtrainError(
            f"The pictures or labels in {data.options.root} are not those that {self.path} was trained on "
            f"({'; '.join(changes) or 'their contents differ, or how they are read'}). Put them back, or start a new "
            f"run with model.weights={self.last}."
        )

    def published_metrics(self, step: int) -> dict[str, Any] | None:
        """The results, if the run last finished at this step."""
        with suppress(BadFile, KeyError, TypeError):
            metrics = read_json(self.path / "metrics.json")
            return metrics if metrics["train"]["steps"] == step else None
        return None

    def save_best(self, checkpoint: Checkpoint) -> None:
        """The results of a run that is trained on describe the model that this replaces, and go with it."""
        checkpoint.save(self.best)
        for name in reversed(RESULTS):
            (self.path / name).unlink(missing_ok=True)

    def write_records(
        self, settings: dict[str, Any], data: DataSet, invocation: Invocation, device: str, ranks: int
    ) -> None:
        """config.yaml comes last: with it, the folder holds a run."""
        starts = []
        with suppress(BadFile, KeyError, TypeError):
            starts = read_json(self.path / RUN_RECORD)["starts"]
        start = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": invocation.line,
            "device": device,
            "processes": ranks,
            "versions": {
                "python": platform.python_version(),
                "segtrain": own_version(),
                **{name: _version(name) for name in _PACKAGES},
            },
        }
        record = {"data_fingerprint": data.all.catalog.fingerprint(), "starts": [*starts, start]}
        write_json(self.path / RUN_RECORD, record, indent=2)
        write_json(self.path / "split.json", data.names(), indent=2)
        repeatable = nest(settings | {"run.dir": None, "resume": None})
        write_text(self.config, yaml.safe_dump(repeatable, sort_keys=False, allow_unicode=True))

    def remove_if_unused(self) -> None:
        """Leave no folder behind for a run that never began."""
        with suppress(OSError):
            if {entry.name for entry in self.path.iterdir()} <= {".lock", "train.log"}:
                shutil.rmtree(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with the process, however that ends."""
        try:
            held = FileLock(self.path / ".lock", timeout=2).acquire()
        except Timeout:
            raise SegtrainError(
                f"Another process is writing to {self.path}. Stop it, or set another run.dir."
            ) from None
        with held:
            for folder in (self.path, self.last.parent):
                for partial in folder.glob(".*.partial"):  # left by a process killed as it saved
                    partial.unlink()
            yield

    @contextmanager
    def logging_here(self) -> Iterator[None]:
        handler = logging.FileHandler(self.path / "train.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
        try:
            yield
        except SegtrainError as error:
            handler.handle(logging.makeLogRecord({"msg": str(error)}))
            raise
        finally:
            log.removeHandler(handler)
            with suppress(OSError):  # a full disk has been reported by what failed first
                handler.close()

    def _settings(self) -> dict[str, Any]:
        content = read_yaml(self.config)
        settings = flatten(content) if isinstance(content, dict) else {}
        if not {"data.root", "train.lr", "predict.masks"} <= settings.keys():  # from its start, middle and end
            raise BadFile(
                self.config, "does not hold a run's settings. Move it away, to resume with those in the checkpoint."
            )
        return migrated_settings(settings)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
