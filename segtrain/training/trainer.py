"""The training loop. Every rank runs it, and makes the same decisions."""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchvision.models.detection import MaskRCNN

from segtrain.checkpoint import Checkpoint, DataRecord, Progress, TrainingState, plain_weights, stock_and_outline
from segtrain.config.run_config import RunConfig
from segtrain.data.classes import as_named_in
from segtrain.data.dataset import DataSet
from segtrain.data.loading import Passes, StepBatches, loading
from segtrain.data.profile import Profile
from segtrain.data.samples import SampleStream
from segtrain.data.store import PictureStore
from segtrain.errors import SegtrainError, Stopped
from segtrain.evaluation.evaluator import Evaluation
from segtrain.evaluation.matches import UNMEASURED_THRESHOLD
from segtrain.model import predictors, weights
from segtrain.model.build import engine_for, new_model, restored_model
from segtrain.model.spec import ModelSpec
from segtrain.report.scores_page import sample_overlays
from segtrain.runtime.console import figure, log, some
from segtrain.runtime.devices import autocast, cudnn_tuning, is_out_of_memory
from segtrain.runtime.distributed import World
from segtrain.runtime.stopping import StopRequest
from segtrain.training import preflight
from segtrain.training.monitor import Interval, Monitor
from segtrain.training.optimiser import ModelEma, Optimiser
from segtrain.training.run_folder import RunFolder
from segtrain.training.validation import Validation

MOST_BAD_IN_A_ROW = 20  # steps, before the run has diverged
DOUBTFUL_BAD_IN_A_ROW = 3  # Weights that keep failing must not replace a good checkpoint. One bad batch is no reason.
MOST_CURVE_POINTS = 1000
SAMPLES_STORED_AHEAD = 1000  # The large pictures of these are decoded before the first step.
PICTURE_CACHE_BYTES = 2**30  # for each rank, shared out among its workers


class Best(NamedTuple):
    """What best.pt holds."""

    score: float | None
    step: int
    evaluation: Evaluation | None = None  # unless an earlier process made it


@dataclass(frozen=True)
class Setup:
    """All that rank 0 settles before the first step. The other ranks are sent it."""

    folder: RunFolder
    config: RunConfig
    settings: dict[str, Any]  # as the run records them
    data: DataSet
    data_record: DataRecord
    spec: ModelSpec
    origin: weights.Start | Checkpoint  # first weights, or where a resumed run goes on from
    best: Best | None
    resume_command: str


class StepRecord(NamedTuple):
    number: int
    names: list[str]  # of its images
    losses: dict[str, Tensor]  # still on the device, as is the norm
    gradient_norm: Tensor
    waited: float


