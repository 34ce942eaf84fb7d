"""What a layout finds in a folder: pictures, and where their labels are. No pixels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from segtrain.data.label_maps import LabelMap
from segtrain.data.masks.reading import Reading
from segtrain.data.names import folder_of
from segtrain.data.tree import Tree
from segtrain.structures import Mask, Size

SPLITS = ("train", "val", "test")
OBJECT = "object"  # the class of labels that name none
UNCLASSIFIED = "unclassified"  # of an object that has no class, in a form where others may have one
MAX_OBJECTS = 100_000


class Labelled(NamedTuple):
    """One object or region. A crowd region with no class is void."""

    class_name: str | None
    mask: Mask
    crowd: bool = False


class Drawn(NamedTuple):
    """One picture's labels, and the size of the canvas that they were drawn on, if they state one."""

    size: Size | None
    objects: list[Labelled]
    lossy: bool = False  # so that specks are noise
    events: tuple[str, ...] = ()  # what was done in reading them, by the names in inspection.EVENTS


class Labels(ABC):
    """One picture's labels, not yet read. `path` is the file to name if they are at fault."""

    path: str

    def files(self) -> list[str]:
        """Every file that they are read from."""
        return [self.path]

    def value_files(self) -> list[str]:
        """The mask files whose values need a `Reading`."""
        return []

    def meanings(self, reading: Reading) -> set[str]:
        """What makes one object, in words, where the form leaves that open."""
        return set()

    @abstractmethod
    def read(self, picture_size: Size, reading: Reading) -> Drawn: ...


@dataclass(slots=True)
class Negative(Labels):
    """A picture that is known to hold no object, though no file says so."""

    path: str

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        return Drawn(picture_size, [])


@dataclass(slots=True)
class Record:
    path: str
    name: str  # as results call it: the user's own file_name, or the path under the root
    split: str | None
    labels: Labels | None  # None for an unlabelled picture
    image_id: int | str | None = None

    @classmethod
    def of(cls, tree: Tree, picture: str, labels: Labels | None) -> "Record":
        """With the name and the split that its place in the tree gives it."""
        return cls(tree.path(picture), picture, tree.split_of(folder_of(picture)), labels)


@dataclass
class Listing:
    layout: str
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should look into
    decisions: list[str] = field(default_factory=list)  # how the layout was understood, for the summary
    consulted: list[str] = field(default_factory=list)  # files that were read besides the records' own
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # paths and listed names, by the reason
    class_order: list[str] = field(default_factory=list)  # names that the labels themselves put in order
    category_ids: dict[str | None, dict[str, int]] = field(default_factory=dict)  # the user's, by split and name
    label_map: LabelMap | None = None  # names that the layout implies
    possible_classes: list[str] = field(default_factory=list)  # folders that may be classes, and are not taken so
    numbered_classes: bool = False  # the labels give classes as numbers, which a label map in the folder may name
    unlabelled_is_background: bool = False
    class_masks: bool = False  # the layout itself says that mask values are classes, with 255 as void
    several_masks: bool = False  # to a picture

    def pass_over(self, reason: str, paths: Iterable[str]) -> None:
        """`reason` is a plural noun phrase, such as "pictures without labels"."""
        if listed := list(paths):
            self.passed_over.setdefault(reason, []).extend(listed)

    def leave_out(self, reason: str, records: list[Record]) -> None:
        """Pass over some of the records, and their label files with them."""
        leaving = set(map(id, records))
        self.records = [record for record in self.records if id(record) not in leaving]
        self.pass_over(reason, (record.path for record in records))
        self.consulted += [path for record in records if record.labels for path in record.labels.files()]

    def lacks_picture(self, path: str) -> None:
        self.fault(path, "these labels have no picture. Put the picture back, or remove them.")

    def fault(self, path: str, reason: str) -> None:
        self.problems.append(f"{path}: {reason}")
        self.consulted.append(path)
