"""Masks that have been through JPEG, antialiasing or a smooth resize: knowing them, and undoing it.

A pixel is *solid* if it lies in a 3 x 3 square of one value. Smoothing leaves a *fringe* of other values between solid
areas, and JPEG scatters values all round them.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segtrain.data.masks import codes
from segtrain.data.masks.codes import COLOUR, EIGHT_WAYS

WINDOW = 1024  # pixels; a larger mask is studied in part
FRINGE_REACH = 3  # pixels from a fringe to the solid areas on both its sides
LEAST_FRINGE_PIXELS, LEAST_FRINGE_SHARE = 20, 0.2  # of the pixels along edges
VALUES_STUDIED = 40
SCATTERED_PIECES = 3  # A value with no solid pixel, in this many pieces, is scattered.
CLEARLY_NEARER = 3  # times, of a value to one neighbour than to the other
MOST_CORELESS = 0.02  # the share of objects that sharpening may lose, for having no solid pixel

# Shades, as shares of the brightest value.
RAISED = 0.2  # JPEG's noise round the background stays below this
FLAT = 0.04  # the range within a 5 x 5 square of one shade
DIM_SQUARE = 9  # pixels; wider than a JPEG block, so that a dim square of one value was drawn on purpose
BRIGHT, HUES_SAMPLED = 0.75, 500


class Edges(NamedTuple):
    """What one mask shows of smoothing."""

    path: str
    spoilt: bool  # it has fringes or scattered values
    cores: int  # solid areas that are not background
    coreless: int  # drawn areas too far from any, which sharpening would lose
    raised: int  # pixels well above the background
    shades: np.ndarray  # the brightness of each pixel in a flat area that is not background
    hues: np.ndarray  # [n, 3], of some bright pixels
    between: int  # pixels between the darkest and the brightest
    on_a_slope: int  # those beside a brighter one, as in a blur and not in ringing


def study(path: str, by_colour: bool, background: int, void: int | None) -> Edges:
    coded = codes.read_codes(path)
    grid = _busy_window((coded.by_colour() if by_colour else coded).codes)
    if void is not None:
        grid = np.where(grid == void, background, grid)
    solid, drawn = _solid(grid), grid != background
    spoilt = not coded.lossy and (_has_fringes(grid, solid) or _is_scattered(grid, solid, background))

    cores = solid & drawn
    stranded = ndimage.minimum_filter(drawn, 3) & ~ndimage.maximum_filter(cores, 2 * FRINGE_REACH + 3)

    level = codes.contrast(grid, background)
    peak = level.max()
    raised = level > RAISED * peak
    flat = raised & (_range(level, 5) <= FLAT * peak)
    dim = drawn & ~raised & (_range(level, DIM_SQUARE) == 0) & (not coded.lossy)
    between = (level > 0) & (level < peak)
    bright = grid[level > BRIGHT * peak]
    rgb = codes.rgb_of(bright[:: len(bright) // HUES_SAMPLED + 1])
    return Edges(
        path=path,
        spoilt=bool(spoilt),
        cores=ndimage.label(cores, EIGHT_WAYS)[1],
        coreless=ndimage.label(stranded, EIGHT_WAYS)[1],
        raised=int(raised.sum()),
        shades=level[flat | dim],
        hues=rgb / np.maximum(rgb.max(1, keepdims=True), 1),
        between=int(between.sum()),
        on_a_slope=int((between & (ndimage.maximum_filter(level, 3) > level)).sum()),
    )


def can_be_sharpened(studied: list[Edges]) -> bool:
    return sum(one.coreless for one in studied) <= MOST_CORELESS * sum(one.cores for one in studied)


def sharpened(grid: np.ndarray) -> np.ndarray:
    """Each pixel that is not solid joins the nearest solid object, unless its value is more like the ground's."""
    solid = _solid(grid)
    if solid.all() or not solid.any():
        return grid
    values, counts = codes.totals(*codes.runs(grid[solid]))
    ground = 0 if 0 in values else int(values[counts.argmax()])
    objects, loose = solid & (grid != ground), ~solid
    result = np.where(solid, grid, ground).astype(grid.dtype)
    if not objects.any():
        return result
    distance, (rows, columns) = ndimage.distance_transform_edt(~objects, return_indices=True)
    nearest, own = grid[rows[loose], columns[loose]], codes.rgb_of(grid[loose])
    to_object = np.abs(own - codes.rgb_of(nearest)).sum(1)
    to_ground = np.abs(own - codes.rgb_of(np.array(ground))).sum(1)
    # With no solid ground near, a pixel lies between two objects, and is ground only if it clearly looks so.
    ground_is_near = ndimage.maximum_filter(solid & ~objects, 2 * FRINGE_REACH + 1)[loose]
    joins = to_object <= to_ground * np.where(ground_is_near, 1, CLEARLY_NEARER)
    joins &= (distance[loose] <= FRINGE_REACH) | (CLEARLY_NEARER * to_object < to_ground) | ~ground_is_near
    result[loose] = np.where(joins & (to_ground > 0), nearest, ground)
    return result


