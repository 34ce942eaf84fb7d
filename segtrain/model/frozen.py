"""Layers for inference alone. All that does not depend on the picture is done once, when they are made."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segtrain.model.backbone import FoldedBackbone, conv_and_norm, scale_and_shift
from segtrain.model.heads import ONEDNN


class FrozenConv(nn.Module):
    """A convolution, a residual and a ReLU."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, relu: bool) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.stride, self.padding, self.relu = [stride] * 2, [weight.shape[2] // 2] * 2, relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        if residual is not None:
            x = x.add_(residual)
        return x.relu_() if self.relu else x


class Packing(nn.Module):
    """Keeps its weight in oneDNN's own layout too. That cannot be pickled, and is made again at need."""

    packed: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"packed": None}


class FusedConv(FrozenConv, Packing):
    """The same in one call to oneDNN, through the operators that `torch.compile` uses on a CPU.

    oneDNN wants the weight in a layout that depends on the input's shape, so it is kept in the latest one.
    """

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The result may take the place of `residual`."""
        operators, geometry = torch.ops.mkldnn, (self.padding, self.stride, [1, 1], 1)  # dilation and groups last
        packed = self.packed
        if not packed or packed[0] != x.shape:
            packed = self.packed = x.shape, operators._reorder_convolution_weight(self.weight, *geometry, x.shape)
        layer = packed[1], self.bias, *geometry
        if residual is None:
            return operators._convolution_pointwise.default(x, *layer, "relu" if self.relu else "none", [], "")
        activation = "relu" if self.relu else None
        return operators._convolution_pointwise_.binary(residual, x, *layer, "add", None, activation, [], None)


class FrozenLinear(nn.Module):
    """A linear layer and its ReLU."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias).relu_()


class FusedLinear(FrozenLinear, Packing):
    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, None)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "relu", [], "")


@dataclass(frozen=True)
class Freezer:
    """Makes frozen copies of layers."""

    dtype: torch.dtype
    fused: bool

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> "Freezer":
        if device.type != "cpu" or not ONEDNN:
            return cls(dtype, fused=False)
        is_bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return cls(dtype, fused=dtype == torch.float32 or is_bf16)

    def layer(self, weight: Tensor, bias: Tensor, stride: int = 1, relu: bool = False) -> FrozenConv:
        weight = weight.to(self.dtype, memory_format=torch.channels_last, copy=True)
        return (FusedConv if self.fused else FrozenConv)(weight, bias.to(self.dtype, copy=True), stride, relu)

    def conv(self, conv: Any, norm: Any, relu: bool) -> FrozenConv:
        """A `backbone.Fold`."""
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            scale, shift = scale_and_shift(norm)
            weight, bias = weight * scale, shift if bias is None else shift + scale.flatten() * bias
        return self.layer(weight, bias, conv.stride[0], relu)

    def blocks(self, blocks: Any) -> nn.Sequential:
        """Of torchvision's blocks that end in a ReLU."""
        return nn.Sequential(*(self.conv(*conv_and_norm(block), True) for block in blocks))

    def linear(self, layer: Any, bins: int = 1) -> FrozenLinear:
        """It takes a RoI's `bins` x `bins` cells channel last, as they are pooled."""
        weight = layer.weight.to(self.dtype).unflatten(1, (-1, bins * bins)).transpose(1, 2).flatten(1).clone()
        return (FusedLinear if self.fused else FrozenLinear)(weight, layer.bias.to(self.dtype, copy=True))

    def deconv(self, layer: Any) -> FrozenConv:
        """A transposed 2 x 2 convolution of stride 2 and its ReLU, as a 1 x 1 one with four outputs for each cell."""
        weight = layer.weight.permute(2, 3, 1, 0).flatten(0, 2)
        return self.layer(weight[..., None, None], layer.bias.repeat(4), relu=True)


class FrozenBackbone(FoldedBackbone):
    def merged(self, lateral: nn.Module, x: Tensor, above: Tensor) -> Tensor:
        """As a residual, which every runtime adds inside the convolution."""
        return lateral(x, F.interpolate(above, scale_factor=2))
