"""The `segtrain` command, `train.py` and `evaluate.py`. Nothing here imports torch, so that `--help` is quick."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from segtrain import config
from segtrain.cli.overrides import prepared
from segtrain.console import show_log
from segtrain.errors import SegtrainError, Stopped
from segtrain.files import bundled

COMMANDS = {  # the module that holds the function of that name, and its line of help
    "train": ("training.command", "data.root=DIR | resume=RUN_DIR", "Train Mask R-CNN"),
    "evaluate": (
        "evaluation.command",
        "checkpoint=FILE [data.root=DIR]",
        "Score a model, or predictions=FILE data.annotations=FILE",
    ),
    "check": ("training.check", "data.root=DIR", "Show how the data is read, and what is wrong with it"),
    "predict": ("prediction.command", "checkpoint=FILE input=FILE_OR_DIR", "Find the objects in pictures"),
    "export": ("export", "checkpoint=FILE format=torchvision|onnx", "Write a model for use without segtrain"),
    "download": ("model.download", "", "Fill the weight cache, for servers without a network"),
}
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
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        run(sys.argv.pop(1))
        return
    if len(sys.argv) > 1 and "=" in sys.argv[1]:  # so that `docker run IMAGE data.root=/data` trains
        run("train")
        return
    usage = "\n".join(f"  segtrain {name} {usage}\n      {purpose}." for name, (_, usage, purpose) in COMMANDS.items())
    asked = len(sys.argv) == 1 or sys.argv[1] in ("--help", "-h")
    if not asked:
        _fail(f"There is no command called {sys.argv[1]}. The commands are:\n{usage}")
    print(f"Usage:\n{usage}\n\n`segtrain COMMAND --help` lists every setting.")


def run(command: str) -> None:
    """Run a command with the settings in `sys.argv`. A mistake of the user's ends in one message."""
    if {"--help", "-h"} & set(sys.argv):
        print(_help(command))
        return
    show_log()
    signal.signal(
        signal.SIGTERM, lambda number, _frame: sys.exit(128 + number)
    )  # Docker's first process has no default.
    logging.raiseExceptions = False  # A full disk is reported once, by the checkpoint that it stops.
    threading.excepthook = lambda fault: (
        None if issubclass(fault.exc_type, OSError) else threading.__excepthook__(fault)
    )
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Have Hydra raise errors, not print them.
    with _one_message():
        flags, overrides, keys = prepared(sys.argv[1:])
        sys.argv[1:] = [*_QUIET_HYDRA, *overrides, *flags]
        app = hydra.main(str(bundled("conf")), "segtrain", version_base="1.3")
        app(lambda composed: _job(command, composed, keys))()


@contextmanager
def _one_message() -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        _fail(str(stop), stop.exit_status, prefix="")
    except KeyboardInterrupt:
        _fail("Interrupted.", 130, prefix="")
    except (SegtrainError, HydraException, OmegaConfBaseException) as error:
        _fail(str(error))
    except OSError as error:
        remedy = "Check the disk's free space, the path and its permissions."
        _fail(f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. {remedy}")
    except (MemoryError, RuntimeError) as error:
        if not type(error).__name__.endswith("MemoryError"):  # by name, since torch is not imported here
            raise
        _fail("Memory ran out. Free the device of other programs, or lower predict.tile_size or data.image_size.")


@_one_message()  # Here too, or Hydra would add its own lines to the message.
def _job(command: str, composed: DictConfig, keys: set[str]) -> None:
    nested: Any = OmegaConf.to_container(composed, resolve=True)
    settings, state = config.flatten(nested), HydraConfig.get()
    if state.mode == RunMode.MULTIRUN and settings.get("run.dir"):
        settings["run.dir"] = os.path.join(settings["run.dir"], str(state.job.num))
    checked = config.configure(settings)
    given = keys | {key for key, value in settings.items() if value != config.defaults()[key]}
    getattr(import_module(f"segtrain.{COMMANDS[command][0]}"), command)(checked, given)


def _help(command: str) -> str:
    _, usage, purpose = COMMANDS[command]
    settings = (bundled("conf") / "segtrain.yaml").read_text(encoding="utf-8")
    return (
        f"Usage: segtrain {command} {usage} [key=value ...]\n{purpose}.\n\n{settings}\n"
        "Hydra's flags work too: --cfg job, --config-dir DIR, --multirun; --hydra-help lists them."
    )


def _fail(message: str, status: int = 1, prefix: str = "Error: ") -> NoReturn:
    print(prefix + message, file=sys.stderr)
    sys.exit(status)
