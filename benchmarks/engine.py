"""The fast engine beside stock torchvision, on whatever device is present. Needs no network.

python benchmarks/engine.py [DATA_FOLDER_FOR_THE_LOADING_ROW]
"""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from measuring import REPO, alone, gigabytes, row, side_by_side
from pycocotools import mask as coco_mask
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from segtrain import to_device
from segtrain.batch import Batch
from segtrain.cli.process import tune_for_models
from segtrain.config.options import AUTO, configure
from segtrain.config.run_config import AugmentConfig, OptimiserConfig
from segtrain.data.dataset import open_data
from segtrain.data.loading import StepBatches
from segtrain.data.samples import SampleStream
from segtrain.model.build import network_for, new_model
from segtrain.model.fast import FastEngine
from segtrain.model.parity import random_sample
from segtrain.model.spec import ModelSpec
from segtrain.prediction.detector import Detector, Inference
from segtrain.prediction.formats import coco_entries
from segtrain.runtime import devices
from segtrain.structures import Size
from segtrain.training.optimiser import Optimiser

SPEC = ModelSpec(["a", "b", "c"])  # stock's sizes and sample counts
DEVICE = devices.choose_device(AUTO)
GPU = DEVICE.type == "cuda"
Job = Callable[[], Any]


def untrained(min_size: int = 800, max_size: int = 1333) -> Any:
    """Stock in every part. Damped residuals keep random weights from overflowing, and masks come out as blobs."""
    torch.manual_seed(0)
    model = new_model(SPEC)
    model.transform = GeneralizedRCNNTransform(
        min_size, max_size, model.transform.image_mean, model.transform.image_std
    )
    for name, values in model.named_buffers():
        if name.endswith("bn3.weight"):
            values.fill_(0.2)
    torch.nn.init.constant_(model.roi_heads.mask_predictor.mask_fcn_logits.bias, 5)
    return model.to(DEVICE)


def finish() -> None:
    if GPU:
        torch.cuda.synchronize()


def training_step(side: str, size: Size, objects: int, images: int, dtype: torch.dtype, steps: int = 1) -> Job:
    """Upload, forward, backward and SGD, at a rate too small to change the work."""
    samples = [random_sample(size, objects, 3, seed, largest=min(0.6, 1.2 / objects**0.5)) for seed in range(images)]
    model, batch = untrained(min(size), max(size)).train(), Batch.of(samples)
    if side == "stock":
        pictures, targets = (
            [torch.from_numpy(sample.image).permute(2, 0, 1) / 255 for sample in samples],
            batch.stock_targets(),
        )
        sgd = torch.optim.SGD(
            [weight for weight in model.parameters() if weight.requires_grad], 1e-9, 0.9, weight_decay=5e-4
        )
        scaler = torch.amp.GradScaler(DEVICE.type, 2.0**10, enabled=dtype == torch.float16)

        def step() -> None:
            with devices.autocast(DEVICE, dtype):
                losses = model(*to_device(pictures, targets, DEVICE))
            scaler.scale(torch.stack(list(losses.values())).sum()).backward()
            scaler.step(sgd)
            scaler.update()
            sgd.zero_grad()
    else:
        config = OptimiserConfig(
            optimizer="sgd", lr=1e-9, backbone_lr_factor=1, weight_decay=5e-4, warmup_steps=0, clip_norm=5, average=0
        )
        engine, batch = FastEngine(model, SPEC), batch.pin_memory() if GPU else batch
        optimiser = Optimiser(model, config, dtype)

        def step() -> None:
            with devices.autocast(DEVICE, dtype):
                losses = engine(batch.to(DEVICE))
            optimiser.backward(torch.stack(list(losses.values())).sum())
            optimiser.step(0, 0)

    def several() -> None:
        torch.backends.cudnn.benchmark = side == "fast"  # Stock's RoI counts change too often for it.
        for _ in range(steps):
            step()
        finish()

    return several


