"""Non-maximum suppression (NMS) over many lists of boxes at once."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from segtrain.model import boxes as box_ops
from segtrain.runtime.devices import autocast

ROWS_AT_ONCE = 512
LONGEST_MATRIX = 4096  # past this many boxes in a list, their pairs take too much memory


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

    It takes a host read to know that nothing changes any more, so each read follows four times the rounds
    of the one before: at most 5 reads for any input, and usually one.
    """
    lists, length = real.shape
    dtype = torch.float16 if boxes.is_cuda else torch.float32  # a sum of ones is zero or not in any precision
    suppresses = boxes.new_zeros(lists, length, length, dtype=dtype)
    for first in range(0, length, ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        suppresses[:, rows, first:] = (box_ops.iou(boxes[:, rows], boxes[:, first:]) > threshold).triu_(1)
    keep, rounds = real, 16
    with autocast(boxes.device, torch.float32):
        while True:
            for _ in range(rounds):
                before, keep = keep, real & (keep[:, None].to(dtype).bmm(suppresses)[:, 0] == 0)
            if not (before != keep).any():
                return keep
            rounds *= 4
