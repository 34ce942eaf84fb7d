"""Where a run's first weights come from."""

import http.client
import socket
import threading
import urllib.error
import urllib.request
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights
from torchvision.models.detection import MaskRCNN

from segtrain.errors import BadFile, OutOfMemory, SegtrainError
from segtrain.model import outline
from segtrain.model.spec import STOCK, ModelSpec
from segtrain.pictures.preprocess import RGB
from segtrain.runtime.console import log, some

IMAGENET_REPO = "timm/resnet50.tv_in1k"  # torchvision's ResNet-50, key for key
PUBLISHED = "coco", "imagenet", "none"  # the starts that are not files
FIRST_CONV = "backbone.body.conv1.weight"
ANSWER_SECONDS = 5
_CLASS_LAYERS = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
_OUTLINE, _CLASS_MAPS, _SEMANTIC = (f"{outline.NAME}.{layer}" for layer in ("", "to_classes.", "to_semantic."))
_OFFLINE = "Run `segtrain download` where there is a network and copy the caches over, or set model.weights=FILE."


@dataclass(frozen=True)
class Start:
    """First weights under the model's keys, and the BatchNorm that they were trained with."""

    source: str
    weights: dict[str, Tensor] = field(default_factory=dict)
    frozen_norm: bool = True
    norm_eps: float = 1e-5
    spec: ModelSpec | None = None  # if it is a segtrain checkpoint
    mask_settings: dict[str, Any] = field(default_factory=dict)  # that segtrain's export for torchvision records

    @property
    def channels(self) -> int | None:
        return self.weights[FIRST_CONV].shape[1] if FIRST_CONV in self.weights else None

    @property
    def has_heads(self) -> bool:
        return any(key.startswith("roi_heads.") for key in self.weights)

    @property
    def heads(self) -> ModelSpec | None:
        """What its heads were trained as, if it has any."""
        return (self.spec or replace(STOCK, **self.mask_settings)) if self.has_heads else None


def settle_choice(choice: str, model_name: str) -> str:
    """Download what `model.weights` asks for, and say what `auto` comes to. Only `auto` falls back."""
    if choice in ("auto", "coco"):
        try:
            coco_file(model_name)
            return "coco"
        except SegtrainError:
            if choice == "coco":
                raise
    if choice in ("auto", "imagenet"):
        imagenet_file()
        return "imagenet"
    return choice


def published(choice: str, model_name: str) -> Start:
    """The start for `coco`, `imagenet` or `none`."""
    if choice == "coco":
        weights = read_tensors(coco_file(model_name))
        return Start("coco", weights, norm_eps=0.0 if model_name == "maskrcnn_resnet50_fpn" else 1e-5)
    if choice == "imagenet":
        return from_state_dict("imagenet", read_tensors(imagenet_file()))
    return Start("none", frozen_norm=False)


def from_state_dict(source: str, weights: Any) -> Start:
    """The start for a Mask R-CNN's state dict, or a ResNet-50's, bare or inside another trainer's checkpoint."""
    mask_settings = {}
    if isinstance(weights, Mapping):
        mask_settings = {key: weights[key] for key in ("mask_pool", "mask_margin") if key in weights}
        weights = next((weights[key] for key in ("model", "state_dict", "model_state_dict") if key in weights), weights)
    if not isinstance(weights, Mapping) or not weights or not all(isinstance(v, Tensor) for v in weights.values()):
        raise BadFile(source, "is neither a segtrain checkpoint nor a state dict. Give one of those as model.weights.")
    weights = {key.removeprefix("module."): value for key, value in weights.items()}
    if "conv1.weight" in weights:
        weights = {f"backbone.body.{key}": value for key, value in weights.items() if not key.startswith("fc.")}
    return Start(source, weights, mask_settings=mask_settings)


