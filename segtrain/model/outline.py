"""The outline head: masks at the resolution of the network's input, in the manner of BlendMask (Chen et al. 2020).

Once for each image it draws a few *bases*, and a *class map* for each class that is taken from the pixels. For each RoI
it gives *blends*, on the mask's grid. The blends times the bases are added to the logit of the mask head's own mask.

In training it also says where each class is, coarsely. Nothing reads that at inference: it is there so that every pixel
teaches the pyramid, as in Chen et al. 2019 (HTC), where the RoIs hold few examples of a rare class.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segtrain.batch import SEMANTIC_STRIDE, Batch
from segtrain.model import mask_geometry
from segtrain.model.mask_geometry import LEAST_PROBABILITY, RoiTruth

NAME = "outline"  # of the head, among a model's modules
STEM_CHANNELS, PYRAMID_CHANNELS, WIDTH, BASES = 64, 256, 32, 4
STRIDE = 2  # of the stem, at which the head works; a pixel shuffle does the rest
SEMANTIC_LEVELS = 3  # P2 to P4
BACKGROUND_LOGIT = -3.0  # at which a class starts
POINTS = 48  # along each side of a RoI, for the loss


class Maps(NamedTuple):
    """float32 logits, for each pixel of the batch."""

    bases: Tensor  # [B, H, W, BASES]
    classes: Tensor  # [B, H, W, classes taken from the pixels]


class OutlineHead(nn.Module):
    def __init__(self, classes: int, pixel_classes: int) -> None:
        """The blends start at zero, so a new head changes no mask."""
        super().__init__()
        self.from_stem = nn.Conv2d(STEM_CHANNELS, WIDTH, 1)
        self.from_pyramid = nn.Conv2d(PYRAMID_CHANNELS, WIDTH, 1)
        self.mixers = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
        self.to_bases = nn.Conv2d(WIDTH, BASES * STRIDE**2, 1)
        self.to_classes = nn.Conv2d(WIDTH, pixel_classes * STRIDE**2, 1) if pixel_classes else None
        self.to_blends = nn.Conv2d(PYRAMID_CHANNELS, BASES, 1)
        self.to_semantic = nn.ModuleList(nn.Conv2d(PYRAMID_CHANNELS, classes, 1) for _ in range(SEMANTIC_LEVELS))
        for mixer in self.mixers:
            nn.init.kaiming_normal_(mixer.get_parameter("weight"))
        for weight in (*self.to_blends.parameters(), *self.to_semantic.parameters()):
            nn.init.zeros_(weight)

    def forward(self, stem: Tensor, finest_level: Tensor) -> Maps:
        """From the ResNet's stem [B, 64, H / 2, W / 2], before its ReLU, and P2 [B, 256, H / 4, W / 4]."""
        context = F.interpolate(self.from_pyramid(finest_level), scale_factor=2)
        hidden = (self.from_stem(stem.relu()) + context).relu_()
        for mixer in self.mixers:
            hidden = mixer(hidden).relu_()
        bases = _at_full_size(self.to_bases(hidden))
        classes = _at_full_size(self.to_classes(hidden)) if self.to_classes else bases[..., :0]
        return Maps(bases, classes + BACKGROUND_LOGIT)

    def semantic(self, levels: Sequence[Tensor]) -> Tensor:
        """From the pyramid, float32 logits [B, H / 8, W / 8, classes]."""
        from_p2, from_p3, from_p4 = self.to_semantic
        logits = from_p2(F.avg_pool2d(levels[0], 2)).float() + from_p3(levels[1])
        logits = logits + F.interpolate(from_p4(levels[2]).float(), scale_factor=2, mode="bilinear")
        return logits.permute(0, 2, 3, 1) + BACKGROUND_LOGIT


