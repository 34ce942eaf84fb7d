"""The ResNet and its pyramid, with frozen BatchNorm folded into the convolutions."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d

Layer = Callable[[Tensor], Tensor]


class FoldedBackbone:
    """Runs a stock `BackboneWithFPN`. Make it once the weights are loaded and on their device."""

    def __init__(self, backbone: nn.Module) -> None:
        body: nn.ModuleDict = backbone.body  # type: ignore[assignment]
        self.fpn: nn.Module = backbone.fpn  # type: ignore[assignment]
        self.stem, self.pool = _folded(body["conv1"], body["bn1"]), body["maxpool"]
        self.stages = [[_bottleneck(block) for block in body[f"layer{n}"].children()] for n in (1, 2, 3, 4)]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] to five levels [B, 256, h, w], at strides 4 to 64."""
        x = self.pool(self.stem(images)).relu_()  # the two commute, and this order touches a quarter of the pixels
        outputs = {}
        for level, stage in enumerate(self.stages):
            for block in stage:
                x = block(x)
            outputs[str(level)] = x
        return _pyramid(self.fpn, list(outputs.values()))


def _pyramid(fpn: nn.Module, stages: list[Tensor]) -> list[Tensor]:
    levels: list[Tensor] = []
    above = None
    for x, lateral, smooth in reversed(list(zip(stages, fpn.inner_blocks, fpn.layer_blocks))):  # type: ignore
        merged = lateral(x).permute(0, 2, 3, 1)
        if above is not None:  # Broadcasting enlarges it by nearest neighbour, without a copy.
            blocks = merged.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)) + above[:, :, None, :, None]
            merged = blocks.flatten(3, 4).flatten(1, 2)
        above = merged
        levels.insert(0, smooth(merged.permute(0, 3, 1, 2)))
    return [*levels, levels[-1][:, :, ::2, ::2]]


def _folded(conv: nn.Module, norm: nn.Module) -> Layer:
    """Convolve with `weight * scale` and a bias. The unfolded weight stays the parameter."""
    assert isinstance(conv, nn.Conv2d)
    if not isinstance(norm, FrozenBatchNorm2d):
        return lambda x: norm(conv(x))
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias, scale = norm.bias - norm.running_mean * scale, scale.view(-1, 1, 1, 1)
    return lambda x: F.conv2d(x, conv.weight * scale, bias, conv.stride, conv.padding)


def _bottleneck(block: nn.Module) -> Layer:
    first, second, third = (_folded(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in (1, 2, 3))
    shortcut = _folded(*block.downsample) if block.downsample is not None else nn.Identity()  # type: ignore[misc]
    return lambda x: third(second(first(x).relu_()).relu_()).add_(shortcut(x)).relu_()
