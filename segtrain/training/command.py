"""`segtrain train`: settle the folder, the data, the plan and the model; train; publish the results."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

import torch
from torchvision.models.detection import MaskRCNN

from segtrain import devices
from segtrain.checkpoint import Checkpoint, starting_weights
from segtrain.config import AUTO, Config
from segtrain.console import duration, log, show_log, table
from segtrain.data.dataset import DataSet, open_data
from segtrain.data.loading import StepBatches, loading
from segtrain.data.profile import Profile
from segtrain.data.scan import located
from segtrain.data.stream import SampleStream
from segtrain.distributed import World, joined
from segtrain.errors import SegtrainError
from segtrain.evaluation.outcome import described, publish
from segtrain.files import output_folder
from segtrain.model import weights
from segtrain.model.build import new_model, restored_model
from segtrain.model.fast import FastEngine
from segtrain.model.parity import check_engine
from segtrain.model.spec import ModelSpec
from segtrain.prediction.detector import engine_of
from segtrain.training import memory
from segtrain.training.ceiling import thin_object_warnings
from segtrain.training.loop import Loop
from segtrain.training.monitor import Monitor
from segtrain.training.planning import plan_for, spec_for
from segtrain.training.progress import Progress
from segtrain.training.resume import LENGTH, resumed_config
from segtrain.training.run_folder import RunFolder
from segtrain.training.signals import stop_requests
from segtrain.training.trainee import Best, Trainee

SAMPLE_MINUTES = 2.5
PICTURE_CACHE_BYTES = 2**30  # for each rank, shared out among its workers


def train(config: Config, given: set[str]) -> None:
    device = devices.choose_device(config.device)
    devices.take_over(device)
    with joined(device) as world, ExitStack() as stack:
        show_log(world.leads)
        folder, config, resuming = world.from_leader(lambda: _claim_folder(config, given, stack))
        saved = world.from_leader(lambda: Checkpoint.load(folder.last) if folder.last.exists() else None)
        if world.from_leader(lambda: _is_finished(folder, config, saved)):
            log.info(
                f"The run in {folder.path} is finished; there is nothing to do. To train it on, "
                "add a larger train.max_steps or train.max_minutes."
            )
            return
        data = world.from_leader(lambda: _checked_data(config, folder, resuming))
        config = config.updated({f"data.{key}": value for key, value in asdict(data.config).items()})

        closing_note = None
        if saved and saved.training:
            log.info(f"Resuming {folder.path} from step {saved.step}.")
            spec, model = saved.spec, restored_model(saved.spec, saved.training["weights"] or saved.model)
        else:
            config, spec, model, closing_note = _fresh_start(config, data, device, world)
        run = Trainee(config, data, model, spec, folder, device, world, saved)
        run.best = world.from_leader(lambda: _best_so_far(folder))
        saved = None  # Its weights have been copied.

        stop_signal = stack.enter_context(stop_requests())
        world.from_leader(lambda: folder.write_records(config, data, devices.describe(device), world.size))
        _fit(run, stop_signal)
        _publish(run)
        if closing_note:
            log.info(closing_note)


def _claim_folder(config: Config, given: set[str], stack: ExitStack) -> tuple[RunFolder, Config, bool]:
    """The run's folder, locked and logged to; the settings to run with; and whether a run is there already."""
    if config.resume == AUTO and not config.run.dir:
        raise SegtrainError("resume=auto needs a folder to look in. Add run.dir=DIR.")
    if config.resume not in (None, AUTO):
        folder = RunFolder(Path(config.resume).expanduser().resolve())
        if not folder.holds_run():
            raise SegtrainError(f"resume={config.resume} holds no run. Give the folder that has config.yaml in it.")
        if config.run.dir and Path(config.run.dir).expanduser().resolve() != folder.path:
            raise SegtrainError(f"A resumed run stays in {folder.path}. Leave run.dir out, or copy the folder first.")
    else:
        data = located(config.data)
        folder = RunFolder(output_folder(config.run.dir, "train", [data.root, data.val_root]))
        if not config.run.dir:
            stack.callback(folder.remove_if_unused)
    stack.enter_context(folder.locked())
    if resuming := folder.holds_run():
        if not config.resume:
            raise SegtrainError(
                f"{folder.path} holds a run already. Add resume=auto to go on with it, or set another run.dir."
            )
        config = resumed_config(folder.settings(), config, given, folder.path)
    elif not (config.data.root or config.data.annotations or any(config.flat()[key] for key in LENGTH)):
        config = config.updated({"train.max_minutes": SAMPLE_MINUTES})
    stack.enter_context(folder.logging_here())
    return folder, config, resuming


def _is_finished(folder: RunFolder, config: Config, saved: Checkpoint | None) -> bool:
    if not saved or folder.published_steps() != saved.step:
        return False
    progress = Progress(**saved.progress)
    return progress.done(config.train, len(saved.data["train"])) >= 1 or progress.out_of_patience(config.train.patience)


