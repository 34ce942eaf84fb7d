"""Pictures that are not 8-bit photos: deep ones of several channels, and very large ones.

python benchmarks/pictures.py intensity DIR [MINUTES]   # DIR: 8-bit pictures of one class, with a validation split
python benchmarks/pictures.py large                     # a step on twelve 64-megapixel JPEGs, and on small ones
python benchmarks/pictures.py scan [MEGAPIXELS]         # the memory that scanning one large picture takes
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import tifffile
from measuring import alone, gigabytes, row, run
from PIL import Image, ImageDraw

import segtrain

CHANNELS, EXPOSURES = 5, 20  # The signal is in the last channel, and exposures vary this many times over.
BRIGHTEST_GAIN, CAMERA_OFFSET, READ_NOISE = 200, 100, 3  # in counts
BLANK_FIELDS = 12
LARGE_SIDE, SMALL_SIDE, LARGE_PICTURES, SPOT, STEPS = 8000, 512, 12, 40, 120


def exposed(grey: np.ndarray, gain: float, random: np.random.Generator) -> np.ndarray:
    """uint16 [CHANNELS, H, W]: a camera's noise in every channel, and the picture in the last."""
    values = random.normal(CAMERA_OFFSET, READ_NOISE, (CHANNELS, *grey.shape))
    values[-1] += gain * grey
    return values.round().clip(0, 65535).astype(np.uint16)


def save_hyperstack(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "CYX"})


def save_png(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, compress_level=1)


