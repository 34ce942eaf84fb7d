"""A mask file as a grid of integer codes, and codes as objects.

A grey level or id is its own code, whatever the file's mode. A colour's code is COLOUR + 0xRRGGBB.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segtrain.errors import BadFile, Unreadable
from segtrain.pictures import decoding
from segtrain.structures import Mask, Size

COLOUR = 1 << 40
VOC_VOID_COLOUR = COLOUR + 0xE0E0C0
EIGHT_WAYS = np.ones((3, 3), bool)
SPECK_AREA = 10  # pixels; what lossy compression leaves beside an edge is smaller
MOST_DRAWN_RUNS = 32  # A drawing has long runs of one colour. Past this, and at one for two pixels, it is a photo.
PICKLED = (
    "holds pickled Python objects, as Cellpose's _seg.npy does, and those are never opened. Save the masks as PNG or "
    "TIFF (in Cellpose: File, Save masks as PNG/tif), or as plain arrays."
)


class Coded(NamedTuple):
    codes: np.ndarray  # integers [H, W]
    palette: np.ndarray | None  # the colour code of each palette index
    lossy: bool

    @property
    def size(self) -> Size:
        return self.codes.shape

    def by_colour(self) -> "Coded":
        return self if self.palette is None else Coded(self.palette[self.codes], None, self.lossy)


def read_codes(path: str | Path) -> Coded:
    is_array = str(path).lower().endswith(".npy")
    decoded = decoding.Decoded(np.atleast_3d(_array(path))) if is_array else decoding.decode(path, keep_palette=True)
    values, palette, lossy = decoded.values, decoded.palette, decoded.lossy
    if values.shape[2] - decoded.alpha not in (1, 3):
        raise BadFile(
            path, f"has {values.shape[2]} channels. Save a mask as one channel of ids or classes, or as colours."
        )
    if values.dtype.kind == "f":
        if not np.isfinite(values).all() or ((values % 1).any() and not 0 <= values.min() <= values.max() <= 1):
            raise BadFile(path, "holds fractions that are neither ids nor shares from 0 to 1. Save it as integers.")
        values = np.rint(values * 255 if (values % 1).any() else values).astype(np.int64)
    values = _flattened(values, path)
    return Coded(np.ascontiguousarray(values), None if palette is None else colour_codes(palette), lossy)


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    """[n, ..., 3] to [n, ...]."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if np.array_equal(red, green) and np.array_equal(green, blue):
        return red
    return in_bands(_colour_codes, rgb)


