"""Choosing the device, and the precision to compute in."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from segtrain.errors import SegtrainError
from segtrain.runtime import drivers
from segtrain.runtime.console import log
from segtrain.runtime.machine import usable_cores

AMPERE = 8  # the first compute capability with bf16
SHARE_OF_FREE_MEMORY = 0.95
_SHORT_OF_MEMORY = (
    "cuda error: out of memory",
    "alloc_failed",
    "allocation_failed",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
)


def choose_device(name: str, insist: bool = False) -> torch.device:
    """The device that `device=name` means for this process; under torchrun, each has its own GPU.

    With `insist`, `auto` does not settle for the CPU if the machine has a GPU that PyTorch cannot use.
    """
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdigit():
        raise SegtrainError(f"device={name} is not valid. It takes auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        fault = drivers.gpu_fault()
        if fault and (insist or name != "auto"):
            raise SegtrainError(f"PyTorch cannot use the GPU. {fault}\nOr set device=cpu.")
        if name != "auto":
            raise SegtrainError(f"device={name}, but no GPU is usable: {drivers.why_no_gpu()}. Or set device=cpu.")
        if fault:
            log.warning(f"This runs on the CPU, since PyTorch cannot use the GPU. {fault}")
        return torch.device("cpu")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise SegtrainError(f"device={name} would put every process on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise SegtrainError(f"GPU {index} is wanted, but only {count} are visible. Check device and --nproc-per-node.")
    return torch.device("cuda", index)


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN and cuBLAS say so in a plain RuntimeError."""
    said = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, torch.OutOfMemoryError) or any(words in said for words in _SHORT_OF_MEMORY)


def cores_per_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make a GPU the current one, having tried it. It is put back afterwards, and so is cuDNN's tuning."""
    if device.type != "cuda":
        yield
        return
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        fault = (not is_out_of_memory(error) and drivers.gpu_fault()) or "See nvidia-smi for what is using it."
        raise SegtrainError(
            f"{device} cannot be used ({str(error).splitlines()[0]}). {fault}\nOr set device=cpu."
        ) from None
    with torch.cuda.device(device), cudnn_tuning(False), _without_spilling(device):
        yield


@contextmanager
def _without_spilling(device: torch.device) -> Iterator[None]:
    """On Windows and WSL, what does not fit goes to the host's memory, slowly and with no error, unless capped."""
    if sys.platform != "win32" and "microsoft" not in platform.release().lower():
        yield
        return
    before, (free, total) = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)
    room = SHARE_OF_FREE_MEMORY * (free + torch.cuda.memory_reserved(device)) / total
    torch.cuda.set_per_process_memory_fraction(min(before, room), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@contextmanager
def cudnn_tuning(enabled: bool) -> Iterator[None]:
    """Tuning times each convolution anew for each shape, so it pays only where there are few."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= AMPERE
    return torch.cpu._is_avx512_bf16_supported()


def precision(amp: bool | str, device: torch.device, auto_on_cpu: bool = False) -> torch.dtype:
    """The type that convolutions and matrix products run in. Boxes and losses are always float32."""
    if amp == "auto":
        amp = device.type == "cuda" or (auto_on_cpu and has_native_bf16(device))
    if amp is True:
        amp = "bf16" if device.type == "cpu" or has_native_bf16(device) else "fp16"
    return {False: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[amp]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Compute in `dtype`. With float32, this also lifts an outer autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    # With the cache, torch 2.9 reuses a cast made under no_grad, and that weight gets no gradient.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
