"""Draw a small set of thin, winding curves and spots: `python data/make_curves.py DIR`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CURVE, SPOT = 1, 2
COLOURS = {CURVE: (45, 35, 35), SPOT: (215, 120, 60)}
STRIDE, SPOT_RADIUS = 4, 9  # pixels


def scene(random: np.random.Generator, side: int) -> tuple[Image.Image, Image.Image]:
    """A picture and its class mask: a curve 2 px wide across each half, and two spots."""
    mask = Image.new("L", (side, side))
    draw = ImageDraw.Draw(mask)
    for across in (0.25, 0.75):
        centre = side * np.array([across, random.uniform(0.1, 0.9)])
        draw.ellipse([*(centre - SPOT_RADIUS), *(centre + SPOT_RADIUS)], SPOT)
    for top in (0, side / 2):
        x = np.arange(0, side + STRIDE, STRIDE)
        waves = np.sin(x / side * random.uniform(4, 18, (2, 1)) + random.uniform(0, 7, (2, 1))).sum(0)
        draw.line(np.stack((x, top + side * (0.25 + 0.11 * waves)), 1).ravel().tolist(), CURVE, 2)
    ground = Image.fromarray(random.integers(120, 190, (side // 8, side // 8, 3), np.uint8))
    picture, classes = np.array(ground.resize((side, side))), np.asarray(mask)
    for label, colour in COLOURS.items():
        picture[classes == label] = colour
    return Image.fromarray(picture), mask


def write(root: Path, side: int = 256, train: int = 24, val: int = 6) -> Path:
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            for image, folder in zip(scene(random, side), ("images", "masks")):
                (root / split / folder).mkdir(parents=True, exist_ok=True)
                image.save(root / split / folder / f"{number:02}.png")
    (root / "classes.txt").write_text("background\ncurve\nspot\n")
    return root


if __name__ == "__main__":
    write(Path(sys.argv[1]))
