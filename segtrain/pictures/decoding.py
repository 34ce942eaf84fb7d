"""Decoding picture files, and bringing their values to 8-bit RGB."""

import hashlib
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from segtrain.errors import BadFile, OutOfMemory, Unreadable
from segtrain.structures import Size, Turn

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
MAX_PIXELS = 1_000_000_000
Range = tuple[float, float]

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
_NO_DATA = -9999, -32767, -32768  # what mapping tools put in empty pixels, besides NaN and the largest floats
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels. Cut it into pieces."
_A_STACK = "holds several pages or frames. Save the one to use, or each, as a file of its own."
_MANY_CHANNELS = "has channels other than grey or RGB. Save the one or three to use as a picture."


class Decoded(NamedTuple):
    """A file's upright values, [H, W] or [H, W, 1 to 4], in the type they were stored in."""

    values: np.ndarray
    turn: Turn = Turn()  # what EXIF asked for, already applied
    palette: np.ndarray | None = None  # uint8 [256, 3], if the values index one
    lossy: bool = False

    @property
    def size(self) -> Size:
        return self.values.shape[:2]

    def digest(self) -> int:
        """Of the pixels, so that a copy under another name or format is known."""
        digest = hashlib.sha1(np.ascontiguousarray(self.values).data)
        digest.update(repr(self.size).encode())
        return int.from_bytes(digest.digest()[:8], "little", signed=True)


def decode(path: str | Path, keep_palette: bool = False) -> Decoded:
    try:
        with open(path, "rb") as file:
            header = file.read(26)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata
            deep = _decode_deep_tiff(path) if header[:2] in (b"II", b"MM") else None
            return deep or _decode_with_pillow(path, header, keep_palette)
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


def from_pillow(image: Image.Image, keep_palette: bool = False) -> Decoded:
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
    return Decoded(turn.apply(np.asarray(image)), turn, palette, lossy)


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
            raise BadFile(path, _A_STACK)
        decoded = from_pillow(image, keep_palette)
        if image.format == "PNG" and header[24] == 16 and header[25] != 0:  # Pillow cuts 16-bit colour to 8
            import imagecodecs

            return decoded._replace(values=decoded.turn.apply(imagecodecs.png_decode(Path(path).read_bytes())))
        return decoded._replace(lossy=decoded.lossy or (image.format == "WEBP" and header[12:16] == b"VP8 "))


def _decode_deep_tiff(path: str | Path) -> Decoded | None:
    """Refuse stacks, decode anything past 8 bits, and leave the rest to Pillow."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        channels = page.samplesperpixel
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise BadFile(path, _TOO_LARGE)
        later = (other.aspage() for other in tiff.pages[1:3])
        if tiff.series[0].size > page.size or page.imagedepth > 1 or any(not other.is_reduced for other in later):
            raise BadFile(path, _A_STACK)
        if channels > 4 or (channels in (2, 4) and tifffile.EXTRASAMPLE.UNSPECIFIED in page.extrasamples):
            raise BadFile(path, _MANY_CHANNELS)
        if page.bitspersample <= 8 and page.dtype != np.int8:
            return None
        values = page.asarray()
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        if channels in (2, 4) and values[..., -1].min() != values[..., -1].max():
            raise BadFile(path, _MANY_CHANNELS)
        turn = _EXIF_TURNS.get(page.tags.valueof("Orientation", 1), Turn())
        return Decoded(turn.apply(values), turn)


def _colour_channels(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        return values
    return values[..., :3] if values.shape[2] >= 3 else values[..., 0]


def value_range(values: np.ndarray) -> Range | None:
    """Where nearly all the values of a picture lie; None for 8 bits, which are never stretched."""
    if values.dtype == np.uint8:
        return None
    step = max(1, round((values.size / 250_000) ** 0.5))
    sample = _colour_channels(values[::step, ::step])
    sample = sample[(np.abs(sample.astype(float)) < 1e30) & ~np.isin(sample, _NO_DATA)]
    low, high = np.percentile(sample, [0.01, 99.99]) if sample.size else (0, 1)
    return float(low), float(high)


def to_rgb(values: np.ndarray, intensity: Range | None) -> Image.Image:
    """8-bit RGB. Deeper values are stretched by `intensity`, or by their own range if there is none."""
    stretch = None if values.dtype == np.uint8 else intensity or value_range(values)
    if stretch:
        low, high = stretch
        levels = _colour_channels(values).astype(np.float32)
        levels -= low
        levels *= 255 / ((high - low) or 1)
        values = np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
    return image if image.mode == "RGB" else image.convert("RGB")


def read(path: str | Path, intensity: Range | None) -> Image.Image:
    return to_rgb(decode(path).values, intensity)


def resample(image: Image.Image, size: Size, window: tuple[float, float, float, float] | None = None) -> Image.Image:
    """`window` of the picture, or all of it, at `size`. Training and prediction both resize here."""
    return image.resize((size[1], size[0]), Image.Resampling.BILINEAR, window)
