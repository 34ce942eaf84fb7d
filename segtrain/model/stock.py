"""The stock engine: torchvision's own forward pass, on our batches. It is the oracle and the baseline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork

from segtrain.batch import Batch
from segtrain.model.engine import Engine
from segtrain.model.matching import on_ignored
from segtrain.model.network import Detections, Output
from segtrain.model.spec import Limits, ModelSpec
from segtrain.runtime.devices import autocast

Losses = dict[str, Tensor]


class StockRpn(RegionProposalNetwork):
    """Stock's RPN on a model's own layers, for one batch: with a count of proposals, and regions to leave out."""

    def __init__(self, rpn: RegionProposalNetwork, proposals: int, ignored: Tensor | None) -> None:
        counts = {"training": proposals, "testing": proposals}
        super().__init__(
            anchor_generator=rpn.anchor_generator,
            head=rpn.head,
            fg_iou_thresh=rpn.proposal_matcher.high_threshold,
            bg_iou_thresh=rpn.proposal_matcher.low_threshold,
            batch_size_per_image=rpn.fg_bg_sampler.batch_size_per_image,
            positive_fraction=rpn.fg_bg_sampler.positive_fraction,
            pre_nms_top_n=counts,
            post_nms_top_n=counts,
            nms_thresh=rpn.nms_thresh,
            score_thresh=rpn.score_thresh,
        )
        self.training, self.ignored = rpn.training, ignored

    def assign_targets_to_anchors(self, anchors: list[Tensor], targets: Any) -> tuple[list[Tensor], list[Tensor]]:
        labels, matched = super().assign_targets_to_anchors(anchors, targets)
        _leave_out(anchors, labels, self.ignored)
        return labels, matched


class StockRoIHeads(RoIHeads):
    """Stock's box and mask heads on a model's own layers, likewise."""

    def __init__(self, heads: RoIHeads, limits: Limits, ignored: Tensor | None) -> None:
        super().__init__(
            box_roi_pool=heads.box_roi_pool,
            box_head=heads.box_head,
            box_predictor=heads.box_predictor,
            fg_iou_thresh=heads.proposal_matcher.high_threshold,
            bg_iou_thresh=heads.proposal_matcher.low_threshold,
            batch_size_per_image=heads.fg_bg_sampler.batch_size_per_image,
            positive_fraction=heads.fg_bg_sampler.positive_fraction,
            bbox_reg_weights=heads.box_coder.weights,
            score_thresh=limits.min_score,
            nms_thresh=heads.nms_thresh,
            detections_per_img=limits.detections,
            mask_roi_pool=heads.mask_roi_pool,
            mask_head=heads.mask_head,
            mask_predictor=heads.mask_predictor,
        )
        self.training, self.ignored = heads.training, ignored

    def assign_targets_to_proposals(self, proposals: Any, gt_boxes: Any, gt_labels: Any) -> tuple[Any, Any]:
        matched, labels = super().assign_targets_to_proposals(proposals, gt_boxes, gt_labels)
        _leave_out(proposals, labels, self.ignored)
        return matched, labels


class StockEngine(Engine):
    def __init__(self, model: MaskRCNN, spec: ModelSpec) -> None:
        super().__init__(model, spec.as_stock())

    def forward(self, batch: Batch) -> Losses:
        rpn = StockRpn(self.model.rpn, self.spec.proposals, batch.ignored)
        heads = StockRoIHeads(self.model.roi_heads, self.spec.limits(), batch.ignored)
        _, losses = self.run(batch, rpn, heads, batch.stock_targets())
        return losses

    def run(
        self, batch: Batch, rpn: StockRpn, heads: StockRoIHeads, targets: Any = None, proposals: Any = None
    ) -> tuple[list[dict[str, Tensor]], Losses]:
        """As `GeneralizedRCNN.forward`, less its transform. `proposals`, if given, take the place of the RPN's."""
        images = ImageList(
            self.normalise(batch.images, batch.sizes).contiguous(), [tuple(size) for size in batch.sizes.tolist()]
        )
        with self._float_outputs():
            features = self.model.backbone(images.tensors)
            own_proposals, rpn_losses = rpn(images, features, targets)
            found, losses = heads(features, proposals or own_proposals, images.image_sizes, targets)
        return found, losses | rpn_losses

    @contextmanager
    def _float_outputs(self) -> Iterator[None]:
        """Stock gives anchors and boxes the type of the layers' outputs, which under AMP would move them by pixels."""
        heads = self.model.roi_heads
        with ExitStack() as stack:
            for layer in (self.model.backbone, self.model.rpn.head, heads.box_predictor, heads.mask_predictor):
                stack.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: _as_float(output)))
            yield


class StockNetwork:
    def __init__(self, model: MaskRCNN, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.engine, self.dtype = StockEngine(model, spec).eval(), dtype
        self.spec, self.device = self.engine.spec, self.engine.device

    @torch.no_grad()
    def detect(self, batch: Batch, limits: Limits) -> list[Output]:
        rpn = StockRpn(self.engine.model.rpn, limits.proposals, None)
        rpn.score_thresh = limits.min_objectness
        with autocast(self.device, self.dtype):
            found, _ = self.engine.run(
                batch.to(self.device), rpn, StockRoIHeads(self.engine.model.roi_heads, limits, None)
            )
        outputs = []
        for one, size in zip(found, batch.sizes.tolist()):
            boxes, labels, scores, masks = (one[key].cpu().numpy() for key in ("boxes", "labels", "scores", "masks"))
            no_maps = np.zeros((*size, 0), np.float32)
            outputs.append(Output(Detections(boxes, labels, scores, masks[:, 0], masks[:, :0]), no_maps, no_maps))
        return outputs


def _leave_out(candidates: list[Tensor], labels: list[Tensor], ignored: Tensor | None) -> None:
    """Give negatives on crowd and void regions the label -1, which stock's samplers pass over."""
    if ignored is None:
        return
    for boxes, own_labels, regions in zip(candidates, labels, ignored):
        own_labels[(own_labels == 0) & on_ignored(boxes[None], regions[None])[0]] = -1


def _as_float(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.float()
    if isinstance(output, dict):
        return {key: value.float() for key, value in output.items()}
    return type(output)(map(_as_float, output))
