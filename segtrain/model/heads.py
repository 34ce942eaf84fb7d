"""The box and mask heads, computing only the one class that each RoI needs."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import batched_nms

from segtrain.model import boxes as box_ops
from segtrain.model.spec import Limits
from segtrain.runtime.devices import autocast

BOX_BINS, MASK_BINS = 7, 14
LEAST_SIDE = 1e-2  # of a detection, in pixels, as in stock
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def box_features(heads: RoIHeads, pooled: Tensor) -> Tensor:
    """Pooled RoIs [R, 7, 7, C] to float32 [R, 1024]."""
    hidden = pooled.permute(0, 3, 1, 2).flatten(1)  # fc6 takes them channel first
    for layer in (heads.box_head.fc6, heads.box_head.fc7):
        hidden = linear(hidden, layer.weight, layer.bias).relu()
    return hidden.float()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`. In float32 on x86 it goes through oneDNN, which on AMD's CPUs is twice as fast as the default."""
    if inputs.is_cpu and inputs.dtype == torch.float32 and _ONEDNN and not torch.is_autocast_enabled("cpu"):
        return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return F.linear(inputs, weight, bias)


def class_logits(heads: RoIHeads, features: Tensor) -> Tensor:
    """[R, classes + 1], in float32 so that scores do not tie."""
    with autocast(features.device, torch.float32):
        return heads.box_predictor.cls_score(features)


def box_deltas(heads: RoIHeads, features: Tensor, labels: Tensor) -> Tensor:
    """float32 [R, 4], for each RoI's label [R]."""
    layer = heads.box_predictor.bbox_pred
    weight = layer.weight.view(-1, 4, features.shape[1]).index_select(0, labels)
    return (weight * features[:, None]).sum(-1) + layer.bias.view(-1, 4).index_select(0, labels)


def mask_logits(heads: RoIHeads, pooled: Tensor, labels: Tensor) -> Tensor:
    """Pooled RoIs [R, 14, 14, C] to float32 [R, 28, 28], for each RoI's label [R]."""
    predictor = heads.mask_predictor
    hidden = predictor.conv5_mask(heads.mask_head(pooled.permute(0, 3, 1, 2))).relu_().permute(0, 2, 3, 1)
    weight = predictor.mask_fcn_logits.weight.flatten(1).index_select(0, labels)
    logits = (hidden * weight.to(hidden.dtype)[:, None, None]).sum(-1)
    return logits.float() + predictor.mask_fcn_logits.bias.index_select(0, labels)[:, None, None]


def best_boxes(
    heads: RoIHeads, features: Tensor, proposals: Tensor, real: Tensor, sizes: Tensor, limits: Limits
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Stock's detections from `proposals` [B, P, 4]: image [D], box [D, 4], label [D] and score [D], best first."""
    scores = F.softmax(class_logits(heads, features), -1).view(*real.shape, -1)
    image, proposal, label = ((scores[..., 1:] > limits.min_score) & real[..., None]).nonzero().unbind(1)
    label = label + 1
    deltas = box_deltas(heads, features[image * real.shape[1] + proposal], label)
    boxes = box_ops.clip(box_ops.decode(deltas, proposals[image, proposal], heads.box_coder.weights), sizes[image])
    score = scores[image, proposal, label]

    keep = box_ops.at_least(boxes, LEAST_SIDE).nonzero()[:, 0]
    groups = image * scores.shape[-1] + label
    # In float64, because batched_nms keeps groups apart by moving their boxes far from the origin.
    keep = keep[batched_nms(boxes[keep].double(), score[keep].double(), groups[keep], heads.nms_thresh)]
    owner = image[keep, None] == torch.arange(len(real), device=real.device)
    keep = keep[((owner.cumsum(0) * owner).sum(1) <= limits.detections).nonzero()[:, 0]]
    return image[keep], boxes[keep], label[keep], score[keep]
