"""Settings of the whole process. The Python interface makes none of them, since that process is the caller's."""

import ctypes
import gc
import io
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from segtrain.runtime.stopping import StopRequest

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's mallopt parameters


def listen_for_signals() -> StopRequest:
    """Ctrl-C, SIGTERM and SIGHUP all interrupt the command, or ask it to stop if it has work to save."""
    stop = StopRequest()

    def on_signal(number: int, _frame: Any) -> None:
        stop.signal_number = number
        if not stop.deferred:
            raise KeyboardInterrupt

    def on_unraisable(failure: Any) -> None:
        if not issubclass(failure.exc_type, KeyboardInterrupt):
            sys.__unraisablehook__(failure)
            return
        # The interrupt came inside a finaliser, which swallows it, so it is sent again.
        threading.Timer(0.05, os.kill, (os.getpid(), stop.signal_number)).start()

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)  # Docker's first process has no default.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        signal.signal(signal.SIGHUP, on_signal)
    sys.unraisablehook = on_unraisable
    return stop


def quieten_libraries() -> None:
    """Each of these faults reaches the user once, in a message of our own."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    logging.raiseExceptions = False  # a full disk, under the log

    def on_thread_failure(failure: threading.ExceptHookArgs) -> None:
        if not issubclass(failure.exc_type, OSError):  # a full disk, under TensorBoard's writer
            threading.__excepthook__(failure)

    threading.excepthook = on_thread_failure


def escape_what_the_console_lacks() -> None:
    """Hydra prints the settings, whose names and paths may have letters outside the console's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def imported(name: str) -> ModuleType:
    """torch makes a great many objects that never die. The collector would go over them again and again."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def tune_for_models() -> None:
    """Threads within the container's CPU limit, memory that is reused, and room for the loader's open files."""
    import torch

    from segtrain.runtime.devices import cores_per_process

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_per_process()))
    # By default glibc unmaps each large block, and every step pays to fault them in again.
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    if sys.platform != "win32":
        import resource

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
