"""A run's folder: one writer at a time, and what it records about the run."""

import logging
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from segtrain.config import Config, flatten
from segtrain.console import log, some
from segtrain.data.dataset import DataSet
from segtrain.errors import SegtrainError
from segtrain.files import read_json, read_yaml, write_json, write_text

_PACKAGES = "segtrain", "torch", "torchvision", "numpy", "pillow", "pycocotools", "hotcoco", "hydra-core"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.pt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.pt"

    def holds_run(self) -> bool:
        return (self.path / "config.yaml").exists() or self.last.exists() or self.best.exists()

    def settings(self) -> dict[str, Any]:
        return flatten(read_yaml(self.path / "config.yaml"))

    def record(self) -> dict[str, Any]:
        return read_json(self.path / "run.json")

    def published_steps(self) -> int | None:
        """The steps that the run had made when it last finished, if it has."""
        file = self.path / "metrics.json"
        return read_json(file).get("train", {}).get("steps") if file.exists() else None

    def data_changes(self, data: DataSet) -> str:
        before, now = (
            {name for part in names.values() for name in part}
            for names in (read_json(self.path / "split.json"), data.names())
        )
        changes = [
            f"{word} {some(sorted(names))}"
            for word, names in (("gone:", before - now), ("new:", now - before))
            if names
        ]
        return "; ".join(changes) or "the names are the same, and the contents differ"

    def remove_if_unused(self) -> None:
        """Leave no folder behind for a run that never began."""
        with suppress(OSError):
            if {entry.name for entry in self.path.iterdir()} <= {".lock", "train.log"}:
                shutil.rmtree(self.path)

    def resume_command(self) -> str:
        script = os.path.basename(sys.argv[0]) == "train.py"
        program = [sys.argv[0]] if script else ["-m", "segtrain", "train"]
        ranks = os.environ.get("LOCAL_WORLD_SIZE")
        launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else [os.path.basename(sys.executable)]
        installed = os.path.basename(sys.argv[0]) == "segtrain"
        device = [word for word in sys.argv if word.startswith("device=")]
        return shlex.join(
            [*(["segtrain", "train"] if installed else launcher + program), f"resume={self.path}", *device]
        )

    def write_records(self, config: Config, data: DataSet, device: str, ranks: int) -> None:
        """config.yaml comes last: with it, the folder holds a run."""
        starts = self.record()["starts"] if self.holds_run() else []
        start = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": shlex.join(sys.orig_argv),
            "device": device,
            "processes": ranks,
            "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        }
        write_json(
            self.path / "run.json", {"data_fingerprint": data.all.catalog.fingerprint(), "starts": [*starts, start]}, 2
        )
        write_json(self.path / "split.json", data.names(), indent=2)
        repeatable = config.updated({"run.dir": None, "resume": None})
        write_text(self.path / "config.yaml", yaml.safe_dump(asdict(repeatable), sort_keys=False, allow_unicode=True))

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
            yield

    @contextmanager
    def logging_here(self) -> Iterator[None]:
        for partial in self.path.glob("**/.*.partial"):  # left by a process killed as it saved
            partial.unlink()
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


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
