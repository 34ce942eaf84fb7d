"""Rough costs of the model and speeds of machines: enough to size a run, and never timed, so that plans repeat."""

from dataclasses import dataclass
from typing import Any

import torch

from segtrain.config.options import Options
from segtrain.config.run_config import ModelConfig, Precision
from segtrain.model.spec import STOCK_MASK_POOL, V2
from segtrain.runtime import devices

# GFLOP of a forward pass, counted from the layers' shapes.
DENSE_PER_MEGAPIXEL = 375.0  # backbone, pyramid and RPN
OUTLINE_PER_MEGAPIXEL = 12.0
BOX_ROI, MASK_ROI = 0.028, 1.03
V2_RPN_PER_MEGAPIXEL, V2_BOX_ROI = 98.0, 0.257  # a second convolution, which is never run backward; a head of them
# A training step, in forward passes. The backward pass costs two, but skips the RPN and the frozen stages.
DENSE_PASSES, HEAD_PASSES = 2.3, 3
STEP_OVERHEAD = 25.0  # the optimiser and all else that does not grow with the batch, as its worth in GFLOP
MUON_STEP = 25.0  # on top of that
STOCK_ENGINE = 2  # times the cost
LEAST_GPU_STEP_SECONDS = 0.05  # that the host takes to launch its kernels

# Sustained GFLOP/s: of a GPU's multiprocessor, and of a CPU's core.
GPU_FLOAT32, GPU_HALF = 100, 400
GPU_HALF_BY_GENERATION = {6: 100, 7: 200, 9: 800, 10: 800}  # Pascal; Volta and Turing; Hopper; the B200
CPU_AVX2, CPU_AVX512, CPU_AVX512_HALF = 65, 160, 320
CORE_SCALING = 0.85  # n cores do the work of n to this power


@dataclass(frozen=True)
class Hardware:
    gpu: bool
    ranks: int
    gflops: float  # sustained in training, by all ranks together
    inference_gflops: float
    cores: int = 1  # for each rank
    precision: Precision = "float32"
    inference_precision: Precision = "float32"

    @classmethod
    def of(cls, device: torch.device, ranks: int, options: Options) -> "Hardware":
        training = devices.precision(options.train.amp, device, auto_on_cpu=options.recipe == "auto")
        inference = devices.precision(options.predict.amp, device, auto_on_cpu=options.model.engine == "fast")
        return cls(
            gpu=device.type == "cuda",
            ranks=ranks,
            gflops=ranks * _speed(device, training),
            inference_gflops=ranks * _speed(device, inference),
            cores=devices.cores_per_process(),
            precision=_name(training),
            inference_precision=_name(inference),
        )


def training_gflop(model: ModelConfig, pixels: float, mask_rois: float) -> float:
    """Of one image."""
    heads = box_gflop(model.name) * model.box_rois + mask_gflop(model.mask_pool) * mask_rois
    return DENSE_PASSES * _dense_gflop(model, pixels) + _v2_rpn_gflop(model, pixels) + HEAD_PASSES * heads


def inference_gflop(model: ModelConfig, pixels: float, proposals: float, detections: float) -> float:
    heads = box_gflop(model.name) * proposals + mask_gflop(model.mask_pool) * detections
    return _dense_gflop(model, pixels) + _v2_rpn_gflop(model, pixels) + heads


def box_gflop(model_name: str) -> float:
    """Of one RoI."""
    return V2_BOX_ROI if model_name == V2 else BOX_ROI


def mask_gflop(mask_pool: int) -> float:
    """Of one RoI."""
    return MASK_ROI * (mask_pool / STOCK_MASK_POOL) ** 2


def _dense_gflop(model: ModelConfig, pixels: float) -> float:
    return (DENSE_PER_MEGAPIXEL + OUTLINE_PER_MEGAPIXEL * model.outline_head) * pixels / 1e6


def _v2_rpn_gflop(model: ModelConfig, pixels: float) -> float:
    return V2_RPN_PER_MEGAPIXEL * pixels / 1e6 if model.name == V2 else 0.0


def _speed(device: torch.device, dtype: torch.dtype) -> float:
    half = dtype != torch.float32
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return gpu.multi_processor_count * (GPU_HALF_BY_GENERATION.get(gpu.major, GPU_HALF) if half else GPU_FLOAT32)
    each = CPU_AVX2
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        each = CPU_AVX512_HALF if half else CPU_AVX512
    return devices.cores_per_process() ** CORE_SCALING * each


def _name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")
