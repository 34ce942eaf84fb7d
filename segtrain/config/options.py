"""What the user asks for: the type and range of every setting. The values and meanings are in conf/segtrain.yaml."""

import difflib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Final, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from segtrain.errors import SegtrainError
from segtrain.runtime.files import bundled, read_yaml

AUTO: Final = "auto"
DATA_PATHS = "data.root", "data.val_root", "data.annotations", "data.val_annotations", "data.classes"
SIZE_KEYS = "data.scale", "data.image_size", "data.short_side"
MOST_CHANNELS, MOST_RUNS = 16, 100
PIXEL_KEYS = "data.channels", "data.intensity"
LENGTH_KEYS = "train.epochs", "train.max_steps", "train.max_minutes"


def _not_empty(text: str) -> str:
    """pydantic's own check of length refuses a path that is not UTF-8."""
    if not text:
        raise ValueError("is empty")
    return text


def _rising_pair(values: list[float]) -> list[float]:
    if len(values) != 2 or values[0] >= values[1]:
        raise ValueError
    return values


# pydantic checks each range. The text beside it words the message.
Auto = Literal["auto"]
Text = Annotated[str, AfterValidator(_not_empty), "text"]
Count = Annotated[int, Field(ge=1), "a whole number from 1"]
Natural = Annotated[int, Field(ge=0, lt=2**63), "a whole number from 0"]
Side = Annotated[int, Field(ge=32, le=32768), "a number of pixels from 32 to 32768"]
Positive = Annotated[float, Field(gt=0), "a number above 0"]
Amount = Annotated[float, Field(ge=0), "a number from 0"]
Share = Annotated[float, Field(ge=0, le=1), "a number from 0 to 1"]
Fraction = Annotated[float, Field(gt=0, lt=1), "a number between 0 and 1"]
Colour = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(min_length=3, max_length=3), "[r,g,b]"]
Stages = Annotated[int, Field(ge=0, le=5), "a whole number from 0 to 5"]
AnchorSizes = Annotated[list[Count | Positive], Field(min_length=5, max_length=5), "a list of 5 numbers above 0"]
AnchorRatios = Annotated[list[Positive], Field(min_length=3, max_length=3), "a list of 3 numbers above 0"]
RoiCount = Annotated[int, Field(ge=4), "a whole number from 4"]
MaskPool = Annotated[int, Field(ge=4, le=56), "a whole number from 4 to 56"]
Margin = Annotated[float, Field(ge=0, le=0.5), "a number from 0 to 0.5"]
SharesByClass = Annotated[dict[str, Share], "one for each of some classes, such as {crack:0.3,dent:0.6}"]
Paths = Annotated[list[Text], "a list of folders"]
Formats = Annotated[list[Literal["geojson", "imagej"]], "a list of geojson and imagej, such as [geojson]"]
Runs = Annotated[list[Text], Field(min_length=2, max_length=MOST_RUNS), "a list of 2 to 100 run folders"]
ClassNames = Annotated[list[str | int], "a list of class names, such as [crack], or []"]
Decay = Annotated[float, Field(ge=0, lt=1), "a number from 0 to just under 1"]
TileSide = Annotated[int, Field(ge=128), "a number of pixels from 128"]
ClassChoice = Annotated[list[str | int | Colour], Field(min_length=1), "a list of names or values, such as [car,bus]"]
Channels = Annotated[
    list[Annotated[int, Field(ge=0)]],
    Field(min_length=1, max_length=MOST_CHANNELS),
    "a list of 1 to 16 channels, from 0",
]
ValueRange = Annotated[list[float], AfterValidator(_rising_pair), "[low,high], with low under high"]
Amp = bool | Literal["auto", "bf16", "fp16"]
EngineName = Literal["fast", "torchvision"]
OptimiserName = Literal["muon", "adamw", "sgd"]
ScorerName = Literal["hotcoco", "pycocotools"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class RunOptions(Section):
    dir: Text | None


class DataOptions(Section):
    root: Text | None
    val_root: Text | None
    extra_roots: Paths
    val_fraction: Fraction
    split_seed: Natural
    group: Text | None
    annotations: Text | None
    val_annotations: Text | None
    split: Literal["val", "test", "train"]
    layout: Literal["auto", "coco", "yolo", "labelme", "voc", "cityscapes", "masks", "via", "geojson", "imagej", "rle"]
    mask_folder: Text | None
    mask_suffix: Text | None
    masks: Literal["auto", "binary", "instances", "classes"]
    background: int | Colour | Auto
    void: int | Colour | Auto | None
    smoothed: bool | Auto
    inverted: bool | Auto
    rle_order: Literal["auto", "columns", "rows"]
    classes: list | dict | Text | None
    class_folders: bool | Auto
    class_field: Text | None
    only_classes: ClassChoice | None
    single_class: bool
    min_area: Natural | Auto
    unlabelled: Literal["auto", "skip", "background"]
    unlisted: Literal["skip", "train"]
    crowds: Literal["auto", "ignore", "objects"]
    skip_bad: bool
    channels: Channels | None
    intensity: ValueRange | Auto
    image_size: Side | Auto | None
    short_side: Side | Auto | None
    scale: Positive | Auto | None


class AugmentOptions(Section):
    hflip: Share
    vflip: Share
    rotate90: Share
    crop: Side | Auto | None
    scale_jitter: Amount | Auto
    colour: Share | Auto
    crops_by_objects: bool | Auto


class ModelOptions(Section):
    name: Literal["maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"]
    weights: Text
    engine: EngineName
    compile: bool
    trainable_layers: Stages | Auto
    anchor_sizes: AnchorSizes | Auto
    anchor_ratios: AnchorRatios | Auto
    proposals: Count | Auto
    test_proposals: Count | Auto | None
    box_rois: RoiCount | Auto
    positive_fraction: Fraction | Auto
    mask_rois: Count | Auto
    max_detections: Count | Auto
    mask_pool: MaskPool | Auto
    mask_margin: Margin | Auto
    outline_head: bool | Auto
    pixel_classes: ClassNames | Auto
    balanced_rois: bool | Auto
    quality_scores: bool | Auto


class TrainOptions(Section):
    epochs: Positive | None
    max_steps: Count | None
    max_minutes: Positive | None
    batch_size: Count | Auto
    accumulate: Count
    optimizer: OptimiserName | Auto
    lr: Positive | Auto
    backbone_lr_factor: Amount | Auto
    weight_decay: Amount | Auto
    warmup_steps: Natural | Auto
    clip_norm: Positive
    average: Decay | Auto
    repeat_threshold: Share | Auto
    amp: Amp
    workers: Natural | Auto
    cache_gb: Amount
    validations: Count | Auto
    val_time_share: Share
    patience: Count | None
    save_every_seconds: Amount
    log_every_steps: Count


class EvaluateOptions(Section):
    scorer: ScorerName


class PredictOptions(Section):
    score_threshold: Share | Auto | SharesByClass
    amp: Amp
    min_objectness: Share
    tile_size: TileSide | Auto | None
    flip: bool
    suppress_duplicates: bool | Auto
    overlays: bool
    masks: bool
    formats: Formats


class ExportOptions(Section):
    int8: bool


class Options(Section):
    recipe: Literal["auto", "torchvision"]
    device: Text
    seed: Natural
    resume: Text | None
    checkpoint: Text | None
    predictions: Text | None
    input: Text | None
    runs: Runs | None
    format: Literal["torchvision", "onnx"]
    run: RunOptions
    data: DataOptions
    augment: AugmentOptions
    model: ModelOptions
    train: TrainOptions
    evaluate: EvaluateOptions
    predict: PredictOptions
    export: ExportOptions
    given: frozenset[str] = Field(exclude=True)  # the keys that the user set, even if to the default

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        return configure({**self.flat(), **changes}, self.given)


_FIELDS = {
    name: kind for name, kind in get_type_hints(Options, include_extras=True).items() if name in Options.model_fields
}
SECTIONS = {name: kind for name, kind in _FIELDS.items() if isinstance(kind, type) and issubclass(kind, Section)}
TYPES: dict[str, Any] = {name: kind for name, kind in _FIELDS.items() if name not in (*SECTIONS, "given")} | {
    f"{name}.{key}": kind for name, section in SECTIONS.items() for key, kind in section.__annotations__.items()
}


def configure(settings: Mapping[str, Any], given: Iterable[str] | None = None) -> Options:
    """The defaults with `settings` (dotted keys) laid over them, checked. All count as `given`, unless that says."""
    for key in settings:
        require_known(key)
    values = defaults() | {key: _plain(value) for key, value in settings.items()}
    try:
        return Options.model_validate(nest(values) | {"given": frozenset(settings if given is None else given)})
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        key = f"{place[0]}.{place[1]}" if place[0] in SECTIONS else str(place[0])
        takes = " or ".join(map(_wording, _alternatives(TYPES[key])))
        raise SegtrainError(f"{key}={values[key]!r} is not valid. It takes {takes}.") from None


@cache
def defaults() -> dict[str, Any]:
    settings = read_yaml(bundled("conf") / "segtrain.yaml")
    del settings["defaults"]
    return flatten(settings)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """{"data": {"root": x}} as {"data.root": x}."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if name in SECTIONS and isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def require_known(key: str) -> None:
    if key not in TYPES:
        elsewhere = [known for known in TYPES if known.endswith("." + key.rpartition(".")[2])]
        near = elsewhere if len(elsewhere) == 1 else difflib.get_close_matches(key, TYPES, 1) or elsewhere
        hint = f"Did you mean {near[0]}?" if near else "--help lists the settings."
        raise SegtrainError(f"There is no setting called {key}. {hint}")


def is_text(key: str) -> bool:
    """Whether a setting holds free text, such as a path."""
    return Text in _alternatives(TYPES[key])


def _plain(value: Any) -> Any:
    """Paths, tuples and NumPy's numbers fit neither YAML nor a checkpoint."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _wording(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) is Annotated:
        return get_args(kind)[-1]
    return {bool: "true or false", int: "a whole number", list: "a list", dict: "a map"}.get(kind, "null")