def _solid(grid: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(_range(grid, 3) == 0, 3)


def _range(grid: np.ndarray, side: int) -> np.ndarray:
    return ndimage.maximum_filter(grid, side) - ndimage.minimum_filter(grid, side)


def _has_fringes(grid: np.ndarray, solid: np.ndarray) -> bool:
    side = 2 * FRINGE_REACH + 1
    lowest = ndimage.minimum_filter(np.where(solid, grid, grid.max()), side)
    highest = ndimage.maximum_filter(np.where(solid, grid, grid.min()), side)
    blend = (lowest < grid) & (grid < highest)
    if grid.max() >= COLOUR:  # Colours have no order, but a blend of two is seldom one that was drawn.
        blend |= (lowest < highest) & ~np.isin(grid, np.unique(grid[solid]))
    blend &= ~np.isin(grid, _drawn_thin(grid, solid))
    has_room = highest - lowest > 1  # for a value between
    fringe, edges = (blend & ~solid).sum(), (has_room & (grid > ndimage.minimum_filter(grid, 3))).sum()
    return fringe >= max(LEAST_FRINGE_PIXELS, LEAST_FRINGE_SHARE * edges)


def _drawn_thin(grid: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """The values of lines such as cracks, which may cross other objects but mostly run far from any higher value."""
    is_alone = ndimage.maximum_filter(grid, 2 * FRINGE_REACH + 1) == grid
    values, index = np.unique(grid[~solid], return_inverse=True)
    return values[2 * np.bincount(index, is_alone[~solid]) > np.bincount(index)]


def _is_scattered(grid: np.ndarray, solid: np.ndarray, background: int) -> bool:
    """Most values are only specks, and those lie against each other. Thin objects that were drawn lie apart."""
    regions = [region for _, region in islice(codes.by_value(grid, (background,)), VALUES_STUDIED)]
    scattered = 0
    for region in regions:
        mostly_loose = 2 * (region.pixels.view(bool) & solid[region.slices]).sum() < region.area
        scattered += mostly_loose and ndimage.label(region.pixels, EIGHT_WAYS)[1] >= SCATTERED_PIECES
    if scattered < max(2, len(regions) / 2):
        return False
    drawn = grid != background
    lowest = ndimage.minimum_filter(np.where(drawn, grid, grid.max()), 5)
    highest = ndimage.maximum_filter(np.where(drawn, grid, grid.min()), 5)
    return (lowest < highest)[drawn & ~solid].mean() > 0.5


def _busy_window(grid: np.ndarray) -> np.ndarray:
    """A part of a large mask that has edges in it."""
    if grid.size <= WINDOW**2:
        return grid
    _, lengths = codes.runs(grid)
    row, column = divmod(int(lengths[: len(lengths) // 2].sum()), grid.shape[1])
    top, left = max(row - WINDOW // 2, 0), max(column - WINDOW // 2, 0)
    return grid[top : top + WINDOW, left : left + WINDOW]
