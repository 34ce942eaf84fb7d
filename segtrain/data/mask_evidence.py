"""What a data set's masks show about their own meaning."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segtrain.data import mask_files
from segtrain.errors import BadFile
from segtrain.machine import in_parallel

CLOSE_LOOKS = 64  # masks whose shapes are studied; the values of all are counted


class Tally(NamedTuple):
    """One mask's distinct codes, with their pixel counts over the picture and along its border."""

    path: str
    codes: np.ndarray
    pixels: np.ndarray
    border: np.ndarray
    colours: np.ndarray | None  # of the codes, if they index a palette
    lossy: bool
    deep: bool  # grey values of more than 8 bits


@dataclass
class Survey:
    masks: list[Tally]
    by_colour: bool  # palette masks are read by colour, not by index
    pixels: Counter[int] = field(default_factory=Counter)
    border: Counter[int] = field(default_factory=Counter)

    @property
    def lossy(self) -> bool:
        return any(mask.lossy for mask in self.masks)


class Shapes(NamedTuple):
    """Shares from 0 to 1, over the masks looked at closely."""

    in_pieces: float  # of values, those that make several separate blobs in one mask
    thin: float  # of values, those with no pixel whose neighbours all share it
    on_a_slope: float  # of the pixels between the darkest and brightest, those beside a brighter one
    plateau: float  # of the pixels well above the darkest, those in flat areas well below the brightest
    other_hue: float  # of the bright pixels, those unlike the usual colour


def survey(paths: list[str]) -> Survey:
    """Count the values of every mask. Unreadable ones are passed over: the scan reports them."""
    masks = [tally for tally in in_parallel(_tally, paths, "Reading masks") if tally]
    found = Survey(masks, _palettes_mean_colours(masks))
    for i, mask in enumerate(masks):
        if found.by_colour and mask.colours is not None:
            order = mask.colours.argsort()
            mask = masks[i] = mask._replace(
                codes=mask.colours[order], pixels=mask.pixels[order], border=mask.border[order], colours=None
            )
        found.pixels.update(dict(zip(mask.codes.tolist(), mask.pixels.tolist())))
        found.border.update(dict(zip(mask.codes.tolist(), mask.border.tolist())))
    return found


def look_closely(found: Survey, background: int, void: int | None) -> Shapes:
    varied = [mask for mask in found.masks if len(mask.codes) > 2] or found.masks
    paths = [mask.path for mask in varied[:: len(varied) // CLOSE_LOOKS + 1]]
    job = partial(_shapes, by_colour=found.by_colour, background=background, void=void)
    counts, hues = zip(*in_parallel(job, paths, "Studying masks"))
    part, whole = np.sum(counts, 0).T
    hue = np.concatenate(hues)
    other_hue = (np.abs(hue - np.median(hue, 0)).max(1) > 0.4).mean() if len(hue) else 0.0
    return Shapes(*(part / np.maximum(whole, 1)), other_hue)  # type: ignore[call-arg]


def _tally(path: str) -> Tally | None:
    try:
        grid, palette, lossy = mask_files.read_codes(path)
    except BadFile:
        return None
    if lossy:  # Its exact colours are noise.
        grid = mask_files.brightness(grid)
    codes, pixels = mask_files.histogram(grid)
    rim = np.concatenate((grid[0], grid[-1], grid[:, 0], grid[:, -1]))
    border = np.bincount(np.searchsorted(codes, rim), minlength=len(codes))
    return Tally(
        path,
        codes,
        pixels,
        border,
        None if palette is None else palette[codes].astype(np.int64),
        lossy,
        bool(grid.itemsize > 1 and codes[-1] < mask_files.COLOUR),
    )


def _palettes_mean_colours(masks: list[Tally]) -> bool:
    """Indices are ids, unless an encoder chose them: then they differ between files, or stand for plain greys."""
    tables = [(mask.codes.tolist(), mask.colours.tolist()) for mask in masks if mask.colours is not None]
    if not tables or any(len(set(colours)) < len(colours) for _, colours in tables):
        return False
    pairs = {pair for table in tables for pair in zip(*table)}
    return (
        len(pairs) > len({index for index, _ in pairs})
        or all(colour < mask_files.COLOUR for _, colour in pairs)
        or any(index != 0 and colour == 0 for index, colour in pairs)
        or any(mask.colours is None and mask.codes[-1] >= mask_files.COLOUR for mask in masks)
    )


def _shapes(path: str, by_colour: bool, background: int, void: int | None) -> tuple[list[tuple[int, int]], np.ndarray]:
    """(part, whole) for each share of `Shapes` but the last, and a sample [n, 3] of the bright pixels' hues."""
    coded = mask_files.read_codes(path)
    grid = (coded.by_colour() if by_colour else coded).codes
    in_pieces = thin = values = 0
    for _, region in islice(mask_files.by_value(grid, (background, void)), 0 if coded.lossy else 300):
        sizes = np.bincount(ndimage.label(region.pixels, mask_files.EIGHT_WAYS)[0].ravel())[1:]
        in_pieces += int((sizes >= 0.1 * sizes.max()).sum() > 1)
        thin += int(not ndimage.binary_erosion(region.pixels).any())
        values += 1

    level = np.abs(mask_files.brightness(grid).astype(np.int64) - int(mask_files.brightness(np.array(background))))
    peak, highest, lowest = level.max(), ndimage.maximum_filter(level, 3), ndimage.minimum_filter(level, 3)
    between, raised = (level > 0) & (level < peak), level > max(0.2 * peak, 24)
    plateau = raised & (level < 0.75 * peak) & (highest - lowest < 0.08 * peak)
    bright = grid[level > max(0.75 * peak, 24)]
    rgb = mask_files.rgb_of(bright[:: len(bright) // 500 + 1])
    counts = [(in_pieces, values), (thin, values), ((between & (highest > level)).sum(), between.sum())]
    return [*counts, (plateau.sum(), raised.sum())], rgb / np.maximum(rgb.max(1, keepdims=True), 1)
