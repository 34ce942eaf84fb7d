"""`segtrain download`."""

from segtrain.config import AUTO, Config
from segtrain.console import log
from segtrain.errors import SegtrainError
from segtrain.model.weights import coco_file, imagenet_file


def download(config: Config, _given: set[str]) -> None:
    """Fetch what `model.weights` names; for `auto`, whichever of the two can be had."""
    sources = {"coco": lambda: coco_file(config.model.name), "imagenet": imagenet_file}
    if config.model.weights not in (AUTO, *sources):
        raise SegtrainError(
            f"model.weights={config.model.weights} names nothing to download. It takes auto, coco or imagenet."
        )
    wanted, faults = [name for name in sources if config.model.weights in (AUTO, name)], []
    for name in wanted:
        try:
            log.info(f"{name}: {sources[name]()}")
        except SegtrainError as error:
            faults.append(str(error))
    if len(faults) == len(wanted):
        raise SegtrainError("\n".join(faults))
    for fault in faults:
        log.warning(fault)
