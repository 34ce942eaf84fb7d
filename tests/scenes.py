"""Small labelled pictures whose right answer is known, and ways to run segtrain on them."""

import json
import subprocess
import sys
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segtrain
from segtrain.config.options import configure
from segtrain.data.dataset import open_data
from segtrain.structures import Mask

REPO = Path(__file__).parents[1]
SHARED = REPO.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data sets are not beside this checkout")
NAMES = ["bolt", "écrou", "washer"]
CELL, CURVED_CELL = 24, 32
# The least that still exercises every part of a step.
TINY = {
    "device": "cpu",
    "model.weights": "imagenet",
    "model.trainable_layers": 0,
    "model.box_rois": 16,
    "model.proposals": 50,
    "model.test_proposals": 10,
    "model.mask_rois": 2,
    "data.image_size": 64,
    "train.batch_size": 2,
    "train.max_steps": 4,
    "train.log_every_steps": 1,
}


@dataclass
class Scene:
    name: str
    image: np.ndarray
    boxes: list  # of rectangles
    labels: list

    @property
    def ids(self):
        ids = np.zeros(self.image.shape[:2], np.uint8)
        for number, (x0, y0, x1, y1) in enumerate(self.boxes, 1):
            ids[y0:y1, x0:x1] = number
        return ids

    @property
    def binary(self):
        return (self.ids > 0).astype(np.uint8) * 255

    @property
    def classes(self):
        return np.array([0, *self.labels], np.uint8)[self.ids]

    def polygon(self, i):
        x0, y0, x1, y1 = self.boxes[i]
        return [x0, y0, x1, y0, x1, y1, x0, y1]


def scenes(seed=0, count=6):
    """Bright rectangles that never touch, coloured by class. Each picture has a size of its own."""
    random, made = np.random.default_rng(seed), []
    for n in range(count):
        image = random.integers(0, 40, (3 * CELL + n, 4 * CELL + 2 * n, 3), np.uint8)
        scene = Scene(f"shot{n + 1}", image, [], [])
        for k, cell in enumerate(random.permutation(12)[: 4 + n % 4]):
            x, y = (CELL * np.array([cell % 4, cell // 4]) + random.integers(2, 5, 2)).tolist()
            width, height = random.integers(12, 19, 2).tolist()
            scene.boxes.append((x, y, x + width, y + height))
            scene.labels.append((k + n) % 3 + 1)
            image[y : y + height, x : x + width] = np.roll([250, 130, 130], scene.labels[-1])
        made.append(scene)
    return made


@dataclass
class CurvedScene(Scene):
    masks: list  # bool [H, W] each

    @property
    def ids(self):
        return sum(number * mask for number, mask in enumerate(self.masks, 1)).astype(np.uint8)


def curved_scenes(seed=0, count=6):
    """Rings, and crescents that open left or right, coloured by class. Neither a box nor a mirror image fits them."""
    random, made = np.random.default_rng(seed), []
    for n in range(count):
        image = random.integers(0, 40, (2 * CURVED_CELL + n % 6, 3 * CURVED_CELL + n % 6, 3), np.uint8)
        scene = CurvedScene(f"shot{n + 1}", image, [], [], [])
        rows, columns = np.indices(image.shape[:2]) + 0.5
        for k, cell in enumerate(random.permutation(6)[: 3 + n % 4]):
            x, y = CURVED_CELL * (np.array([cell % 3, cell // 3]) + 0.5) + random.integers(-1, 2, 2)
            radius = random.integers(11, 14)
            shift, hole = [(0, 0.6), (-0.6, 0.8), (0.6, 0.8)][random.integers(3)]  # as shares of the radius
            mask = np.hypot(columns - x, rows - y) < radius
            mask &= np.hypot(columns - x - shift * radius, rows - y) > hole * radius
            scene.masks.append(mask)
            scene.boxes.append(Mask.tight(mask).box)
            scene.labels.append((k + n) % 3 + 1)
            image[mask] = np.roll([250, 130, 130], scene.labels[-1])
        made.append(scene)
    return made


def mask_ious(first, second):
    """[A, B], between masks [A, H, W] and [B, H, W]."""
    first, second = (np.asarray(masks, float).reshape(len(masks), -1) for masks in (first, second))
    shared = first @ second.T
    return shared / np.maximum(first.sum(1)[:, None] + second.sum(1) - shared, 1)


def write_classes(root, made):
    """With class masks, and the classes' names."""
    write(root, made, values=lambda scene: scene.classes)
    (root / "classes.txt").write_text("\n".join(NAMES), encoding="utf-8")
    return root


def save(path, array, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.ascontiguousarray(array))
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    image.save(path, **options)


def write(root, made, image="images/{}.png", mask="masks/{}.png", values=lambda scene: scene.binary, **options):
    for scene in made:
        save(root / image.format(scene.name), scene.image)
        save(root / mask.format(scene.name), values(scene), **options)
    return root


def assert_reads(dataset, made, names=None, slack=0):
    """`dataset` holds just these scenes' objects, and with `names`, under those class names."""
    by_size = {scene.image.shape[:2]: scene for scene in made}
    assert len(dataset) == len(made)
    for image, target in dataset:
        scene = by_size.pop(tuple(image.shape[1:]))
        assert len(target["boxes"]) == len(scene.boxes)
        for box, label in zip(scene.boxes, scene.labels):
            distance = np.abs(target["boxes"].numpy() - box).max(1)
            i = distance.argmin()
            assert distance[i] <= slack
            assert dataset.class_names[target["labels"][i] - 1] == (names[label - 1] if names else "object")
            assert image[:, target["masks"][i].bool()].mean() > 0.4
            if not slack:
                assert target["masks"][i].sum() == (box[2] - box[0]) * (box[3] - box[1])


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\ufeff" + json.dumps(content, ensure_ascii=False), encoding="utf-8")


def opened(root, **options):
    """The data set, with its summary and warnings."""
    return open_data(configure({f"data.{key}": value for key, value in {"root": root, **options}.items()}).data)


def call(command, **settings):
    """Run a command in this process. In keys, `__` stands for the dot."""
    return command(configure(dotted(settings)))


def dotted(settings):
    return {key.replace("__", "."): value for key, value in settings.items()}


def train_tiny(root, folder, **settings):
    segtrain.train(root, settings={**TINY, "run.dir": folder, **settings})
    return folder


def resume(run, **settings):
    """In keys, `__` stands for the dot."""
    return segtrain.train(settings={"resume": run, "device": "cpu", **dotted(settings)})


def contents(folder):
    """A hash of each file under `folder`, less a run's lock and log."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", "train.log")]
    return {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in files}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def shell(*words, cwd=REPO, **options):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=600, **options
    )


def only(made, *labels):
    """The same scenes with the objects of these classes alone."""
    return [
        replace(
            scene,
            boxes=[box for box, label in zip(scene.boxes, scene.labels) if label in labels],
            labels=[label for label in scene.labels if label in labels],
        )
        for scene in made
    ]
