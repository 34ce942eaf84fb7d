"""The fast engine beside stock torchvision, on whatever device is present. Needs no network.

python benchmarks/engine.py [--only PART ...] [--data DIR] [--profile FOLDER]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from measuring import alone, gigabytes, row, side_by_side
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
from segtrain.model.build import network_for
from segtrain.model.fast import FastEngine
from segtrain.model.parity import random_model, random_sample
from segtrain.model.spec import V2, ModelSpec
from segtrain.prediction.detector import Detector, Inference
from segtrain.prediction.formats import coco_entries
from segtrain.runtime import devices
from segtrain.structures import Size
from segtrain.training.optimiser import Optimiser

SPEC = ModelSpec(["a", "b", "c"])  # stock's sizes and sample counts
DEVICE = devices.choose_device(AUTO)
GPU = DEVICE.type == "cuda"
Job = Callable[[], Any]


class Case(NamedTuple):
    size: Size
    objects: int  # in each image
    name: str = SPEC.name
    tuned: bool = False  # by cuDNN, as a run is if it has few shapes. Stock's RoI counts change too often for that.

    def __str__(self) -> str:
        return f"{self.size[0]} x {self.size[1]}, {self.objects} objects{', v2' if self.name == V2 else ''}"


PHOTOS, CROPS = Case((800, 1344), 7), Case((640, 640), 150, tuned=True)  # what a GPU's plan trains on
SIZES = Case((256, 256), 50), Case((512, 512), 4), Case((800, 800), 4), Case((800, 800), 100)
IMAGES, STEPS, PICTURES, STOCK_BATCH = 2, 1, 4, 2  # in a step, in a turn, in a folder, in a batch of predictions
if GPU:
    IS_LARGE = torch.cuda.get_device_properties(DEVICE).total_memory > 60e9
    IMAGES, STEPS, PICTURES, STOCK_BATCH = (8, 8, 32, 8) if IS_LARGE else (4, 3, 16, 4)
HALF = devices.precision(AUTO, DEVICE, auto_on_cpu=True)
SIDES = "stock", "fast"


def untrained(spec: ModelSpec = SPEC, min_size: int = 800, max_size: int = 1333) -> Any:
    """Stock in every part. Its masks come out as blobs."""
    model = random_model(spec)
    model.transform = GeneralizedRCNNTransform(
        min_size, max_size, model.transform.image_mean, model.transform.image_std
    )
    torch.nn.init.constant_(model.roi_heads.mask_predictor.mask_fcn_logits.bias, 5)
    return model.to(DEVICE)


def finish() -> None:
    if GPU:
        torch.cuda.synchronize()


def training_step(side: str, case: Case, images: int, dtype: torch.dtype, steps: int = 1) -> Job:
    """Upload, forward, backward and SGD, at a rate too small to change the work."""
    size, objects, spec = case.size, case.objects, replace(SPEC, name=case.name)
    samples = [random_sample(size, objects, 3, seed, largest=min(0.6, 1.2 / objects**0.5)) for seed in range(images)]
    model, batch = untrained(spec, min(size), max(size)).train(), Batch.of(samples)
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
        engine, batch = FastEngine(model, spec), batch.pin_memory() if GPU else batch
        optimiser = Optimiser(model, config, dtype)

        def step() -> None:
            with devices.autocast(DEVICE, dtype):
                losses = engine(batch.to(DEVICE))
            optimiser.backward(torch.stack(list(losses.values())).sum())
            optimiser.step(0, 0)

    def several() -> None:
        torch.backends.cudnn.benchmark = side == "fast" and case.tuned
        for _ in range(steps):
            step()
        finish()

    return several


def inference(side: str, size: Size, count: int = 1) -> Job:
    """From `count` decoded pictures to the RLE of 100 detections in each. Stock's is float32, as it comes."""
    pictures, model = [random_sample(size, 8, 3, seed).image for seed in range(count)], untrained().eval()
    torch.backends.cudnn.benchmark = False

    @torch.no_grad()
    def stock() -> None:
        for first in range(0, count, STOCK_BATCH):
            images = [torch.from_numpy(one).to(DEVICE).permute(2, 0, 1) / 255 for one in pictures[first:][:STOCK_BATCH]]
            for found in model(images):
                masks = found["masks"][:, 0]
                assert len([coco_mask.encode(np.asfortranarray((mask > 0.5).cpu())) for mask in masks]) == 100

    def fast() -> None:
        entries = detector.each(
            pictures, lambda one: one, lambda *own: coco_entries(own[2].instances, size, 1, [1, 2, 3])
        )
        assert list(map(len, entries)) == [100] * count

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


