"""What a training run will do: `Options` once the plan has filled them in. Nothing here says "auto"."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from segtrain.config.options import EngineName, OptimiserName, ScorerName, flatten
from segtrain.structures import Resize

Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class AugmentConfig:
    hflip: float
    vflip: float
    rotate90: float
    crop: int | None
    scale_jitter: float
    colour: float
    crops_by_objects: bool = False


@dataclass(frozen=True)
class ModelConfig:
    name: str
    weights: str  # coco, imagenet, none or a file
    engine: EngineName
    compile: bool
    trainable_layers: int
    anchor_sizes: list[float]
    anchor_ratios: list[float]
    proposals: int
    test_proposals: int | None  # None follows what each image holds
    box_rois: int
    positive_fraction: float
    mask_rois: int
    max_detections: int
    mask_pool: int
    mask_margin: float
    outline_head: bool
    pixel_classes: list[str]
    balanced_rois: bool
    quality_scores: bool


@dataclass(frozen=True)
class Length:
    """The first limit that is reached ends the run. At least one is set."""

    epochs: float | None
    max_steps: int | None
    max_minutes: float | None


@dataclass(frozen=True)
class OptimiserConfig:
    optimizer: OptimiserName
    lr: float
    backbone_lr_factor: float
    weight_decay: float
    warmup_steps: int
    clip_norm: float
    average: float  # the decay of the exponential moving average (EMA) of the weights; 0 keeps none


@dataclass(frozen=True)
class LoopConfig:
    batch_size: int
    accumulate: int
    repeat_threshold: float
    validations: int
    val_time_share: float
    patience: int | None
    save_every_seconds: float
    log_every_steps: int


@dataclass(frozen=True)
class ValidationConfig:
    scorer: ScorerName
    tile_size: int | None
    tile_overlap: int
    flip: bool
    min_objectness: float
    suppress_duplicates: bool | None  # None leaves it to the labels and the scores
    score_threshold: float | None  # to save with the model; None takes the best on the validation images


@dataclass(frozen=True)
class MachineConfig:
    """Settled anew by each process, and never recorded, so that a run can go on elsewhere."""

    precision: Precision
    inference_precision: Precision
    workers: int
    cache_gb: float


@dataclass(frozen=True)
class RunConfig:
    seed: int
    resize: Resize
    cut_labels: tuple[int, ...]  # of long classes, which crops cut into pieces
    augment: AugmentConfig
    model: ModelConfig
    quiet_predictors: bool  # the class layers start near zero, and not as stock's do
    length: Length
    optimiser: OptimiserConfig
    loop: LoopConfig
    validation: ValidationConfig
    machine: MachineConfig

    def as_settings(self) -> dict[str, Any]:
        """The settings, by dotted key, from which the plan would make this very run again."""
        resize = self.resize
        return flatten(
            {
                "data": {"scale": resize.scale, "image_size": resize.long_side, "short_side": resize.short_side},
                "augment": asdict(self.augment),
                "model": asdict(self.model),
                "train": asdict(self.length) | asdict(self.optimiser) | asdict(self.loop),
                "predict": {"tile_size": self.validation.tile_size},
            }
        )
