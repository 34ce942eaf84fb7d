"""Runs a model that `segtrain export format=torchvision` wrote. It needs only torch and torchvision.

    from loader import load_model

    model = load_model("model.pt")
    found = model([image])[0]  # "boxes", "labels", "scores" and "masks", as torchvision gives them
    confident = found["scores"] > model.score_threshold

`image` is a float32 tensor [C, H, W]: RGB, or the channels of its file that `model.saved["channels"]` lists. Its values
run from 0 to 1 for a model of 8-bit pictures. If `saved["intensity"]` or `saved["percentiles"]` is set, they are raw.

Unlike segtrain, this does not cut large pictures into tiles, and gives each class that is taken from the pixels as one
object. `model.saved["scores"]` holds what it scored, beside the checkpoint.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops.poolers import LevelMapper
from torchvision.transforms.v2.functional import normalize, resize

SIZE_MULTIPLE = 32  # that the network takes
MOST_OBJECTS = 10_000  # where the export set no limit
# Past one proposal for so many pixels, the rest need this many times the least objectness, or this.
PIXELS_PER_USUAL_PROPOSAL, STRICTER, SURE_OBJECTNESS = 256, 10, 0.5
LEAST_PROBABILITY = 1e-4  # A grid is never surer than this, so the outline head can overrule it.
BASES = 4  # that the outline head draws
BACKGROUND_LOGIT = -3.0  # that the outline head's class maps start from
SAMPLE_SIDE, TAIL = 256, 0.002  # A deep picture's range is measured on such a grid, less this share at each end.


class Object(NamedTuple):
    box: Tensor  # [4]: x0, y0, x1 and y1
    label: int  # from 1
    score: float
    mask: Tensor  # [h, w], probabilities
    top: int  # of the mask, in the picture
    left: int


def load_model(path: Any) -> "Model":
    return Model(torch.load(path, map_location="cpu", weights_only=True)).eval()


class Model(nn.Module):
    """Runs the layers of `maskrcnn`, a stock torchvision model, as they were trained."""

    def __init__(self, saved: dict[str, Any]) -> None:
        super().__init__()
        self.saved = {key: value for key, value in saved.items() if key not in ("model", "outline")}
        self.class_names, self.score_threshold = saved["class_names"], saved["score_threshold"]
        self.maskrcnn = stock_model(saved)
        self.outline = OutlineHead(saved["outline"]) if saved["outline"] else None

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        results = []
        for image in images:
            objects = self.objects(image)
            boxes, masks = image.new_zeros(len(objects), 4), image.new_zeros(len(objects), 1, *image.shape[1:])
            for i, one in enumerate(objects):
                height, width = one.mask.shape
                boxes[i] = one.box
                masks[i, 0, one.top : one.top + height, one.left : one.left + width] = one.mask
            labels = torch.tensor([one.label for one in objects], dtype=torch.int64, device=image.device)
            scores = image.new_tensor([one.score for one in objects])
            results.append({"boxes": boxes, "labels": labels, "scores": scores, "masks": masks})
        return results

    @torch.no_grad()
    def objects(self, image: Tensor) -> list[Object]:
        """Best first. Each mask is cropped, which takes far less memory than those of `forward`."""
        size, batch = image.shape[1:], self.prepared(image)
        features = self.maskrcnn.backbone(batch.tensors)
        bases = class_maps = image[:0]
        if self.outline:
            body, (height, width) = self.maskrcnn.backbone.body, batch.image_sizes[0]
            maps = self.outline(body.bn1(body.conv1(batch.tensors)), features["0"])
            maps = F.interpolate(maps[..., :height, :width], size, mode="bilinear")[0]
            bases, class_maps = maps[:BASES], maps[BASES:]
        objects = [*self.detected(batch, features, bases), *self.from_pixels(class_maps)]
        objects = [one for one in objects if one.score > self.maskrcnn.roi_heads.score_thresh]
        objects.sort(key=lambda one: -one.score)
        return list(without_duplicates(objects, image)) if self.saved["suppress_duplicates"] else objects

    def prepared(self, image: Tensor) -> ImageList:
        """Stretched to 8 bits, resized, normalised and padded."""
        if self.saved["intensity"]:
            low, high = self.saved["intensity"]
            image = (image - low) / (high - low)
        elif self.saved["percentiles"]:
            start, length = own_range(image, **self.saved["percentiles"])
            image = (image - start) / length
        pixels = (image * 255).nan_to_num().clamp(0, 255).round().byte()
        if len(pixels) == 1:
            pixels = pixels.repeat(3, 1, 1)
        elif len(pixels) == 2:
            pixels = torch.cat([pixels, torch.zeros_like(pixels[:1])])

        size, rule = pixels.shape[1:], self.saved["resize"]
        wishes = [(rule["scale"], 1), (rule["long_side"], max(size)), (rule["short_side"], min(size))]
        factor = min((wanted / side for wanted, side in wishes if wanted), default=1)
        height, width = (max(round(side * factor), 1) for side in size)
        stock = self.maskrcnn.transform
        values = normalize(resize(pixels, [height, width]) / 255, stock.image_mean, stock.image_std)
        padded = F.pad(values, (0, -width % SIZE_MULTIPLE, 0, -height % SIZE_MULTIPLE))
        return ImageList(padded[None], [(height, width)])

    def proposals(self, batch: ImageList, features: dict[str, Tensor]) -> Tensor:
        """Stock's, less those that are weak for their rank."""
        rpn, levels = self.maskrcnn.rpn, list(features.values())
        logits, deltas = rpn.head(levels)
        counts = [level.numel() for level in logits]
        logits, deltas = concat_box_prediction_layers(logits, deltas)
        boxes = rpn.box_coder.decode(deltas, rpn.anchor_generator(batch, levels)).view(1, -1, 4)
        (boxes,), (objectness,) = rpn.filter_proposals(boxes, logits, batch.image_sizes, counts)
        keep = objectness >= min(STRICTER * rpn.score_thresh, SURE_OBJECTNESS)
        keep[: batch.tensors[0, 0].numel() // PIXELS_PER_USUAL_PROPOSAL] = True
        return boxes[keep]

    def detected(self, batch: ImageList, features: dict[str, Tensor], bases: Tensor) -> Iterator[Object]:
        """`bases` [K, H, W] have the picture's own size. K is 0 without an outline head."""
        heads, sizes, saved = self.maskrcnn.roi_heads, batch.image_sizes, self.saved
        proposals = [self.proposals(batch, features)]
        logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, sizes)))
        (boxes,), (scores,), (labels,) = heads.postprocess_detections(logits, deltas, proposals, sizes)

        pooled = heads.mask_roi_pool(features, [grown(boxes, saved["mask_margin"])], sizes)
        hidden = heads.mask_predictor.conv5_mask(heads.mask_head(pooled)).relu()
        grids = heads.mask_predictor.mask_fcn_logits(hidden)[torch.arange(len(labels)), labels].sigmoid()
        blends = self.outline.layers["to_blends"](hidden) if self.outline else hidden[:, :0]

        (height, width), cells = bases.shape[1:], grids.shape[1]
        boxes = boxes * boxes.new_tensor([width / sizes[0][1], height / sizes[0][0]] * 2)
        spans = grown(boxes, saved["mask_margin"])
        if saved["mask_geometry"] == "stock":  # It cuts the grid and a border of one cell to whole pixels.
            spans = grown(grown(spans, 1 / cells).trunc() + spans.new_tensor([0, 0, 1, 1]), -1 / (cells + 2))
        for i, (x0, y0, x1, y1) in enumerate(spans.tolist()):
            label, score = int(labels[i]), float(scores[i])
            if label in saved["pixel_labels"]:
                continue
            top, rows = spread(y0, y1, height, grids[i])
            left, columns = spread(x0, x1, width, grids[i])
            mask = rows @ grids[i] @ columns.T
            if self.outline:
                own_bases = bases[:, top : top + len(rows), left : left + len(columns)]
                correction = (rows @ blends[i] @ columns.T * own_bases).sum(0)
                mask = (mask.logit(LEAST_PROBABILITY) + correction).sigmoid()
            if saved["quality_scores"]:
                score *= expected_iou(mask if self.outline else grids[i])
            yield Object(boxes[i], label, score, mask, top, left)

    def from_pixels(self, class_maps: Tensor) -> Iterator[Object]:
        for label, mask in zip(self.saved["pixel_labels"], class_maps):
            if (inside := mask > 0.5).any():
                box = torchvision.ops.masks_to_boxes(inside[None])[0] + mask.new_tensor([0, 0, 1, 1])
                yield Object(box, label, float(mask[inside].mean()), mask, 0, 0)


