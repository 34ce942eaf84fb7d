"""The `segtrain` command, `train.py` and `evaluate.py`. Nothing here imports torch, so that `--help` is quick."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from segtrain.cli import process, usage
from segtrain.cli.overrides import by_class, prepared
from segtrain.config.options import Options, configure, defaults, flatten
from segtrain.config.scopes import require_in_scope
from segtrain.errors import SegtrainError, Stopped
from segtrain.runtime.console import showing_log
from segtrain.runtime.files import bundled, own_version
from segtrain.runtime.stopping import Invocation, StopRequest

# Each command chooses its own folder, once, so Hydra writes and logs nothing.
_QUIET_HYDRA = [
    "hydra.run.dir=.",
    "hydra.sweep.dir=runs",
    "hydra.sweep.subdir=.",
    "hydra.output_subdir=null",
    "hydra.job.chdir=false",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]


def main() -> None:
    first = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if first in usage.COMMANDS:
        run(sys.argv.pop(1))
    elif "=" in first or first == "--version":  # so that `docker run IMAGE data.root=/data` trains
        run("train")
    elif first in ("--help", "-h"):
        print(f"Usage:\n{usage.overview()}\n\n`segtrain COMMAND --help` lists its settings.")
    else:
        _fail(f"Error: There is no command called {first}. The commands are:\n{usage.overview()}")


def run(command: str) -> None:
    """Run a command with the settings in `sys.argv`. A mistake of the user's ends in one message."""
    if {"--help", "-h"} & set(sys.argv):
        print(usage.help_for(command))
        return
    if "--version" in sys.argv:
        print(f"segtrain {own_version()}")
        return
    stop = process.listen_for_signals()
    process.quieten_libraries()
    process.escape_what_the_console_lacks()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Have Hydra raise errors, not print them.
    with _one_message(stop):
        flags, overrides, typed = prepared(sys.argv[1:], command)
        sys.argv[1:] = [*_QUIET_HYDRA, *overrides, *flags]

        done: list[tuple[Options, Any]] = []

        def job(composed: DictConfig) -> None:
            with _one_message(stop), showing_log(always=True):  # Here too, or Hydra would add lines to the message.
                options = _options(command, composed, typed)
                done.append((options, _call(command, options, stop)))

        hydra.main(str(bundled("conf")), "segtrain", version_base="1.3")(job)()
        if command == "train" and len(done) > 1 and os.environ.get("RANK", "0") == "0":
            with showing_log(always=True):
                process.imported("segtrain.commands.compare").compare_sweep(done[0][0], [run.dir for _, run in done])


def _options(command: str, composed: DictConfig, typed: set[str]) -> Options:
    nested: Any = OmegaConf.to_container(composed, resolve=True)
    settings, state = flatten(nested), HydraConfig.get()
    if settings.keys() <= typed:
        raise SegtrainError(f"{state.job.config_name}.yaml holds no settings. Check --config-path and --config-name.")
    if state.mode == RunMode.MULTIRUN and settings.get("run.dir"):
        settings["run.dir"] = os.path.join(settings["run.dir"], str(state.job.num))
    if str(settings.get("predict.score_threshold")).startswith("{") and "predict.score_threshold" in typed:
        settings["predict.score_threshold"] = by_class(settings["predict.score_threshold"])
    # A file of settings may serve several commands, so only those that are typed must be this command's.
    from_files = {key for key, value in settings.items() if value != defaults().get(key)}
    if state.runtime.choices.get("model"):  # even if it is the default
        from_files.add("model.name")
    options = configure(settings, typed | from_files)
    require_in_scope(command, options, typed)
    return options


def _call(command: str, options: Options, stop: StopRequest) -> Any:
    function = getattr(process.imported(f"segtrain.commands.{command}"), command)
    process.tune_for_models()
    if command == "train":
        return function(options, stop, _invocation())
    return function(options, stop) if command == "predict" else function(options)


def _invocation() -> Invocation:
    script = os.path.basename(sys.argv[0])
    program = [sys.argv[0]] if script == "train.py" else ["-m", "segtrain", "train"]
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        program = ["torchrun", f"--nproc-per-node={ranks}", *program]
    elif script == "segtrain":
        program = ["segtrain", "train"]
    else:
        program = [os.path.basename(sys.executable), *program]
    device = [word for word in sys.orig_argv if word.startswith("device=")]
    return Invocation(shlex.join(sys.orig_argv), tuple(program), tuple(device))


@contextmanager
def _one_message(stop: StopRequest) -> Iterator[None]:
    try:
        yield
    except Stopped as stopped:
        _fail(str(stopped), stopped.exit_status)
    except (KeyboardInterrupt, Exception) as error:
        # Libraries turn an interrupt into errors of their own, so the signal decides.
        if isinstance(error, KeyboardInterrupt) or (stop.signal_number and not isinstance(error, SegtrainError)):
            _fail("Interrupted.", 128 + (stop.signal_number or signal.SIGINT))
        if message := _message_for(error):
            _fail(f"Error: {message}")
        raise


def _message_for(error: Exception) -> str | None:
    """None for a fault of segtrain's own, which keeps its traceback."""
    if isinstance(error, SegtrainError | HydraException | OmegaConfBaseException):
        return str(error)
    if isinstance(error, OSError):
        remedy = "Check the disk's free space, the path and its permissions."
        return f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. {remedy}"
    if type(error).__name__.endswith("MemoryError"):  # by name, since torch is not imported here
        return "Memory ran out. Free the device of other programs, or lower predict.tile_size or data.image_size."
    return None


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
