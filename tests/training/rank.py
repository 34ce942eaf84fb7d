"""`train.py` for two ranks, with a fault laid on rank 1. It fails if their weights end up different."""

import os
import signal
import sys
from dataclasses import replace

from segtrain.training.loop import Loop

from segtrain.cli.app import run
from segtrain.data.samples import SampleStream
from segtrain.pictures import decoding

if __name__ == "__main__":
    fault, sample, train = sys.argv.pop(1), SampleStream.__getitem__, Loop.train

    def faulty(stream, n):
        made = sample(stream, n)
        if fault == "file" and n >= 4:
            decoding.decode("gone.png")
        if fault == "signal" and n >= 8:
            signal.raise_signal(signal.SIGTERM)
        return replace(made, truth=made.truth[:0]) if fault == "empty" else made

    def compared(loop, steps):
        train(loop, steps)
        first, second = loop.world.gather(
            [hash(weight.detach().numpy().sum().item()) for weight in loop.run.engine.parameters()]
        )
        assert first == second
        if loop.world.leads:
            print("equal weights")

    Loop.train = compared
    if os.environ["RANK"] == "1":
        SampleStream.__getitem__ = faulty
    run("train")
