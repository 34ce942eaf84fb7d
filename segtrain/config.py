"""The types and checks of every setting. The values and their meanings are in conf/segtrain.yaml.

A setting whose default is "auto" holds that word, whatever its type, until the plan fills it in.
"""

import difflib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from segtrain.errors import SegtrainError
from segtrain.files import bundled, read_yaml

AUTO: Any = "auto"
DATA_PATHS = "data.root", "data.val_root", "data.annotations", "data.val_annotations", "data.classes"
SIZE_KEYS = "data.scale", "data.image_size", "data.short_side"


@dataclass(frozen=True)
class Rule:
    wording: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("a whole number from 1", lambda n: n >= 1)]
Natural = Annotated[int, Rule("a whole number from 0", lambda n: 0 <= n < 2**63)]
Side = Annotated[int, Rule("a number of pixels from 32 to 32768", lambda n: 32 <= n <= 32768)]
Positive = Annotated[float, Rule("a number above 0", lambda x: 0 < x < math.inf)]
Amount = Annotated[float, Rule("a number from 0", lambda x: 0 <= x < math.inf)]
Share = Annotated[float, Rule("a number from 0 to 1", lambda x: 0 <= x <= 1)]
Fraction = Annotated[float, Rule("a number between 0 and 1", lambda x: 0 < x < 1)]
Colour = Annotated[list, Rule("[r,g,b]", lambda c: len(c) == 3 and all(v in range(256) for v in c))]
Amp = bool | Literal["bf16", "fp16"]


def _numbers(count: int) -> Rule:
    return Rule(
        f"a list of {count} numbers above 0",
        lambda values: len(values) == count and all(isinstance(v, int | float) and v > 0 for v in values),
    )


@dataclass
class RunConfig:
    dir: str | None


@dataclass
class DataConfig:
    root: str | None
    val_root: str | None
    val_fraction: Fraction
    split_seed: Natural
    annotations: str | None
    val_annotations: str | None
    split: Literal["val", "test", "train"]
    layout: Literal["auto", "coco", "yolo", "labelme", "voc", "cityscapes", "masks", "via", "geojson", "imagej", "rle"]
    mask_folder: str | None
    mask_suffix: str | None
    class_folders: bool
    class_field: str | None
    rle_order: Literal["auto", "columns", "rows"]
    smoothed: bool
    inverted: bool
    only_classes: list | None
    single_class: bool
    group: str | None
    unlisted: Literal["skip", "train"]
    masks: Literal["auto", "binary", "instances", "classes"]
    background: int | Colour
    void: int | Colour | None
    classes: list | dict | str | None
    min_area: Natural
    unlabelled: Literal["auto", "skip", "background"]
    crowds: Literal["auto", "ignore", "objects"]
    skip_bad: bool
    image_size: Side | None
    short_side: Side | None
    scale: Positive | None


@dataclass
class AugmentConfig:
    hflip: Share
    vflip: Share
    rotate90: Share
    crop: Side | None
    scale_jitter: Amount
    colour: Share


@dataclass
class ModelConfig:
    name: Literal["maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"]
    weights: str
    engine: Literal["fast", "torchvision"]
    compile: bool
    trainable_layers: Annotated[int, Rule("a whole number from 0 to 5", lambda n: 0 <= n <= 5)]
    anchor_sizes: Annotated[list, _numbers(5)]
    anchor_ratios: Annotated[list, _numbers(3)]
    proposals: Count
    test_proposals: Count
    box_rois: Annotated[int, Rule("a whole number from 4", lambda n: n >= 4)]
    positive_fraction: Fraction
    mask_rois: Count
    max_detections: Count


@dataclass
class TrainConfig:
    epochs: Positive | None
    max_steps: Count | None
    max_minutes: Positive | None
    batch_size: Count
    accumulate: Count
    optimizer: Literal["adamw", "sgd"]
    lr: Positive
    backbone_lr_factor: Amount
    weight_decay: Amount
    warmup_steps: Natural
    clip_norm: Positive
    average: Annotated[float, Rule("a number from 0 to just under 1", lambda x: 0 <= x < 1)]
    repeat_threshold: Share
    amp: Amp
    workers: Natural
    validations: Count
    val_time_share: Share
    patience: Count | None
    save_every_seconds: Amount
    log_every_steps: Count


