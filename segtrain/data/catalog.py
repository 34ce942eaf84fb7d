"""A scanned data set, in a few flat arrays.

Arrays, unlike Python objects, are never written to when read, so forked loader workers share one copy.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import IO, Any, NamedTuple

import numpy as np

from segtrain import rle
from segtrain.data import twins
from segtrain.data.records import SPLITS
from segtrain.structures import Box, Instances, Mask, Size, nearest_sources

IMAGE = np.dtype(
    [("height", "i4"), ("width", "i4"), ("split", "i1"), ("digest", "i8"), ("first", "i8"), ("count", "i4")]
)
OBJECT = np.dtype([("box", "i4", 4), ("label", "i4"), ("crowd", "?"), ("area", "i8"), ("end", "i8")])
LIKENESS = np.dtype([("group", "i4"), ("look", "u4")])  # shared with its twins; a hash of its thumbnail
NO_SPLIT, EXTRA = -1, -2  # The second is from data.extra_roots, and only ever trains.
WHOLE_DECODE_GAIN = 8  # Decoding a whole mask costs about this many times less for each pixel than looking some up.


@dataclass
class Findings:
    """How a data set was understood, and what is odd about it."""

    layout: str
    reading: str | None
    class_names: list[str]
    category_ids: dict[str, list[int | str]]  # the user's own, of each class, by the split that a folder gives
    preprocess: dict[str, Any]  # its channels and intensity, as `Preprocess.to_dict` gives them
    problems: list[str] = field(default_factory=list)  # files that cannot be used
    notes: list[str] = field(default_factory=list)
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # files and listed names, by the reason


class Packed(NamedTuple):
    """One picture's objects: rows of OBJECT, and their masks' RLE, each within its own box."""

    rows: np.ndarray
    runs: bytes
    thickness: np.ndarray  # float32, in pixels

    @classmethod
    def of(cls, masks: list[Mask], crowd: list[bool]) -> "Packed":
        texts = [rle.encode(Mask(0, 0, mask.pixels), mask.pixels.shape)["counts"].encode() for mask in masks]
        rows = np.zeros(len(masks), OBJECT)
        if masks:
            rows["box"], rows["crowd"] = [mask.box for mask in masks], crowd
            rows["area"], rows["end"] = [mask.area for mask in masks], np.cumsum([len(text) for text in texts])
        return cls(rows, b"".join(texts), np.array([mask.thickness for mask in masks], np.float32))

    def kept(self, chosen: np.ndarray) -> "Packed":
        lengths = np.diff(self.rows["end"], prepend=0)
        rows = self.rows[chosen]
        rows["end"] = lengths[chosen].cumsum()
        return Packed(
            rows, np.frombuffer(self.runs, np.uint8)[np.repeat(chosen, lengths)].tobytes(), self.thickness[chosen]
        )


@dataclass
class Catalog:
    findings: Findings
    images: np.ndarray  # IMAGE rows; an image's objects are `count` rows from `first`
    likeness: np.ndarray  # LIKENESS rows, for each image
    thumbnails: np.ndarray  # uint8 [I, twins.SIDE, twins.SIDE]
    paths: np.ndarray  # bytes, for each image
    names: np.ndarray
    ids: np.ndarray  # JSON: the user's image id, or null
    objects: np.ndarray  # OBJECT rows; an object's runs reach from the previous row's `end` to its own
    runs: np.ndarray  # uint8
    thickness: np.ndarray  # of each object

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

    def twin_groups(self) -> np.ndarray:
        """[I], the same number for pictures that are near-copies."""

        def truth(i: int) -> tuple[Instances, Size]:
            return self.instances(self.rows(i)), (int(self.images["height"][i]), int(self.images["width"][i]))

        return twins.twin_groups(self.thumbnails, self.images["count"] > 0, truth)

    def instances(self, rows: np.ndarray) -> Instances:
        objects = self.objects[rows]
        masks = [
            Mask(x0, y0, rle.decode_whole(runs, (y1 - y0, x1 - x0))) for (x0, y0, x1, y1), runs in self._packed(rows)
        ]
        return Instances.from_masks(masks, objects["label"], objects["crowd"])

    def instances_within(self, rows: np.ndarray, window: Box, grid: Size) -> Instances:
        """What lies inside `window`, on a `grid` that spans it. Of a large object, only those pixels are decoded."""
        left, top, right, bottom = window
        size, masks = (bottom - top, right - left), []
        for (x0, y0, x1, y1), runs in self._packed(rows):
            own_size = y1 - y0, x1 - x0
            if own_size[0] * own_size[1] < WHOLE_DECODE_GAIN * grid[0] * grid[1]:
                masks.append(Mask(x0, y0, rle.decode_whole(runs, own_size)).cropped(window).resized(size, grid))
            else:
                y, own_rows = nearest_sources(y0 - top, own_size[0], size[0], grid[0])
                x, own_columns = nearest_sources(x0 - left, own_size[1], size[1], grid[1])
                masks.append(Mask.tight(rle.decode_at(runs, own_size[0], own_rows, own_columns), x, y))
        return Instances.from_masks(masks, self.objects["label"][rows], self.objects["crowd"][rows])

    def pixel_of(self, row: int, number: int) -> np.ndarray:
        """The x and y of one of an object's pixels, which are numbered from 0 down its columns."""
        (((x0, y0, _, y1), runs),) = self._packed(np.array([row]))
        column, own_row = divmod(rle.position_of(runs, number), y1 - y0)
        return np.array([x0 + column, y0 + own_row])

    def _packed(self, rows: np.ndarray) -> Iterator[tuple[list[int], bytes]]:
        """Each object's box and runs."""
        starts = np.where(rows > 0, self.objects["end"][rows - 1], 0) if len(rows) else rows
        for box, start, end in zip(
            self.objects["box"][rows].tolist(), starts.tolist(), self.objects["end"][rows].tolist()
        ):
            yield box, self.runs[start:end].tobytes()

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
            return cls(findings, *(saved[one.name] for one in fields(cls)[1:]))
