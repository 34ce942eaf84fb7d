"""Region proposals. The dense head runs without gradients; the loss runs it again on the sampled patches only."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RegionProposalNetwork

from segtrain.model import boxes as box_ops
from segtrain.model.heads import linear
from segtrain.model.matching import Chosen
from segtrain.model.nms import survivors
from segtrain.model.pooling import Pyramid

RATIOS = 3  # anchors at each pixel


@lru_cache(64)
def anchors(generator: AnchorGenerator, grids: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """[A, 4], by level, row, column and ratio. Strides are rounded down, as in stock torchvision."""
    height, width = (4 * side for side in grids[0])
    parts = []
    for (rows, columns), cell in zip(grids, generator.cell_anchors):
        y, x = torch.arange(rows) * (height // rows), torch.arange(columns) * (width // columns)
        corners = torch.cartesian_prod(y, x).flip(1).repeat(1, 2)
        parts.append((corners[:, None] + cell.float().cpu()).flatten(0, 1))
    return torch.cat(parts).to(device)


@torch.no_grad()
def propose(
    rpn: RegionProposalNetwork, pyramid: Pyramid, all_anchors: Tensor, sizes: Tensor, count: int, batched_nms: bool
) -> tuple[Tensor, Tensor]:
    """Up to `count` proposals [B, P, 4], best first, and which of them [B, P] are not padding."""
    conv, (weight, bias) = rpn.head.conv[0][0], _predictor(rpn)
    counts = [RATIOS * rows * columns for rows, columns in pyramid.grids]
    length = min(count, counts[0])
    tops = []
    for level, level_anchors in zip(pyramid.levels, all_anchors.split(counts)):
        output = F.conv2d(conv(level).relu_(), weight, bias).permute(0, 2, 3, 1).float()
        logits, index = output[..., :RATIOS].flatten(1).topk(min(length, len(level_anchors)))
        deltas = box_ops.take(output[..., RATIOS:].reshape(len(level), -1, 4), index)
        top = torch.cat((logits[..., None], deltas, level_anchors[index]), -1)
        tops.append(F.pad(top, (0, 0, 0, length - index.shape[1])))  # padding decodes to empty boxes
    logits, deltas, chosen_anchors = torch.cat(tops, 1).split([1, 4, 4], -1)
    boxes = box_ops.clip(box_ops.decode(deltas, chosen_anchors, rpn.box_coder.weights), sizes[:, None])
    real = box_ops.at_least(boxes, rpn.min_size)
    keep = survivors(boxes.view(-1, length, 4), real.view(-1, length), rpn.nms_thresh, batched_nms).view_as(real)
    best = logits[..., 0].masked_fill(~keep, -torch.inf).topk(min(count, keep.shape[1])).indices
    keep = keep.gather(1, best)
    return box_ops.take(boxes, best).masked_fill(~keep[..., None], 0), keep


def losses(
    rpn: RegionProposalNetwork, patches: Tensor, chosen: Chosen, all_anchors: Tensor, truth: Tensor
) -> dict[str, Tensor]:
    """Both RPN losses, from the patches [B * S, 3, 3, C] round the chosen anchors and true boxes [B, G, 4]."""
    conv, (weight, bias) = rpn.head.conv[0][0], _predictor(rpn)
    hidden = linear(patches.flatten(1), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias).relu()
    output = F.linear(hidden, weight.flatten(1), bias).float()
    ratio = (chosen.index % RATIOS).view(-1, 1)
    logits = output.gather(1, ratio).view_as(chosen.index)
    deltas = box_ops.take(output[:, RATIOS:].view(-1, RATIOS, 4), ratio).view(*logits.shape, 4)
    wanted = box_ops.encode(box_ops.take(truth, chosen.truth), all_anchors[chosen.index], rpn.box_coder.weights)
    objectness = F.binary_cross_entropy_with_logits(logits, chosen.positive.float(), reduction="none")
    return {"loss_objectness": chosen.mean(objectness), "loss_rpn_box_reg": chosen.box_loss(deltas, wanted)}


def _predictor(rpn: RegionProposalNetwork) -> tuple[Tensor, Tensor]:
    """The two 1 x 1 layers as one: 3 logits, then 3 x 4 deltas."""
    logits, deltas = rpn.head.cls_logits, rpn.head.bbox_pred
    return torch.cat((logits.weight, deltas.weight)), torch.cat((logits.bias, deltas.bias))
