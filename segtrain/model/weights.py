"""Where a run's first weights come from."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models import get_model_weights
from torchvision.models.detection import MaskRCNN

from segtrain.errors import BadFile, OutOfMemory
from segtrain.model import downloads, outline, predictors
from segtrain.model.spec import STOCK, V2, ModelSpec
from segtrain.pictures.preprocess import RGB, Preprocess
from segtrain.runtime.console import some
from segtrain.structures import Resize

PUBLISHED = "coco", "imagenet", "none"  # the starts that are not files
FIRST_CONV = "backbone.body.conv1.weight"
ONLY_IN_V2 = "rpn.head.conv.1.0.weight"


@dataclass(frozen=True)
class Start:
    """First weights under the model's keys, and the BatchNorm that they were trained with."""

    source: str
    weights: dict[str, Tensor] = field(default_factory=dict)
    frozen_norm: bool = True
    norm_eps: float = 1e-5
    heads: ModelSpec | None = None  # what its heads were trained as, if it has any; they may lack class names
    is_plain: bool = False  # A state dict alone, whose `heads` are a guess.

    @property
    def channels(self) -> int | None:
        return self.weights[FIRST_CONV].shape[1] if FIRST_CONV in self.weights else None

    def named_for(self, class_names: list[str]) -> "Start":
        """A plain state dict names no classes. They are taken for the data's, or COCO's, if there are as many."""
        if not self.heads or self.heads.class_names or predictors.SCORES not in self.weights:
            return self
        count = len(self.weights[predictors.SCORES]) - 1
        names = next((own for own in (class_names, coco_heads(self.heads.name).class_names) if len(own) == count), [])
        return replace(self, heads=replace(self.heads, class_names=names))


def coco_heads(model_name: str) -> ModelSpec:
    _background, *names = get_model_weights(model_name)["COCO_V1"].meta["categories"]
    return ModelSpec(names, model_name)


def published(choice: str, model_name: str) -> Start:
    """The start for `coco`, `imagenet` or `none`."""
    if choice == "coco":
        weights = read_tensors(downloads.coco_file(model_name))
        return Start("coco", weights, norm_eps=1e-5 if model_name == V2 else 0.0, heads=coco_heads(model_name))
    if choice == "imagenet":
        return from_state_dict("imagenet", read_tensors(downloads.imagenet_file()))
    return Start("none", frozen_norm=False)


def from_state_dict(source: str, content: Any) -> Start:
    """The start for a Mask R-CNN's state dict, or a ResNet-50's, bare or inside another trainer's checkpoint."""
    weights = content
    if isinstance(content, Mapping):
        weights = next((content[key] for key in ("model", "state_dict", "model_state_dict") if key in content), content)
    if not isinstance(weights, Mapping) or not weights or not all(isinstance(v, Tensor) for v in weights.values()):
        raise BadFile(source, "is neither a segtrain checkpoint nor a state dict. Give one of those as model.weights.")
    weights = {key.removeprefix("module."): value for key, value in weights.items()}
    if "conv1.weight" in weights:
        weights = {f"backbone.body.{key}": value for key, value in weights.items() if not key.startswith("fc.")}
    if not any(key.startswith("roi_heads.") for key in weights):
        return Start(source, weights)
    heads = replace(STOCK, name=V2 if ONLY_IN_V2 in weights else STOCK.name)
    if "architecture" in content and "anchors" in content:
        return Start(source, weights | content.get("outline", {}), heads=_as_exported(heads, content))
    return Start(source, weights, heads=heads, is_plain=True)


def load_start(model: MaskRCNN, start: Start, spec: ModelSpec, names_in_start: list[str]) -> None:
    """Put `start` into a new model, whose classes it calls `names_in_start`. An outline head may stay new."""
    if start.source == "none":
        return
    weights = {key: value for key, value in start.weights.items() if spec.outline_head or not _is_outline(key)}
    remedy = f"does not fit {type(model).__name__} as chosen by model=. Check model= and model.weights."
    try:
        if start.heads:
            weights = predictors.for_classes(weights, start.heads, model.state_dict(), spec, names_in_start)
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError:
        raise BadFile(start.source, f"has layers of other shapes, so it {remedy}") from None
    needed = [key for key in missing if start.heads or key.startswith("backbone.body.")]
    if wrong := unexpected + [key for key in needed if not _is_outline(key) and not key.startswith(predictors.LAYERS)]:
        raise BadFile(start.source, f"differs in {some(wrong)}, so it {remedy}")


def with_channels(start: Start, shares: list[float]) -> Start:
    """`start` for pictures with as many channels as `shares`, which say how much each shows the objects, and sum to 1.

    What the first convolution does with brightness is shared out by them, so a channel that holds all the signal starts
    out as a grey picture would. What it does with colour goes to the three best channels, as far as all three tell.
    """
    weight = start.weights[FIRST_CONV]
    brightness = weight.float().sum(1, keepdim=True)
    widened = brightness * torch.tensor(shares).view(1, -1, 1, 1)
    if weight.shape[1] == RGB:
        best = sorted(sorted(range(len(shares)), key=lambda channel: -shares[channel])[:RGB])
        widened[:, best] += (weight - brightness / RGB) * RGB * min(shares[channel] for channel in best)
    return replace(start, weights=start.weights | {FIRST_CONV: widened})


def read_tensors(path: str | Path) -> Any:
    """The one place that opens weight files. It never runs code from them."""
    if not Path(path).is_file():
        raise BadFile(path, "there is no such file. Check the path.")
    try:
        if str(path).endswith(".safetensors"):
            from safetensors.torch import load_file

            return load_file(path)
        _check_sums(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise OutOfMemory(path) from None
    except Exception:  # Both readers fail on a damaged file in many ways.
        raise BadFile(
            path, "is cut short, damaged, or holds more than tensors and plain values. Copy it again, or use another."
        ) from None


def _is_outline(key: str) -> bool:
    return key.startswith(f"{outline.NAME}.")


def _as_exported(heads: ModelSpec, content: Mapping[str, Any]) -> ModelSpec:
    """With what segtrain's own export for torchvision records."""
    return replace(
        heads,
        class_names=content["class_names"],
        anchor_sizes=tuple(size for (size,) in content["anchors"]["sizes"]),
        anchor_ratios=tuple(content["anchors"]["aspect_ratios"][0]),
        preprocess=Preprocess(Resize(**content["resize"])),
        outline_head=bool(content.get("outline")),
        pixel_labels=tuple(content.get("pixel_labels", ())),
        **{key: content[key] for key in ("mask_pool", "mask_margin") if key in content},
    )


def _check_sums(path: str | Path) -> None:
    """torch.save writes a zip file with a CRC of each tensor, and torch.load does not look at them."""
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":  # torch's older format has none
            return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch can be told to leave them at 0
                with archive.open(member) as content:
                    while content.read(2**20):  # zipfile raises at the end of a damaged member
                        pass
