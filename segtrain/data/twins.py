"""Finding near-identical pictures, such as video frames and copies saved in another way, without comparing all pairs.

Two pictures are twins if their thumbnails are equal, or if their edges and their objects are both nearly the same.
Pictures of different parts under one fixed camera look alike too, which is why the objects must agree.
"""

import numpy as np
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

SIDE = 24  # of a thumbnail
SAMPLES = 4  # pixels read along each side of a thumbnail's cell
LEAST_LIKENESS = 0.8  # the correlation of two thumbnails' edges
SAME_AREA = 0.8  # the smaller total of objects' area over the larger
SAME_PLACE = 0.05  # how far the objects' centre and spread may differ, as a share of the picture
ORDERINGS, NEIGHBOURS = 10, 2  # Pictures are sorted by that many random hashes, and compared with those next to them.
HASH_BITS, HASH_SIDE = 48, 8
PAIRS_AT_ONCE = 4096


def thumbnail(values: np.ndarray) -> np.ndarray:
    """uint8 [SIDE, SIDE] from a picture [H, W] or [H, W, C], stretched to its own range. Alpha does not count."""
    rows, columns = ((2 * np.arange(SIDE * SAMPLES) + 1) * side // (2 * SIDE * SAMPLES) for side in values.shape[:2])
    sample = values[rows][:, columns].astype(np.float32)
    if sample.ndim == 3:
        colours = sample.shape[2] - 1 if sample.shape[2] in (2, 4) else sample.shape[2]
        sample = sample[..., :colours] @ np.ones(colours, np.float32) / colours
    small = np.asarray(Image.fromarray(np.nan_to_num(sample, posinf=0, neginf=0)).reduce(SAMPLES), np.float64)
    return ((small - small.min()) * (255 / (np.ptp(small) or 1))).round().astype(np.uint8)


def twin_groups(thumbnails: np.ndarray, layouts: np.ndarray) -> np.ndarray:
    """A group number [I] for each picture, from thumbnails [I, SIDE, SIDE] and `object_layout`s [I, 5]."""
    count = len(thumbnails)
    first_seen: dict[bytes, int] = {}
    equal = [(first_seen.setdefault(one.tobytes(), i), i) for i, one in enumerate(thumbnails)]
    distinct = np.array([i for i in first_seen.values() if layouts[i, 0] > 0], int)

    pairs = _neighbours(thumbnails, distinct)
    first, second = layouts[pairs[:, 0]], layouts[pairs[:, 1]]
    same_area = np.minimum(first[:, 0], second[:, 0]) >= SAME_AREA * np.maximum(first[:, 0], second[:, 0])
    pairs = pairs[same_area & (np.abs(first[:, 1:] - second[:, 1:]) <= SAME_PLACE).all(1)]
    alike = [
        part[likeness(thumbnails[part[:, 0]], thumbnails[part[:, 1]]) >= LEAST_LIKENESS]
        for part in np.split(pairs, range(PAIRS_AT_ONCE, len(pairs), PAIRS_AT_ONCE))
    ]
    return joined(count, np.concatenate([np.array(equal, int).reshape(-1, 2), *alike]))


def joined(count: int, links: np.ndarray) -> np.ndarray:
    """The group number of each of `count` items, where `links` [L, 2] join items."""
    graph = coo_matrix((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return connected_components(graph, directed=False)[1]


def object_layout(sizes: np.ndarray, owners: np.ndarray, boxes: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """[I, 5]: the objects' total area, and the centre and spread of that area in x and y, as shares of each picture.

    `sizes` [I, 2] are widths and heights; `owners` [N], `boxes` [N, 4] and `areas` [N] describe the objects.
    """

    def mean(values: np.ndarray) -> np.ndarray:
        sums = [np.bincount(owners, areas * column, len(sizes)) for column in values.T]
        return np.stack(sums, 1) / np.maximum(total, 1)[:, None]

    total = np.bincount(owners, areas, len(sizes))
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / sizes[owners]
    centre = mean(centres)
    spread = np.sqrt(mean((centres - centre[owners]) ** 2))
    return np.column_stack((total / sizes.prod(1), centre, spread))


def likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[P], the correlation of the edges of pairs of thumbnails [P, SIDE, SIDE]."""
    return (_edges(first) * _edges(second)).sum(1)


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors [P, E]. The square root keeps one strong outline, such as a lens's rim, from deciding alone."""
    values = thumbnails.astype(np.float32)
    steps = [np.diff(values, axis=axis).reshape(len(values), SIDE * (SIDE - 1)) for axis in (1, 2)]
    edges = np.concatenate(steps, 1)
    edges = np.sign(edges) * np.sqrt(np.abs(edges))
    return edges / np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), 1e-6)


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
