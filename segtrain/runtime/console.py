"""What the user sees while a command runs: log lines, tables and progress bars."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

log = logging.getLogger("segtrain")


class Bar(tqdm):
    """tqdm's own bars, even hidden ones, start a thread that never ends and fix multiprocessing's start method."""

    monitor_interval = 0


Bar.set_lock(threading.RLock())


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "drawn_as_bar", False) and on_terminal():
            return
        text = record.getMessage()
        if record.levelno == logging.WARNING:
            text = f"Warning: {text}"
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # It may lack a class name's letters.
        with suppress(OSError):  # A closed terminal or pipe must not keep a run from saving.
            Bar.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()


@contextmanager
def showing_log(always: bool = False) -> Iterator[None]:
    """Send log lines to standard output: `always`, or else unless the caller has set up logging of their own."""
    handler, level, propagate = _AboveTheBar(), log.level, log.propagate
    if always or not log.hasHandlers():
        handler.setLevel(level)
        log.addHandler(handler)
        log.propagate = False
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def log_silenced(silent: bool) -> Iterator[None]:
    before, log.disabled = log.disabled, silent or log.disabled
    try:
        yield
    finally:
        log.disabled = before


def on_terminal() -> bool:
    return sys.stderr.isatty()


def progress(items: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    """Draw a bar, on a terminal only, if going through `items` takes a while."""
    return Bar(items, label, total, leave=False, unit="image", delay=0.5, disable=not on_terminal())


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def some(names: Sequence[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def printable(name: str) -> str:
    """A name that any UTF-8 writer takes. Bytes of a file name that are not UTF-8 are spelled out."""
    return name.encode("utf-8", "backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
