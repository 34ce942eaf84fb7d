"""`segtrain train`: settle the folder, the data and the plan; train; publish the results."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segtrain.checkpoint import Checkpoint, DataRecord
from segtrain.commands import results
from segtrain.commands.start import first_weights, following, what_is_kept
from segtrain.config.options import AUTO, LENGTH_KEYS, Options
from segtrain.config.run_config import RunConfig
from segtrain.data.catalog import NO_SPLIT
from segtrain.data.dataset import DataSet, open_data
from segtrain.data.records import SPLITS
from segtrain.data.samples import SampleStream
from segtrain.data.scan import located
from segtrain.data.splits import History
from segtrain.errors import SegtrainError
from segtrain.model import weights
from segtrain.model.build import restored_model
from segtrain.model.spec import BY_AREA, ModelSpec
from segtrain.runtime import devices, drivers
from segtrain.runtime.console import duration, log, log_silenced, table
from segtrain.runtime.distributed import World, joined
from segtrain.runtime.files import write_text
from segtrain.runtime.outputs import output_folder
from segtrain.runtime.stopping import Invocation, StopRequest
from segtrain.training import preflight
from segtrain.training.cost import Hardware
from segtrain.training.plan import plan
from segtrain.training.run_folder import RunFolder
from segtrain.training.trainer import Best, Setup, Trainer, is_over, out_of_patience, picture_store, share_done

SAMPLE_MINUTES = 2.5
_ORIGINS = {"coco": "torchvision's COCO weights", "imagenet": "the ImageNet backbone", "none": "random weights"}


@dataclass(frozen=True)
class Run:
    """A finished run."""

    dir: Path
    checkpoint: Path  # best.pt
    metrics: dict[str, Any]  # of best.pt, as in metrics.json


def train(options: Options, stop: StopRequest | None = None, invocation: Invocation | None = None) -> Run:
    device, invocation = devices.choose_device(options.device, insist=True), invocation or Invocation()
    with devices.using(device), joined(device) as world, log_silenced(not world.leads), ExitStack() as stack:
        setup = world.from_leader(lambda: _prepare(options, device, world.size, invocation, stack))
        if isinstance(setup, Run):
            return setup
        trainer, data = Trainer(setup, device, world, stop or StopRequest()), setup.data
        del setup  # Its weights have been copied.
        folder, hardware = trainer.folder, devices.describe(device)
        world.on_leader(lambda: folder.write_records(trainer.settings, data, invocation, hardware, world.size))
        log.info(f"Computing in {trainer.config.machine.precision}. Watch with: tensorboard --logdir {folder.path}")
        best = trainer.fit()
        return _publish(trainer, best, world)


def _prepare(
    options: Options, device: torch.device, ranks: int, invocation: Invocation, stack: ExitStack
) -> Setup | Run:
    """On rank 0 alone. A run that is finished already comes back as it is."""
    folder = _claim_folder(options, stack)
    saved, best = None, None
    if folder.holds_run():
        saved, best = folder.checkpoints()
        options = folder.resumed_options(options, saved)
    elif not (options.data.root or options.data.annotations or any(options.flat()[key] for key in LENGTH_KEYS)):
        options = options.updated({"train.max_minutes": SAMPLE_MINUTES})

    origin: weights.Start | Checkpoint
    if saved:
        origin, history = saved, saved.data.history("")
        data = open_data(options.data, History(saved.data.inherited.numpy(), history.val, "the first weights"))
        folder.require_same_data(data, saved)
        data = data.as_recorded(history).seen_by(saved.spec.preprocess)
        if options.predict.tile_size == AUTO:
            options = options.updated({"predict.tile_size": saved.spec.tile_size})
    else:
        data = open_data(options.data)  # before any download, so that a wrong path fails at once
        origin, history = first_weights(options.model.weights, options.model.name)
        origin = origin.named_for(data.all.class_names)
        fell_back = options.model.weights == AUTO and origin.source == "imagenet"
        asked, options = options, following(origin, options, data)
        data = data.after(history) if options.data == asked.data else open_data(options.data, history)
    options = options.model_copy(update={"data": data.options})
    data.announce()

    trained_heads = origin.spec if isinstance(origin, Checkpoint) else origin.heads
    made = plan(options, *preflight.profiles(data), Hardware.of(device, ranks, options), trained_heads)
    config = made.config
    if isinstance(origin, Checkpoint):
        metrics = folder.published_metrics(origin.step)
        if metrics and best and is_over(origin.progress, config):
            log.info(
                f"The run in {folder.path} is finished; there is nothing to do. To train it on, "
                "add a larger train.max_steps or train.max_minutes (and train.patience=null, if that stopped it)."
            )
            return Run(folder.path, folder.best, metrics)
        log.info(f"Resuming from step {origin.step}.")
        done = share_done(origin.progress, config)
        _announce_device(options, device, ranks, origin.progress.elapsed * (1 - done) / done if done else made.seconds)
        spec, record = origin.spec, origin.data
    else:
        log.info(_origin_line(config))
        if origin.heads:
            log.info(what_is_kept(origin.heads, data.all.class_names))
        if fell_back:
            log.info("The COCO weights, which learn faster, could not be had; `segtrain download` says why.")
        _announce_device(options, device, ranks, made.seconds)
        log.info(f"Plan:\n{table(made.rows())}")
        for line in made.warnings:
            log.warning(line)
        spec, record = _spec(config, data, origin), _data_record(data)
        if origin.channels not in (None, spec.preprocess.depth):
            stream = SampleStream(
                data.splits["train"], config.resize, config.augment, config.seed, store=picture_store(config, data)
            )
            origin = weights.with_channels(origin, preflight.channel_shares(stream))
    return Setup(
        folder=folder,
        config=config,
        settings=options.flat() | config.as_settings(),
        data=data,
        data_record=record,
        spec=spec,
        origin=origin,
        best=Best(best.progress.scores[-1]["score"], best.step) if best else None,
        resume_command=invocation.to_resume(folder.path),
    )


def _claim_folder(options: Options, stack: ExitStack) -> RunFolder:
    """The run's folder, locked and logged to for as long as `stack` lasts."""
    wanted = options.run.dir
    if options.resume == AUTO and not wanted:
        raise SegtrainError("resume=auto needs a folder to look in. Add run.dir=DIR.")
    if options.resume and options.resume != AUTO:
        folder = RunFolder(Path(options.resume).expanduser().resolve())
        if not folder.holds_run():
            raise SegtrainError(f"resume={options.resume} holds no run. Give the folder that has config.yaml in it.")
        if wanted and Path(wanted).expanduser().resolve() != folder.path:
            raise SegtrainError(f"A resumed run stays in {folder.path}. Leave run.dir out, or copy the folder first.")
    else:
        data = located(options.data)
        folder = RunFolder(output_folder(wanted, "train", [data.root, data.val_root, *data.extra_roots]))
        if not wanted:
            stack.callback(folder.remove_if_unused)
    stack.enter_context(folder.locked())
    if not folder.holds_run():
        folder.require_free()
    elif not options.resume:
        raise SegtrainError(
            f"{folder.path} holds a run already. Add resume=auto to go on with it, or set another run.dir."
        )
    stack.enter_context(folder.logging_here())
    return folder


