"""The first weights of the predictors, which are the layers that have rows for each class."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from segtrain.model import outline
from segtrain.model.spec import LOWEST_SCORE, ModelSpec

CLASSIFIER, BOXES = "roi_heads.box_predictor.cls_score.", "roi_heads.box_predictor.bbox_pred."
MASKS = "roi_heads.mask_predictor.mask_fcn_logits."
LAYERS, SCORES = (CLASSIFIER, BOXES, MASKS), f"{CLASSIFIER}bias"
_SEMANTIC, _CLASS_MAPS = f"{outline.NAME}.to_semantic.", f"{outline.NAME}.to_classes."
UNUSED = "N/A"  # torchvision's name for the ten ids that COCO skips


def quieten(model: MaskRCNN) -> None:
    """Start them near zero. Stock's mask predictor spends its first steps undoing a loss above 3."""
    for name, std in zip(LAYERS, (0.01, 0.001, 0.001)):
        nn.init.normal_(model.get_parameter(f"{name}weight"), std=std)
        nn.init.zeros_(model.get_parameter(f"{name}bias"))


def known_classes(start: ModelSpec, names: list[str]) -> list[str]:
    return [name for name in names if name in start.class_names and name != UNUSED]


def for_classes(
    weights: Mapping[str, Tensor], start: ModelSpec, new: Mapping[str, Tensor], spec: ModelSpec, names: list[str]
) -> dict[str, Tensor]:
    """The `weights` of a `start`, with rows for the classes of a `new` model, which the start calls `names`.

    The background and the classes that the start knows keep their rows. Others get the mean of its classes' rows, and
    so are boxed and outlined as any object would be. In the outline head they stay new, and so does a classifier that
    would keep no class.
    """
    known = known_classes(start, names)
    sources = [start.class_names.index(name) if name in known else None for name in names]
    unused = {i for i, name in enumerate(start.class_names) if name == UNUSED}
    pixel_names = [names[label - 1] for label in spec.pixel_labels]
    pixel_sources = [start.pixel_classes.index(name) if name in start.pixel_classes else None for name in pixel_names]

    fitted = {key: values for key, values in weights.items() if key in new or not key.startswith(_CLASS_MAPS)}
    for key, values in fitted.items():
        if key.startswith(CLASSIFIER) and key in new and not known:
            fitted[key] = new[key]
        elif key.startswith(LAYERS) and key in new:
            background, *rows = values.float().split(len(new[key]) // (len(names) + 1))
            mean = torch.stack([row for i, row in enumerate(rows) if i not in unused]).mean(0)
            if key == SCORES:  # The mean of few classes scores as they do, and would take their detections.
                mean += math.log(LOWEST_SCORE / max(sources.count(None), 1)) / len(rows)
            fitted[key] = torch.cat([background, *(mean if source is None else rows[source] for source in sources)])
        elif key.startswith(_SEMANTIC):
            fitted[key] = _with_rows(new[key], values, sources)
        elif key.startswith(_CLASS_MAPS):
            fitted[key] = _with_rows(new[key], values, pixel_sources)
    return fitted


def _with_rows(new: Tensor, old: Tensor, sources: list[int | None]) -> Tensor:
    """`new`, with the rows of each class that has a source among the classes of `old`."""
    each = len(new) // len(sources)
    return torch.cat(
        [own if source is None else old.split(each)[source] for own, source in zip(new.split(each), sources)]
    )
