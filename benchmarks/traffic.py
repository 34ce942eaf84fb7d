"""The memory traffic of a training step on the GPU's code path, counted on any device, and its parts' shares.

python benchmarks/traffic.py RUN_DIR

Each operator counts the bytes that it reads and writes. The run's weights make proposals that crowd as real ones do.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from measuring import row
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segtrain.batch import Batch
from segtrain.checkpoint import Checkpoint
from segtrain.model import fast, rpn
from segtrain.model.build import restored_model
from segtrain.model.parity import random_sample
from segtrain.model.spec import STOCK
from segtrain.runtime.devices import autocast

CASES = ((800, 1344), 7), ((512, 512), 150), ((640, 640), 1000)  # an image's size and objects
IMAGES = 2
GATHERS = "index", "index_select", "gather"  # They read about as much as they write.


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()
        self.part = "other"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and name != "_unsafe_view":
            read = (result, args[1:]) if name in GATHERS else args[1:] if name.startswith("new_") else args
            self.bytes[self.part] += sum(map(_bytes, tree_leaves((read, result))))
        return result

    def counting(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            self.part = part
            result = function(*arguments)
            self.part = "other"
            return result

        return counted


def _bytes(values: Any) -> int:
    """What is broadcast is read once."""
    if not isinstance(values, torch.Tensor):
        return 0
    return values.element_size() * torch.Size(n for n, stride in zip(values.shape, values.stride()) if stride).numel()


if __name__ == "__main__":
    saved, traffic = Checkpoint.load(sys.argv[1]), Traffic()
    counts = {name: getattr(STOCK, name) for name in ("proposals", "box_rois", "positive_fraction", "mask_rois")}
    spec = replace(saved.spec.as_stock(), mask_pool=STOCK.mask_pool, **counts)
    engine = fast.FastEngine(restored_model(spec, saved.model), spec, like_gpu=True).train()
    rpn.survivors, fast.choose = traffic.counting("NMS", rpn.survivors), traffic.counting("matching", fast.choose)
    row("GB for each image", "Step", "NMS", "Matching and sampling")
    for size, objects in CASES:
        largest = min(0.6, 1.2 / objects**0.5)
        batch = Batch.of([random_sample(size, objects, 1, seed, largest) for seed in range(IMAGES)])
        traffic.bytes.clear()
        with traffic:
            with autocast(engine.device, torch.bfloat16):
                losses = engine(batch)
            torch.stack(list(losses.values())).sum().backward()
        total, parts = traffic.bytes.total(), [traffic.bytes[part] for part in ("NMS", "matching")]
        shares = (f"{own / IMAGES / 1e9:.2f} ({own / total:.0%})" for own in parts)
        row(f"{size[0]} x {size[1]}, {objects} objects", f"{total / IMAGES / 1e9:.1f}", *shares)
