"""Objects drawn over their picture."""

import colorsys
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segtrain.pictures.preprocess import RGB, resample
from segtrain.structures import Box, Instances, Mask, Size, scaled

MOST_CAPTIONS = 12  # past this many objects, captions would hide the picture
SMALLEST_VIEW, LARGEST_VIEW = 512, 4096
TINT, THICK_OUTLINE_SIDE = 64, 48  # an opacity out of 255; larger objects get an outline of two pixels
# ImageJ's order: red, green, blue, grey, cyan, magenta and yellow.
_CHANNEL_COLOURS = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0)
CAPTION_BORDER, SMALL_IN_CAPTIONS = 2, 6  # pixels; an object is small under this many times a caption's area
Colour = tuple[int, int, int]
_GREY = (150, 150, 150)


def colour(number: int) -> Colour:
    """A bright colour, far in hue from those of the numbers next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + 0.381966 * (number - 1)) % 1, 0.85 - 0.25 * (number // 8 % 2), 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def composite(picture: np.ndarray) -> np.ndarray:
    """uint8 [H, W, C] as RGB. Past three channels, each shows in its own colour, and the brightest wins."""
    if picture.shape[2] == RGB:
        return picture
    shown = np.zeros((*picture.shape[:2], RGB), np.uint8)
    for channel, lit in zip(range(picture.shape[2]), cycle(_CHANNEL_COLOURS)):
        np.maximum(shown, picture[..., channel, None] * np.array(lit, np.uint8), out=shown)
    return shown


def overlay(
    picture: np.ndarray,
    found: Instances,
    class_names: list[str],
    long_side: int | None = None,
    grid: Size | None = None,
    scores: bool = False,
    captions: bool = True,
) -> Image.Image:
    """Tint and outline each object: by class, or one by one if there is a single class. Crowds are grey.

    `grid` is the size that the masks were drawn at, if not the picture's.
    """
    own = picture.shape[0], picture.shape[1]
    size = scaled(own, long_side / max(own)) if long_side else own
    image = Image.fromarray(composite(resample(picture, size)))
    masks = [mask.resized(grid or own, size) for mask in found.masks]
    shades = [
        _GREY if crowd else colour(label if len(class_names) > 1 else i)
        for i, (label, crowd) in enumerate(zip(found.labels.tolist(), found.crowd))
    ]
    for mask, shade in sorted(zip(masks, shades), key=lambda pair: -pair[0].pixels.size):
        if mask.pixels.size:
            image.paste(shade, mask.box, Image.fromarray(_opacity(mask.pixels)))

    if captions and len(found) <= MOST_CAPTIONS and (scores or len(class_names) > 1):
        texts = [
            " ".join(
                (class_names[label - 1].split() if len(class_names) > 1 else []) + ([f"{score:.2f}"] if scores else [])
            )
            if label
            else ""
            for label, score in zip(found.labels.tolist(), found.scores)
        ]
        _add_captions(image, masks, texts, shades)
    return image


def _add_captions(image: Image.Image, masks: list[Mask], captions: list[str], shades: list[Colour]) -> None:
    """Each goes beside its object or in its corner, where it hides no small object and no other caption; or nowhere."""
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(11, max(image.size) // 36))
    placed: list[Box] = []
    for mask, caption, shade in zip(masks, captions, shades):
        if not caption or not mask.pixels.size:
            continue
        left, top, right, bottom = map(int, pen.textbbox((0, 0), caption, font))
        width, height = right - left + 2 * CAPTION_BORDER, bottom - top + 2 * CAPTION_BORDER
        small = [one.box for one in masks if one.area < SMALL_IN_CAPTIONS * width * height]
        x0, y0, x1, y1 = mask.box
        beside = max(min(x0, image.width - width), 0)
        for x, y in ((beside, y0 - height), (beside, y1), (x1, y0), (x0 - width, y0), (beside, y0)):
            place = x, y, x + width, y + height
            is_inside = x >= 0 and y >= 0 and place[2] <= image.width and place[3] <= image.height
            if is_inside and not any(_overlap(place, other) for other in small + placed):
                pen.rectangle((x, y, place[2] - 1, place[3] - 1), shade)
                ink = "black" if shade[1] > 110 else "white"
                pen.text((x + CAPTION_BORDER - left, y + CAPTION_BORDER - top), caption, ink, font)
                placed.append(place)
                break


def _overlap(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def _opacity(pixels: np.ndarray) -> np.ndarray:
    """uint8 [h, w], for a mask's pixels: a solid outline, and a tint inside it."""
    core = pixels
    for _ in range(2 if min(pixels.shape) > THICK_OUTLINE_SIDE else 1):
        shrunk = np.zeros_like(core)
        shrunk[1:-1, 1:-1] = core[1:-1, 1:-1] & core[:-2, 1:-1] & core[2:, 1:-1] & core[1:-1, :-2] & core[1:-1, 2:]
        core = shrunk
    return 255 * pixels - (255 - TINT) * core


def for_viewing(picture: np.ndarray, found: Instances, class_names: list[str]) -> Image.Image:
    """Predictions with their scores, at a size that a screen shows well."""
    long_side = min(max(*picture.shape[:2], SMALLEST_VIEW), LARGEST_VIEW)
    return overlay(picture, found, class_names, long_side, scores=True)


def marked(image: Image.Image, box: Box, gap: int = 4) -> Image.Image:
    """With a frame a little way round `box`, that shows on any ground."""
    pen, (x0, y0, x1, y1) = ImageDraw.Draw(image), box
    for reach, ink in ((gap + 1, "black"), (gap, "white")):
        pen.rectangle((x0 - reach, y0 - reach, x1 + reach - 1, y1 + reach - 1), outline=ink)
    return image


def side_by_side(left: Image.Image, right: Image.Image, gap: int = 6) -> Image.Image:
    both = Image.new("RGB", (left.width + gap + right.width, max(left.height, right.height)), "white")
    both.paste(left)
    both.paste(right, (left.width + gap, 0))
    return both
