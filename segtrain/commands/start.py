"""The first weights of a run, and what follows from them. `train` and `check` share this."""

from pathlib import Path
from typing import Any

from segtrain.checkpoint import Checkpoint, checkpoint_file, is_checkpoint
from segtrain.config.options import Options
from segtrain.data.dataset import DataSet
from segtrain.data.splits import NO_HISTORY, History
from segtrain.errors import BadFile
from segtrain.model import downloads, weights
from segtrain.model.predictors import UNUSED
from segtrain.model.spec import STOCK, ModelSpec
from segtrain.pictures.preprocess import RGB
from segtrain.runtime.console import log, some
from segtrain.training.plan_view import FirstHeads


def first_weights(choice: str, model_name: str) -> tuple[weights.Start, History]:
    """What `model.weights` stands for, downloaded if need be, and the pictures that it has seen."""
    choice = downloads.settle_choice(choice, model_name)
    if choice in weights.PUBLISHED:
        return weights.published(choice, model_name), NO_HISTORY
    file, exported = checkpoint_file(choice), Path(choice, "model.pt").expanduser()
    # A run folder may hold an export too, which does not know the pictures that trained it.
    path = str((exported if exported.is_file() and not file.exists() else file).resolve())
    content = weights.read_tensors(path)
    if not is_checkpoint(content):
        return weights.from_state_dict(path, content), NO_HISTORY
    saved = Checkpoint.from_content(content, path)
    start = weights.Start(path, saved.weights, saved.spec.frozen_norm, saved.spec.norm_eps, saved.spec)
    return start, saved.data.history("the first weights")


def following(start: weights.Start, options: Options, data: DataSet) -> Options:
    """Trained heads say which model they are. If they know the objects, such pictures are also read as theirs were."""
    settings: dict[str, Any] = {}
    if start.heads and FirstHeads.of(start.heads, data.all.class_names).knows_the_objects:
        theirs, own = start.heads.preprocess, data.all.preprocess
        if theirs.channels != own.channels and len(own.channels or range(RGB)) in theirs.file_depths:
            settings["data.channels"] = theirs.channels
        if theirs.intensity.fixed and theirs.intensity.deep == own.intensity.deep:
            settings["data.intensity"] = theirs.intensity.fixed
    settings = {key: value for key, value in settings.items() if key not in options.given}
    if settings:
        log.info(f"The pictures are read with the first weights' {' and '.join(settings)}.")
    if start.heads and start.heads.name != options.model.name:
        if "model.name" in options.given or options.model.name != STOCK.name:
            raise BadFile(start.source, f"is a {start.heads.name}, and not a {options.model.name}. Leave model= out.")
        log.info(f"The model is {start.heads.name}, as the first weights are.")
        settings["model.name"] = start.heads.name
    if start.is_plain:
        log.warning(
            f"{start.source} records no settings, so it is taken to have been trained with stock's scale, anchors and "
            "mask pooler. If it has as many classes as the data, they are matched in order."
        )
    return options.updated(settings | {"model.weights": start.source})


def what_is_kept(heads: ModelSpec, class_names: list[str]) -> str:
    """The classes that are left behind are named too, since one may only have been renamed."""
    known = FirstHeads.of(heads, class_names).known
    lists = {
        "Classes kept from the first weights": [class_names[label - 1] for label in known],
        "New classes": [name for label, name in enumerate(class_names, 1) if label not in known],
        "Left behind": [name for name in heads.class_names if name not in (UNUSED, *known.values())],
    }
    return " ".join(f"{title}: {some(names, 12) or 'none'}." for title, names in lists.items())