def outline_losses(logits: Tensor, blends: Tensor, bases: Tensor, truth: RoiTruth) -> Tensor:
    """[R]: cross-entropy and Dice loss on a random lattice of pixels in each RoI.

    `logits` [R, G, G] are the mask head's, `blends` are [R, BASES, G, G], and `bases` are [B, H, W, BASES].
    """
    offsets = torch.rand(2, len(logits), POINTS, device=logits.device)
    grids = torch.cat((logits.sigmoid()[:, None], blends), 1)
    refined, rows, columns = refined_logits(grids, bases, truth.rois, truth.image, offsets)
    wanted = mask_geometry.truth_at(truth, rows[..., None] + 0.5, columns[..., None] + 0.5)
    entropy = F.binary_cross_entropy_with_logits(refined, wanted, reduction="none").mean((1, 2))
    return entropy + _dice_loss(refined.sigmoid(), wanted, (1, 2))


def refined_logits(
    grids: Tensor, bases: Tensor, rois: Tensor, image: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The masks' logits [R, P, P] on a lattice of pixels in each RoI, and its rows and its columns [R, P].

    `grids` [R, 1 + BASES, G, G] hold the mask head's probabilities and the blends. A RoI's sides are cut into P equal
    parts, and `offsets` [2, R or 1, P], from 0 to 1, say where in each part the lattice lies.
    """
    _, height, width, _ = bases.shape
    rows, row_weights = _lattice(rois[:, 1], rois[:, 3], offsets[0], height, grids.shape[2])
    columns, column_weights = _lattice(rois[:, 0], rois[:, 2], offsets[1], width, grids.shape[3])
    spread = row_weights[:, None] @ grids @ column_weights[:, None].mT  # [R, 1 + BASES, P, P]

    pixels = (image[:, None, None] * height + rows[:, :, None]) * width + columns[:, None, :]
    own_bases = bases.reshape(-1, BASES).index_select(0, pixels.flatten()).view(*pixels.shape, BASES)
    correction = (spread[:, 1:] * own_bases.permute(0, 3, 1, 2)).sum(1)
    return spread[:, 0].logit(LEAST_PROBABILITY) + correction, rows, columns


def class_map_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Of `Maps.classes`."""
    return _map_loss(logits, batch.class_maps / 255, batch.labelled(1))


def semantic_loss(logits: Tensor, batch: Batch) -> Tensor:
    return _map_loss(logits, batch.semantic.float(), batch.labelled(SEMANTIC_STRIDE))


def _map_loss(logits: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
    """Cross-entropy of [B, h, w, K] on the `counted` cells [B, h, w], and the Dice loss of the classes present."""
    counted = counted[..., None]
    wanted = wanted * counted
    entropy = (F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * counted).sum()
    entropy = entropy / counted.sum().clamp(min=1) / math.sqrt(logits.shape[-1])  # Most classes are absent and easy.
    is_present = wanted.sum((0, 1, 2)) > 0
    dice = _dice_loss(logits.sigmoid() * counted, wanted, (0, 1, 2))
    return entropy + (dice * is_present).sum() / is_present.sum().clamp(min=1)


def _at_full_size(packed: Tensor) -> Tensor:
    """[B, 4 * K, H / 2, W / 2] to float32 [B, H, W, K]."""
    return F.pixel_shuffle(packed, STRIDE).permute(0, 2, 3, 1).float()


def _lattice(start: Tensor, end: Tensor, offsets: Tensor, pixels: int, cells: int) -> tuple[Tensor, Tensor]:
    """A pixel [R, P] in each equal part of R intervals, and its weights [R, P, cells] on a grid."""
    start, length, points = start[:, None], (end - start)[:, None].clamp(min=1e-3), offsets.shape[1]
    shares = (torch.arange(points, device=start.device) + offsets) / points
    chosen = (start + shares * length).floor().long().clamp(0, pixels - 1)  # clamped as integers, so NaN is safe
    position = (chosen + 0.5 - start) / length * cells - 0.5
    return chosen, (1 - (position[..., None] - torch.arange(cells, device=start.device)).abs()).clamp(min=0)


def _dice_loss(probabilities: Tensor, wanted: Tensor, over: tuple[int, ...]) -> Tensor:
    """Milletari et al. 2016 (V-Net). Unlike cross-entropy, it is not content with an empty mask for a thin object."""
    shared = (probabilities * wanted).sum(over)
    return 1 - (2 * shared + 1) / (probabilities.sum(over) + wanted.sum(over) + 1)
