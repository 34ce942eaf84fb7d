"""The fast engine's inference: a frozen copy of a model, whose work follows what is in the pictures.

The ONNX export is traced from this very forward pass, so nothing here may branch on a size or a value.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import MaskRCNN

from segtrain.batch import Batch
from segtrain.model import boxes as box_ops
from segtrain.model import heads, nms, outline, rpn
from segtrain.model.engine import Normalise
from segtrain.model.frozen import Freezer, FrozenBackbone
from segtrain.model.network import Output, by_image
from segtrain.model.pooling import ExportedPyramid, Pyramid
from segtrain.model.spec import Limits, ModelSpec
from segtrain.structures import round_up

# Bins that are pooled at once. This bounds memory, and on a CPU it stays in the cache.
BINS_AT_ONCE_ON_GPU, BINS_AT_ONCE_ON_CPU = 2**18, 2**14
ROI_MULTIPLE = 8  # oneDNN and cuDNN make and keep kernels for each count of RoIs.
LEAST_SIDE = 1e-2  # of a detection, in pixels, as in stock
SCORING_POINTS = 32  # along each side of a refined mask, for its expected IoU
AnyPyramid = Pyramid | ExportedPyramid


class FastNetwork(nn.Module):
    rough_pooling = False  # An int8 export sets this, since pooling has no 8-bit form and would take most of its time.

    @torch.no_grad()
    def __init__(self, model: MaskRCNN, spec: ModelSpec, freezer: Freezer, like_gpu: bool | None = None) -> None:
        """`like_gpu` takes a GPU's path on any device."""
        super().__init__()
        self.spec, self.dtype, self.normalise = spec, freezer.dtype, Normalise(model)
        self.like_gpu = self.device.type != "cpu" if like_gpu is None else like_gpu
        region, roi_heads = model.rpn, model.roi_heads

        self.backbone = FrozenBackbone(model.backbone, freezer.conv)
        self.rpn_head = freezer.blocks(region.head.conv)
        self.rpn_predictor = freezer.layer(*rpn.predictor(region))
        self.rpn_settings = rpn.Settings.of(region, self.device)

        blocks, (first, *others) = heads.box_layers(roi_heads)
        self.box_convs = freezer.blocks(blocks)
        self.box_head = nn.Sequential(freezer.linear(first, heads.BOX_BINS), *map(freezer.linear, others))
        self.box_predictor = copy.deepcopy(roi_heads.box_predictor).float()  # so that scores do not tie
        self.box_weights, self.nms_threshold = roi_heads.box_coder.weights, roi_heads.nms_thresh

        self.mask_head = freezer.blocks(roi_heads.mask_head)
        self.mask_deconv = freezer.deconv(roi_heads.mask_predictor.conv5_mask)
        self.mask_predictor = copy.deepcopy(roi_heads.mask_predictor.mask_fcn_logits)
        if spec.outline_head:
            self.outline = copy.deepcopy(model.get_submodule(outline.NAME)).to(self.device, self.dtype)
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device

    @torch.inference_mode()
    def detect(self, batch: Batch, limits: Limits) -> list[Output]:
        with torch.autocast(self.device.type, enabled=False):  # The caller's would undo our own choice of types.
            results = self(batch.images.to(self.device), batch.sizes.to(self.device), limits)
        return by_image([values.cpu().numpy() for values in results], batch.sizes.tolist())

    def forward(self, images: Tensor, sizes: Tensor, limits: Limits) -> tuple[Tensor, ...]:
        """From padded uint8 `images` [B, H, W, C] and their own `sizes` [B, 2], the D detections of the batch:

        their image [D], box [D, 4], label [D], score [D] and grids [D, 1 + K, G, G], which hold a mask's probabilities
        and then its blends; and maps [B, H, W, K + classes taken from the pixels], the bases and the probabilities.
        """
        stem, levels = self.backbone(self.normalise(images, sizes).to(self.dtype))
        bases = maps = torch.zeros(*images.shape[:3], 0, device=images.device)
        if self.spec.outline_head:
            bases, classes = self.outline(stem, levels[0])
            maps = torch.cat((bases, classes.sigmoid()), -1)
        del stem

        if len(self.spec.pixel_labels) == len(self.spec.class_names):
            nothing, cells = sizes.new_zeros(0), 2 * self.spec.mask_pool
            no_grids = maps.new_zeros(0, 1 + outline.BASES, cells, cells)
            return nothing, maps.new_zeros(0, 4), sizes.new_zeros(0), maps.new_zeros(0), no_grids, maps

        image, proposals = self._proposals(levels, sizes, limits)
        pyramid: AnyPyramid = ExportedPyramid(levels) if torch.compiler.is_exporting() else Pyramid(levels)
        for_boxes = ExportedPyramid(levels, finest_samples=1) if self.rough_pooling else pyramid
        image, boxes, labels, scores = self._best_boxes(for_boxes, image, proposals, sizes, limits)
        rois = box_ops.grown(boxes, self.spec.mask_margin)
        grids, quality = self._in_parts(
            lambda *own: self._masks(pyramid, bases, *own), self.spec.mask_pool, rois, image, labels
        )
        return image, boxes, labels, scores * quality, grids, maps

    def _proposals(self, levels: list[Tensor], sizes: Tensor, limits: Limits) -> tuple[Tensor, Tensor]:
        """Image [R] and box [R, 4]."""
        outputs = [self.rpn_predictor(self.rpn_head(level)).permute(0, 2, 3, 1).float() for level in levels]
        boxes, real = rpn.propose(
            self.rpn_settings, outputs, sizes, limits.proposals, self.like_gpu, limits.min_objectness
        )
        image, slot = real.nonzero().unbind(1)
        return image, boxes[image, slot]

    def _best_boxes(
        self, pyramid: AnyPyramid, image: Tensor, proposals: Tensor, sizes: Tensor, limits: Limits
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Stock's detections, of the classes that are not taken from the pixels: image, box, label and score."""
        scores, deltas = self._in_parts(lambda *own: self._classified(pyramid, *own), heads.BOX_BINS, proposals, image)
        is_detected = ~_among(torch.arange(scores.shape[1], device=self.device), (0, *self.spec.pixel_labels))
        roi, labels = ((scores > limits.min_score) & is_detected).nonzero().unbind(1)
        image, scores = image[roi], scores[roi, labels]
        boxes = box_ops.clip(box_ops.decode(deltas[roi, labels], proposals[roi], self.box_weights), sizes[image])

        keep = box_ops.at_least(boxes, LEAST_SIDE).nonzero()[:, 0]
        groups = image * is_detected.shape[0] + labels
        keep = keep[nms.within_groups(boxes[keep], scores[keep], groups[keep], sizes, self.nms_threshold)]
        owner = (image[keep, None] == torch.arange(sizes.shape[0], device=self.device)).long()
        keep = keep[((owner.cumsum(0) * owner).sum(1) <= limits.detections).nonzero()[:, 0]]
        return image[keep], boxes[keep], labels[keep], scores[keep]

    def _classified(self, pyramid: AnyPyramid, proposals: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Scores [R, classes + 1] and deltas [R, classes + 1, 4]."""
        pooled = self.box_convs(pyramid.pool(proposals, image, heads.BOX_BINS))
        hidden = self.box_head(pooled.permute(0, 2, 3, 1).flatten(1)).float()
        logits, deltas = self.box_predictor.cls_score(hidden), self.box_predictor.bbox_pred(hidden)
        return logits.softmax(-1), deltas.unflatten(1, (logits.shape[1], 4))

    def _masks(
        self, pyramid: AnyPyramid, bases: Tensor, rois: Tensor, image: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Grids [D, 1 + K, G, G], and what each mask's quality [D] does to its score."""
        spec = self.spec
        packed = self.mask_deconv(self.mask_head(pyramid.pool(rois, image, spec.mask_pool))).permute(0, 2, 3, 1)
        hidden = packed.reshape(rois.shape[0], spec.mask_pool**2, 4, outline.PYRAMID_CHANNELS).permute(0, 3, 1, 2)
        layers = heads.mask_logits(self.mask_predictor, hidden, labels).sigmoid()[:, None]
        if spec.outline_head:
            layers = torch.cat((layers, self.outline.to_blends(hidden).float()), 1)
        grids = F.pixel_shuffle(layers.transpose(2, 3).flatten(1, 2).unflatten(2, (spec.mask_pool,) * 2), 2)
        if not spec.quality_scores:
            return grids, torch.ones_like(rois[:, 0])

        probabilities = grids[:, 0]
        if spec.outline_head:
            middles = torch.full((2, 1, SCORING_POINTS), 0.5, device=self.device)
            probabilities = outline.refined_logits(grids, bases, rois, image, middles)[0].sigmoid()
        # A piece of a long object is left as it is, since it must score well to be joined.
        return grids, expected_iou(probabilities).masked_fill(_among(labels, spec.joined_labels), 1)

    def _in_parts(self, head: Callable[..., tuple[Tensor, ...]], bins: int, *per_roi: Tensor) -> tuple[Tensor, ...]:
        """A `head` that pools `bins` x `bins` from each RoI, run on a few RoIs at a time."""
        # Not every kernel takes an empty batch, so at least one idle RoI comes last.
        if torch.compiler.is_exporting():
            return tuple(result[:-1] for result in head(*(_with_idle(values, 1) for values in per_roi)))
        count = per_roi[0].shape[0]
        per_roi = tuple(_with_idle(values, ROI_MULTIPLE - count % ROI_MULTIPLE) for values in per_roi)
        at_once = round_up((BINS_AT_ONCE_ON_GPU if self.like_gpu else BINS_AT_ONCE_ON_CPU) / bins**2, ROI_MULTIPLE)
        parts = [head(*part) for part in zip(*(values.split(at_once) for values in per_roi))]
        return tuple(torch.cat(results)[:count] for results in zip(*parts))


def expected_iou(probabilities: Tensor) -> Tensor:
    """[D], of masks [D, h, w] with the truth, if each pixel belongs to its object with its probability."""
    inside = (probabilities > 0.5).float()
    shared = (probabilities * inside).sum((1, 2))
    return shared / ((inside + probabilities).sum((1, 2)) - shared).clamp(min=1e-6)


def _with_idle(values: Tensor, count: int) -> Tensor:
    return torch.cat((values, values.new_zeros(count, *values.shape[1:])))


def _among(labels: Tensor, wanted: tuple[int, ...]) -> Tensor:
    found = torch.zeros_like(labels, dtype=torch.bool)
    for label in wanted:
        found = found | (labels == label)
    return found
