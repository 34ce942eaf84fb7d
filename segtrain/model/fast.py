"""The fast engine's training step: stock Mask R-CNN's mathematics, batched, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.model import boxes as box_ops
from segtrain.model import heads, mask_geometry, outline, rpn
from segtrain.model.backbone import FoldedBackbone
from segtrain.model.engine import Engine
from segtrain.model.matching import Chosen, choose, with_true_boxes
from segtrain.model.pooling import Pyramid
from segtrain.model.spec import V2, ModelSpec
from segtrain.runtime.devices import autocast
from segtrain.structures import round_up

ROI_MULTIPLE_ON_GPU = 32


class Features(NamedTuple):
    pyramid: Pyramid
    maps: outline.Maps | None  # if the model has an outline head


class FastEngine(Engine):
    def __init__(self, model: MaskRCNN, spec: ModelSpec, like_gpu: bool | None = None) -> None:
        """`like_gpu` takes a GPU's path, with batched NMS and few shapes, on any device."""
        super().__init__(model.to(memory_format=torch.channels_last), spec)
        # These are used as matrices, so their gradients come in the usual order. DDP wants weights to match.
        for layer in (
            model.rpn.head.cls_logits,
            model.rpn.head.bbox_pred,
            model.roi_heads.mask_predictor.mask_fcn_logits,
        ):
            layer.to(memory_format=torch.contiguous_format)
        self.like_gpu = self.device.type != "cpu" if like_gpu is None else like_gpu
        self.backbone = FoldedBackbone(model.backbone)
        self.rpn_settings = rpn.Settings.of(model.rpn, self.device)

    @property
    def outline_head(self) -> outline.OutlineHead:
        return getattr(self.model, outline.NAME)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.features(batch)
        return self.losses(batch, features, *self.propose(batch, features.pyramid, self.spec.proposals))

    def features(self, batch: Batch) -> Features:
        stem, levels = self.backbone(self.normalise(batch.images, batch.sizes))
        if self.spec.name == V2 and levels[0].is_cpu and levels[0].requires_grad:
            for level in levels:  # Its gradient is a slice of the table's, on which BatchNorm is several times slower.
                level.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return Features(Pyramid(levels), self.outline_head(stem, levels[0]) if self.spec.outline_head else None)

    def propose(self, batch: Batch, pyramid: Pyramid, count: int) -> tuple[Tensor, Tensor]:
        """The proposals [B, P, 4], and which of those [B, P] are not padding."""
        outputs = rpn.dense_outputs(self.model.rpn, pyramid.levels)
        return rpn.propose(self.rpn_settings, outputs, batch.sizes, count, self.like_gpu)

    def losses(
        self, batch: Batch, features: Features, proposals: Tensor, real: Tensor, shuffle: bool = True
    ) -> dict[str, Tensor]:
        region, roi_heads, spec, pyramid = self.model.rpn, self.model.roi_heads, self.spec, features.pyramid
        anchors = rpn.anchors(self.rpn_settings.cell_anchors, pyramid.grids)
        sampled = choose(anchors[None], None, batch, region.proposal_matcher, region.fg_bg_sampler, shuffle)
        candidates, real = with_true_boxes(proposals, real, batch, jittered=spec.balanced_rois)
        matcher, sampler = roi_heads.proposal_matcher, roi_heads.fg_bg_sampler
        chosen = choose(candidates, real, batch, matcher, sampler, shuffle, spec.balanced_rois)
        rois, true_boxes = box_ops.take(candidates, chosen.index), box_ops.take(batch.boxes, chosen.truth)
        labels = batch.labels.gather(1, chosen.truth) * chosen.positive

        image, slot = self._mask_slots(chosen)
        truth = mask_geometry.RoiTruth(
            rois=box_ops.grown(rois[image, slot], spec.mask_margin),
            image=image,
            boxes=true_boxes[image, slot],
            layout=batch.mask_layout[image, chosen.truth[image, slot]],
            pixels=batch.mask_pixels,
        )
        patch_taps = pyramid.patch_taps(
            sampled.index.flatten() // rpn.RATIOS, _image_of(sampled.index), len(region.head.conv)
        )
        patches, for_boxes, for_masks = pyramid.gather(
            patch_taps,
            pyramid.roi_taps(rois.flatten(0, 1), _image_of(labels), heads.BOX_BINS),
            pyramid.roi_taps(truth.rois, image, spec.mask_pool),
        )
        losses = self._box_losses(for_boxes, chosen, rois, true_boxes, labels)
        losses |= self._mask_losses(for_masks, truth, labels[image, slot], features.maps)
        losses |= rpn.losses(region, patches, patch_taps.weights, sampled, anchors, batch.boxes)
        if features.maps:
            losses["loss_semantic"] = outline.semantic_loss(self.outline_head.semantic(pyramid.levels), batch)
        if features.maps and spec.pixel_labels:
            losses["loss_class_maps"] = outline.class_map_loss(features.maps.classes, batch)
        return losses

    def _box_losses(
        self, pooled: Tensor, chosen: Chosen, rois: Tensor, true_boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """For `rois` and their `true_boxes` [B, S, 4], with `labels` [B, S] that are 0 for background."""
        roi_heads, weights = self.model.roi_heads, self.model.roi_heads.box_coder.weights
        hidden = heads.box_features(roi_heads, pooled, chosen.used.flatten())
        deltas = heads.box_deltas(roi_heads, hidden, labels.flatten()).view_as(rois)
        losses, fit = {"loss_box_reg": chosen.box_loss(deltas, box_ops.encode(true_boxes, rois, weights))}, None
        if self.spec.quality_scores:
            ious = box_ops.paired_iou(box_ops.decode(deltas, rois, weights), true_boxes)
            losses["loss_box_iou"], fit = _mean_where(chosen.positive, 1 - ious), ious.detach().flatten()
        classifier = heads.class_losses(heads.class_logits(roi_heads, hidden), labels.flatten(), fit)
        return {"loss_classifier": chosen.mean(classifier.view_as(labels))} | losses

    def _mask_losses(
        self, pooled: Tensor, truth: mask_geometry.RoiTruth, labels: Tensor, maps: outline.Maps | None
    ) -> dict[str, Tensor]:
        """RoIs whose `labels` [R] are 0 are idle."""
        hidden = heads.mask_features(self.model.roi_heads, pooled, labels > 0)
        logits = heads.mask_logits(self.model.roi_heads.mask_predictor.mask_fcn_logits, hidden, labels)
        wanted = mask_geometry.targets(truth, logits.shape[1])
        each = {"loss_mask": F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean((1, 2))}
        if maps:
            blends = self.outline_head.to_blends(hidden).float()
            with autocast(self.device, torch.float32):
                each["loss_outline"] = outline.outline_losses(logits, blends, maps.bases, truth)
        return {name: _mean_where(labels > 0, values) for name, values in each.items()}

    def _mask_slots(self, chosen: Chosen) -> tuple[Tensor, Tensor]:
        """Image and slot of the positives that the mask head trains on, packed across the batch by one host read.

        There is always one, if only an idle one, so that every parameter has a gradient on every rank.
        """
        positive = chosen.positive[:, : self.spec.mask_rois]
        count = self._padded(max(int(positive.sum()), 1))
        packed = (~positive).flatten().byte().argsort(stable=True)[:count]
        return packed // positive.shape[1], packed % positive.shape[1]

    def _padded(self, rois: int) -> int:
        """cuDNN tunes each shape anew, so a GPU sees only a few counts of RoIs."""
        return round_up(rois, ROI_MULTIPLE_ON_GPU) if self.like_gpu else rois


def _mean_where(counted: Tensor, values: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)


def _image_of(slots: Tensor) -> Tensor:
    """The image index [B * S] of each of the slots [B, S]."""
    return torch.arange(slots.numel(), device=slots.device) // slots.shape[1]
