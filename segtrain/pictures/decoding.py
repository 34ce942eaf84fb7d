"""Decoding picture files, and pictures in memory, to arrays [H, W, C] of the values that they hold."""

import hashlib
import math
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from segtrain.config.options import MOST_CHANNELS
from segtrain.errors import BadFile, OutOfMemory, SegtrainError, Unreadable
from segtrain.runtime.threads import ignoring_warnings
from segtrain.structures import Size, Turn

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 1_000_000_000
MAX_VALUES = 3 * MAX_PIXELS  # bytes, over all channels
BYTES_PER_VALUE = 8  # of memory, at most, while a picture is decoded and brought to 8 bits
PIXELS_AT_ONCE = 2**22
ALPHA_SAMPLES = 128  # pixels along each side
SAME_COLOUR = 8  # levels
MOST_HIDDEN = 0.25  # of a drawing's pixels may be in the colour of its transparent ground

_PIXEL_LIMIT_LOCK = threading.Lock()
_EXIF_TURNS = {
    2: Turn(hflip=True),
    3: Turn(hflip=True, vflip=True),
    4: Turn(vflip=True),
    5: Turn(transpose=True),
    6: Turn(vflip=True, transpose=True),
    7: Turn(hflip=True, vflip=True, transpose=True),
    8: Turn(hflip=True, transpose=True),
}
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels, or {MAX_VALUES / 1e9:g} GB of values. Cut it into pieces."
_A_STACK = "holds {}. Save the one to use, or each, as a file of its own."
_STACK_AXES = {"Z": _A_STACK.format("a z stack"), "T": _A_STACK.format("a time series")}
_UNNAMED_PAGES = (
    _A_STACK.format("several pages or frames that are not marked as channels")
    + " If they are channels, save them as an ImageJ hyperstack or an OME-TIFF; in Python, with"
    " tifffile.imwrite(path, channels_first, imagej=True, metadata={'axes': 'CYX'})."
)


