"""Choosing the anchors and RoIs that a step trains on, for a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher

from segtrain.batch import IGNORE_STRIDE, Batch
from segtrain.model import boxes as box_ops

PAIRS_AT_ONCE = 2**22  # IoUs held for each image
ANCHOR_TILE = 48  # anchors in a row, which lie side by side
OBJECT_BITS = 32  # below an IoU's own, in a number that holds both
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
    """Match `candidates` to the truth, and sample as stock does.

    They are anchors [1, N, 4]; or RoIs [B, N, 4], of which `real` [B, N] are not padding.

    Without `shuffle` the first candidates are taken, which lets another implementation take the same.
    With `balanced`, the positives of a large object or a common class do not crowd the others out.
    """
    if real is None:
        best, truth, closest = match_anchors(candidates[0], batch.boxes)
        positive = (best >= matcher.high_threshold) | closest
    else:
        best, truth = _match_rois(candidates, batch.boxes)
        positive = best >= matcher.high_threshold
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


def match_anchors(anchors: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `anchors` [N, 4] and `truth` [B, G, 4], three of [B, N]: each anchor's best IoU, the first object that gives
    it, and whether no anchor fits some object better.

    An object meets only the tiles of anchors that it touches. It takes one host read to list those.
    """
    images, objects, _ = truth.shape
    (tiles,) = box_ops.in_tiles(anchors[None], ANCHOR_TILE)
    edges = tiles.movedim(-1, 0).contiguous()  # [4, tiles, ANCHOR_TILE], as `iou` works on them
    image, which, tile = box_ops.touching(truth, box_ops.hull(tiles, box_ops.area(tiles) > 0)).nonzero().unbind(1)
    owner, row = image * objects + which, image * len(tiles) + tile

    # The bits of floats from 0 up sort as they do. With the object's number below them, one maximum finds both.
    packed = row.new_full((images * len(tiles), ANCHOR_TILE), objects - 1)
    tops, are_top = [], []
    for part in zip(*(values.split(images * PAIRS_AT_ONCE // ANCHOR_TILE) for values in (owner, tile, row))):
        own_objects, own_tiles, own_rows = part
        ious = box_ops.iou(truth.flatten(0, 1)[own_objects, None], edges[:, own_tiles].movedim(0, -1))[:, 0]
        both = torch.add(objects - 1 - own_objects[:, None] % objects, ious.view(torch.int32), alpha=2**OBJECT_BITS)
        packed.scatter_reduce_(0, own_rows[:, None].expand_as(both), both, "amax")
        tops.append(ious.amax(1))
        are_top.append(ious == tops[-1][:, None])

    # The floor keeps padding, whose IoUs all tie at 0, from claiming anchors.
    top = torch.cat(tops)
    best_of_object = truth.new_full((images * objects,), 1e-12).scatter_reduce(0, owner, top, "amax")
    is_closest = torch.cat(are_top) & (top == best_of_object[owner])[:, None]
    closest = torch.zeros_like(packed, dtype=torch.int32).index_add_(0, row, is_closest.int()) > 0
    packed, closest = (values.view(images, -1)[:, : len(anchors)] for values in (packed, closest))
    return (packed >> OBJECT_BITS).int().view(torch.float32), objects - 1 - packed % 2**OBJECT_BITS, closest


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


def _match_rois(rois: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each RoI: its best IoU, and the first object that gives it."""
    best = torch.zeros_like(rois[..., 0])
    index, step = torch.zeros_like(best, dtype=torch.int64), max(1, PAIRS_AT_ONCE // rois.shape[1])
    for first in range(0, truth.shape[1], step):
        value, which = box_ops.iou(truth[:, first : first + step], rois).max(1)
        index, best = torch.where(value > best, which + first, index), torch.maximum(value, best)
    return best, index
