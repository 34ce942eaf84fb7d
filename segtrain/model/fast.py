"""The fast engine: stock Mask R-CNN's mathematics, batched, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.errors import SegtrainError
from segtrain.model import boxes as box_ops
from segtrain.model import heads, mask_geometry, rpn
from segtrain.model.backbone import FoldedBackbone
from segtrain.model.engine import Detections, Engine
from segtrain.model.matching import Chosen, choose
from segtrain.model.pooling import Pyramid
from segtrain.model.spec import Limits, ModelSpec
from segtrain.structures import round_up

MASKS_AT_ONCE_ON_GPU, MASKS_AT_ONCE_ON_CPU = 1024, 32  # This bounds memory, and on a CPU it stays in the cache.
ROI_MULTIPLE_ON_GPU = 32


class FastEngine(Engine):
    def __init__(self, model: MaskRCNN, spec: ModelSpec, like_gpu: bool | None = None) -> None:
        """`like_gpu` takes a GPU's path, with batched NMS and few shapes, on any device."""
        if spec.name != "maskrcnn_resnet50_fpn":
            raise SegtrainError(f"The fast engine does not cover {spec.name}. Set model.engine=torchvision.")
        super().__init__(model.to(memory_format=torch.channels_last), spec)
        self.like_gpu = self.device.type != "cpu" if like_gpu is None else like_gpu
        self.backbone = FoldedBackbone(model.backbone)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses(batch, *self.propose(batch, self.spec.proposals))

    def propose(self, batch: Batch, count: int) -> tuple[Pyramid, Tensor, Tensor]:
        """The features, the proposals [B, P, 4], and which of those [B, P] are not padding."""
        pyramid = Pyramid(self.backbone(self.normalised(batch)))
        return pyramid, *rpn.propose(self.model.rpn, pyramid, self._anchors(pyramid), batch.sizes, count, self.like_gpu)

    def losses(
        self, batch: Batch, pyramid: Pyramid, proposals: Tensor, real: Tensor, shuffle: bool = True
    ) -> dict[str, Tensor]:
        region, roi_heads = self.model.rpn, self.model.roi_heads
        anchors = self._anchors(pyramid)
        sampled = choose(anchors[None], None, batch, region.proposal_matcher, region.fg_bg_sampler, shuffle)
        candidates, real = torch.cat((proposals, batch.boxes), 1), torch.cat((real, batch.labels > 0), 1)
        chosen = choose(candidates, real, batch, roi_heads.proposal_matcher, roi_heads.fg_bg_sampler, shuffle)
        rois, truth = box_ops.take(candidates, chosen.index), box_ops.take(batch.boxes, chosen.truth)
        labels = batch.labels.gather(1, chosen.truth) * chosen.positive
        image, slot = self._mask_slots(chosen)

        patches, for_boxes, for_masks = pyramid.gather(
            pyramid.patch_taps(sampled.index.flatten() // rpn.RATIOS, _image_of(sampled.index)),
            pyramid.roi_taps(rois.flatten(0, 1), _image_of(labels), heads.BOX_BINS),
            pyramid.roi_taps(rois[image, slot], image, heads.MASK_BINS),
        )

        features = heads.box_features(roi_heads, for_boxes)
        classifier = F.cross_entropy(heads.class_logits(roi_heads, features), labels.flatten(), reduction="none")
        deltas = heads.box_deltas(roi_heads, features, labels.flatten()).view_as(rois)

        layout = batch.mask_layout[image, chosen.truth[image, slot]]
        wanted = mask_geometry.targets(batch.mask_pixels, layout, truth[image, slot], rois[image, slot])
        logits = heads.mask_logits(roi_heads, for_masks, labels[image, slot])
        per_mask = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean((1, 2))
        counted = chosen.positive[image, slot]
        return {
            "loss_classifier": chosen.mean(classifier.view_as(labels)),
            "loss_box_reg": chosen.box_loss(deltas, box_ops.encode(truth, rois, roi_heads.box_coder.weights)),
            "loss_mask": (per_mask * counted).sum() / counted.sum().clamp(min=1),
            **rpn.losses(region, patches, sampled, anchors, batch.boxes),
        }

    @torch.no_grad()
    def detect(self, batch: Batch, limits: Limits) -> list[Detections]:
        roi_heads = self.model.roi_heads
        pyramid, proposals, real = self.propose(batch, limits.proposals)
        (pooled,) = pyramid.gather(pyramid.roi_taps(proposals.flatten(0, 1), _image_of(real), heads.BOX_BINS))
        features = heads.box_features(roi_heads, pooled)
        image, boxes, labels, scores = heads.best_boxes(roi_heads, features, proposals, real, batch.sizes, limits)

        grids = [boxes.new_zeros(0, mask_geometry.GRID, mask_geometry.GRID)]
        at_once = MASKS_AT_ONCE_ON_GPU if self.like_gpu else MASKS_AT_ONCE_ON_CPU
        for first in range(0, len(boxes), at_once):
            count = min(at_once, len(boxes) - first)
            part = (first + torch.arange(self._padded(count), device=self.device)).clamp(max=len(boxes) - 1)
            (pooled,) = pyramid.gather(pyramid.roi_taps(boxes[part], image[part], heads.MASK_BINS))
            grids.append(heads.mask_logits(roi_heads, pooled, labels[part])[:count].sigmoid())
        owner, *arrays = (tensor.cpu().numpy() for tensor in (image, boxes, labels, scores, torch.cat(grids)))
        return [Detections(*arrays)[owner == i] for i in range(len(batch))]

    def _anchors(self, pyramid: Pyramid) -> Tensor:
        return rpn.anchors(self.model.rpn.anchor_generator, pyramid.grids, self.device)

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


def _image_of(slots: Tensor) -> Tensor:
    """The image index [B * S] of each of the slots [B, S]."""
    return torch.arange(slots.numel(), device=slots.device) // slots.shape[1]
