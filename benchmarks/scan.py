"""The first and a repeated scan of generated 512 px images: `python benchmarks/scan.py [COUNT ...]`."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import alone, gigabytes, row
from PIL import Image, ImageFilter

DISTINCT = 200  # the rest are hard links to these, and are read in full like any file


def generate(root: Path, count: int) -> None:
    """JPEG pictures, and PNG masks of ten instance ids."""
    from segtrain.model.parity import random_sample

    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for n in range(count):
        picture, ids = root / f"images/{n}.jpg", root / f"masks/{n}.png"
        if n < DISTINCT:
            sample = random_sample((512, 512), 8 + n % 5, 1, seed=n, largest=0.2)
            Image.fromarray(sample.image).filter(ImageFilter.BoxBlur(1)).save(picture, quality=90)
            numbers = np.arange(1, len(sample.truth) + 1, dtype=np.uint8)[:, None, None]
            Image.fromarray((sample.truth.full_masks(sample.grid) * numbers).max(0)).save(ids)
        else:
            for path in (picture, ids):
                os.link(path.with_stem(str(n % DISTINCT)), path)


def load(root: Path) -> tuple[float, float]:
    """Seconds, imports included, and peak gigabytes."""
    began = time.perf_counter()
    import segtrain

    segtrain.load_dataset(root)
    return time.perf_counter() - began, gigabytes()


def main() -> None:
    row("Images", "First scan", "Images/s", "Peak memory", "Repeat", "Peak memory")
    row(*["---"] * 6)
    for count in map(int, sys.argv[1:] or ["10000", "100000"]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
            generate(root := Path(scratch, "data"), count)
            (first, first_peak), (again, again_peak) = alone(load, root), alone(load, root)
            row(
                f"{count:,}",
                f"{first:.0f} s",
                f"{count / first:.0f}",
                f"{first_peak:.2f} GB",
                f"{again:.1f} s",
                f"{again_peak:.2f} GB",
            )


if __name__ == "__main__":
    main()
