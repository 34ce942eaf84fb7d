"""Loading a run's batches ahead of time, within what a container allows."""

import itertools
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from segtrain.batch import Batch
from segtrain.data.stream import SampleStream
from segtrain.errors import SegtrainError
from segtrain.machine import LINUX, follow_parent

PREFETCH = 2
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
    shared_bytes: int = 0  # the most that one step's images may take of shared memory

    def __getitem__(self, step: int) -> Passes | SegtrainError:
        """An error is returned, so that it reaches the user as it is and not inside a worker's traceback."""
        positions = self.stream.positions(step, self.batch_size)
        own = positions[self.rank :: self.ranks]
        try:
            # A rank with no image of its own still has to join in the gradient's sum.
            parts = [part for part in np.array_split(own, self.passes) if len(part)] or [positions[:1]]
            batches = [Batch.of([self.stream[n] for n in part.tolist()], self.pad_to) for part in parts]
        except SegtrainError as error:
            return error
        if torch.utils.data.get_worker_info():
            # Arrays travel through a pipe. Tensors take shared memory and an open file each, so only images stay so.
            share = sum(batch.images.nbytes for batch in batches) <= self.shared_bytes
            piped = [batch.map(torch.Tensor.numpy) for batch in batches]
            batches = [replace(new, images=old.images) for new, old in zip(piped, batches)] if share else piped
        return [(batch, len(batch) / self.batch_size if len(own) else 0.0) for batch in batches]


@contextmanager
def loading(steps: StepBatches, first_step: int, workers: int, pin: bool) -> Iterator[Iterator[Passes | SegtrainError]]:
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
        pin_memory=pin,
        worker_init_fn=_start_worker,
        prefetch_factor=PREFETCH,
        multiprocessing_context="fork" if LINUX else None,
    )
    batches = iter(loader)
    try:
        yield batches
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise SegtrainError(
            f"{str(error).strip()} The host may be short of memory: resume with fewer train.workers."
        ) from None
    finally:
        batches._shutdown_workers()  # type: ignore[attr-defined]


def _as_it_is(step: Passes) -> Passes:
    return step


def _start_worker(number: int) -> None:
    follow_parent()
    # A scheduler signals the whole process group, and the run still needs its workers until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _workers_within_file_limit(passes: int) -> int:
    """Raise the limit on open files as far as allowed, and say how many workers fit in it."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = soft - len(os.listdir("/dev/fd")) - 40
    return sys.maxsize if soft < 0 else max(0, spare // (8 + PREFETCH * passes))
