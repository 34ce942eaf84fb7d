"""The settings that a resumed run goes on with."""

import os
from dataclasses import asdict
from typing import Any

from segtrain.config import AUTO, DATA_PATHS, Config, configure, relocated
from segtrain.data.scan import located
from segtrain.errors import SegtrainError

LENGTH = "train.epochs", "train.max_steps", "train.max_minutes"
# These do not change what is learned, or the data's fingerprint vouches for them.
_FREE = {
    *("device", "resume", "run.dir", "model.compile", "evaluate.scorer", "data.skip_bad", *LENGTH, *DATA_PATHS),
    *(f"train.{key}" for key in ("accumulate", "amp", "workers", "validations", "val_time_share", "patience")),
    *("train.save_every_seconds", "train.log_every_steps", "predict.amp", "predict.tile_size"),
}


def resumed_config(recorded: dict[str, Any], config: Config, given: set[str], folder: object) -> Config:
    """The recorded settings, with those of the `given` that may change. A new length replaces the old one whole."""
    asked = config.flat() | {f"data.{key}": value for key, value in asdict(located(config.data)).items()}
    if asked["model.weights"] not in (AUTO, "coco", "imagenet", "none"):
        asked["model.weights"] = os.path.realpath(os.path.expanduser(asked["model.weights"]))
    changes = {key: asked[key] for key in given if asked[key] not in (AUTO, recorded[key])}
    if conflicts := [f"{key}={changes[key]} (the run has {recorded[key]})" for key in sorted(changes.keys() - _FREE)]:
        raise SegtrainError(
            f"These settings conflict with the run in {folder}: {', '.join(conflicts)}. Leave them out to resume, "
            "or start a new run from its weights with model.weights=FILE."
        )
    if any(asked[key] for key in LENGTH):
        changes |= {key: asked[key] for key in LENGTH}
    # The device belongs to the process, and not to the run.
    return configure(
        relocated(recorded, changes.get("data.root", recorded["data.root"])) | changes | {"device": config.device}
    )
