"""Scoring a run's weights on its validation images, and their loss there."""

import math
from dataclasses import replace

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.config.run_config import RunConfig
from segtrain.data.dataset import DataSet
from segtrain.data.samples import SampleStream
from segtrain.data.store import PictureStore
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.model.build import network_for
from segtrain.model.engine import Engine
from segtrain.model.spec import ModelSpec
from segtrain.prediction.detector import Detector, Inference
from segtrain.prediction.duplicates import never_overlap
from segtrain.runtime.devices import autocast, cudnn_tuning
from segtrain.runtime.distributed import World
from segtrain.runtime.stopping import StopRequest
from segtrain.structures import Threshold

LOSS_SAMPLES, LOSS_BATCH = (16, 128), 2  # on a CPU and on a GPU; a batch that any run has room for


class Validation:
    def __init__(self, config: RunConfig, spec: ModelSpec, data: DataSet, store: PictureStore | None) -> None:
        self.config, self.spec, images = config, spec, data.splits["val"]
        self.evaluator = DatasetEvaluator(images, spec.class_names, config.validation.scorer)
        self.may_suppress = config.validation.suppress_duplicates is None and never_overlap(data.splits["train"])
        unchanged = replace(config.augment, hflip=0, vflip=0, rotate90=0, scale_jitter=0, colour=0)
        self.samples = SampleStream(images, config.resize, unchanged, seed=0, cut_labels=spec.cut_labels, store=store)

    def scores(self, model: MaskRCNN, world: World, stop: StopRequest) -> Evaluation | None:
        """The images are shared out among the ranks. None if a signal cut it short."""
        asked, dtype = self.config.validation, getattr(torch, self.config.machine.inference_precision)
        limits = replace(self.spec.limits(), min_objectness=asked.min_objectness)
        inference = Inference(limits, asked.tile_size, asked.flip, bool(asked.suppress_duplicates))
        detector = Detector(network_for(self.config.model.engine, model, self.spec, dtype), inference)
        threshold = None if asked.score_threshold is None else Threshold(asked.score_threshold)
        with cudnn_tuning(False):  # Shapes vary too much here.
            return self.evaluator.evaluate(detector, threshold, world, stop, self.may_suppress)

    @torch.no_grad()
    def losses(self, engine: Engine) -> dict[str, float]:
        """The training losses, on the same few crops or images each time, and with the same random draws."""
        engine.train()  # Stock's layers give losses only so. Live BatchNorm must not learn from these images.
        for layer in engine.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        count = min(LOSS_SAMPLES[engine.device.type == "cuda"], len(self.samples.epoch))
        torch.manual_seed(0)
        rows = []
        with cudnn_tuning(False), autocast(engine.device, getattr(torch, self.config.machine.precision)):
            for first in range(0, count, LOSS_BATCH):
                samples = [self.samples[n] for n in range(first, min(first + LOSS_BATCH, count))]
                losses = engine(Batch.of(samples, maps=self.spec.wanted_maps).to(engine.device))
                rows.append(torch.stack(list(losses.values())))
        means = dict(zip((name.removeprefix("loss_") for name in losses), torch.stack(rows).mean(0).tolist()))
        return means if all(map(math.isfinite, means.values())) else {}
