"""A caller's script. It fails if any use of segtrain changes its process."""

import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import threading
import warnings

import numpy as np
import torch
from PIL import Image


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "segtrain", "tifffile")]
    return {
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "loggers": [(one.level, list(one.handlers), one.propagate, one.disabled) for one in loggers],
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, logging.raiseExceptions),
        "streams": [(stream, stream.errors) for stream in (sys.stdout, sys.stderr)],
        "threads": threading.enumerate(),
        "children": multiprocessing.active_children(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        "random state": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "Pillow's limit": Image.MAX_IMAGE_PIXELS,
        "warning filters": list(warnings.filters),
        "limits": (resource.getrlimit(resource.RLIMIT_NOFILE), socket.getdefaulttimeout()),
        "folder": os.getcwd(),
    }


def changed_since(before):
    return {name: now for name, now in process_state().items() if now != before[name]}


if __name__ == "__main__":
    root, settings = sys.argv[1], json.loads(sys.argv[2])
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    before = process_state()

    from segtrain import Predictor, evaluate, load_dataset, load_model, train

    before["warning filters"] = list(warnings.filters)  # Libraries add their own as they are imported.
    assert not changed_since(before), ("import", changed_since(before))
    run = train(root, workers=2, settings=settings)
    assert not changed_since(before), ("train", changed_since(before))
    uses = {
        "evaluate": lambda: evaluate(run.dir, settings={"device": "cpu"}),
        "Predictor": lambda: Predictor(run.dir, "cpu")(f"{root}/images/shot1.png").draw(),
        "load_model": lambda: load_model(run.dir),
        "load_dataset": lambda: load_dataset(root)[0],
    }
    for name, use in uses.items():
        use()
        assert not changed_since(before), (name, changed_since(before))
