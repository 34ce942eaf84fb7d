"""Loading a run's batches ahead of time, within what a container allows."""

import itertools
import multiprocessing.connection
import os
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from segtrain.batch import NO_MAPS, Batch, WantedMaps
from segtrain.data.samples import SampleStream
from segtrain.errors import SegtrainError
from segtrain.runtime.machine import LINUX, follow_parent

PREFETCH = 2
FILES_PER_WORKER, SPARE_FILES = 8, 40
WATCH_SECONDS, SHUTDOWN_SECONDS = 0.5, 10
Passes = list[tuple[Batch, float]]  # each forward pass of a step, with its share of the step's whole batch


@dataclass
class StepBatches(Dataset):
    """One rank's part of each step. Which images a step holds does not depend on the ranks, passes or workers."""

    stream: SampleStream
    batch_size: int
    rank: int = 0
    ranks: int = 1
    passes: int = 1
    pad_to: int = 32
    maps: WantedMaps = NO_MAPS
    shared_bytes: int = 0  # the most that one step's images may take of shared memory

    def __getitem__(self, step: int) -> Passes | SegtrainError:
        """An error is returned, so that it reaches the user as it is and not inside a worker's traceback."""
        positions = self.stream.positions(step, self.batch_size)
        own = positions[self.rank :: self.ranks]
        try:
            # A rank with no image of its own still has to join in the gradient's sum.
            parts = [part for part in np.array_split(own, self.passes) if len(part)] or [positions[:1]]
            samples = ([self.stream[n] for n in part.tolist()] for part in parts)
            batches = [Batch.of(some, self.pad_to, self.maps) for some in samples]
        except SegtrainError as error:
            return error
        if torch.utils.data.get_worker_info():
            # Arrays travel through a pipe. Tensors take shared memory and an open file each, so only images stay so.
            share = sum(batch.images.nbytes for batch in batches) <= self.shared_bytes
            piped = [batch.map(torch.Tensor.numpy) for batch in batches]
            batches = [replace(new, images=old.images) for new, old in zip(piped, batches)] if share else piped
        return [(batch, len(batch) / self.batch_size if len(own) else 0.0) for batch in batches]


@contextmanager
def loading(
    steps: StepBatches, first_step: int, workers: int, device: torch.device
) -> Iterator[Iterator[Passes | SegtrainError]]:
    """The steps from `first_step` on. No worker outlives the block."""
    workers = min(workers, _workers_within_file_limit(steps.passes))
    if not workers:
        yield map(steps.__getitem__, itertools.count(first_step))
        return
    in_flight = workers * (PREFETCH + 1) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    room = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    loader = DataLoader(
        replace(steps, shared_bytes=room // (2 * in_flight)),
        batch_size=None,
        sampler=range(first_step, sys.maxsize),
        num_workers=workers,
        collate_fn=_as_it_is,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        prefetch_factor=PREFETCH,
        multiprocessing_context="fork" if LINUX else None,
    )
    with closing(_WatchedLoader(loader, device)) as watched:
        yield watched


class _WatchedLoader:
    """A DataLoader's steps, with the death of a worker as one more step's error.

    The loader lives in a thread. In the main one, torch would set a SIGCHLD handler that raises in the middle of an
    optimiser step, and a worker killed halfway through sending a batch would leave the run waiting for ever.
    """

    def __init__(self, loader: DataLoader, device: torch.device) -> None:
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(loader, device), daemon=True)
        self._thread.start()
        self._workers = self._ready.get()
        if isinstance(self._workers, Exception):
            raise self._workers

    def __iter__(self) -> "_WatchedLoader":
        return self

    def __next__(self) -> Passes | SegtrainError:
        self._wanted.put(True)
        step = None
        while step is None and not self._dead():
            with suppress(queue.Empty):
                step = self._ready.get(timeout=WATCH_SECONDS)
        if isinstance(step, list | SegtrainError):
            return step
        # A dying worker's pipe may break before it is seen to be dead.
        if step is not None and not self._dead(wait=WATCH_SECONDS):
            raise step
        return SegtrainError(
            "A loader worker was killed. The host may be short of memory: resume with fewer train.workers."
        )

    def close(self) -> None:
        self._wanted.put(False)
        if not self._dead():
            self._thread.join(SHUTDOWN_SECONDS)
        for worker in self._workers:
            worker.kill()
            worker.join()

    def _dead(self, wait: float = 0) -> bool:
        return bool(multiprocessing.connection.wait([worker.sentinel for worker in self._workers], wait))

    def _serve(self, loader: DataLoader, device: torch.device) -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # for this thread, from which the pinning thread takes it
            steps: Any = iter(loader)
            self._ready.put(steps._workers)
            while self._wanted.get():
                self._ready.put(next(steps))
            steps._shutdown_workers()
        except Exception as error:
            self._ready.put(error)
            self._wanted.get()  # On Linux the workers die with the thread that made them.


def _as_it_is(step: Passes) -> Passes:
    return step


def _start_worker(_number: int) -> None:
    follow_parent()
    # A scheduler signals the whole process group, and the run still needs its workers until it has saved.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _workers_within_file_limit(passes: int) -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = limit - len(os.listdir("/dev/fd")) - SPARE_FILES
    return sys.maxsize if limit < 0 else max(0, spare // (FILES_PER_WORKER + PREFETCH * passes))
