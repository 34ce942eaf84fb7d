"""Draw the bundled sample again: `python data/make_sample.py`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

CLASSES = {"disc": (24, (225, 90, 70)), "tile": (4, (80, 190, 110)), "wedge": (3, (90, 130, 235))}  # corners, colour


def scene(random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A picture and its class mask. Objects of different classes may touch; those of one class would merge."""
    width, height = random.choice([96, 112, 128], 2).tolist()
    picture = Image.fromarray(random.integers(20, 90, (4, 4, 3), np.uint8)).resize((width, height))
    classes = np.zeros((height, width), np.uint8)
    for _ in range(12):
        label = int(random.integers(1, len(CLASSES) + 1))
        corners, colour = list(CLASSES.values())[label - 1]
        outline = Image.new("1", (width, height))
        circle = random.uniform(12, width - 12), random.uniform(12, height - 12), random.uniform(9, 26)
        ImageDraw.Draw(outline).regular_polygon(circle, corners, int(random.integers(360)), fill=1)
        shape = np.array(outline)
        free = shape & (classes == 0)
        near = ndimage.binary_dilation(shape, iterations=3)
        if free.sum() > 0.9 * shape.sum() and ndimage.label(free)[1] == 1 and not (classes[near] == label).any():
            classes[free] = label
            picture.paste(tuple((colour + random.integers(-20, 21, 3)).tolist()), mask=Image.fromarray(free))
    mask = Image.fromarray(classes, "P")
    mask.putpalette([0, 0, 0, *(value for _, colour in CLASSES.values() for value in colour)])
    return picture, mask


def main() -> None:
    root, random = Path(__file__).parent / "sample", np.random.default_rng(0)
    for split, count in (("train", 48), ("val", 12)):
        for number in range(count):
            for image, name in zip(scene(random), (f"images/{number:02}.jpg", f"masks/{number:02}.png")):
                (root / split / name).parent.mkdir(parents=True, exist_ok=True)
                image.save(root / split / name, quality=90)
    (root / "classes.txt").write_text("\n".join(["background", *CLASSES]) + "\n")


if __name__ == "__main__":
    main()
