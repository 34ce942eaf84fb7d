"""What a layout finds in a folder: pictures, and where their labels are. No pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from segtrain.data.label_maps import LabelMap
from segtrain.data.mask_values import Reading
from segtrain.structures import Mask, Size

SPLITS = ("train", "val", "test")
OBJECT = "object"  # the class of masks that name none
MAX_OBJECTS = 100_000


class Labelled(NamedTuple):
    """One object or region. A crowd region with no class is void."""

    class_name: str | None
    mask: Mask
    crowd: bool = False


class Drawn(NamedTuple):
    """One picture's labels, and the size of the canvas that they were drawn on."""

    size: Size
    objects: list[Labelled]
    lossy: bool = False


class Labels(ABC):
    """One picture's labels, not yet read. `path` is the file to name if they are at fault."""

    path: str

    def value_files(self) -> list[str]:
        """The mask files whose values need a `Reading`."""
        return []

    @abstractmethod
    def read(self, picture_size: Size, reading: Reading) -> Drawn: ...


@dataclass(slots=True)
class Record:
    path: str
    name: str  # as results call it: the user's own file_name, or the path under the root
    split: str | None
    labels: Labels | None  # None for an unlabelled picture
    image_id: int | str | None = None


@dataclass
class Listing:
    layout: str
    records: list[Record]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    class_order: list[str] = field(default_factory=list)  # names that the labels themselves put in order
    category_ids: dict[str | None, dict[str, int]] = field(default_factory=dict)  # the user's, by split and name
    unlabelled_is_background: bool = False
    class_masks: bool = False  # the layout itself says that mask values are classes, with 255 as void
    several_masks: bool = False  # to a picture
    label_map: LabelMap | None = None  # names that the layout implies


def no_picture(path: str) -> str:
    return f"{path}: these labels have no picture. Put the picture back, or remove them."