class OutlineHead(nn.Module):
    """Draws a few maps, the bases, at the resolution of the network's input. Each mask adds its own blend of them."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        for name in (key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
            outputs, inputs, side, _ = weights[f"{name}.weight"].shape
            layer = nn.Conv2d(inputs, outputs, side, padding=side // 2)
            layer.load_state_dict({part: weights[f"{name}.{part}"] for part in ("weight", "bias")})
            self.layers[name.removeprefix("outline.").replace(".", "_")] = layer

    def forward(self, stem: Tensor, finest_level: Tensor) -> Tensor:
        """[1, BASES + P, H, W]: the bases, and then the probabilities of the P classes taken from the pixels."""
        layers = self.layers
        context = F.interpolate(layers["from_pyramid"](finest_level), scale_factor=2)
        hidden = (layers["from_stem"](stem.relu()) + context).relu()
        hidden = layers["mixers_1"](layers["mixers_0"](hidden).relu()).relu()
        bases = F.pixel_shuffle(layers["to_bases"](hidden), 2)
        if "to_classes" not in layers:
            return bases
        return torch.cat([bases, (F.pixel_shuffle(layers["to_classes"](hidden), 2) + BACKGROUND_LOGIT).sigmoid()], 1)


def stock_model(saved: dict[str, Any]) -> Any:
    """A torchvision `MaskRCNN` with the saved weights, anchors and limits."""
    limits = saved["limits"]
    options = saved["options"] | {
        "rpn_pre_nms_top_n_test": limits["proposals"] or MOST_OBJECTS,
        "rpn_post_nms_top_n_test": limits["proposals"] or MOST_OBJECTS,
        "rpn_score_thresh": limits["min_objectness"],
        "box_detections_per_img": limits["detections"] or MOST_OBJECTS,
    }
    model = torchvision.models.get_model(saved["architecture"], weights=None, weights_backbone=None, **options)
    depth = len(model.transform.image_mean)
    model.backbone.body.conv1 = nn.Conv2d(depth, 64, kernel_size=7, stride=2, padding=3, bias=False)
    model.load_state_dict(saved["model"])
    model.rpn.anchor_generator = AnchorGenerator(**saved["anchors"])
    model.roi_heads.mask_roi_pool.output_size = (saved["mask_pool"], saved["mask_pool"])
    for pool in (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool):  # torchvision misjudges tiny pictures
        pool.scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
        pool.map_levels = LevelMapper(2, 5)
    return model


def own_range(image: Tensor, least_contrast: float, ground: float) -> tuple[Tensor, Tensor]:
    """The start and the length [C, 1, 1] of each channel's range. Fill any NaN or no-data pixels first."""
    height, width = image.shape[1:]
    middles = 2 * torch.arange(SAMPLE_SIDE) + 1
    lines, columns = image[:, middles * height // (2 * SAMPLE_SIDE)], middles * width // (2 * SAMPLE_SIDE)
    beside = torch.where(columns + 2 < width, columns + 2, columns - 2)
    sample = lines[:, :, columns].flatten(1)
    differences = (sample - lines[:, :, beside].flatten(1)).abs()

    usual = differences.mean(1, keepdim=True)
    for _ in range(3):  # so that edges do not count as noise
        usual = torch.minimum(differences, 3 * usual).mean(1, keepdim=True)
    is_whole = (sample == sample.round()).all(1, keepdim=True)
    noise = torch.maximum(math.sqrt(math.pi) / 2 * usual, is_whole / math.sqrt(12))

    low, high = sample.quantile(image.new_tensor([TAIL, 1 - TAIL]), 1, keepdim=True)
    length = torch.maximum(high - low, least_contrast * noise).clamp(min=1e-30)
    start = low - ground * (length - (high - low))
    return start[:, None], length[:, None]


def grown(boxes: Tensor, margin: float) -> Tensor:
    extra = margin * (boxes[:, 2:] - boxes[:, :2])
    return torch.cat([boxes[:, :2] - extra, boxes[:, 2:] + extra], 1)


def spread(start: float, end: float, limit: int, grid: Tensor) -> tuple[int, Tensor]:
    """The first pixel that a grid over an interval reaches, and each such pixel's weights [n, cells] on its cells."""
    cell = (end - start) / len(grid)
    first, last = max(math.floor(start - cell), 0), min(math.ceil(end + cell), limit)
    position = (torch.arange(first, last, device=grid.device) + 0.5 - start) / cell - 0.5
    return first, (1 - (position[:, None] - torch.arange(len(grid), device=grid.device)).abs()).clamp(min=0)


def without_duplicates(objects: list[Object], image: Tensor) -> Iterator[Object]:
    """Those of which better objects cover at most half."""
    taken = torch.zeros_like(image[0], dtype=torch.bool)
    for one in objects:
        inside = one.mask > 0.5
        place = taken[one.top : one.top + inside.shape[0], one.left : one.left + inside.shape[1]]
        if (place & inside).sum() <= inside.sum() / 2:
            place |= inside
            yield one


def expected_iou(probabilities: Tensor) -> float:
    """Of a mask with the truth, if each pixel belongs to the object with its probability."""
    inside = probabilities > 0.5
    shared = probabilities[inside].sum()
    return float(shared / (inside.sum() + probabilities.sum() - shared).clamp(min=1e-6))
