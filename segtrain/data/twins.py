"""Finding near-identical pictures, such as video frames and copies saved in another way, without comparing all pairs.

Two pictures are twins if their thumbnails are equal; or if their edges are far more alike than is usual in the set, and
their objects lie in the same places. All retinas look alike, and so do all parts under one fixed camera.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from segtrain.structures import Instances, Size

SIDE = 24  # of a thumbnail
SAMPLES = 4  # pixels read along each side of a thumbnail's cell
# Likeness is the correlation of two thumbnails' edges. Unrelated photos have up to 0.4, and unrelated retinas 0.85.
# A shift by a hundredth of the width leaves 0.85 of the one, and 0.95 of the other.
TWIN_DIFFERENCE = 0.35  # at most, as a share of the usual difference
MOST_ASKED_LIKENESS = 0.97  # however alike the usual pair is
USUAL_PAIRS = 512
LEAST_OVERLAP = 0.5  # of the objects' area in each cell
ORDERINGS, NEIGHBOURS = 10, 2  # Pictures are sorted by that many random hashes, and compared with those next to them.
HASH_BITS, HASH_SIDE = 48, 8
PAIRS_AT_ONCE = 256  # so that they stay in the processor's cache
COVERS_KEPT = 4096


def thumbnail(values: np.ndarray) -> np.ndarray:
    """uint8 [SIDE, SIDE] from a picture [H, W, C], stretched to its own range."""
    rows, columns = ((2 * np.arange(SIDE * SAMPLES) + 1) * side // (2 * SIDE * SAMPLES) for side in values.shape[:2])
    sample = values[rows][:, columns].astype(np.float32) @ np.ones(values.shape[2], np.float32) / values.shape[2]
    small = np.asarray(Image.fromarray(np.nan_to_num(sample, posinf=0, neginf=0)).reduce(SAMPLES), np.float64)
    return ((small - small.min()) * (255 / (np.ptp(small) or 1))).round().astype(np.uint8)


def twin_groups(
    thumbnails: np.ndarray, has_objects: np.ndarray, truth: Callable[[int], tuple[Instances, Size]]
) -> np.ndarray:
    """A group number [I] for each picture, from thumbnails [I, SIDE, SIDE]. `truth` gives one's objects and size."""
    first_seen: dict[bytes, int] = {}
    links = [(first_seen.setdefault(one.tobytes(), i), i) for i, one in enumerate(thumbnails)]
    distinct = np.array([i for i in first_seen.values() if has_objects[i]], int)

    @lru_cache(COVERS_KEPT)
    def cover(i: int) -> np.ndarray:
        return _cover(*truth(i))

    if len(distinct) > 1:
        edges = np.concatenate([_edges(part) for part in _in_parts(thumbnails)])
        least = _least_likeness(edges[distinct[:: len(distinct) // USUAL_PAIRS + 1]])
        for part in _in_parts(_neighbours(thumbnails, distinct)):
            for i, j in part[_likeness(edges[part[:, 0]], edges[part[:, 1]]) >= least].tolist():
                if np.minimum(cover(i), cover(j)).sum() >= LEAST_OVERLAP * np.maximum(cover(i), cover(j)).sum():
                    links.append((i, j))
    return joined(len(thumbnails), links)


def joined(count: int, pairs: list[tuple[int, int]]) -> np.ndarray:
    """The group number of each of `count` items, where `pairs` join items."""
    links = np.array(pairs, int).reshape(-1, 2)
    graph = coo_matrix((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return connected_components(graph, directed=False)[1]


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(PAIRS_AT_ONCE, len(rows), PAIRS_AT_ONCE))


def _likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation [...] of edges [..., E]."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    both, own, other = (np.einsum("...e,...e", a, b) for a, b in ((first, second), (first, first), (second, second)))
    return both / np.maximum(np.sqrt(own * other), 1)


def _least_likeness(edges: np.ndarray) -> float:
    """The lower quartile of all pairs stands for unrelated ones, even if many pictures are twins."""
    pairs = _likeness(edges[:, None], edges[None])[np.triu_indices(len(edges), 1)]
    usual = max(float(np.quantile(pairs, 0.25)), 0)
    return min(1 - TWIN_DIFFERENCE * (1 - usual), MOST_ASKED_LIKENESS)


def _cover(truth: Instances, size: Size) -> np.ndarray:
    """[SIDE * SIDE], the share of the picture that objects cover within each cell."""
    step, cover = max(min(size) // (SIDE * SAMPLES**2), 1), np.zeros(SIDE * SIDE)
    for mask in truth.masks:
        rows, columns = np.nonzero(mask.pixels[::step, ::step])
        cells = (rows * step + mask.y) * SIDE // size[0] * SIDE + (columns * step + mask.x) * SIDE // size[1]
        cover += np.bincount(cells, minlength=SIDE * SIDE)
    return cover * step**2 / (size[0] * size[1])


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """int8 [P, E]. The square root keeps one strong outline, such as a lens's rim, from deciding alone."""
    values = thumbnails.astype(np.float32)
    steps = [np.diff(values, axis=axis).reshape(len(values), SIDE * (SIDE - 1)) for axis in (1, 2)]
    edges = np.concatenate(steps, 1)
    return np.copysign(127 * np.sqrt(np.abs(edges) / 255), edges).round().astype(np.int8)


def _neighbours(thumbnails: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Pairs [P, 2] of the `chosen` that may be alike: next to each other by name, or by a hash that likeness keeps."""
    cell = SIDE // HASH_SIDE
    coarse = thumbnails[chosen].reshape(-1, HASH_SIDE, cell, HASH_SIDE, cell).mean((2, 4), dtype=np.float32)
    coarse = coarse.reshape(-1, HASH_SIDE**2)
    coarse -= coarse.mean(1, keepdims=True)
    random, orders = np.random.default_rng(0), [chosen]
    for _ in range(ORDERINGS):  # Charikar's random hyperplanes: alike vectors share most bits.
        bits = coarse @ random.standard_normal((HASH_SIDE**2, HASH_BITS), np.float32) > 0
        orders.append(chosen[np.argsort(bits @ (1 << np.arange(HASH_BITS)), kind="stable")])
    pairs = [np.stack((order[:-gap], order[gap:]), 1) for order in orders for gap in range(1, NEIGHBOURS + 1)]
    low, high = np.sort(np.concatenate(pairs), 1).T
    return np.stack(np.divmod(np.unique(low * len(thumbnails) + high), max(len(thumbnails), 1)), 1)
