"""The ResNet and its pyramid, with frozen BatchNorm folded into the convolutions."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d


class FoldedConv(nn.Module):
    """A convolution and the frozen BatchNorm after it, as one. The unfolded weight stays the parameter."""

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> None:
        super().__init__()
        self.conv = conv
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale.view(-1, 1, 1, 1), persistent=False)
        self.register_buffer("shift", norm.bias - norm.running_mean * scale, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.conv.weight * self.scale, self.shift, self.conv.stride, self.conv.padding)


class FoldedBottleneck(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv1 = _folded(block.conv1, block.bn1)
        self.conv2 = _folded(block.conv2, block.bn2)
        self.conv3 = _folded(block.conv3, block.bn3)
        self.shortcut = nn.Identity() if block.downsample is None else _folded(*block.downsample)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(x).relu_()
        hidden = self.conv2(hidden).relu_()
        return self.conv3(hidden).add_(self.shortcut(x)).relu_()


class FoldedBackbone(nn.Module):
    """Runs the parameters of a stock `BackboneWithFPN`. Make it once BatchNorm's statistics are loaded."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        body = backbone.body
        self.stem, self.pool = _folded(body.conv1, body.bn1), body.maxpool
        layers = body.layer1, body.layer2, body.layer3, body.layer4
        self.stages = nn.ModuleList(nn.Sequential(*map(FoldedBottleneck, layer)) for layer in layers)
        self.laterals, self.smoothers = backbone.fpn.inner_blocks, backbone.fpn.layer_blocks

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From [B, C, H, W]: the stem's output [B, 64, H / 2, W / 2] before its ReLU, and the five levels of the
        feature pyramid (FPN), [B, 256, h, w] at strides 4 to 64."""
        stem = self.stem(images)
        x = self.pool(stem).relu_()  # the two commute, and this order touches a quarter of the pixels
        outputs = []
        for stage in self.stages:
            x = stage(x)
            outputs.append(x)
        return stem, self._pyramid(outputs)

    def _pyramid(self, stages: list[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        above = None
        for x, lateral, smooth in reversed(list(zip(stages, self.laterals, self.smoothers))):
            merged = lateral(x).permute(0, 2, 3, 1)
            if above is not None:  # Broadcasting enlarges it by nearest neighbour, without a copy.
                blocks = merged.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)) + above[:, :, None, :, None]
                merged = blocks.flatten(3, 4).flatten(1, 2)
            above = merged
            levels.insert(0, smooth(merged.permute(0, 3, 1, 2)))
        return [*levels, levels[-1][:, :, ::2, ::2]]


def _folded(conv: nn.Conv2d, norm: nn.Module) -> nn.Module:
    return FoldedConv(conv, norm) if isinstance(norm, FrozenBatchNorm2d) else nn.Sequential(conv, norm)
