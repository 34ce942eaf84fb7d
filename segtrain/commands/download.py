"""`segtrain download`: fill the weight cache, for servers without a network."""

from pathlib import Path

from segtrain.config.options import AUTO, Options
from segtrain.errors import SegtrainError
from segtrain.model import downloads
from segtrain.runtime.console import log


def download(options: Options) -> dict[str, Path]:
    """Fetch what `model.weights` names; for `auto`, whichever of the two can be had. Returns where each is."""
    choice = options.model.weights
    if choice not in (AUTO, "coco", "imagenet"):
        raise SegtrainError(f"model.weights={choice} names nothing to download. It takes auto, coco or imagenet.")
    files, faults = {}, []
    for name in ["coco", "imagenet"] if choice == AUTO else [choice]:
        try:
            files[name] = downloads.coco_file(options.model.name) if name == "coco" else downloads.imagenet_file()
            log.info(f"{name}: {files[name]}")
        except SegtrainError as error:
            faults.append(str(error))
    if not files:
        raise SegtrainError("\n".join(faults))
    for fault in faults:
        log.warning(fault)
    return files
