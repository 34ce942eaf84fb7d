"""Non-maximum suppression (NMS) over many lists of boxes at once."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from segtrain.model import boxes as box_ops
from segtrain.runtime.devices import autocast

TILE, TILE_PAIRS_AT_ONCE = 64, 4096  # boxes in a tile
LONGEST_MATRIX = 4096  # past this many boxes in a list, their pairs could take too much memory
FIRST_ROUNDS = 12  # Lists of proposals need 4 to 14.
CORE_SLACK = 1.05  # for rounding


def survivors(boxes: Tensor, real: Tensor, threshold: float, batched: bool) -> Tensor:
    """Which of the `real` [L, K] boxes [L, K, 4], each list sorted best first, greedy NMS keeps."""
    if batched and boxes.shape[1] <= LONGEST_MATRIX:
        return _by_fixed_point(boxes, real, threshold)
    keep = []
    for listed, usable in zip(boxes, real):
        index = usable.nonzero()[:, 0]
        kept = index[nms(listed[index], -index.float(), threshold)]
        keep.append(torch.zeros_like(usable, dtype=torch.int32).scatter(0, kept, 1))
    return torch.stack(keep) > 0


def within_groups(boxes: Tensor, scores: Tensor, groups: Tensor, sizes: Tensor, threshold: float) -> Tensor:
    """The indices, best first, of those `boxes` [N, 4] that no better one of the same group [N] suppresses.

    Groups are kept apart by moving them further than the image `sizes` reach. That calls for float64, which ONNX's
    operator lacks; but an exported model has one image, and so few groups.
    """
    if torch.compiler.is_exporting():
        return nms(boxes + (groups * (sizes.max() + 1))[:, None], scores, threshold)
    return batched_nms(boxes.double(), scores.double(), groups, threshold)


def _by_fixed_point(boxes: Tensor, real: Tensor, threshold: float) -> Tensor:
    """A box is kept if no kept box before it overlaps it. After n rounds of that rule, chains of n boxes are right.

    Each list is sorted from left to right and cut into tiles, and only tiles that lie near each other are compared.
    """
    lists, length = real.shape
    rank = (boxes[..., 0] + boxes[..., 2]).where(real, torch.inf).argsort(1)
    tiles, usable, ranks = (
        box_ops.in_tiles(values, TILE) for values in (box_ops.take(boxes, rank), real.gather(1, rank), rank)
    )
    near = _near_tiles(tiles, usable, threshold)
    tiles, usable, ranks = tiles.flatten(0, 1), usable.flatten(0, 1), ranks.flatten(0, 1)

    dtype = torch.float16 if boxes.is_cuda else torch.float32  # a sum of ones is zero or not in any precision
    suppresses = boxes.new_empty(len(near), 2, TILE, TILE, dtype=dtype)  # from each of a pair's tiles to the other
    for pairs, own in zip(near.split(TILE_PAIRS_AT_ONCE), suppresses.split(TILE_PAIRS_AT_ONCE)):
        first, second = pairs.unbind(1)
        overlaps = box_ops.iou(tiles[first], tiles[second]) > threshold
        own[:, 0] = overlaps & (ranks[first, :, None] < ranks[second, None, :])
        own[:, 1] = (overlaps & (ranks[first, :, None] > ranks[second, None, :])).mT
    keep = _settled(usable, suppresses.flatten(0, 1), near.flatten(), near.flip(1).flatten())
    return torch.empty_like(real).scatter_(1, rank, keep.view(lists, -1)[:, :length])


def _near_tiles(tiles: Tensor, real: Tensor, threshold: float) -> Tensor:
    """The pairs [P, 2] of `tiles` [L, T, TILE, 4], counted through all lists, in which an IoU may pass the threshold.

    If two boxes' IoU passes t, so does that of their sides. Then their *cores* touch: the middle (1 - t) / (1 + t).
    """
    core = CORE_SLACK * (1 - threshold) / (1 + threshold)
    hulls = box_ops.hull(box_ops.grown(tiles, (core - 1) / 2), real)
    found = box_ops.touching(hulls, hulls).triu().nonzero()
    return found[:, :1] * tiles.shape[1] + found[:, 1:]


def _settled(real: Tensor, suppresses: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """The kept boxes [tiles, TILE], where `suppresses` [P, TILE, TILE] leads from tile `source` [P] to `target` [P].

    It takes a host read to know that nothing changes any more, so each further read follows half as many rounds again.
    """
    keep, done, rounds = real, 0, FIRST_ROUNDS
    nothing = torch.zeros_like(real, dtype=suppresses.dtype)
    with autocast(real.device, torch.float32):
        while True:
            for _ in range(rounds):
                hits = keep[source, None].to(suppresses.dtype).bmm(suppresses)[:, 0]
                before, keep = keep, real & (nothing.index_add(0, target, hits) == 0)
            if not (before != keep).any():
                return keep
            done += rounds
            rounds = done // 2
