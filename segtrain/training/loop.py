"""The training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from segtrain.console import log, score
from segtrain.data.loading import Passes
from segtrain.devices import autocast
from segtrain.errors import SegtrainError, Stopped
from segtrain.training import memory
from segtrain.training.monitor import Monitor
from segtrain.training.trainee import Best, Trainee

MOST_BAD_IN_A_ROW = 20


class Loop:
    def __init__(self, run: Trainee, monitor: Monitor, stop_signal: Callable[[], int]) -> None:
        self.run, self.monitor, self.stop_signal = run, monitor, stop_signal
        self.settings, self.progress, self.world = run.config.train, run.progress, run.world
        self.module: nn.Module = run.engine
        if run.world.size > 1:
            self.module = DistributedDataParallel(run.engine, broadcast_buffers=not run.spec.frozen_norm)
        self.saved_at, self.saved_step = self.progress.elapsed, self.progress.steps
        self.ticked = time.perf_counter()

    def train(self, steps: Iterator[Passes | SegtrainError]) -> None:
        """Train to the end and save, or save and raise. Every decision is the same on all ranks."""
        try:
            while self._advance(steps):
                pass
            if not self.progress.scores or self.progress.scores[-1]["step"] != self.progress.steps:
                self._validate()
        except torch.OutOfMemoryError:
            # Other ranks wait inside a collective. All hold the same weights, so this one saves for them.
            self.run.optimiser.inner.zero_grad()
            if not self.progress.bad_in_a_row:
                self.run.save_last()
                self.saved_step = self.progress.steps
            raise SegtrainError(f"The GPU ran out of memory. {memory.ADVICE} {self._how_to_resume()}") from None
        self._save()

    def _advance(self, steps: Iterator[Passes | SegtrainError]) -> bool:
        """Whatever is due, then one step. False when the run is over."""
        progress, settings = self.progress, self.settings
        began = time.perf_counter()
        passes = next(steps)
        waited = time.perf_counter() - began
        signal_number, failed = self._tick(training=True, failed=isinstance(passes, SegtrainError))
        if failed:
            self._save()
            fault = next(filter(None, self.world.gather(passes if isinstance(passes, SegtrainError) else None)))
            raise SegtrainError(f"{fault} {self._how_to_resume()}")
        if signal_number:
            self._stop(signal_number)
        if progress.steps % settings.log_every_steps == 0:
            self._log()
        if (done := self._done()) < 1 and progress.validation_due(settings, done):
            if progress.can_afford_validation(settings, done):
                self._validate()
            progress.validated_at = done
        if self._done() >= 1 or progress.out_of_patience(settings.patience):
            return False
        if progress.steps and progress.elapsed - self.saved_at >= settings.save_every_seconds:
            self._save()
        assert not isinstance(passes, SegtrainError)
        self._step(passes, waited)
        return True

    def _step(self, passes: Passes, waited: float) -> None:
        run, progress = self.run, self.progress
        # Seeded afresh, so that no random state needs saving.
        torch.manual_seed(
            int(np.random.SeedSequence([run.config.seed, progress.steps, self.world.rank]).generate_state(1)[0])
        )
        totals: dict[str, Tensor] = {}
        for number, (batch, share) in enumerate(passes, 1):
            alone = isinstance(self.module, DistributedDataParallel) and number < len(passes)
            with self.module.no_sync() if alone else nullcontext():  # type: ignore[operator]
                with autocast(run.engine.device, run.dtype):
                    losses = self.module(batch.to(run.engine.device))
                run.optimiser.backward(torch.stack(list(losses.values())).sum() * (share * self.world.size))
            totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        norm = run.optimiser.step(progress.steps, self._done())
        progress.steps += 1
        progress.images += self.settings.batch_size
        self.monitor.record([name for batch, _ in passes for name in batch.names], totals, norm, waited)

    def _validate(self) -> None:
        run, progress, before = self.run, self.progress, self.progress.elapsed
        with self._aside():
            run.optimiser.refresh_averaged()
            self._share_statistics()
            try:
                found = run.validator(run.judged, self.stop_signal)
            except SegtrainError as error:
                self._tick(training=False)
                self._save()
                raise SegtrainError(f"{error} {self._how_to_resume()}") from None
            if found is None:
                self._stop(self._tick(training=False)[0])
            assert found
            metrics, run.threshold, run.mask_ap = found.scored.metrics, found.threshold, found.mask_ap
            box_ap = metrics["bbox"]["AP"] or 0.0
            progress.scores.append(
                {"step": progress.steps, "seconds": progress.seconds, "mask_AP": found.mask_ap, "box_AP": box_ap}
            )
            improved = found.mask_ap >= run.best.mask_ap
            log.info(
                f"Step {progress.steps}: mask AP {score(found.mask_ap)}, box AP {score(box_ap)}"
                + ", the best so far" * improved
            )
            self.world.from_leader(lambda: self.monitor.validation(metrics, run.validator.pictures(found)))
            if improved:
                run.best = Best(found.mask_ap, progress.steps, found)
                self._saving(run.save_best)
        progress.validating += progress.elapsed - before

    def _share_statistics(self) -> None:
        """Live BatchNorm differs between ranks, and all must score the model that rank 0 saves."""
        if self.world.size > 1 and self.run.optimiser.statistics:
            for values in self.run.judged.buffers():
                torch.distributed.broadcast(values, 0)

    def _log(self) -> None:
        self.monitor.flush(self._done(), self.run.optimiser.rate)
        if self.progress.bad_in_a_row >= MOST_BAD_IN_A_ROW:
            raise SegtrainError(
                f"The loss or gradient has not been finite for {self.progress.bad_in_a_row} steps, so the run is "
                "stopped, with its checkpoints as they were. Start again with a lower train.lr, or resume with "
                "train.amp=false."
            )

    def _save(self) -> None:
        with self._aside():
            # Weights that keep failing must not replace a good checkpoint. One bad batch is no reason to doubt them.
            if self.progress.bad_in_a_row < 3:
                self._saving(self.run.save_last)
                self.saved_step = self.progress.steps
        self.saved_at = self.progress.elapsed

    def _saving(self, save: Callable[[], None]) -> None:
        try:
            self.world.from_leader(save)
        except SegtrainError as error:
            raise SegtrainError(
                f"{error} To go on from the last checkpoint: {self.run.folder.resume_command()}"
            ) from None
        self.monitor.sync()

    def _stop(self, signal_number: int) -> None:
        self._save()
        raise Stopped(f"Stopped by a signal. {self._how_to_resume()}", signal_number)

    def _how_to_resume(self) -> str:
        return f"The run is saved at step {self.saved_step}. To go on: {self.run.folder.resume_command()}"

    def _done(self) -> float:
        return self.progress.done(self.settings, len(self.run.data.splits["train"]))

    def _tick(self, training: bool, failed: bool = False) -> tuple[int, bool]:
        """Move the run's clock on by rank 0's, and learn whether any rank has had a signal or a fault."""
        now = time.perf_counter()
        seconds, signal_number, any_failed = self.world.largest(
            (now - self.ticked) * self.world.leads, self.stop_signal(), failed
        )
        self.ticked = now
        self.progress.elapsed += seconds
        self.progress.seconds += seconds * training
        return int(signal_number), bool(any_failed)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Time that is not training. Logging first waits for the device, so that its queued work still counts."""
        self._log()
        self._tick(training=True)
        yield
        self._tick(training=False)
