"""What this process may use of the machine. Nothing here needs torch."""

import ctypes
import math
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from segtrain.errors import SegtrainError
from segtrain.runtime.console import progress

LINUX = sys.platform == "linux"
MOST_WORKERS, MEMORY_SHARE, LEAST_ITEMS = 32, 0.6, 32
Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Cores that this process may keep busy: its affinity, within a container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def follow_parent(_worker: int = 0) -> None:
    """In a worker process: leave Ctrl-C to the parent, and die with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if LINUX:
        parent_death_signal = 1
        ctypes.CDLL(None).prctl(parent_death_signal, signal.SIGKILL)


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Bytes: the machine's, within a container's limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        with suppress(OSError, ValueError):
            memory = min(memory, int((cgroup / name).read_text()))
    return memory


def interface_towards(host: str, routes: Path = Path("/proc/net/route")) -> str | None:
    """The network interface that leads to `host`, if this machine's own name does not give an address on one.

    If `host` is this machine, it is that of the default route, or else of any.
    """
    if _address_of(socket.gethostname()) or not routes.exists():
        return None
    address, rows = _address_of(host), [line.split() for line in routes.read_text().splitlines()[1:]]
    table = [(int(row[7], 16), int(row[1], 16), row[0]) for row in rows]  # mask, destination and interface
    leading = [(mask, name) for mask, destination, name in table if address & mask == destination]
    return max(leading, key=lambda route: route[0].bit_count())[1] if leading else next((row[0] for row in rows), None)


def _address_of(host: str) -> int:
    """As the kernel's routes spell it; or 0, if it has none or only a loopback one."""
    with suppress(OSError):
        if not (address := socket.gethostbyname(host)).startswith("127."):
            return int.from_bytes(socket.inet_aton(address), sys.byteorder)
    return 0


def workers_for(bytes_each: int) -> int:
    """One for each usable core, as far as a share of the memory holds them."""
    return int(max(min(usable_cores(), MOST_WORKERS, MEMORY_SHARE * usable_memory() / max(bytes_each, 1)), 1))


def in_parallel(job: Callable[[Item], Result], items: Sequence[Item], label: str, cores: int) -> Iterator[Result]:
    """`map` over that many cores, in order, with a progress bar."""
    if cores == 1 or len(items) < LEAST_ITEMS or multiprocessing.current_process().daemon:
        yield from progress(map(job, items), label, len(items))
        return
    results: Iterable[Result]
    pool: ProcessPoolExecutor | ThreadPoolExecutor
    if LINUX:  # Forked workers inherit the job and the items, so only indices and results are sent.
        pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _adopt, (job, items))
        results = pool.map(_work, range(len(items)), chunksize=min(64, len(items) // (8 * cores) + 1))
    else:
        pool = ThreadPoolExecutor(cores)
        results = pool.map(job, items)
    try:
        yield from progress(results, label, len(items))
    except BrokenExecutor:
        raise SegtrainError(
            f"{label} stopped, because a worker process was killed. Memory may have run out: free some."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_inherited: dict[str, Any] = {}


def _adopt(job: Callable[[Any], Any], items: Sequence[Any]) -> None:
    follow_parent()
    _inherited.update(job=job, items=items)


def _work(index: int) -> Any:
    return _inherited["job"](_inherited["items"][index])