class Decoded(NamedTuple):
    """A picture's upright values [H, W, C], in the type they were stored in."""

    values: np.ndarray
    turn: Turn = Turn()  # what EXIF asked for, already applied
    palette: np.ndarray | None = None  # uint8 [256, 3], if the values index one
    lossy: bool = False
    alpha: bool = False  # the last channel is marked as transparency

    @property
    def size(self) -> Size:
        return self.values.shape[:2]

    def digest(self) -> int:
        """Of the pixels, so that a copy under another name or format is known."""
        digest, rows = hashlib.sha1(), max(PIXELS_AT_ONCE // self.size[1], 1)
        for top in range(0, self.size[0], rows):
            digest.update(np.ascontiguousarray(self.values[top : top + rows]).data)
        digest.update(repr(self.size).encode())
        return int.from_bytes(digest.digest()[:8], "little", signed=True)

    def alpha_is_data(self) -> bool:
        """Whether the channel marked as alpha shows something that the colours do not.

        It may be a band such as near infrared, which is seldom fully opaque; or a black drawing on a clear ground.
        """
        if not self.alpha:
            return False
        sample = self._sample()
        alpha, colours = sample[:, -1], sample[:, :-1]
        if alpha.min() == alpha.max():
            return False
        opaque = np.iinfo(self.values.dtype).max if self.values.dtype.kind in "iu" else 1
        shown = alpha != 0
        if 2 * np.count_nonzero(alpha == opaque) < np.count_nonzero(shown):
            return True
        if shown.all():
            return False
        hidden = np.abs(colours[shown] - np.median(colours[~shown], 0)).max(1) <= SAME_COLOUR * opaque / 255
        return bool(hidden.mean() > MOST_HIDDEN and 2 * np.count_nonzero(shown) < len(shown))

    def is_all_in_alpha(self) -> bool:
        if not self.alpha:
            return False
        varies = np.ptp(self._sample(), axis=0) > 0
        return bool(varies[-1] and not varies[:-1].any())

    def _sample(self) -> np.ndarray:
        """float32 [S, C]."""
        rows, columns = (max(side // ALPHA_SAMPLES, 1) for side in self.size)
        return self.values[::rows, ::columns].reshape(-1, self.values.shape[2]).astype(np.float32)


def decode(path: str | Path, keep_palette: bool = False) -> Decoded:
    try:
        with open(path, "rb") as file:
            header = file.read(26)
        with ignoring_warnings():  # about odd metadata
            tiff = _decode_tiff(path) if header[:2] in (b"II", b"MM") else None
            return tiff or _decode_with_pillow(path, header, keep_palette)
    except BadFile:
        raise
    except Image.DecompressionBombError:
        raise BadFile(path, _TOO_LARGE) from None
    except Exception as error:  # Decoders fail on broken files in many ways.
        if isinstance(error, MemoryError) or "out of memory" in str(error):  # the second is Pillow's OSError
            raise OutOfMemory(path) from None
        if isinstance(error, OSError) and error.errno:
            raise Unreadable(path, error) from None
        cause = "not a picture, or damaged" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadFile(path, f"cannot be read ({cause}). Replace it.") from None


def from_memory(image: Any) -> Decoded:
    """A PIL image, an array [H, W], [H, W, C] or [C, H, W], or a tensor [C, H, W]. A fourth channel may be alpha."""
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    is_tensor = hasattr(image, "is_floating_point")  # so that torch need not be imported
    if is_tensor:
        image = (image.float() if image.is_floating_point() and image.itemsize < 4 else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise SegtrainError(f"A {type(image).__name__} is not a picture. Give a path, PIL image, array or tensor.")
    values = np.asarray(image[..., None] if image.ndim == 2 else image)
    if image.ndim == 3 and values.shape[0] <= MOST_CHANNELS and (is_tensor or values.shape[2] > MOST_CHANNELS):
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or not values.size or values.shape[2] > MOST_CHANNELS or values.dtype.kind not in "biuf":
        raise SegtrainError(
            f"An array of shape {image.shape} is not one picture. Give numbers as [H, W], [H, W, C] or [C, H, W], "
            f"with up to {MOST_CHANNELS} channels."
        )
    return Decoded(values, alpha=values.shape[2] in (2, 4))


def pixels_of(path: str | Path) -> int:
    """From the header alone; 0 if that cannot be read."""
    with suppress(Exception), ignoring_warnings():  # It is reported when it is decoded.
        try:
            with Image.open(path) as image:
                return image.width * image.height
        except Image.DecompressionBombError as error:
            return int(re.findall(r"\d+", str(error))[0])
        except Image.UnidentifiedImageError:
            return os.path.getsize(path)  # a TIFF of many channels, which is seldom much compressed
    return 0


def _from_pillow(image: Image.Image, keep_palette: bool = False) -> Decoded:
    image.load()  # Pillow turns a TIFF as it loads, and drops the tag.
    turn = _EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Turn())
    lossy, palette = image.format in ("JPEG", "MPO"), None
    if image.mode == "P" and keep_palette:
        palette = np.zeros((256, 3), np.uint8)
        colours = np.reshape(image.getpalette("RGB") or [], (-1, 3))
        palette[: len(colours)] = colours
    elif image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Decoded(turn.apply(np.atleast_3d(_array_of(image))), turn, palette, lossy, image.mode in ("LA", "RGBA"))


def _array_of(image: Image.Image) -> np.ndarray:
    """Pillow makes two whole copies on its way to an array, so a large picture goes in bands."""
    rows = max(PIXELS_AT_ONCE // image.width, 1)
    if image.height <= rows:
        return np.asarray(image)
    first = np.asarray(image.crop((0, 0, image.width, 1)))
    values = np.empty((image.height, *first.shape[1:]), first.dtype)
    for top in range(0, image.height, rows):
        values[top : top + rows] = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
    return values


def _decode_with_pillow(path: str | Path, header: bytes, keep_palette: bool) -> Decoded:
    """Pillow refuses far fewer pixels than we take. Its limit is the whole process's, so it is lifted only at need."""
    with suppress(Image.DecompressionBombError):
        return _decode_within_limit(path, header, keep_palette)
    with _PIXEL_LIMIT_LOCK:
        usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return _decode_within_limit(path, header, keep_palette)
        finally:
            Image.MAX_IMAGE_PIXELS = usual_limit


def _decode_within_limit(path: str | Path, header: bytes, keep_palette: bool) -> Decoded:
    with Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise BadFile(path, _TOO_LARGE)
        # A phone's MPO is a JPEG with previews, and a TIFF's pages have been looked at already.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise BadFile(path, _A_STACK.format("several frames"))
        decoded = _from_pillow(image, keep_palette)
        if image.format == "PNG" and header[24] == 16 and header[25] != 0:  # Pillow cuts 16-bit colour to 8
            import imagecodecs

            values = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))
            return decoded._replace(values=decoded.turn.apply(values), alpha=values.shape[2] in (2, 4))
        return decoded._replace(lossy=decoded.lossy or (image.format == "WEBP" and header[12:16] == b"VP8 "))


def _decode_tiff(path: str | Path) -> Decoded | None:
    """Refuse stacks, decode anything with more bits or channels than a photo, and leave the rest to Pillow."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        lengths = {axis: length for axis, length in zip(series.axes, series.shape) if length > 1 and axis not in "YX"}
        for axis in lengths.keys() - set("CS"):
            raise BadFile(path, _STACK_AXES.get(axis, _UNNAMED_PAGES))
        others = [other for other in tiff.series[1:] if other.shape == series.shape and not other.keyframe.is_reduced]
        if others or (len(tiff.series) > 1 and not tiff.series[1].keyframe.is_reduced and series.kind == "generic"):
            raise BadFile(path, _UNNAMED_PAGES)
        channels = math.prod(lengths.values())
        if channels > MOST_CHANNELS:
            raise BadFile(path, f"has {channels} channels, and {MOST_CHANNELS} is the limit. Save the ones to use.")
        if page.imagelength * page.imagewidth > MAX_PIXELS or series.size * series.dtype.itemsize > MAX_VALUES:
            raise BadFile(path, _TOO_LARGE)
        is_photo = page.bitspersample <= 8 and page.dtype != np.int8 and "C" not in lengths and not page.extrasamples
        if is_photo:
            return None
        values = series.asarray()
        values = np.moveaxis(values, (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        marked = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
        alpha = channels in (2, 4) and len(page.extrasamples) == 1 and page.extrasamples[0] in marked
        turn = _EXIF_TURNS.get(page.tags.valueof("Orientation", 1), Turn())
        return Decoded(turn.apply(values.reshape(*values.shape[:2], channels)), turn, alpha=alpha)