@dataclass
class EvaluateConfig:
    scorer: Literal["hotcoco", "pycocotools"]


@dataclass
class PredictConfig:
    score_threshold: Share
    amp: Amp
    tile_size: Annotated[int, Rule("a number of pixels from 128", lambda n: n >= 128)] | None
    flip: bool
    overlays: bool
    masks: bool


@dataclass
class Config:
    recipe: Literal["auto", "torchvision"]
    device: str
    seed: Natural
    resume: str | None
    checkpoint: str | None
    predictions: str | None
    input: str | None
    format: Literal["torchvision", "onnx"]
    run: RunConfig
    data: DataConfig
    augment: AugmentConfig
    model: ModelConfig
    train: TrainConfig
    evaluate: EvaluateConfig
    predict: PredictConfig

    def flat(self) -> dict[str, Any]:
        return flatten(asdict(self))

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        return configure({**self.flat(), **changes})


SECTIONS: dict[str, Any] = {field.name: field.type for field in fields(Config) if is_dataclass(field.type)}
TYPES: dict[str, Any] = {
    **{field.name: field.type for field in fields(Config) if field.name not in SECTIONS},
    **{f"{name}.{field.name}": field.type for name, section in SECTIONS.items() for field in fields(section)},
}


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """{"data": {"root": x}} as {"data.root": x}."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        is_section = name in SECTIONS and isinstance(value, Mapping)
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if is_section else {name: value}
    return flat


@cache
def defaults() -> dict[str, Any]:
    settings = read_yaml(bundled("conf") / "segtrain.yaml")
    del settings["defaults"]
    return flatten(settings)


def configure(settings: Mapping[str, Any]) -> Config:
    """The defaults with `settings` (dotted keys) laid over them, checked."""
    values = {key: _checked(key, value) for key, value in {**defaults(), **settings}.items()}
    sections = {
        name: section(**{field.name: values.pop(f"{name}.{field.name}") for field in fields(section)})
        for name, section in SECTIONS.items()
    }
    return Config(**values, **sections)


def relocated(settings: Mapping[str, Any], root: str) -> dict[str, Any]:
    """`settings` after their data.root, with all that lay inside it, has moved to `root`."""
    old = settings["data.root"] + os.sep
    inside = {key: path for key in DATA_PATHS if isinstance(path := settings[key], str) and path.startswith(old)}
    return {**settings, "data.root": root} | {
        key: os.path.join(root, path.removeprefix(old)) for key, path in inside.items()
    }


def require_known(key: str) -> None:
    if key not in TYPES:
        near = difflib.get_close_matches(key, TYPES, 1) or [known for known in TYPES if known.endswith(f".{key}")]
        hint = f"Did you mean {near[0]}?" if near else "--help lists the settings."
        raise SegtrainError(f"There is no setting called {key}. {hint}")


def is_text(key: str) -> bool:
    """Whether a setting holds free text, such as a path."""
    return str in _alternatives(TYPES[key])


def _checked(key: str, value: Any) -> Any:
    require_known(key)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, tuple):
        value = list(value)
    elif hasattr(value, "tolist"):  # NumPy's numbers fit neither YAML nor a checkpoint.
        value = value.tolist()
    kinds = _alternatives(TYPES[key])
    if value == AUTO == defaults()[key] or any(_fits(value, kind) for kind in kinds):
        return value
    raise SegtrainError(f"{key}={value!r} is not valid. It takes {' or '.join(map(_wording, kinds))}.")


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is Annotated:
        base, rule = get_args(kind)
        return _fits(value, base) and rule.holds(value)
    if isinstance(value, bool):
        return kind is bool
    return value != "" and isinstance(value, int | float if kind is float else kind)


def _wording(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    if get_origin(kind) is Annotated:
        return get_args(kind)[1].wording
    return {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "a map"}.get(kind, "null")