def _spec(config: RunConfig, data: DataSet, start: weights.Start) -> ModelSpec:
    model = config.model
    return ModelSpec(
        class_names=data.all.class_names,
        name=model.name,
        frozen_norm=start.frozen_norm,
        norm_eps=start.norm_eps,
        trainable_layers=model.trainable_layers,
        anchor_sizes=tuple(model.anchor_sizes),
        anchor_ratios=tuple(model.anchor_ratios),
        proposals=model.proposals,
        test_proposals=model.test_proposals or BY_AREA,
        box_rois=model.box_rois,
        positive_fraction=model.positive_fraction,
        mask_rois=model.mask_rois,
        max_detections=model.max_detections,
        mask_geometry="aligned" if model.engine == "fast" else "stock",
        preprocess=replace(data.all.preprocess, resize=config.resize),
        tile_size=config.validation.tile_size,
        tile_overlap=config.validation.tile_overlap,
        cut_labels=config.cut_labels,
        mask_pool=model.mask_pool,
        mask_margin=model.mask_margin,
        outline_head=model.outline_head,
        pixel_labels=tuple(data.all.class_names.index(name) + 1 for name in model.pixel_classes),
        balanced_rois=model.balanced_rois,
        quality_scores=model.quality_scores,
    )


def _data_record(data: DataSet) -> DataRecord:
    train, val = data.splits["train"], data.splits["val"]
    rows = train.catalog.images  # The example must lie under data.root, even if an extra folder has replaced it.
    is_example = np.isin(rows["digest"], train.digests) & np.isin(rows["split"], (NO_SPLIT, SPLITS.index("train")))
    fullest = int(np.where(is_example, rows["count"], -1).argmax())
    return DataRecord(
        fingerprint=data.all.catalog.fingerprint(),
        category_ids=val.category_ids,
        example={
            "path": os.path.relpath(train.catalog.path(fullest), data.options.root),
            "digest": int(rows["digest"][fullest]),
        },
        train=torch.from_numpy(train.digests.copy()),
        val=torch.from_numpy(val.digests.copy()),
        inherited=torch.from_numpy(np.unique(data.history.train)),
    )


def _announce_device(options: Options, device: torch.device, ranks: int, seconds: float) -> None:
    where = devices.describe(device) if ranks == 1 else f"{ranks} x {devices.describe(device)}"
    line = f"Training on {where}, for roughly {duration(seconds)}."
    if options.device == AUTO and device.type == "cpu":
        line += f" No GPU is usable: {drivers.why_no_gpu()}."
    log.info(line)


def _origin_line(config: RunConfig) -> str:
    return f"First weights: {_ORIGINS.get(config.model.weights, config.model.weights)}."


def _publish(trainer: Trainer, best: Best, world: World) -> Run:
    """The results describe best.pt."""
    folder, patience = trainer.folder, trainer.config.loop.patience
    if out_of_patience(trainer.progress, patience):
        log.info(f"Stopped early: the score has not risen in {patience} validations.")
    found = best.evaluation
    if found is None:
        saved = world.from_leader(lambda: Checkpoint.load(folder.best))
        found = trainer.validation.scores(
            restored_model(saved.spec, saved.weights).to(trainer.engine.device), world, trainer.stop
        )
    if found is None:
        raise KeyboardInterrupt  # A signal came during the last step. The run is saved, and resuming publishes it.

    def write() -> dict[str, Any]:
        which = f"best.pt, from step {best.step}, on the validation split"
        about = results.described(trainer.validation.evaluator.images, which, trainer.data_record)
        loss = next((point["loss"] for point in trainer.progress.scores if point["step"] == best.step), None)
        summary = results.summarised(found, about, trainer.progress, loss)
        for name, content in summary.files.items():
            write_text(folder.path / name, content)
        results.announce(summary, folder.path)
        return summary.metrics

    metrics = world.from_leader(write)
    log.info(f"Model: {folder.best}")
    log.info(_origin_line(trainer.config))
    return Run(folder.path, folder.best, metrics)
