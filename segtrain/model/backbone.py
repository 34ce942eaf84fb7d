"""The ResNet and its pyramid, with frozen BatchNorm folded into the convolutions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d

# Makes one module of a convolution, the BatchNorm after it if there is one, and a ReLU if that is wanted.
# The module takes its input and, to be added before the ReLU, a residual.
Fold = Callable[[nn.Conv2d, Any, bool], nn.Module]


class FoldedConv(nn.Module):
    """A `Fold` for training. The unfolded weight stays the parameter, and a live BatchNorm stays as it is."""

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: Any, relu: bool) -> None:
        super().__init__()
        self.conv, self.relu, self.is_folded = conv, relu, isinstance(norm, FrozenBatchNorm2d)
        if self.is_folded:
            for name, values in zip(("scale", "shift"), scale_and_shift(norm)):
                self.register_buffer(name, values, persistent=False)
        else:
            self.norm = norm or nn.Identity()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.is_folded:
            x = F.conv2d(x, self.conv.weight * self.scale, self.shift, self.conv.stride, self.conv.padding)
        else:
            x = self.norm(self.conv(x))
        if residual is not None:
            x = x.add_(residual)
        return x.relu_() if self.relu else x


class FoldedBottleneck(nn.Module):
    def __init__(self, block: Any, fold: Fold) -> None:
        super().__init__()
        self.conv1 = fold(block.conv1, block.bn1, True)
        self.conv2 = fold(block.conv2, block.bn2, True)
        self.conv3 = fold(block.conv3, block.bn3, True)
        self.shortcut = nn.Identity() if block.downsample is None else fold(*conv_and_norm(block.downsample), False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(x)), self.shortcut(x))


class FoldedBackbone(nn.Module):
    """Runs the parameters of a stock `BackboneWithFPN`. Make it once BatchNorm's statistics are loaded."""

    def __init__(self, backbone: Any, fold: Fold = FoldedConv) -> None:
        super().__init__()
        body, fpn = backbone.body, backbone.fpn
        self.stem, self.pool = fold(body.conv1, body.bn1, False), body.maxpool
        layers = body.layer1, body.layer2, body.layer3, body.layer4
        self.stages = nn.ModuleList(nn.Sequential(*(FoldedBottleneck(one, fold) for one in layer)) for layer in layers)
        self.laterals = nn.ModuleList(fold(*conv_and_norm(block), False) for block in fpn.inner_blocks)
        self.smoothers = nn.ModuleList(fold(*conv_and_norm(block), False) for block in fpn.layer_blocks)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From [B, C, H, W]: the stem's output [B, 64, H / 2, W / 2] before its ReLU, and the five levels of the
        feature pyramid (FPN), [B, 256, h, w] at strides 4 to 64."""
        stem = self.stem(images)
        x = self.pool(stem).relu_()  # the two commute, and this order touches a quarter of the pixels
        outputs = []
        for stage in self.stages:
            x = stage(x)
            outputs.append(x)

        levels: list[Tensor] = []
        merged = None
        for lateral, smooth in reversed(list(zip(self.laterals, self.smoothers))):
            merged = lateral(outputs.pop()) if merged is None else self.merged(lateral, outputs.pop(), merged)
            levels.insert(0, smooth(merged))
        return stem, [*levels, levels[-1][:, :, ::2, ::2]]

    def merged(self, lateral: nn.Module, x: Tensor, above: Tensor) -> Tensor:
        """`lateral(x)` plus the level `above`, which broadcasting enlarges by nearest neighbour, without a copy."""
        blocks = lateral(x).permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        blocks = blocks + above.permute(0, 2, 3, 1)[:, :, None, :, None]
        return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def conv_and_norm(block: nn.Sequential) -> tuple[Any, Any]:
    """Of one of torchvision's blocks, in which a BatchNorm and a ReLU may each follow the convolution."""
    conv, *rest = block
    return conv, next((layer for layer in rest if not isinstance(layer, nn.ReLU)), None)


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """What a BatchNorm with fixed statistics does to the weight [C, 1, 1, 1] and the bias [C] before it."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
