"""A scanned data set, in a few flat arrays.

Arrays, unlike Python objects, are never written to when read, so forked loader workers share one copy.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, fields
from typing import IO, NamedTuple

import numpy as np

from segtrain import rle
from segtrain.data.records import SPLITS
from segtrain.structures import Instances, Mask

IMAGE = np.dtype(
    [("height", "i4"), ("width", "i4"), ("split", "i1"), ("digest", "i8"), ("first", "i8"), ("count", "i4")]
)
OBJECT = np.dtype([("box", "i4", 4), ("label", "i4"), ("crowd", "?"), ("area", "i8"), ("end", "i8")])
LIKENESS = np.dtype([("group", "i4"), ("look", "u4")])  # shared with its twins; a hash of its thumbnail
NO_SPLIT = -1


@dataclass
class Findings:
    """How a data set was understood, and what is odd about it."""

    layout: str
    reading: str | None
    class_names: list[str]
    category_ids: dict[str, list[int | str]]  # the user's own, of each class, by the split that a folder gives
    intensity: tuple[float, float] | None
    problems: list[str] = field(default_factory=list)  # files that cannot be used
    notes: list[str] = field(default_factory=list)
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # files and listed names, by the reason


class Packed(NamedTuple):
    """One picture's objects: rows of OBJECT, and their masks' RLE, each within its own box."""

    rows: np.ndarray
    runs: bytes

    @classmethod
    def of(cls, masks: list[Mask], crowd: list[bool]) -> "Packed":
        texts = [rle.encode(Mask(0, 0, mask.pixels), mask.pixels.shape)["counts"].encode() for mask in masks]
        rows = np.zeros(len(masks), OBJECT)
        if masks:
            rows["box"], rows["crowd"] = [mask.box for mask in masks], crowd
            rows["area"], rows["end"] = [mask.area for mask in masks], np.cumsum([len(text) for text in texts])
        return cls(rows, b"".join(texts))

    def kept(self, chosen: np.ndarray) -> "Packed":
        lengths = np.diff(self.rows["end"], prepend=0)
        rows = self.rows[chosen]
        rows["end"] = lengths[chosen].cumsum()
        return Packed(rows, np.frombuffer(self.runs, np.uint8)[np.repeat(chosen, lengths)].tobytes())


@dataclass
class Catalog:
    findings: Findings
    images: np.ndarray  # IMAGE rows; an image's objects are `count` rows from `first`
    likeness: np.ndarray  # LIKENESS rows, for each image
    paths: np.ndarray  # bytes, for each image
    names: np.ndarray
    ids: np.ndarray  # JSON: the user's image id, or null
    objects: np.ndarray  # OBJECT rows; an object's runs reach from the previous row's `end` to its own
    runs: np.ndarray  # uint8

    def path(self, index: int) -> str:
        return os.fsdecode(self.paths[index])

    def name(self, index: int) -> str:
        return self.names[index].decode()

    def given_split(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.images["split"] == SPLITS.index(split))

    def owners(self) -> np.ndarray:
        """The image of each object."""
        return np.repeat(np.arange(len(self.images)), self.images["count"])

    def rows(self, index: int) -> np.ndarray:
        image = self.images[index]
        return np.arange(image["first"], image["first"] + image["count"])

    def instances(self, rows: np.ndarray) -> Instances:
        objects, masks = self.objects[rows], []
        starts = np.where(rows > 0, self.objects["end"][rows - 1], 0) if len(rows) else rows
        for (x0, y0, x1, y1), start, end in zip(objects["box"].tolist(), starts.tolist(), objects["end"].tolist()):
            masks.append(Mask(x0, y0, rle.decode_whole(self.runs[start:end].tobytes(), (y1 - y0, x1 - x0))))
        return Instances.from_masks(masks, objects["label"], objects["crowd"])

    def fingerprint(self) -> str:
        """Changes with any picture, label or given split, and not with where the folder is."""
        digest = hashlib.sha1(json.dumps(self.findings.class_names).encode())
        for array in (self.images, self.objects, self.runs):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def save(self, file: IO[bytes], stamp: str) -> None:
        arrays = {one.name: getattr(self, one.name) for one in fields(self)[1:]}
        np.savez(file, stamp=stamp, findings=json.dumps(asdict(self.findings)), **arrays)

    @classmethod
    def load(cls, path: os.PathLike, stamp: str) -> "Catalog | None":
        """The saved catalog, if it was saved with this stamp."""
        with np.load(path) as saved:
            if str(saved["stamp"]) != stamp:
                return None
            findings = Findings(**json.loads(str(saved["findings"])))
            findings.intensity = findings.intensity and (findings.intensity[0], findings.intensity[1])
            return cls(findings, *(saved[one.name] for one in fields(cls)[1:]))