def load_start(model: MaskRCNN, start: Start, spec: ModelSpec) -> None:
    """Put `start` into a new model. Predictors for other classes, and an outline head it lacks, stay as they are."""
    if start.source == "none":
        return
    weights, own = dict(start.weights), model.state_dict()
    logits = "roi_heads.box_predictor.cls_score.weight"
    same_count = logits in weights and weights[logits].shape == own[logits].shape
    same_classes = start.spec is None or start.spec.class_names == spec.class_names
    left_out: tuple[str, ...] = ()
    if start.source == "coco" or not same_count or not same_classes:
        left_out += (*_CLASS_LAYERS, _CLASS_MAPS, _SEMANTIC)
    if start.spec and start.spec.pixel_labels != spec.pixel_labels:
        left_out += (_CLASS_MAPS,)
    if not spec.outline_head:
        left_out += (_OUTLINE,)
    weights = {key: value for key, value in weights.items() if not key.startswith(left_out)}
    remedy = f"does not fit {type(model).__name__} as chosen by model=. Check model= and model.weights."
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError:
        raise BadFile(start.source, f"has layers of other shapes, so it {remedy}") from None
    needed = "" if start.has_heads else "backbone.body."
    may_be_new = *_CLASS_LAYERS, _OUTLINE
    wrong = unexpected + [key for key in missing if key.startswith(needed) and not key.startswith(may_be_new)]
    if wrong:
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


def quieten_predictors(model: MaskRCNN) -> None:
    """Start the class layers near zero. Stock's mask predictor spends its first steps undoing a loss above 3."""
    heads = model.roi_heads
    layers = heads.box_predictor.cls_score, heads.box_predictor.bbox_pred, heads.mask_predictor.mask_fcn_logits
    for layer, std in zip(layers, (0.01, 0.001, 0.001)):
        nn.init.normal_(layer.weight, std=std)
        nn.init.zeros_(layer.bias)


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


def coco_places(model_name: str) -> tuple[str, Path]:
    """Where torchvision publishes the COCO weights, and where it caches them."""
    url = get_model_weights(model_name)["COCO_V1"].url
    return url, Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])


def coco_file(model_name: str) -> Path:
    url, path = coco_places(model_name)
    if path.exists():
        return path
    if not _answers(url, ANSWER_SECONDS, refusal_counts=False):
        raise SegtrainError(f"The COCO weights are not in {path.parent}, and {url} cannot be reached. {_OFFLINE}")
    log.info(f"Downloading the COCO weights to {path}")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(60)  # torch.hub sets none, and would wait for ever on a stalled download
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise SegtrainError(f"Downloading {url} to {path.parent} failed ({error}). {_OFFLINE}") from None
    finally:
        socket.setdefaulttimeout(timeout)
    return path


def imagenet_file() -> Path:
    """The ImageNet backbone, in the Hugging Face cache."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    cached = hub.try_to_load_from_cache(IMAGENET_REPO, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    url = hub.hf_hub_url(IMAGENET_REPO, "model.safetensors")
    # There is nothing to fall back to from here, so the hub gets longer.
    if constants.HF_HUB_OFFLINE or not _answers(constants.ENDPOINT, 4 * ANSWER_SECONDS, refusal_counts=True):
        raise SegtrainError(f"The ImageNet weights are not in the cache, and {url} cannot be reached. {_OFFLINE}")
    try:
        return Path(hub.hf_hub_download(IMAGENET_REPO, "model.safetensors"))
    except Exception as error:  # Its errors depend on the HTTP library of the version installed.
        raise SegtrainError(f"Downloading {url} failed ({error}). {_OFFLINE}") from None


def _answers(url: str, seconds: float, refusal_counts: bool) -> bool:
    """Whether `url` answers in time. In a thread, because no timeout covers a name look-up."""
    answered = threading.Event()

    def ask() -> None:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "torch.hub"}, method="HEAD")
            urllib.request.urlopen(request, timeout=seconds).close()
        except (OSError, http.client.HTTPException) as error:
            if not (refusal_counts and isinstance(error, urllib.error.HTTPError)):
                return
        answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answered.is_set()
