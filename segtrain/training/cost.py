"""Rough costs of the model and speeds of machines: enough to size a run, and never timed, so that plans repeat."""

from dataclasses import dataclass

import torch

from segtrain.devices import cores_per_process

# GFLOP of a forward pass, counted from the layers' shapes.
DENSE_PER_MEGAPIXEL = 375.0  # backbone, pyramid and RPN
BOX_ROI, MASK_ROI = 0.028, 1.03
STEP_OVERHEAD = 25.0  # the optimiser and all else that does not grow with the batch, as its worth in GFLOP
STOCK_ENGINE, V2_MODEL = 2, 2.5  # times the cost


@dataclass(frozen=True)
class Hardware:
    gpu: bool
    ranks: int
    gflops: float  # sustained in training, by all ranks together
    inference_gflops: float

    @classmethod
    def of(cls, device: torch.device, ranks: int, dtype: torch.dtype, inference_dtype: torch.dtype) -> "Hardware":
        return cls(device.type == "cuda", ranks, *(ranks * _speed(device, kind) for kind in (dtype, inference_dtype)))


def training_gflop(pixels: float, box_rois: float, mask_rois: float) -> float:
    """Of one image. The backward pass costs twice the forward, and skips the RPN and the frozen stages."""
    return 2.3 * DENSE_PER_MEGAPIXEL * pixels / 1e6 + 3 * (BOX_ROI * box_rois + MASK_ROI * mask_rois)


def inference_gflop(pixels: float, proposals: float, detections: float) -> float:
    return DENSE_PER_MEGAPIXEL * pixels / 1e6 + BOX_ROI * proposals + MASK_ROI * detections


def _speed(device: torch.device, dtype: torch.dtype) -> float:
    half = dtype != torch.float32
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count * (400 if half else 100)
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return cores_per_process() ** 0.85 * (65 if not wide else 320 if half else 160)
