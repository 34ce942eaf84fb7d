"""Why PyTorch cannot use the machine's GPU, and what mends that."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

import torch

ANSWER_SECONDS = 20
PYTORCH_INDEX = "https://download.pytorch.org/whl"


class Gpu(NamedTuple):
    name: str
    driver: int
    capability: float | None  # which drivers before 510 do not report


class Build(NamedTuple):
    """One of PyTorch's."""

    cuda: str
    least_driver: int
    capabilities: tuple[float, float]

    def suits(self, gpu: Gpu) -> bool:
        return gpu.capability is None or self.capabilities[0] <= gpu.capability <= self.capabilities[1]


BUILDS = Build("13.0", 580, (7.5, 99)), Build("12.6", 525, (5.0, 9.0))


def why_no_gpu() -> str:
    """Where `gpu_fault` finds none at all."""
    if _are_hidden():
        return "CUDA_VISIBLE_DEVICES hides them all; unset it"
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA, and no NVIDIA driver shows a GPU"
    return "no NVIDIA driver shows one; install a driver, or under Docker add --gpus all"


def gpu_fault() -> str | None:
    """If the machine shows a GPU, then why PyTorch may fail on it and what to do, in whole sentences."""
    if _are_hidden():
        return None
    answer = _nvidia_smi("name,driver_version,compute_cap")
    if "mismatch" in answer:
        return "The NVIDIA driver has been updated since it was loaded. Restart the machine."
    gpu = _first_gpu(answer) or _first_gpu(_nvidia_smi("name,driver_version"))
    if not gpu:
        return None

    own = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    card = f"{gpu.name} (compute capability {gpu.capability})" if gpu.capability else gpu.name
    facts = f"The {card} has driver {gpu.driver}, and this PyTorch {own}."
    suited = [build for build in BUILDS if build.suits(gpu)]
    usable = [build for build in suited if gpu.driver >= build.least_driver]
    if _installed_build_suits(gpu):
        return f"{facts} Those suit each other, so see nvidia-smi for whether the GPU is full, reserved or faulty."
    if not suited:
        return f"{facts} The card is too old for any current PyTorch."
    if not usable:
        return f"{facts} Install driver {suited[0].least_driver} or later."
    return f"{facts} They do not suit each other. This mends it:\n\n    {_pip_command(usable[0])}\n"


def _installed_build_suits(gpu: Gpu) -> bool:
    """A driver serves every build of one major version of CUDA. A kernel serves later cards of its own generation."""
    major = (torch.version.cuda or "").partition(".")[0]
    if not any(build.cuda.startswith(f"{major}.") and gpu.driver >= build.least_driver for build in BUILDS):
        return False
    built = [int(number) / 10 for number in re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or "")]
    return gpu.capability is None or any(int(gpu.capability) <= one <= gpu.capability for one in built)


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # The last is Slurm's.


def _nvidia_smi(fields: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        words = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=ANSWER_SECONDS)
        return done.stdout + done.stderr
    return ""


def _first_gpu(answer: str) -> Gpu | None:
    found = re.search(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+\.\d+))?", answer, re.M)
    return Gpu(found[1], int(found[2]), float(found[3]) if found[3] else None) if found else None


def _pip_command(build: Build) -> str:
    """The same versions, in that build. With the build in its name, pip does not take a version for installed."""
    tag = f"cu{build.cuda.replace('.', '')}"
    wanted = [f"{name}=={metadata.version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision")]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted, "--index-url", f"{PYTORCH_INDEX}/{tag}"])
