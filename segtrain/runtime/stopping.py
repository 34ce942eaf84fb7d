"""Stopping and going on: what the command line, which alone knows signals and argv, tells a command of them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class StopRequest:
    signal_number: int = 0  # of the signal received, if any
    deferred: bool = False  # The command will look and stop by itself. Otherwise it is interrupted at once.

    @contextmanager
    def deferring(self) -> Iterator[None]:
        self.deferred = True
        try:
            yield
        finally:
            self.deferred = False


@dataclass(frozen=True)
class Invocation:
    """How a run was started: the command line, and the words that would start it again, less the settings."""

    line: str = "segtrain.train()"
    program: tuple[str, ...] = ()  # none from Python
    kept_settings: tuple[str, ...] = ()  # typed again on resuming, since they belong to the process

    def to_resume(self, folder: Path) -> str:
        if not self.program:
            return f'segtrain.train(settings={{"resume": {str(folder)!r}}})'
        return shlex.join([*self.program, f"resume={folder}", *self.kept_settings])
