"""The processes that torchrun starts. Alone, everything here is a plain call."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from segtrain.errors import SegtrainError
from segtrain.runtime.machine import interface_towards

Value = TypeVar("Value")
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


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

    def sharing_gradients(self, module: nn.Module) -> nn.Module:
        """Each rank keeps its own BatchNorm statistics, which training does not read."""
        if self.size == 1:
            return module
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return DistributedDataParallel(module, **options)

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
    with _gloo_within_reach():
        if is_ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        control = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    yield World(dist.get_rank(), dist.get_world_size(), control)
    if is_ours:
        dist.destroy_process_group()  # Not after an error: it would wait for ranks that may never come.


@contextmanager
def _gloo_within_reach() -> Iterator[None]:
    """gloo listens at the host name's address. That is often a loopback one, which other machines cannot reach."""
    is_alone = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    interface = (
        None if is_alone or GLOO_INTERFACE in os.environ else interface_towards(os.environ.get("MASTER_ADDR", ""))
    )
    if interface:
        os.environ[GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[GLOO_INTERFACE]
