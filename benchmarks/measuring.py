"""What the benchmarks share."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parents[1]


def side_by_side(jobs: list[Callable[[], Any]], repeats: int, warm_ups: int = 1) -> list[float]:
    """The median seconds of each job. They take turns, so that a drifting machine treats them alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(warm_ups + repeats):
        for job, times in zip(jobs, seconds):
            began = time.perf_counter()
            job()
            times.append(time.perf_counter() - began)
    return [statistics.median(times[warm_ups:]) for times in seconds]


def alone(job: Callable[..., Any], *arguments: Any) -> Any:
    """Run `job` in a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def gigabytes(field: str = "VmHWM", pid: int | str = "self") -> float:
    """A process's peak resident memory; with `VmRSS`, its present one."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith(field)), 0.0)


def start(command: str, *settings: str) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "segtrain", command, *settings], stdout=subprocess.DEVNULL)


def run(command: str, *settings: str) -> tuple[float, float]:
    """The seconds and peak gigabytes of a segtrain command, as a user would run it."""
    began, process = time.perf_counter(), start(command, *settings)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"segtrain {command} {' '.join(settings)} failed")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