def time_training(*cases: Case) -> None:
    """On a GPU both sides use AMP. Stock's is fp16, since bf16 would move its boxes."""
    kinds = [("stock", torch.float16), ("fast", HALF)]
    if not GPU:
        kinds = [("stock", torch.float32), *(("fast", dtype) for dtype in dict.fromkeys([torch.float32, HALF]))]
    for case in cases:
        stock, *ours = side_by_side([training_step(side, case, IMAGES, dtype, STEPS) for side, dtype in kinds], 2)
        for seconds, (_, dtype) in zip(ours, kinds[1:]):
            rates = (f"{IMAGES * STEPS / each:.2f} images/s" for each in (stock, seconds))
            row(f"Training, {case}, segtrain in {str(dtype).removeprefix('torch.')}", *rates, f"{stock / seconds:.2f}x")


def time_inference(count: int, *sizes: Size) -> None:
    for size in sizes:
        stock, fast = side_by_side([inference(side, size, count) for side in SIDES], 2)
        name = f"Inference to RLE, {count} of {size[1]} x {size[0]}{', segtrain under AMP' if GPU else ''}"
        row(name, f"{stock:.2f} s", f"{fast:.2f} s", f"{stock / fast:.2f}x")


def time_loading(root: str | None) -> None:
    if not root:
        return
    augment = AugmentConfig(hflip=0.5, vflip=0, rotate90=0, crop=None, scale_jitter=0.25, colour=0.2)
    images = open_data(configure({"data.root": root}).data).all
    steps, began = StepBatches(SampleStream(images, SPEC.preprocess.resize, augment, 0), 8), time.perf_counter()
    for step in range(30):
        steps[step]
    row(
        "Loading and augmenting at 800 px, one process",
        "",
        f"{30 * 8 / (time.perf_counter() - began):.0f} images/s",
        "",
    )


def measure_memory() -> None:
    jobs = {
        "inference on 12 megapixels": (inference, (3000, 4000)),
        "a step with 1,000 objects at 1024 px": (training_step, Case((1024, 1024), 1000), 1, torch.float32),
    }
    for name, (make, *arguments) in jobs.items():
        theirs, own = (alone(peak, make, side, *arguments) for side in SIDES)
        peaks = (f"{most:.2f} GB ({added:.2f} added)" for most, added in (theirs, own))
        row(f"Peak memory, {name}", *peaks, f"{own[0] / theirs[0]:.2f} ({own[1] / theirs[1]:.2f})")


def save_profile(folder: Path | None) -> None:
    """Of one training step: a table of its operators for each case, and a trace for Perfetto of the last."""
    if not folder:
        return
    tables = []
    for case in (CROPS, PHOTOS):
        step = training_step("fast", case, IMAGES, HALF)
        step()
        with torch.profiler.profile() as profile:
            step()
        order = "self_device_time_total" if GPU else "self_cpu_time_total"
        tables.append(f"{case}\n{profile.key_averages().table(sort_by=order, row_limit=50)}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "profile.txt").write_text("\n".join(tables), encoding="utf-8")
    profile.export_chrome_trace(str(folder / "trace.json.gz"))


def main() -> None:
    parts: dict[str, Job] = {
        "memory": measure_memory,
        "training": partial(time_training, PHOTOS, CROPS, *([PHOTOS._replace(name=V2)] if GPU else [])),
        "sizes": partial(time_training, *SIZES),
        "v2": partial(time_training, *(case._replace(name=V2) for case in SIZES)),
        "pictures": partial(time_inference, 1, (480, 640), (3000, 4000)),
        "batches": partial(time_inference, PICTURES, (480, 640)),
        "loading": lambda: time_loading(arguments.data),
        "profile": lambda: save_profile(arguments.profile),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--data", help="a data set, for the loading row")
    parser.add_argument("--profile", type=Path, help="a folder, for the profile")
    arguments = parser.parse_args()
    tune_for_models()
    print(f"torch {torch.__version__} on {devices.describe(DEVICE)}\n")
    row("", "Stock", "segtrain", "Ratio")
    row(*["---"] * 4)
    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