def in_bands(change: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """A change to each pixel, made some rows at a time, so that a large mask needs no large temporaries."""
    if values.size <= decoding.PIXELS_AT_ONCE:
        return change(values)
    rows, first = max(decoding.PIXELS_AT_ONCE // values[0].size, 1), change(values[:1])
    result = np.empty((len(values), *first.shape[1:]), first.dtype)
    for top in range(0, len(values), rows):
        result[top : top + rows] = change(values[top : top + rows])
    return result


def _colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb, -1, 0).astype(np.int64)
    return np.where((red == green) & (green == blue), red, (red << 16 | green << 8 | blue) + COLOUR)


def rgb_of(codes: np.ndarray) -> np.ndarray:
    """[...] to [..., 3]; grey levels are repeated."""
    codes = codes.astype(np.int64)[..., None]
    return np.where(codes >= COLOUR, codes >> np.array([16, 8, 0]) & 255, codes)


def brightness(codes: np.ndarray) -> np.ndarray:
    if codes.max(initial=0) < COLOUR:
        return codes
    return in_bands(lambda band: rgb_of(band).max(-1), codes)


def contrast(codes: np.ndarray, background: int) -> np.ndarray:
    """How far each code's brightness lies from the background's."""
    return np.abs(brightness(codes).astype(np.int64) - int(brightness(np.array(background))))


def code_of(value: int | list[int]) -> int:
    """The code of a mask value as users write it."""
    return value if isinstance(value, int) else int(colour_codes(np.array([value]))[0])


def spelled(code: int) -> str:
    return str(code) if code < COLOUR else f"[{code >> 16 & 255},{code >> 8 & 255},{code & 255}]"


def runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and length of each run of equal codes. There are far fewer runs than pixels to sort."""
    flat = codes.ravel()
    bounds = np.concatenate(([0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [len(flat)]))
    return flat[bounds[:-1]], bounds[1:] - bounds[:-1]


def totals(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct codes of some runs, in order, and their pixel counts."""
    distinct, index = np.unique(values, return_inverse=True)
    return distinct.astype(np.int64), np.bincount(index, lengths).astype(np.int64)


def by_value(codes: np.ndarray, leave_out: tuple[int | None, ...]) -> Iterator[tuple[int, Mask]]:
    """All the pixels of each code, in order of code."""
    values, lengths = runs(codes)
    distinct, index = np.unique(values, return_inverse=True)
    wanted = ~np.isin(distinct, [code for code in leave_out if code is not None])
    numbered = np.repeat((wanted.cumsum() * wanted).astype(np.int32)[index], lengths).reshape(codes.shape)
    return zip(distinct[wanted].tolist(), _numbered_masks(numbered, int(wanted.sum()), 0, 0))


def components(region: Mask) -> Iterator[Mask]:
    """The 8-connected parts of `region`."""
    if not region.pixels.size:
        return iter(())
    numbered, count = ndimage.label(region.pixels, EIGHT_WAYS)
    return _numbered_masks(numbered, count, region.x, region.y)


def union(masks: list[Mask]) -> Mask:
    return _combined(masks, np.bitwise_or)


def even_odd(masks: list[Mask]) -> Mask:
    """The pixels in an odd number of the masks, which is how an outline inside another makes a hole."""
    whole = _combined(masks, np.bitwise_xor)
    return Mask.tight(whole.pixels, whole.x, whole.y)


def _combined(masks: list[Mask], operation: np.ufunc) -> Mask:
    masks = [mask for mask in masks if mask.pixels.size]
    if len(masks) <= 1:
        return masks[0] if masks else Mask.empty()
    boxes = np.array([mask.box for mask in masks])
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    pixels = np.zeros((bottom - top, right - left), np.uint8)
    for mask in masks:
        region = pixels[Mask(mask.x - left, mask.y - top, mask.pixels).slices]
        operation(region, mask.pixels, out=region)
    return Mask(left, top, pixels)


def _numbered_masks(numbered: np.ndarray, count: int, x: int, y: int) -> Iterator[Mask]:
    for number, (rows, columns) in enumerate(ndimage.find_objects(numbered, count), 1):
        yield Mask(x + columns.start, y + rows.start, (numbered[rows, columns] == number).view(np.uint8))


def is_pickled(path: str | Path) -> bool:
    """Whether a .npy file holds Python objects, by its header alone."""
    with suppress(OSError), open(path, "rb") as file:
        return b"'|O'" in file.read(128)
    return False


def _array(path: str | Path) -> np.ndarray:
    """A .npy file's values: [H, W], or uint8 colours [H, W, 3]."""
    if is_pickled(path):
        raise BadFile(path, PICKLED)
    try:
        values: np.ndarray = np.lib.format.open_memmap(
            path, "r"
        )  # which refuses objects, and reads nothing but the header yet
    except OSError as error:
        raise Unreadable(path, error) from None
    except Exception:  # A damaged header fails in many ways.
        raise BadFile(path, "is not a whole NumPy array. Save it again with numpy.save.") from None
    if values.size > decoding.MAX_PIXELS:
        raise BadFile(path, f"has more than {decoding.MAX_PIXELS:,} values. Cut it into pieces.")
    values = values.squeeze() if values.ndim > 2 else values
    is_colour = values.shape[2:] == (3,) and values.dtype == np.uint8 and values.max(initial=0) != 1
    if values.dtype.kind not in "biuf" or not values.size or not (values.ndim == 2 or is_colour):
        raise BadFile(
            path,
            f"holds {values.dtype} of shape {values.shape}. Save one array [height, width] of ids or classes, "
            "or a file for each object.",
        )
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    return np.array(values, np.int64 if values.dtype.kind == "u" and values.itemsize == 8 else values.dtype.type)


def _flattened(values: np.ndarray, path: str | Path) -> np.ndarray:
    """Channels [H, W, C] to codes. Transparent pixels are background, and a drawing in black alone is white."""
    channels = values.shape[2]
    codes = colour_codes(values[..., :3]) if channels >= 3 else values[..., 0]
    if values.dtype != np.uint8 and codes.max() >= COLOUR:
        raise BadFile(path, "is a colour mask of more than 8 bits. Save it as 8-bit colour, or as grey ids.")
    if channels in (1, 3):
        return codes
    alpha = values[..., -1]
    if alpha.min() == alpha.max():
        return codes if alpha.any() or codes.min() != codes.max() else np.zeros_like(codes)
    drawn = alpha > alpha.max() / 2
    photo = len(runs(codes[drawn])[0]) > max(
        MOST_DRAWN_RUNS, drawn.sum() / 2
    )  # a cut-out, whose colours are not labels
    return codes * drawn if codes[drawn].any() and not photo else drawn * np.uint8(255)