class Trainer:
    def __init__(self, setup: Setup, device: torch.device, world: World, stop: StopRequest) -> None:
        self.folder, self.config, self.settings, self.spec = setup.folder, setup.config, setup.settings, setup.spec
        self.data_record, self.best, self.resume_command = setup.data_record, setup.best, setup.resume_command
        self.images, self.world, self.stop = setup.data.splits["train"], world, stop
        self.store = picture_store(self.config, setup.data)
        self.validation = Validation(self.config, self.spec, setup.data, self.store)
        self.dtype: torch.dtype = getattr(torch, self.config.machine.precision)

        model, averaged = _models(setup)
        self.engine = engine_for(self.config.model.engine, model, self.spec, device).train()
        self.ema_engine = engine_for(self.config.model.engine, averaged.requires_grad_(False), self.spec, device)
        self.ema = ModelEma(model, averaged, self.config.optimiser.average)
        self.optimiser = Optimiser(model, self.config.optimiser, self.dtype)

        profile = Profile.of(self.images)
        self.progress = Progress(round(profile.views(self.config.resize, self.config.augment.crop).sum()))
        self.score_threshold: float = UNMEASURED_THRESHOLD
        self.mask_ap: float | None = None
        if isinstance(saved := setup.origin, Checkpoint):
            self.progress, self.score_threshold, self.mask_ap = saved.progress, saved.score_threshold, saved.mask_ap
            self.progress.validated_at = min(self.progress.validated_at, self.done)  # It may have been made longer.
            if saved.training:
                self.optimiser.load(saved.training)
        self.fit_to_device = preflight.fit_to_device(self.engine, self.config, profile, self.dtype, world)

        self._module = world.sharing_gradients(self.engine)
        self._records: list[StepRecord] = []
        self._saved_step, self._saved_at = self.progress.steps, self.progress.elapsed
        self._updating = False  # The weights and the counters are out of step, and must not be saved.
        self._signal_number = 0  # that any rank has received

    def fit(self) -> Best:
        """Train to the end and save; or save and raise."""
        progress, loop = self.progress, self.config.loop
        with self._running() as steps:
            self._validate_if_due()
            while not is_over(progress, self.config):
                self._step(*self._next_passes(steps))
                if progress.steps % loop.log_every_steps == 0:
                    self._log()
                self._validate_if_due()
                if progress.elapsed - self._saved_at >= loop.save_every_seconds:
                    self._save()
            if not self.best or not progress.scores or progress.scores[-1]["step"] != progress.steps:
                self._validate()
            self._save()
        if 2 * progress.skipped > progress.steps:
            raise SegtrainError(
                f"{progress.skipped} of {progress.steps} steps were skipped, since their loss or gradient was not "
                "finite, so the model is not trained. train.log names their images. Start again with a lower train.lr "
                "or with train.amp=false."
            )
        assert self.best
        return self.best

    @property
    def done(self) -> float:
        return share_done(self.progress, self.config)

    @contextmanager
    def _running(self) -> Iterator[Iterator[Passes | SegtrainError]]:
        """Gives the batches of the steps to come. What ends the run by surprise saves it first."""
        config, world, fit = self.config, self.world, self.fit_to_device
        stream = SampleStream(
            self.images,
            config.resize,
            config.augment,
            config.seed,
            repeat_threshold=config.loop.repeat_threshold,
            cut_labels=self.spec.cut_labels,
            cache_bytes=PICTURE_CACHE_BYTES // max(config.machine.workers, 1),
            store=self.store,
        )
        first = self.progress.images
        last = min(first + SAMPLES_STORED_AHEAD, (config.length.max_steps or sys.maxsize) * config.loop.batch_size)
        stream.fill_store(range(first + world.rank, last, world.size))
        batches = StepBatches(
            stream, config.loop.batch_size, world.rank, world.size, fit.passes, fit.pad_to, self.spec.wanted_maps
        )
        with ExitStack() as stack:
            stack.enter_context(self.stop.deferring())
            stack.enter_context(cudnn_tuning(fit.tune_cudnn))
            steps = stack.enter_context(
                loading(batches, self.progress.steps, config.machine.workers, self.engine.device)
            )
            self.monitor = stack.enter_context(closing(Monitor(self.folder.path, self.progress, world.leads)))
            self.monitor.show_settings(self.settings)
            self._ticked = time.perf_counter()
            try:
                yield steps
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._save_alone()
                raise SegtrainError(
                    "The GPU ran out of memory. Free it of other programs; or raise train.accumulate, which keeps the "
                    f"batch size; or, if it was validating, lower predict.tile_size. {self._how_to_resume()}"
                ) from None
            except KeyboardInterrupt:  # from Python, where signals are the caller's
                self._save_alone()
                log.warning(f"Interrupted. {self._how_to_resume()}")
                raise

    def _next_passes(self, steps: Iterator[Passes | SegtrainError]) -> tuple[Passes, float]:
        """The next step's batches, and the seconds spent waiting for them. A fault on any rank stops all."""
        if self._signal_number:
            self._stop_for_signal()
        began = time.perf_counter()
        passes = next(steps)
        waited = time.perf_counter() - began
        fault = passes if isinstance(passes, SegtrainError) else None
        if self.world.largest(fault is not None)[0]:
            self._save()
            raise SegtrainError(f"{next(filter(None, self.world.gather(fault)))} {self._how_to_resume()}")
        assert not isinstance(passes, SegtrainError)
        return passes, waited

    def _step(self, passes: Passes, waited: float) -> None:
        progress = self.progress
        while True:
            totals = self._backward(passes)
            self._updating = True
            norm = self.optimiser.step(progress.steps, self.done)
            if progress.steps or not self.optimiser.began_too_high(norm):
                break
        self.ema.update(progress.steps)
        progress.steps += 1
        progress.images += self.config.loop.batch_size
        self._updating = False
        names = [name for batch, _ in passes for name in batch.names]
        self._records.append(StepRecord(progress.steps, names, totals, norm, waited))
        self._tick(training=True)

    def _backward(self, passes: Passes) -> dict[str, Tensor]:
        """Returns this rank's part of each loss."""
        # Seeded afresh, so that no random state needs saving.
        seeds = np.random.SeedSequence([self.config.seed, self.progress.steps, self.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        device = self.engine.device
        totals: dict[str, Tensor] = {}
        for number, (batch, share) in enumerate(passes, 1):
            with nullcontext() if number == len(passes) else self._without_sharing_gradients():
                with autocast(device, self.dtype):
                    losses = self._module(batch.to(device))
                self.optimiser.backward(torch.stack(list(losses.values())).sum() * (share * self.world.size))
            totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        return totals

    def _without_sharing_gradients(self) -> Any:
        return self._module.no_sync() if isinstance(self._module, DistributedDataParallel) else nullcontext()

    def _log(self) -> None:
        """Read the recorded steps back from the device, in one go; count the bad ones, and show the rest."""
        records, self._records = self._records, []
        if not records:
            return
        own = torch.stack([torch.stack([*record.losses.values(), record.gradient_norm]) for record in records])
        gathered = self.world.gather((own.cpu().numpy(), [record.names for record in records]))
        self._tick(training=True)  # The read has waited for the device's queued work, which counts as training.
        values = np.stack([rank_values for rank_values, _ in gathered])  # [ranks, steps, losses + 1]
        losses, norms = values[..., :-1].sum(0), values[0, :, -1]
        good = np.isfinite(norms)
        for i, record in enumerate(records):
            self.progress.bad_in_a_row = 0 if good[i] else self.progress.bad_in_a_row + 1
            self.progress.skipped += not good[i]
            cause = "gradient" if np.isfinite(losses[i]).all() else "loss"
            # The loss scale of fp16 rises until a gradient overflows, and then falls back.
            is_routine = self.dtype == torch.float16 and cause == "gradient" and self.progress.bad_in_a_row == 1
            if not good[i] and not is_routine:
                images = some([name for _, names in gathered for name in names[i]], 64)
                log.warning(f"Step {record.number} was skipped: its {cause} is not finite. Images: {images}")

        means, mean_norm = {}, None
        if good.any():
            means = dict(zip((name.removeprefix("loss_") for name in records[0].losses), losses[good].mean(0).tolist()))
            mean_norm = float(norms[good].mean())
            _add_to_curve(self.progress.losses, {"step": self.progress.steps, **means})
        waited = sum(record.waited for record in records)
        self.monitor.show_steps(Interval(means, mean_norm, self.optimiser.rate, waited), self.done)
        if self.progress.bad_in_a_row >= MOST_BAD_IN_A_ROW:
            raise SegtrainError(
                f"The loss or gradient has not been finite for {self.progress.bad_in_a_row} steps, so the run is "
                "stopped, with its checkpoints as they were. Start again with a lower train.lr, or resume with "
                "train.amp=false."
            )

    def _validate_if_due(self) -> None:
        """Validations are spread evenly. One is skipped if it and the last would pass their share of the time."""
        progress, loop, done = self.progress, self.config.loop, self.done
        is_due = int(done * loop.validations + 1e-9) > int(progress.validated_at * loop.validations + 1e-9)
        if not is_due or done >= 1:
            return
        each = progress.validating / max(len(progress.scores), 1)
        if loop.val_time_share == 1 or progress.validating + 2 * each <= loop.val_time_share * progress.elapsed / done:
            self._validate()
        progress.validated_at = done

    def _validate(self) -> None:
        progress = self.progress
        self._log()
        began = progress.elapsed
        self.ema.refresh()
        if self.world.size > 1 and self.optimiser.statistics:  # All ranks must score the model that rank 0 saves.
            for values in self.ema.averaged.buffers():
                torch.distributed.broadcast(values, 0)
        try:
            found = self.validation.scores(self.ema_engine.model, self.world, self.stop)
            losses = self.world.from_leader(lambda: self.validation.losses(self.ema_engine) if found else {})
        except SegtrainError as error:
            self._tick(training=False)
            self._save()
            raise SegtrainError(f"{error} {self._how_to_resume()}") from None
        if found is None:
            self._tick(training=False)
            self._stop_for_signal()

        self.score_threshold, self.mask_ap = found.threshold.usual, found.mask_ap
        self.spec = replace(self.spec, suppress_duplicates=found.duplicates_suppressed)
        progress.scores.append(
            {
                "step": progress.steps,
                "seconds": progress.seconds,
                "mask_AP": found.mask_ap,
                "box_AP": found.box_ap,
                "dice": found.dice,
                "score": found.model_score,
                "loss": sum(losses.values()) if losses else None,
            }
        )
        line = f"Step {progress.steps}: mask AP {figure(found.mask_ap)}, box AP {figure(found.box_ap)}"
        line += f", Dice {figure(found.dice)}, loss {figure(progress.scores[-1]['loss'])}"
        is_best = self.best is None or (found.model_score or 0) >= (self.best.score or 0)
        if found.model_score is None:
            line += ". AP is undefined, since no validation image has an object, so best.pt is simply the latest"
        elif is_best:
            line += ", the best so far"
        log.info(line)
        self.world.on_leader(lambda: self.monitor.show_validation(found.scored.metrics, losses, sample_overlays(found)))
        if is_best:
            if not self._saved_step:  # so that a kill never leaves best.pt alone to go on from
                self._tick(training=False)
                self._save()
            self.best = Best(found.model_score, progress.steps, found)
            self._write(lambda: self.folder.save_best(self._checkpoint(None)))
        self._tick(training=False)
        progress.validating += progress.elapsed - began

    def _save(self) -> None:
        self._log()
        if self.progress.bad_in_a_row < DOUBTFUL_BAD_IN_A_ROW and self.progress.steps:
            self._write(self._save_last)
            self._saved_step = self.progress.steps
        self._tick(training=False)
        self._saved_at = self.progress.elapsed

    def _save_alone(self) -> None:
        """The other ranks may be waiting inside a collective. All hold the same weights, so this one saves for them."""
        self.optimiser.zero_grad()
        if not self._updating and not self.progress.bad_in_a_row and self.progress.steps:
            self._save_last()
            self._saved_step = self.progress.steps

    def _save_last(self) -> None:
        self.ema.refresh()
        state = self.optimiser.state(plain_weights(self.engine.model) if self.ema.decay else None)
        self._checkpoint(state).save(self.folder.last)

    def _checkpoint(self, training: TrainingState | None) -> Checkpoint:
        return Checkpoint(
            *stock_and_outline(plain_weights(self.ema.averaged)),
            spec=self.spec,
            step=self.progress.steps,
            score_threshold=self.score_threshold,
            mask_ap=self.mask_ap,
            config=self.settings,
            data=self.data_record,
            progress=self.progress,
            training=training,
        )

    def _write(self, save: Callable[[], None]) -> None:
        try:
            self.world.on_leader(save)
        except SegtrainError as error:
            raise SegtrainError(f"{error} To go on from the last checkpoint: {self.resume_command}") from None
        self.monitor.flush()

    def _stop_for_signal(self) -> NoReturn:
        self._save()
        raise Stopped(f"Stopped by a signal. {self._how_to_resume()}", self._signal_number)

    def _how_to_resume(self) -> str:
        return f"The run is saved at step {self._saved_step}. To go on: {self.resume_command}"

    def _tick(self, training: bool) -> None:
        """Move the run's clock on by rank 0's, and learn whether any rank has had a signal."""
        now = time.perf_counter()
        own_seconds = now - self._ticked if self.world.leads else 0.0
        seconds, signal_number = self.world.largest(own_seconds, self.stop.signal_number)
        self._ticked, self._signal_number = now, int(signal_number)
        self.progress.elapsed += seconds
        if training:
            self.progress.seconds += seconds


def picture_store(config: RunConfig, data: DataSet) -> PictureStore | None:
    return PictureStore.in_cache(config.machine.cache_gb, data.folders)


def share_done(progress: Progress, config: RunConfig) -> float:
    """From 0 to 1, by whichever limit is nearest. Time is up when another step would not fit."""
    length, shares = config.length, [0.0]
    if length.max_steps:
        shares.append(progress.steps / length.max_steps)
    if length.epochs:
        shares.append(progress.steps / math.ceil(length.epochs * progress.epoch_samples / config.loop.batch_size))
    if length.max_minutes and progress.steps:
        shares.append((progress.elapsed + progress.seconds / progress.steps) / (60 * length.max_minutes))
    return min(max(shares), 1)


def out_of_patience(progress: Progress, patience: int | None) -> bool:
    scores = [point["score"] for point in progress.scores if point["score"] is not None]
    if not patience or not scores:
        return False
    since_the_best = len(scores) - 1 - scores.index(max(scores))
    return since_the_best >= patience


def is_over(progress: Progress, config: RunConfig) -> bool:
    return share_done(progress, config) >= 1 or out_of_patience(progress, config.loop.patience)


def _models(setup: Setup) -> tuple[MaskRCNN, MaskRCNN]:
    """The model to train, and the one that holds its average."""
    origin, spec = setup.origin, setup.spec
    if isinstance(origin, Checkpoint):
        in_training = (origin.training and origin.training["weights"]) or origin.weights
        return restored_model(spec, in_training), restored_model(spec, origin.weights)
    torch.manual_seed(setup.config.seed)
    model = new_model(spec)
    if setup.config.quiet_predictors:
        predictors.quieten(model)
    weights.load_start(
        model, origin, spec, as_named_in(spec.class_names, origin.heads.class_names if origin.heads else [])
    )
    return model, copy.deepcopy(model)


def _add_to_curve(curve: list[dict[str, float]], point: dict[str, float]) -> None:
    """The curve that the report draws is thinned as it grows, evenly over the run."""
    if not curve or point["step"] - curve[-1]["step"] >= point["step"] // MOST_CURVE_POINTS:
        curve.append(point)
    if len(curve) > 2 * MOST_CURVE_POINTS:
        del curve[1::2]