def rewrite(root: str, scratch: Path) -> None:
    """`grey` holds the pictures in 8-bit grey, `deep` holds them exposed, and `dim` is deep's validation, darker."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        dataset = segtrain.load_dataset(root, split)
        for i in range(len(dataset)):
            image, target = dataset[i]
            grey = (255 * image.mean(0)).round().numpy().astype(np.uint8)
            ids = np.zeros(grey.shape, np.uint16)
            for number, mask in enumerate(target["masks"].numpy(), 1):
                ids[mask > 0] = number
            gain = BRIGHTEST_GAIN / EXPOSURES ** random.random()
            save_png(scratch / f"grey/{split}/images/{i}.png", grey)
            save_hyperstack(scratch / f"deep/{split}/images/{i}.tif", exposed(grey, gain, random))
            if split == "val":  # The camera's noise stays as it was.
                save_hyperstack(scratch / f"dim/val/images/{i}.tif", exposed(grey, gain / EXPOSURES, random))
            for kind in ["grey", "deep", "dim"] if split == "val" else ["grey", "deep"]:
                save_png(scratch / f"{kind}/{split}/masks/{i}.png", ids)
    for i in range(BLANK_FIELDS):  # from a camera's noise alone, to a bright ground that is itself noisy
        ground = random.normal(10, 1, (256, 256)) * i
        save_hyperstack(scratch / f"blank/{i}.tif", exposed(ground, 10, random))


def mask_ap(folder: Path) -> float:
    return json.loads((folder / "metrics.json").read_text())["segm"]["AP"]


def intensity(scratch: Path, root: str, minutes: str = "5") -> None:
    rewrite(root, scratch)
    for kind in ("grey", "deep"):
        settings = f"data.root={scratch / kind}", f"train.max_minutes={minutes}", "model.weights=imagenet"
        run("train", *settings, f"run.dir={scratch}/{kind}_run")
    model = f"checkpoint={scratch}/deep_run"
    run("evaluate", model, f"data.root={scratch}/dim", f"run.dir={scratch}/dim_run")
    run("predict", model, f"input={scratch}/blank", f"run.dir={scratch}/blank_run")
    row("Mask AP, 8-bit grey", f"{mask_ap(scratch / 'grey_run'):.3f}")
    row(
        f"16-bit, the last of {CHANNELS} channels, exposures {EXPOSURES}-fold apart",
        f"{mask_ap(scratch / 'deep_run'):.3f}",
    )
    row(f"That model, on pictures {EXPOSURES} times dimmer", f"{mask_ap(scratch / 'dim_run'):.3f}")
    objects = json.loads((scratch / "blank_run/predictions.json").read_text())
    row(f"Objects that it finds in {BLANK_FIELDS} blank noisy fields", len(objects))


def spotted(
    root: Path, side: int, count: int, mask_of: Callable[[Image.Image], Image.Image] = lambda mask: mask
) -> None:
    """Textured JPEGs with bright spots, as many to the area in large ones as in small."""
    random = np.random.default_rng(side)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for n in range(count):
        mask = Image.new("L", (side, side))
        pen = ImageDraw.Draw(mask)
        for x, y in random.integers(0, side - SPOT, (max(side * side // 30_000, 1), 2)).tolist():
            pen.ellipse((x, y, x + SPOT, y + SPOT), 255)
        picture = Image.fromarray(random.integers(0, 120, (side // 4, side // 4, 3), np.uint8)).resize((side, side))
        picture.paste((230, 200, 180), mask=mask)
        picture.save(root / f"images/{n}.jpg", quality=90)
        mask_of(mask).save(root / f"masks/{n}.png", compress_level=1)


def large(scratch: Path) -> None:
    """Both sides train on the same crops at the same scale, and take turns."""
    spotted(scratch / "val", SMALL_SIDE - 8, 1)
    for side in (SMALL_SIDE, LARGE_SIDE):
        alone(spotted, scratch / str(side), side, LARGE_PICTURES)
    seconds: dict[int, list[float]] = {SMALL_SIDE: [], LARGE_SIDE: []}
    for turn in range(2):
        for side, times in seconds.items():
            folder = scratch / f"run_{side}_{turn}"
            same = "data.scale=1", "augment.crop=160", "model.max_detections=20", "model.proposals=500"
            data = f"data.root={scratch / str(side)}", f"data.val_root={scratch}/val"
            whole, _ = run(
                "train", *data, *same, f"train.max_steps={STEPS}", "model.weights=imagenet", f"run.dir={folder}"
            )
            times.append(json.loads((folder / "metrics.json").read_text())["train"]["seconds"] / STEPS)
            cache = "empty" if turn == 0 else "filled"
            row(f"{side} px, the cache {cache}", f"{times[-1]:.3f} s a step", f"{whole:.0f} s in all")
    row("A step on large pictures, over one on small", f"{sum(seconds[LARGE_SIDE]) / sum(seconds[SMALL_SIDE]):.2f}")


def as_ids(mask: Image.Image) -> Image.Image:
    from scipy import ndimage

    return Image.fromarray(ndimage.label(np.asarray(mask), output=np.uint16)[0])


def as_colours(mask: Image.Image) -> Image.Image:
    return Image.merge("RGB", (mask, mask.point(lambda value: value // 2), mask.transpose(Image.Transpose.TRANSPOSE)))


def as_it_is(mask: Image.Image) -> Image.Image:
    return mask


def memory_added_by_scan(root: Path, masks: str) -> float:
    from segtrain import load_dataset

    before = gigabytes("VmRSS")
    load_dataset(root, masks=masks)
    return gigabytes() - before


def scan(scratch: Path, megapixels: str = "100") -> None:
    side = round(1000 * float(megapixels) ** 0.5)
    for masks, mask_of in (("binary", as_it_is), ("instances", as_ids), ("classes", as_colours)):
        alone(spotted, scratch / masks, side, 1, mask_of)
        added = alone(memory_added_by_scan, scratch / masks, masks)
        row(
            f"{megapixels} megapixels, data.masks={masks}",
            f"{added:.2f} GB",
            f"{added * 1e9 / side**2:.1f} bytes a pixel",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # The weights stay where they are.
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        parts: dict[str, Callable[..., None]] = {"intensity": intensity, "large": large, "scan": scan}
        parts[sys.argv[1]](Path(folder), *sys.argv[2:])
