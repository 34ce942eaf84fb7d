"""Which settings each command takes. One that is typed for a command that would ignore it is refused."""

from collections.abc import Iterable

from segtrain.config.options import PIXEL_KEYS, SIZE_KEYS, TYPES, Options, defaults
from segtrain.errors import SegtrainError

_ALL = frozenset(TYPES)
_ONLY_FOR_SPLITTING = {"data.val_fraction", "data.split_seed", "data.group"}
_READING = frozenset(key for key in TYPES if key.startswith("data.")) - {*SIZE_KEYS, *_ONLY_FOR_SPLITTING}
_FILES = frozenset({"predict.overlays", "predict.masks", "predict.formats"})
_PLACES = frozenset({"data.root", "data.val_root", "data.annotations", "data.val_annotations"})
_LIMITS = frozenset(
    {"model.max_detections", "model.test_proposals", "predict.score_threshold", "predict.min_objectness"}
)
_INFERENCE = _LIMITS | {
    *PIXEL_KEYS,
    "checkpoint",
    "device",
    "model.engine",
    "predict.amp",
    "predict.tile_size",
    "predict.flip",
    "predict.suppress_duplicates",
}
_TRAIN = _ALL - {"checkpoint", "predictions", "input", "format", "export.int8", "data.split"}
_TRAIN -= {"runs", *_FILES}
_SCORING_A_FILE = frozenset(
    "predictions run.dir data.annotations data.val_annotations model.max_detections evaluate.scorer "
    "predict.score_threshold".split()
)

SCOPES = {
    "train": _TRAIN,
    "check": _TRAIN - {"resume"},
    "evaluate": _INFERENCE | _READING | _SCORING_A_FILE,
    "predict": _INFERENCE | _FILES | {"input", "run.dir"},
    "export": _LIMITS | _PLACES | {"checkpoint", "format", "export.int8", "run.dir"},
    "review": (_INFERENCE | _READING | {"input", "run.dir"}) - {"data.split", "predict.suppress_duplicates"},
    "compare": _READING | {"runs", "run.dir", "device", "evaluate.scorer", "predict.amp", "predict.flip"},
    "download": frozenset({"model.name", "model.weights"}),
}


def require_in_scope(command: str, options: Options, typed: Iterable[str]) -> None:
    """The default value asks for nothing, and what uses no device does run on the CPU."""
    scope, values = SCOPES[command], options.flat()
    if command == "evaluate" and options.predictions and not options.checkpoint:
        command, scope = "evaluate with predictions=", _SCORING_A_FILE
    for key in sorted(set(typed) - scope):
        if values[key] == defaults()[key] or (key, values[key]) == ("device", "cpu"):
            continue
        takers = [name for name, keys in SCOPES.items() if key in keys and not command.startswith(name)]
        why = "A checkpoint resizes pictures as it was trained to. " if key in SIZE_KEYS else ""
        home = f"It is a setting of {' and '.join(takers)}. " if takers else ""
        raise SegtrainError(f"{command} does not use {key}. {why}{home}Leave it out.")
    if isinstance(options.predict.score_threshold, dict) and command in ("train", "check", "export"):
        raise SegtrainError(f"{command} keeps one predict.score_threshold. Give those by class to evaluate or predict.")