def inference(side: str, size: Size) -> Job:
    """From a decoded picture to the RLE of 100 detections."""
    picture, model = random_sample(size, 8, 3, 0).image, untrained().eval()
    torch.backends.cudnn.benchmark = False

    @torch.no_grad()
    def stock() -> None:
        (found,) = model([torch.from_numpy(np.array(picture)).to(DEVICE).permute(2, 0, 1) / 255])
        assert len([coco_mask.encode(np.asfortranarray((mask[0] > 0.5).cpu())) for mask in found["masks"]]) == 100

    def fast() -> None:
        assert len(coco_entries(detector(picture).instances, size, 1, [1, 2, 3])) == 100

    if side == "stock":
        return stock
    detector = Detector(network_for("fast", model, SPEC, devices.precision(AUTO, DEVICE)), Inference(SPEC.limits()))
    return fast


def peak(make: Callable[..., Job], side: str, *arguments: Any) -> tuple[float, float]:
    """Gigabytes at the peak of one run of a job, and of those, how many the job itself added."""
    if side == "fast":
        tune_for_models()
    job = make(side, *arguments)
    before = torch.cuda.memory_allocated() / 1e9 if GPU else gigabytes("VmRSS")
    job()
    most = torch.cuda.max_memory_allocated() / 1e9 if GPU else gigabytes()
    return most, most - before


def loading_rate(root: str) -> float:
    augment = AugmentConfig(hflip=0.5, vflip=0, rotate90=0, crop=None, scale_jitter=0.25, colour=0.2)
    steps = StepBatches(
        SampleStream(open_data(configure({"data.root": root}).data).all, SPEC.preprocess.resize, augment, 0), 8
    )
    began = time.perf_counter()
    for step in range(30):
        steps[step]
    return 30 * 8 / (time.perf_counter() - began)


def main() -> None:
    sides, full = ("stock", "fast"), torch.float32
    memory = {
        "Peak memory, inference on 12 megapixels": [alone(peak, inference, side, (3000, 4000)) for side in sides],
        "Peak memory, a step with 1,000 objects at 1024 px": [
            alone(peak, training_step, side, (1024, 1024), 1000, 1, full) for side in sides
        ],
    }
    tune_for_models()
    print(f"torch {torch.__version__} on {devices.describe(DEVICE)}\n")
    row("", "Stock", "segtrain", "Ratio")
    row(*["---"] * 4)
    half = devices.precision(AUTO, DEVICE, auto_on_cpu=True)
    cases = (
        [((800, 1344), 7), ((800, 1344), 100)]
        if GPU
        else [((256, 256), 50), ((512, 512), 4), ((800, 800), 4), ((800, 800), 100)]
    )
    images, steps = (8, 10) if GPU else (2, 1)
    for size, objects in cases:
        kinds = (
            [("stock", torch.float16), ("fast", half)]
            if GPU
            else [("stock", full), *(("fast", dtype) for dtype in dict.fromkeys([full, half]))]
        )
        stock, *ours = side_by_side(
            [training_step(side, size, objects, images, dtype, steps) for side, dtype in kinds], 2
        )
        for seconds, (_, dtype) in zip(ours, kinds[1:]):
            name = (
                f"Training, {size[0]} x {size[1]}, {objects} objects, segtrain in {str(dtype).removeprefix('torch.')}"
            )
            row(
                name, *(f"{images * steps / each:.2f} images/s" for each in (stock, seconds)), f"{stock / seconds:.2f}x"
            )
    for size in ((480, 640), (3000, 4000)):
        stock, fast = side_by_side([inference(side, size) for side in sides], 2)
        row(
            f"Inference to RLE, {size[1]} x {size[0]}" + ", segtrain under AMP" * GPU,
            f"{stock:.2f} s",
            f"{fast:.2f} s",
            f"{stock / fast:.2f}x",
        )
    for name, (theirs, own) in memory.items():
        row(
            name,
            *(f"{most:.2f} GB ({added:.2f} added)" for most, added in (theirs, own)),
            f"{own[0] / theirs[0]:.2f} ({own[1] / theirs[1]:.2f})",
        )
    if len(sys.argv) > 1:
        row("Loading and augmenting at 800 px, one process", "", f"{loading_rate(sys.argv[1]):.0f} images/s", "")
    if GPU:
        sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], cwd=REPO))


if __name__ == "__main__":
    main()
