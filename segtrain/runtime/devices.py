"""Choosing the device, and the precision to compute in."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from segtrain.errors import SegtrainError
from segtrain.runtime.machine import usable_cores

AMPERE = 8  # the first compute capability with bf16


def choose_device(name: str) -> torch.device:
    """The device that `device=name` means for this process; under torchrun, each has its own GPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdigit():
        raise SegtrainError(f"device={name} is not valid. It takes auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise SegtrainError(f"device={name}, but no GPU is usable: {why_no_gpu()}. Or set device=cpu.")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise SegtrainError(f"device={name} would put every process on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    index, count = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise SegtrainError(f"GPU {index} is wanted, but only {count} are visible. Check device and --nproc-per-node.")
    return torch.device("cuda", index)


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA; install a CUDA build"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all; unset it"
    if shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found; install one, or under Docker add --gpus all"
    return f"the driver may be too old for CUDA {torch.version.cuda}, which this PyTorch needs; see nvidia-smi"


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
        raise SegtrainError(
            f"{device} cannot be used ({str(error).splitlines()[0]}). It may be full (see nvidia-smi), "
            f"or too old for a PyTorch built for CUDA {torch.version.cuda}."
        ) from None
    with torch.cuda.device(device), cudnn_tuning(False):
        yield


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
