"""What a data set's masks show about their own meaning."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segtrain.data.masks import codes, smoothing
from segtrain.data.masks.codes import COLOUR
from segtrain.data.tree import spread
from segtrain.errors import BadFile
from segtrain.runtime.machine import in_parallel

# The values of all masks are counted. Their shapes are studied in a few.
SHAPES_STUDIED, EDGES_STUDIED = 64, 24
VALUES_STUDIED = 300  # in one mask
LEAST_PIECE = 0.1  # of a value's largest piece; smaller ones are crumbs of the same object
SHORT_RUN = 2  # pixels
LEAST_SHORT_RUNS = 0.08  # the share of a mask's runs; a mask with fewer has not been smoothed


class Tally(NamedTuple):
    """One mask's distinct codes, with their pixel counts over the picture and along its border."""

    path: str
    codes: np.ndarray
    pixels: np.ndarray
    border: np.ndarray
    colours: np.ndarray | None  # of the codes, if they index a palette
    lossy: bool
    deep: bool  # a picture of grey values past 8 bits; arrays are often that wide for no reason
    short_runs: float  # the share of its runs, along rows


@dataclass
class Survey:
    masks: list[Tally]
    by_colour: bool  # palette masks are read by colour, not by index
    smoothed: bool  # the masks were sharpened before they were counted
    workers: int  # that memory allows
    pixels: Counter[int] = field(default_factory=Counter)
    border: Counter[int] = field(default_factory=Counter)

    @property
    def lossy(self) -> bool:
        return any(mask.lossy for mask in self.masks)

    @property
    def example(self) -> str:
        """The path of the mask with most values."""
        return max(self.masks, key=lambda mask: (mask.lossy, len(mask.codes))).path

    def palette(self) -> dict[int, int]:
        """The colour of each palette index in use."""
        tables = (zip(mask.codes.tolist(), mask.colours.tolist()) for mask in self.masks if mask.colours is not None)
        return {index: colour for table in tables for index, colour in table if index < COLOUR}


def survey(paths: list[str], smoothed: bool, workers: int) -> Survey:
    """Count the values of every mask. Unreadable ones are passed over: the scan reports them."""
    masks = [
        tally for tally in in_parallel(partial(_tally, smoothed=smoothed), paths, "Reading masks", workers) if tally
    ]
    found = Survey(masks, _palettes_mean_colours(masks), smoothed, workers)
    for i, mask in enumerate(masks):
        if found.by_colour and mask.colours is not None:
            order = mask.colours.argsort()
            mask = masks[i] = mask._replace(
                codes=mask.colours[order], pixels=mask.pixels[order], border=mask.border[order], colours=None
            )
        found.pixels.update(dict(zip(mask.codes.tolist(), mask.pixels.tolist())))
        found.border.update(dict(zip(mask.codes.tolist(), mask.border.tolist())))
    return found


def share_in_pieces(found: Survey, background: int, void: int | None) -> float:
    """The share of values that make several separate blobs in one mask. A class often does, and an object seldom."""
    varied = [mask for mask in found.masks if len(mask.codes) > 2] or found.masks
    job = partial(_pieces, by_colour=found.by_colour, leave_out=(background, void), smoothed=found.smoothed)
    paths = [mask.path for mask in spread(varied, SHAPES_STUDIED)]
    pieces = [count for counts in in_parallel(job, paths, "Studying masks", found.workers) for count in counts]
    return sum(count > 1 for count in pieces) / max(len(pieces), 1)


def study_edges(found: Survey, background: int, void: int | None) -> list[smoothing.Edges]:
    """Of the masks that may have been smoothed: the likeliest, and some of the rest."""
    suspects = [
        mask
        for mask in found.masks
        if len(mask.codes) > 2 and (mask.lossy or (mask.colours is None and mask.short_runs >= LEAST_SHORT_RUNS))
    ]
    suspects.sort(key=lambda mask: -mask.short_runs)
    half = EDGES_STUDIED // 2
    paths = [mask.path for mask in (*suspects[:half], *spread(suspects[half:], half))]
    job = partial(smoothing.study, by_colour=found.by_colour, background=background, void=void)
    return list(in_parallel(job, paths, "Studying edges", found.workers))


def _tally(path: str, smoothed: bool) -> Tally | None:
    try:
        grid, palette, lossy = codes.read_codes(path)
    except BadFile:
        return None
    if lossy:  # Its exact colours are noise.
        grid = codes.brightness(grid)
    elif smoothed:
        grid = smoothing.sharpened(grid)
    values, lengths = codes.runs(grid)
    distinct, pixels = codes.totals(values, lengths)
    rim = np.concatenate((grid[0], grid[-1], grid[:, 0], grid[:, -1]))
    return Tally(
        path=path,
        codes=distinct,
        pixels=pixels,
        border=np.bincount(np.searchsorted(distinct, rim), minlength=len(distinct)),
        colours=None if palette is None else palette[distinct].astype(np.int64),
        lossy=lossy,
        deep=bool(grid.itemsize > 1 and distinct[-1] < COLOUR and not path.lower().endswith(".npy")),
        short_runs=np.count_nonzero(lengths <= SHORT_RUN) / len(lengths),
    )


def _palettes_mean_colours(masks: list[Tally]) -> bool:
    """Indices are ids, unless an encoder chose them: then they differ between files, or stand for plain greys."""
    tables = [(mask.codes.tolist(), mask.colours.tolist()) for mask in masks if mask.colours is not None]
    if not tables or any(len(set(colours)) < len(colours) for _, colours in tables):
        return False
    pairs = {pair for table in tables for pair in zip(*table)}
    return (
        len(pairs) > len({index for index, _ in pairs})
        or all(colour < COLOUR for _, colour in pairs)
        or any(index != 0 and colour == 0 for index, colour in pairs)
        or any(mask.colours is None and mask.codes[-1] >= COLOUR for mask in masks)
    )


def _pieces(path: str, by_colour: bool, leave_out: tuple[int | None, ...], smoothed: bool) -> list[int]:
    """How many blobs each value of a mask makes."""
    coded = codes.read_codes(path)
    grid = (coded.by_colour() if by_colour else coded).codes
    counts = []
    for _, region in islice(codes.by_value(smoothing.sharpened(grid) if smoothed else grid, leave_out), VALUES_STUDIED):
        numbers, sizes = codes.totals(*codes.runs(ndimage.label(region.pixels, codes.EIGHT_WAYS)[0]))
        sizes = sizes[numbers > 0]
        counts.append(int((sizes >= LEAST_PIECE * sizes.max()).sum()))
    return counts
