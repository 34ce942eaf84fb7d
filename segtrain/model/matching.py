"""Choosing the anchors and RoIs that a step trains on, for a whole batch and with no host read."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher

from segtrain.batch import IGNORE_STRIDE, Batch
from segtrain.model import boxes as box_ops

PAIRS_AT_ONCE = 2**22  # IoUs held for each image
JITTERED_COPIES, JITTER = 2, (0.04, 0.18)  # of each true box; the spread of its edges, as shares of its sides


@dataclass(frozen=True)
class Chosen:
    """S fixed slots an image, all [B, S]. Positives come first; slots past the last sample are not `used`."""

    index: Tensor  # into the candidates
    truth: Tensor  # the best-matching object
    positive: Tensor
    used: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """The mean of `values` [B, S] over the slots in use."""
        return (values * self.used).sum() / self.used.sum().clamp(min=1)

    def box_loss(self, deltas: Tensor, wanted: Tensor) -> Tensor:
        """Stock's loss on deltas [B, S, 4]: summed over positives, and divided by all the samples."""
        return self.mean(F.smooth_l1_loss(deltas, wanted, beta=1 / 9, reduction="none").sum(-1) * self.positive)


def choose(
    candidates: Tensor,
    real: Tensor | None,
    batch: Batch,
    matcher: Matcher,
    sampler: BalancedPositiveNegativeSampler,
    shuffle: bool,
    balanced: bool = False,
) -> Chosen:
    """Match `candidates` [B or 1, N, 4], of which `real` [B, N] are not padding, and sample as stock does.

    Without `shuffle` the first candidates are taken, which lets another implementation take the same.
    With `balanced`, the positives of a large object or a common class do not crowd the others out.
    """
    best, truth, closest = _match(candidates, batch.boxes, matcher.allow_low_quality_matches)
    positive = (best >= matcher.high_threshold) | closest
    negative = (best < matcher.low_threshold) & ~positive
    if batch.ignored is not None:
        negative &= ~on_ignored(candidates, batch.ignored)
    if real is not None:
        positive, negative = positive & real, negative & real

    count = best.shape[1]
    slots = sampler.batch_size_per_image
    keys = torch.rand_like(best) if shuffle else torch.linspace(1, 0, count, device=best.device).expand_as(best)
    positive_keys = keys
    if balanced:  # Weighted sampling, as a race of exponential times (Efraimidis and Spirakis 2006).
        positive_keys = 1 / (1 - keys.log() * _crowding(truth, positive, batch.labels))
    top, winners = positive_keys.masked_fill(~positive, -1).topk(min(int(slots * sampler.positive_fraction), count))
    priority = keys.masked_fill(~negative, -1).scatter_reduce(1, winners, torch.where(top < 0, top, top + 2), "amax")
    priority, index = priority.topk(min(slots, count))
    return Chosen(index, truth.gather(1, index), priority >= 2, priority >= 0)


def with_true_boxes(proposals: Tensor, real: Tensor, batch: Batch, jittered: bool) -> tuple[Tensor, Tensor]:
    """The candidates [B, N, 4] for the RoI heads, and which [B, N] are real.

    `jittered` adds noisy copies of the true boxes, for the objects that the RPN has not learned to propose.
    """
    boxes, are_real = [proposals, batch.boxes], [real, batch.labels > 0]
    if jittered:
        copies = batch.boxes.repeat(1, JITTERED_COPIES, 1)
        sides = (copies[..., 2:] - copies[..., :2]).repeat(1, 1, 2)
        noise = torch.randn_like(copies) * torch.empty_like(copies[..., :1]).uniform_(*JITTER)
        copies = box_ops.clip(copies + sides * noise, batch.sizes[:, None])
        boxes.append(copies)
        are_real.append(box_ops.at_least(copies, 1))  # which padding never is
    return torch.cat(boxes, 1), torch.cat(are_real, 1)


def on_ignored(boxes: Tensor, ignored: Tensor) -> Tensor:
    """Which boxes [B or 1, N, 4] lie mostly on the ignored cells [B, h, w]; by a summed-area table."""
    count, height, width = ignored.shape
    table = F.pad(ignored.cumsum(1).cumsum(2), (1, 0, 1, 0)).flatten(1)
    cells = (boxes / IGNORE_STRIDE).expand(count, -1, -1)
    x0, y0 = cells[..., 0].floor().long().clamp(0, width), cells[..., 1].floor().long().clamp(0, height)
    x1, y1 = cells[..., 2].ceil().long().clamp(0, width), cells[..., 3].ceil().long().clamp(0, height)
    a, b, c, d = (table.gather(1, y * (width + 1) + x) for y, x in ((y1, x1), (y0, x0), (y0, x1), (y1, x0)))
    return 2 * (a + b - c - d) > (x1 - x0) * (y1 - y0)


def _crowding(truth: Tensor, positive: Tensor, labels: Tensor) -> Tensor:
    """[B, N]: the square root of the positives of each candidate's object, times the objects of that object's class."""
    positives = torch.zeros_like(labels).scatter_add_(1, truth, positive.long())
    in_order = labels.sort().values
    classmates = torch.searchsorted(in_order, labels, right=True) - torch.searchsorted(in_order, labels)
    return (positives * classmates).clamp(min=1).sqrt().gather(1, truth)


def _match(candidates: Tensor, truth: Tensor, find_closest: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each candidate: its best IoU, the object that gives it, and whether no candidate fits some object better."""
    best = truth.new_zeros(len(truth), candidates.shape[1])
    index, closest = torch.zeros_like(best, dtype=torch.int64), torch.zeros_like(best, dtype=torch.bool)
    step = max(1, PAIRS_AT_ONCE // candidates.shape[1])
    for first in range(0, truth.shape[1], step):
        overlaps = box_ops.iou(truth[:, first : first + step], candidates)
        value, which = overlaps.max(1)
        index, best = torch.where(value > best, which + first, index), torch.maximum(value, best)
        if find_closest:
            # The floor keeps padding, whose IoUs all tie at 0, from claiming every anchor.
            floor = overlaps.amax(2, keepdim=True).clamp_(min=1e-12)
            closest |= overlaps.sub_(floor).amax(1) >= 0
    return best, index, closest
