"""`segtrain train`: settle the folder, the data, the plan and the model; train; publish the results."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

import torch

from segtrain import devices
from segtrain.checkpoint import Checkpoint, starting_checkpoint
from segtrain.config import AUTO, Config
from segtrain.console import log, show_log
from segtrain.data.dataset import DataSet, open_data
from segtrain.data.loading import loading
from segtrain.data.scan import located
from segtrain.data.splits import NO_HISTORY, History
from segtrain.distributed import joined
from segtrain.errors import SegtrainError
from segtrain.evaluation.outcome import described, publish
from segtrain.files import output_folder
from segtrain.prediction.detector import engine_of
from segtrain.training import feeding, start
from segtrain.training.loop import Loop
from segtrain.training.monitor import Monitor
from segtrain.training.progress import Progress
from segtrain.training.resume import LENGTH, resumed_config
from segtrain.training.run_folder import RunFolder
from segtrain.training.signals import stop_requests
from segtrain.training.trainee import Best, Trainee

SAMPLE_MINUTES = 2.5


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
                "add a larger train.max_steps or train.max_minutes (and train.patience=null, if that stopped it)."
            )
            return
        data = world.from_leader(lambda: _checked_data(config, folder, resuming, saved))
        config = config.updated({f"data.{key}": value for key, value in asdict(data.config).items()})

        begun = start.resumed(config, data, device, world, saved) if saved else start.fresh(config, data, device, world)
        run = Trainee(begun.config, data, begun.model, begun.spec, folder, device, world, saved)
        run.best = world.from_leader(lambda: _best_so_far(folder))
        saved = None  # Its weights have been copied.
        batches, workers = feeding.prepare(run)

        stop_signal = stack.enter_context(stop_requests())
        world.from_leader(lambda: folder.write_records(run.config, data, devices.describe(device), world.size))
        log.info(
            f"Computing in {str(run.dtype).removeprefix('torch.')}. Watch with: tensorboard --logdir {folder.path}"
        )
        with (
            loading(batches, run.progress.steps, workers, pin=device.type == "cuda") as steps,
            closing(Monitor(folder.path, run.progress, world, run.dtype == torch.float16)) as monitor,
        ):
            monitor.hyperparameters(run.config.flat())
            Loop(run, monitor, stop_signal).train(steps)
        _publish(run)
        log.info(begun.origin)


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


def _checked_data(config: Config, folder: RunFolder, resuming: bool, saved: Checkpoint | None) -> DataSet:
    earlier = saved or starting_checkpoint(config.model.weights)
    history = History(earlier.trained_on, earlier.data["val"].numpy(), "the first weights") if earlier else NO_HISTORY
    data = open_data(config.data, history)
    if saved:
        data = data.as_recorded(history)
    if resuming and data.all.catalog.fingerprint() != folder.record()["data_fingerprint"]:
        raise SegtrainError(
            f"The pictures or labels in {data.config.root} are not those that {folder.path} was trained on "
            f"({folder.data_changes(data)}). Put them back, or start a new run with model.weights={folder.last}."
        )
    for line in data.summary():
        log.info(line)
    for line in data.findings.problems + data.warnings():
        log.warning(line)
    return data


def _best_so_far(folder: RunFolder) -> Best:
    """From best.pt itself, which may be newer than last.pt."""
    if not folder.best.exists():
        return Best()
    best = Checkpoint.load(folder.best)
    return Best(best.mask_ap or 0.0, best.step)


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
