"""Everything, besides its weights, that makes one trained model what it is."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from segtrain.batch import NO_MAPS, WantedMaps
from segtrain.pictures.preprocess import Preprocess
from segtrain.structures import Resize, round_up

V2 = "maskrcnn_resnet50_fpn_v2"
STOCK_PROPOSALS, STOCK_DETECTIONS, STOCK_MASK_POOL = 1000, 100, 14
LOWEST_SCORE = 0.05  # stock torchvision's, and what AP is measured down to
PROPOSALS_PER_DETECTION = 3
BY_AREA = 0  # in place of a limit: as many as the picture has room for
LEAST_ROOM, PIXELS_PER_OBJECT = 100, 64
ROOM_FOR_MISTAKES = 1.2  # detections for each object of the fullest picture
_TUPLES = "anchor_sizes", "anchor_ratios", "cut_labels", "pixel_labels"


@dataclass(frozen=True)
class Limits:
    """How much one pass of inference may find in one picture or tile."""

    proposals: int = BY_AREA
    detections: int = BY_AREA
    min_score: float = LOWEST_SCORE
    min_objectness: float = 0.0  # of a proposal

    def on(self, pixels: int) -> "Limits":
        """For a picture of that many pixels, with each `BY_AREA` made a number."""
        room = LEAST_ROOM + pixels // PIXELS_PER_OBJECT
        return replace(self, proposals=self.proposals or room, detections=self.detections or room)


@dataclass(frozen=True)
class ModelSpec:
    """The defaults are stock torchvision's."""

    class_names: list[str]
    name: str = "maskrcnn_resnet50_fpn"
    frozen_norm: bool = True  # the ResNet's BatchNorm keeps its statistics
    norm_eps: float = 1e-5
    trainable_layers: int = 3
    anchor_sizes: tuple[float, ...] = (32, 64, 128, 256, 512)
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    proposals: int = 2000
    test_proposals: int = STOCK_PROPOSALS  # or BY_AREA
    box_rois: int = 512
    positive_fraction: float = 0.25
    mask_rois: int = 128
    max_detections: int = STOCK_DETECTIONS
    mask_geometry: str = "aligned"  # or "stock": how targets were drawn, and so how masks are pasted
    preprocess: Preprocess = Preprocess(Resize(long_side=1333, short_side=800))  # noqa: RUF009 (it is immutable)
    tile_size: int | None = None  # pictures larger than this, once resized, are tiled
    tile_overlap: int = 0
    cut_labels: tuple[int, ...] = ()  # of long classes, which training's crops cut into pieces
    mask_pool: int = STOCK_MASK_POOL  # bins along a side of a mask RoI; the mask's grid has twice as many cells
    mask_margin: float = 0.0  # a mask RoI is its box grown by this share on each side
    suppress_duplicates: bool = False  # by their masks; each validation settles it
    # The fast engine alone has the rest.
    outline_head: bool = False
    pixel_labels: tuple[int, ...] = ()  # of classes whose objects are the connected parts of the head's class maps
    balanced_rois: bool = False  # training shares its RoIs more evenly among objects and classes
    quality_scores: bool = False  # a score says how well the box and the mask fit, besides how sure the class is

    def as_stock(self) -> "ModelSpec":
        """What torchvision's own forward pass makes of the model."""
        return replace(self, outline_head=False, pixel_labels=(), balanced_rois=False, quality_scores=False)

    @property
    def wanted_maps(self) -> WantedMaps:
        return WantedMaps(len(self.class_names), self.pixel_labels) if self.outline_head else NO_MAPS

    @property
    def pixel_classes(self) -> list[str]:
        return [self.class_names[label - 1] for label in self.pixel_labels]

    @property
    def joined_labels(self) -> tuple[int, ...]:
        """Of the classes that are detected in pieces, which are joined across tiles."""
        return tuple(label for label in self.cut_labels if label not in self.pixel_labels)

    def limits(self, detections: int | None = None, proposals: int | None = None) -> Limits:
        """The model's own, or others. Its count of proposals was chosen for no more detections than its own."""
        if detections is None:
            detections = self.max_detections
        if proposals is None:
            proposals = self.test_proposals if BY_AREA < detections <= self.max_detections else BY_AREA
        return Limits(proposals, detections)

    def stock_options(self) -> dict[str, Any]:
        """Keyword arguments for torchvision's model builders."""
        test_proposals = self.test_proposals or max(STOCK_PROPOSALS, PROPOSALS_PER_DETECTION * self.max_detections)
        return {
            "num_classes": len(self.class_names) + 1,
            "rpn_pre_nms_top_n_train": self.proposals,
            "rpn_post_nms_top_n_train": self.proposals,
            "rpn_pre_nms_top_n_test": test_proposals,
            "rpn_post_nms_top_n_test": test_proposals,
            "box_batch_size_per_image": self.box_rois,
            "box_positive_fraction": self.positive_fraction,
            "box_detections_per_img": self.max_detections,
        }

    def stock_anchors(self) -> dict[str, Any]:
        """Keyword arguments for torchvision's AnchorGenerator."""
        return {"sizes": [(size,) for size in self.anchor_sizes], "aspect_ratios": [tuple(self.anchor_ratios)] * 5}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelSpec":
        """From a checkpoint, or from JSON, which has no tuples."""
        values = values | {name: tuple(values[name]) for name in _TUPLES if name in values}
        return cls(**{**values, "preprocess": Preprocess.from_dict(values["preprocess"])})


STOCK = ModelSpec([])


def detection_limit(most_objects: int) -> int:
    """COCO's 100, unless an image holds more: then room for them all, and for some mistakes."""
    return STOCK_DETECTIONS if most_objects <= STOCK_DETECTIONS else round_up(ROOM_FOR_MISTAKES * most_objects, 50)
