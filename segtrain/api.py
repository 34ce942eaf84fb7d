"""The commands, as Python calls them. They leave the caller's process as they found it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from segtrain.commands import evaluate as evaluate_command
from segtrain.commands import train as train_command
from segtrain.commands.train import Run
from segtrain.config.options import Options, configure
from segtrain.config.scopes import require_in_scope
from segtrain.errors import SegtrainError
from segtrain.runtime.console import showing_log


def train(root: str | os.PathLike | None = None, *, settings: Mapping[str, Any] | None = None, **keys: Any) -> Run:
    """Train on the data at `root`, or on the bundled sample.

    Keyword arguments are `train.*` settings, such as `max_minutes=5`. `settings` takes any setting, by dotted key.
    An interrupt saves the run, and `settings={"resume": RUN_DIR}` goes on with it.
    """
    named = {f"train.{key}": value for key, value in keys.items()}
    if root is not None:
        named["data.root"] = root
    with _as_a_guest():
        return train_command.train(_options("train", named, settings or {}))


def evaluate(
    checkpoint: str | os.PathLike | None = None, *, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Score a checkpoint or a run folder, and return what metrics.json holds."""
    named = {} if checkpoint is None else {"checkpoint": checkpoint}
    with _as_a_guest():
        return evaluate_command.evaluate(_options("evaluate", named, settings or {}))


def _options(command: str, named: Mapping[str, Any], settings: Mapping[str, Any]) -> Options:
    if not isinstance(settings, Mapping):
        raise SegtrainError('settings takes a dict, such as {"model.weights": "imagenet"}.')
    if twice := sorted(named.keys() & settings.keys()):
        raise SegtrainError(f"{twice[0]} is given both as an argument and in settings. Give it once.")
    options = configure({**named, **settings})
    require_in_scope(command, options, options.given)
    return options


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Progress is shown, and the random state, the grad mode and the warning filters are put back afterwards."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with showing_log(), torch.random.fork_rng(gpus), torch.enable_grad(), warnings.catch_warnings():
        yield
