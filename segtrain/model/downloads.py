"""The published weights, and their caches."""

import http.client
import socket
import threading
import urllib.error
import urllib.request
from pathlib import Path

import torch
from torchvision.models import get_model_weights

from segtrain.errors import SegtrainError
from segtrain.runtime.console import log

IMAGENET_REPO = "timm/resnet50.tv_in1k"  # torchvision's ResNet-50, key for key
ANSWER_SECONDS = 5
_OFFLINE = "Run `segtrain download` where there is a network and copy the caches over, or set model.weights=FILE."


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
