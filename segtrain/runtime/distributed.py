"""The processes that torchrun starts. Alone, everything here is a plain call."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from segtrain.errors import SegtrainError

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """Decisions travel over `control`, a CPU group: it never waits for a GPU, and it outlasts any scan."""

    rank: int = 0
    size: int = 1
    control: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def largest(self, *numbers: float) -> list[float]:
        """The maximum over ranks of each number; cheap enough for every step."""
        if self.size == 1:
            return list(numbers)
        packed = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(packed, dist.ReduceOp.MAX, self.control)
        return packed.tolist()

    def together(self, job: Callable[[], Value]) -> Value:
        """Run `job` on every rank. If it fails on one, all raise its error, so none is left waiting."""
        failure: Exception | None = None
        try:
            value = job()
        except (SegtrainError, OSError) as error:
            failure = error
        for reported in self.gather(failure):
            if reported:
                raise reported
        return value

    def on_leader(self, job: Callable[[], object]) -> None:
        """Run `job` on rank 0 alone. If it fails, all raise its error."""
        self.together(lambda: job() if self.leads else None)

    def from_leader(self, job: Callable[[], Value]) -> Value:
        """Run `job` on rank 0 alone, and give every rank its result or its error."""
        box: list[Any] = [self.together(lambda: job() if self.leads else None)]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.control)
        return box[0]


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    is_ours = not dist.is_initialized()  # A caller from Python may have a group of their own.
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield World(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=timedelta(days=7)))
    if is_ours:
        dist.destroy_process_group()  # Not after an error: it would wait for ranks that may never come.
