"""`train.py` for two ranks, with a fault laid on rank 1. It fails if their weights end up different."""

import os
import signal
import sys
from dataclasses import replace

from segtrain.cli.app import run
from segtrain.data.samples import SampleStream
from segtrain.pictures import decoding
from segtrain.training.trainer import Trainer

if __name__ == "__main__":
    fault, sample, fit = sys.argv.pop(1), SampleStream.__getitem__, Trainer.fit

    def faulty(stream, n):
        made = sample(stream, n)
        if fault == "file" and n >= 4:
            decoding.decode("gone.png")
        if fault == "signal" and n >= 8:
            signal.raise_signal(signal.SIGTERM)
        return replace(made, truth=made.truth[:0]) if fault == "empty" else made

    def compared(trainer):
        best = fit(trainer)
        sums = [weight.detach().numpy().sum().item() for weight in trainer.engine.parameters()]
        first, second = trainer.world.gather(sums)
        assert first == second
        if trainer.world.leads:
            print("equal weights")
        return best

    Trainer.fit = compared
    if os.environ["RANK"] == "1":
        SampleStream.__getitem__ = faulty
    run("train")
