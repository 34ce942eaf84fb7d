"""The settings that a resumed run goes on with."""

import os
from dataclasses import asdict
from typing import Any

from segtrain.config import AUTO, Config, configure
from segtrain.data.scan import located
from segtrain.errors import SegtrainError

LENGTH = "train.epochs", "train.max_steps", "train.max_minutes"
_PLACES = "data.root", "data.val_root", "data.annotations", "data.val_annotations", "data.classes"
# These do not change what is learned, or the data's fingerprint vouches for them.
_FREE = {
    *("device", "resume", "run.dir", "model.compile", "evaluate.scorer", "data.skip_bad", *LENGTH, *_PLACES),
    *(f"train.{key}" for key in ("accumulate", "amp", "workers", "validations", "val_time_share", "patience")),
    *("train.save_every_seconds", "train.log_every_steps"),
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
    if "data.root" in changes:  # What lay inside the old root has moved with it.
        old = recorded["data.root"] + os.sep
        inside = {key: path for key in _PLACES if isinstance(path := recorded[key], str) and path.startswith(old)}
        changes = {
            key: os.path.join(changes["data.root"], path.removeprefix(old)) for key, path in inside.items()
        } | changes
    return configure(recorded | changes)