def _checked_data(config: Config, folder: RunFolder, resuming: bool) -> DataSet:
    data = open_data(config.data)
    if resuming and data.all.catalog.fingerprint() != folder.record()["data_fingerprint"]:
        raise SegtrainError(
            f"The pictures or labels in {data.config.root} are not those that {folder.path} was trained on "
            f"({folder.data_changes(data)}). Put them back, or start a new run with model.weights={folder.last}."
        )
    for line in data.summary():
        log.info(line)
    for line in data.problems + data.warnings():
        log.warning(line)
    return data


def _fresh_start(
    config: Config, data: DataSet, device: torch.device, world: World
) -> tuple[Config, ModelSpec, MaskRCNN, str]:
    """The planned settings, the model to train, and a line on where its weights came from."""
    asked, name = config.model.weights, config.model.name
    choice = world.from_leader(lambda: weights.settle_choice(asked, name))
    start = world.from_leader(lambda: starting_weights(choice, name))
    origin = {"coco": "torchvision's COCO weights", "imagenet": "the ImageNet backbone", "none": "random weights"}
    note = f"This model started from {origin.get(choice, choice)}"
    note += (
        ", because the COCO weights could not be had. They learn faster: see `segtrain download`."
        if (asked, choice) == (AUTO, "imagenet")
        else "."
    )
    log.info(note.replace("started", "starts"))

    config = config.updated({"model.weights": choice})
    plan = world.from_leader(lambda: plan_for(config, data, device, world.size, start.has_heads))
    config = config.updated(plan.values)
    where = f"{world.size} x " * (world.size > 1) + devices.describe(device)
    no_gpu = f" No GPU is usable: {devices.why_no_gpu()}." if config.device == AUTO and device.type == "cpu" else ""
    log.info(f"Training on {where}, for roughly {duration(plan.seconds)}.{no_gpu}\nPlan:\n{table(plan.rows())}")
    for line in thin_object_warnings(data.splits["train"]) if world.leads else ():
        log.warning(line)

    spec = spec_for(config, data, start)
    torch.manual_seed(config.seed)
    model = new_model(spec)
    if config.recipe == "auto":
        weights.quieten_predictors(model)
    weights.load_start(model, start, spec.class_names)
    return config, spec, model, note


def _best_so_far(folder: RunFolder) -> Best:
    """From best.pt itself, which may be newer than last.pt."""
    if not folder.best.exists():
        return Best()
    best = Checkpoint.load(folder.best)
    return Best(best.mask_ap or 0.0, best.step)


def _fit(run: Trainee, stop_signal: Callable[[], int]) -> None:
    config, world, engine = run.config, run.world, run.engine
    on_gpu, images = engine.device.type == "cuda", run.data.splits["train"]
    pad_to = 32 if not on_gpu or config.augment.crop else 64
    if isinstance(engine, FastEngine):
        if on_gpu:
            world.together(lambda: check_engine(engine.model, run.spec, run.dtype))
        if config.model.compile:
            engine.compile_backbone()
    torch.backends.cudnn.benchmark = on_gpu and isinstance(engine, FastEngine)

    passes, share = config.train.accumulate, math.ceil(config.train.batch_size / world.size)
    if memory.can_be_probed(engine.device):
        passes = max(
            world.gather(
                world.together(
                    lambda: memory.passes_that_fit(engine, Profile.of(images), config, share, run.dtype, pad_to)
                )
            )
        )
        if passes > config.train.accumulate:
            log.info(
                f"{share} images do not fit in a GPU's memory at once, so each step takes {passes} passes. "
                f"The batch size stays {config.train.batch_size}."
            )

    workers = config.train.workers
    if workers == AUTO:  # On a small CPU, a worker would only take time from the model.
        workers = min(devices.cores_per_process() - 1, 12) if on_gpu else devices.cores_per_process() // 8
    cache = PICTURE_CACHE_BYTES // max(workers, 1)
    stream = SampleStream(images, run.spec.resize, config.augment, config.seed, config.train.repeat_threshold, cache)
    batches = StepBatches(stream, config.train.batch_size, world.rank, world.size, passes, pad_to)
    log.info(
        f"Computing in {str(run.dtype).removeprefix('torch.')}. Watch with: tensorboard --logdir {run.folder.path}"
    )
    with (
        loading(batches, run.progress.steps, workers, pin=on_gpu) as steps,
        closing(Monitor(run.folder.path, run.progress, world, run.dtype == torch.float16)) as monitor,
    ):
        monitor.hyperparameters(config.flat())
        Loop(run, monitor, stop_signal).train(steps)


def _publish(run: Trainee) -> None:
    """The results describe best.pt."""
    found, exam = run.best.validation, run.validator.exam
    if run.progress.out_of_patience(run.config.train.patience):
        log.info(f"Stopped early: mask AP has not risen in {run.config.train.patience} validations.")
    if found is None:
        best = run.world.from_leader(lambda: Checkpoint.load(run.folder.best))
        found = run.validator(engine_of(best, run.engine.device))
        assert found
    about = described(
        exam.images, f"best.pt, from step {run.best.step}, on the validation split", run.about_data["train"]
    )
    run.world.from_leader(
        lambda: publish(
            run.folder.path,
            exam.truth,
            found.results,
            found.scored,
            about,
            exam.images,
            found.threshold,
            asdict(run.progress),
        )
    )
    log.info(f"Model: {run.folder.best}")
