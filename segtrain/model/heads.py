"""The box and mask heads, computing only the one class that each RoI needs."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.roi_heads import RoIHeads

from segtrain.model.backbone import conv_and_norm
from segtrain.runtime.devices import autocast

BOX_BINS = 7
QUALITY_IOUS, LEAST_QUALITY = (0.3, 0.9), 0.1  # A box's class is wanted at 0 and at 1 for these IoUs, and in between.
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def box_layers(heads: RoIHeads) -> tuple[list[nn.Sequential], list[nn.Linear]]:
    """The box head of v1 is two linear layers, and that of v2 is four blocks of convolution and one linear layer."""
    layers = list(heads.box_head.children())
    return [one for one in layers if isinstance(one, nn.Sequential)], [
        one for one in layers if isinstance(one, nn.Linear)
    ]


def box_features(heads: RoIHeads, pooled: Tensor, used: Tensor) -> Tensor:
    """Pooled RoIs [R, 7, 7, C], of which some [R] are `used`, to float32 [R, 1024]."""
    blocks, layers = box_layers(heads)
    hidden = _convolved(blocks, pooled, used).flatten(1)  # The first linear layer takes them channel first.
    for layer in layers:
        hidden = linear(hidden, layer.weight, layer.bias).relu()
    return hidden.float()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`. In float32 on x86 it goes through oneDNN, which on AMD's CPUs is twice as fast as the default."""
    if inputs.is_cpu and inputs.dtype == torch.float32 and ONEDNN and not torch.is_autocast_enabled("cpu"):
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


def class_losses(logits: Tensor, labels: Tensor, fit: Tensor | None) -> Tensor:
    """Cross-entropy [R]. Given the IoU [R] of each regressed box, a poor box counts in part as background.

    A score then ranks boxes by how well they fit, as in Li et al. 2020 (generalised focal loss).
    """
    log_scores = logits.log_softmax(-1)
    own = log_scores.gather(1, labels[:, None])[:, 0]
    if fit is None:
        return -own
    low, high = QUALITY_IOUS
    return -torch.lerp(log_scores[:, 0], own, ((fit - low) / (high - low)).clamp(LEAST_QUALITY, 1))


def mask_features(heads: RoIHeads, pooled: Tensor, used: Tensor) -> Tensor:
    """Pooled RoIs [R, P, P, C], of which some [R] are `used`, to the mask head's last hidden layer, [R, C, 2P, 2P]."""
    return heads.mask_predictor.conv5_mask(_convolved(heads.mask_head, pooled, used)).relu_()


def mask_logits(layer: nn.Conv2d, features: Tensor, labels: Tensor) -> Tensor:
    """The mask head's last `layer`: `features` [R, C, G, G] to float32 [R, G, G], for each RoI's label [R]."""
    hidden, weight = features.permute(0, 2, 3, 1), layer.weight.flatten(1).index_select(0, labels)
    logits = (hidden * weight.to(hidden.dtype)[:, None, None]).sum(-1)
    return logits.float() + layer.get_parameter("bias").index_select(0, labels)[:, None, None]


def _convolved(blocks: Iterable[nn.Sequential], pooled: Tensor, used: Tensor) -> Tensor:
    """[R, P, P, C] to [R, C, P, P]. BatchNorm, which v2 has, must see only the `used` RoIs. That takes a host read."""
    layers, x = [conv_and_norm(block) for block in blocks], pooled.permute(0, 3, 1, 2)
    rows = used.nonzero()[:, 0] if any(norm for _, norm in layers) else used
    for conv, norm in layers:
        x = conv(x)
        if norm:
            x = norm(x) if len(rows) == len(x) else torch.zeros_like(x).index_copy_(0, rows, norm(x[rows]))
        x = x.relu_()
    return x
