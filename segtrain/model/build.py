"""Building the stock torchvision model that a spec describes, and an engine to run it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from segtrain.model import outline
from segtrain.model.boxes import grown
from segtrain.model.engine import Engine
from segtrain.model.fast import FastEngine
from segtrain.model.fast_network import FastNetwork
from segtrain.model.frozen import Freezer
from segtrain.model.network import Network
from segtrain.model.spec import ModelSpec
from segtrain.model.stock import StockEngine, StockNetwork
from segtrain.model.transform import TrainedTransform
from segtrain.pictures.preprocess import RGB
from segtrain.structures import Size

_POOLED_LEVELS = 2, 3, 4, 5  # of the feature pyramid
_STAGES_FROM_TOP = (("layer4",), ("layer3",), ("layer2",), ("layer1",), ("conv1", "bn1"))


def new_model(spec: ModelSpec) -> MaskRCNN:
    """The model with torchvision's random initial weights. Its own forward pass never runs the outline head."""
    builder = getattr(detection, spec.name)
    model = builder(weights=None, weights_backbone=None, **spec.stock_options())
    return _fitted(model, spec)


def restored_model(spec: ModelSpec, weights: Mapping[str, Tensor]) -> MaskRCNN:
    """The model holding `weights`, without the seconds that random initial weights take."""
    with torch.device("meta"):
        model = new_model(spec)
    model.rpn.anchor_generator = AnchorGenerator(**spec.stock_anchors())
    model.load_state_dict({key: value.clone() for key, value in weights.items()}, assign=True)
    return model


def engine_for(name: str, model: MaskRCNN, spec: ModelSpec, device: torch.device) -> Engine:
    """The engine that `model.engine` names, with `model` moved to `device`."""
    return (FastEngine if name == "fast" else StockEngine)(model.to(device), spec)


def network_for(name: str, model: MaskRCNN, spec: ModelSpec, dtype: torch.dtype) -> Network:
    """That engine's inference, on the model's device. The fast one copies the weights as they are now."""
    if name == "fast":
        return FastNetwork(model, spec, Freezer.on(next(model.parameters()).device, dtype))
    return StockNetwork(model, spec, dtype)


class _MaskPool(MultiScaleRoIAlign):
    """Stock's, with the spec's bins and margin. Stock's own loss knows of no margin, so it trains without."""

    def __init__(self, stock: MultiScaleRoIAlign, spec: ModelSpec) -> None:
        super().__init__(stock.featmap_names, spec.mask_pool, stock.sampling_ratio)
        self.margin = spec.mask_margin

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[Size]) -> Tensor:
        return super().forward(x, boxes if self.training else [grown(own, self.margin) for own in boxes], image_shapes)


def _fitted(model: MaskRCNN, spec: ModelSpec) -> MaskRCNN:
    model.rpn.anchor_generator = AnchorGenerator(**spec.stock_anchors())
    model.transform = TrainedTransform(spec.preprocess, spec.mask_margin)
    model.roi_heads.mask_roi_pool = _MaskPool(model.roi_heads.mask_roi_pool, spec)
    # Stock guesses these from its first picture, and is wrong ever after if that is under 68 pixels high.
    for pool in (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool):
        pool.scales = [2.0**-level for level in _POOLED_LEVELS]
        pool.map_levels = LevelMapper(_POOLED_LEVELS[0], _POOLED_LEVELS[-1])
    if spec.outline_head:
        model.add_module(outline.NAME, outline.OutlineHead(len(spec.class_names), len(spec.pixel_labels)))
    body = model.backbone.body
    trained = {name for stage in _STAGES_FROM_TOP[: spec.trainable_layers] for name in stage}
    for name, stage in body.items():
        stage.requires_grad_(name in trained)
    if spec.preprocess.depth > RGB:  # No first weights know these channels, so the first convolution always trains.
        stock = body["conv1"]
        body["conv1"] = nn.Conv2d(
            spec.preprocess.depth, stock.out_channels, stock.kernel_size, stock.stride, stock.padding, bias=False
        )
    if spec.frozen_norm:
        for parent in list(body.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.BatchNorm2d):
                    setattr(parent, name, FrozenBatchNorm2d(child.num_features, spec.norm_eps))
    return model
