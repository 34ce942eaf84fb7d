"""Region proposals. The dense head runs without gradients; the loss runs it again on the sampled patches only."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.rpn import RegionProposalNetwork

from segtrain.model import boxes as box_ops
from segtrain.model.heads import linear
from segtrain.model.matching import Chosen
from segtrain.model.nms import survivors

RATIOS = 3  # anchors at each pixel
# Past one proposal for so many cells of the finest level, the rest need this many times the least objectness, or this.
CELLS_PER_USUAL_PROPOSAL, STRICTER, SURE_OBJECTNESS = 16, 10, 0.5
Grids = tuple[tuple[int, int], ...]  # each level's rows and columns


class Settings(NamedTuple):
    """What turns a stock RPN's outputs into proposals."""

    cell_anchors: Tensor  # [levels, RATIOS, 4], round the origin
    box_weights: tuple[float, ...]
    min_size: float
    nms_threshold: float

    @classmethod
    def of(cls, rpn: RegionProposalNetwork, device: torch.device) -> "Settings":
        cell_anchors = torch.stack(rpn.anchor_generator.cell_anchors).to(device, torch.float32)
        return cls(cell_anchors, rpn.box_coder.weights, rpn.min_size, rpn.nms_thresh)


@lru_cache(64)
def anchors(cell_anchors: Tensor, grids: Grids) -> Tensor:
    """[A, 4], by level, row, column and ratio."""
    indices = (torch.arange(RATIOS * rows * columns, device=cell_anchors.device) for rows, columns in grids)
    return torch.cat([_anchors_at(cell_anchors, grids, level, index) for level, index in enumerate(indices)])


@torch.no_grad()
def dense_outputs(rpn: RegionProposalNetwork, levels: Sequence[Tensor]) -> list[Tensor]:
    """For each level, float32 [B, h, w, 15]: at each pixel 3 logits, and then 3 x 4 deltas."""
    weight, bias = predictor(rpn)
    return [F.conv2d(rpn.head.conv(level), weight, bias).permute(0, 2, 3, 1).float() for level in levels]


def propose(
    settings: Settings,
    outputs: Sequence[Tensor],
    sizes: Tensor,
    count: int,
    batched_nms: bool,
    min_objectness: float | None = None,
) -> tuple[Tensor, Tensor]:
    """From `dense_outputs`, up to `count` proposals [B, P, 4], best first, and which of them [B, P] are not padding."""
    grids = tuple((output.shape[1], output.shape[2]) for output in outputs)
    objectness = [output[..., :RATIOS].flatten(1) for output in outputs]
    if min_objectness is not None:  # One host read makes all that follows as small as the pictures allow.
        passing = (torch.cat(objectness, 1).sigmoid() >= min_objectness).sum(1)
        count = _smaller(count, as_count(passing.max()))
    length = _smaller(count, objectness[0].shape[1])
    tops = []
    for level, output in enumerate(outputs):
        logits, index = objectness[level].topk(_smaller(length, objectness[level].shape[1]))
        deltas = box_ops.take(output[..., RATIOS:].reshape(output.shape[0], -1, 4), index)
        top = torch.cat((logits[..., None], deltas, _anchors_at(settings.cell_anchors, grids, level, index)), -1)
        tops.append(F.pad(top, (0, 0, 0, length - index.shape[1])))  # padding decodes to empty boxes
    logits, deltas, chosen_anchors = torch.stack(tops, 1).split([1, 4, 4], -1)  # [B, levels, length, ...]
    boxes = box_ops.clip(box_ops.decode(deltas, chosen_anchors, settings.box_weights), sizes[:, None, None])
    real = box_ops.at_least(boxes, settings.min_size)
    if min_objectness is not None:
        real = real & (logits[..., 0].sigmoid() >= min_objectness)
    keep = survivors(boxes.flatten(0, 1), real.flatten(0, 1), settings.nms_threshold, batched_nms).view(
        sizes.shape[0], -1
    )
    logits, best = logits.flatten(1).masked_fill(~keep, -torch.inf).topk(_smaller(count, keep.shape[1]))
    keep = keep.gather(1, best)
    if min_objectness is not None:
        usual = grids[0][0] * grids[0][1] // CELLS_PER_USUAL_PROPOSAL
        is_usual = torch.arange(best.shape[1], device=best.device) < usual
        keep = keep & (
            is_usual | (logits.sigmoid() >= STRICTER * min_objectness) | (logits.sigmoid() >= SURE_OBJECTNESS)
        )
    return box_ops.take(boxes.flatten(1, 2), best).masked_fill(~keep[..., None], 0), keep


def losses(
    rpn: RegionProposalNetwork, patches: Tensor, inside: Tensor, chosen: Chosen, all_anchors: Tensor, truth: Tensor
) -> dict[str, Tensor]:
    """Both RPN losses, from true boxes [B, G, 4] and the patches [B * S, P, P, C] round the chosen anchors.

    Each convolution takes a ring off the patches. The next sees zeros where they are not `inside` [B * S, P, P, 1].
    """
    *earlier, last = (block[0] for block in rpn.head.conv)
    for conv in earlier:
        inside = inside[:, 1:-1, 1:-1]
        patches = F.conv2d(patches.permute(0, 3, 1, 2), conv.weight, conv.bias).relu().permute(0, 2, 3, 1) * inside
    hidden = linear(patches.flatten(1), last.weight.permute(0, 2, 3, 1).flatten(1), last.bias).relu()
    weight, bias = predictor(rpn)
    output = F.linear(hidden, weight.flatten(1), bias).float()
    ratio = (chosen.index % RATIOS).view(-1, 1)
    logits = output.gather(1, ratio).view_as(chosen.index)
    deltas = box_ops.take(output[:, RATIOS:].view(-1, RATIOS, 4), ratio).view(*logits.shape, 4)
    wanted = box_ops.encode(box_ops.take(truth, chosen.truth), all_anchors[chosen.index], rpn.box_coder.weights)
    objectness = F.binary_cross_entropy_with_logits(logits, chosen.positive.float(), reduction="none")
    return {"loss_objectness": chosen.mean(objectness), "loss_rpn_box_reg": chosen.box_loss(deltas, wanted)}


def predictor(rpn: RegionProposalNetwork) -> tuple[Tensor, Tensor]:
    """The two 1 x 1 layers as one: 3 logits, then 3 x 4 deltas."""
    logits, deltas = rpn.head.cls_logits, rpn.head.bbox_pred
    return torch.cat((logits.weight, deltas.weight)), torch.cat((logits.bias, deltas.bias))


def as_count(proposals: Tensor) -> int:
    """At least 2. An export sees no values, and torch 2.9 cannot trace a size that may be 1."""
    count = proposals.clamp(min=2).item()
    torch._check(count >= 2)
    return cast(int, count)


def _anchors_at(cell_anchors: Tensor, grids: Grids, level: int, index: Tensor) -> Tensor:
    """[..., 4], those of a level's anchors that `index` [...] names. Strides are rounded down, as in stock."""
    (rows, columns), (height, width) = grids[level], (4 * side for side in grids[0])
    pixel = index // RATIOS
    row = pixel // columns
    y, x = row * (height // rows), (pixel - row * columns) * (width // columns)
    return torch.stack((x, y, x, y), -1) + cell_anchors[level][index % RATIOS]


def _smaller(first: int, second: int) -> int:
    """`min`, that an export can follow."""
    return cast(int, torch.sym_min(first, second))
