"""The results of `predict`, kept on disk a picture at a time. The tables are made from it, and it outlives a kill."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from segtrain.prediction.measurements import Row, image_columns, object_columns
from segtrain.rle import Entry
from segtrain.runtime.files import json_lines, replacing
from segtrain.runtime.outputs import Outputs, Stamp
from segtrain.runtime.sheets import as_csv

TABLES = "predictions.json", "images.json", "objects.csv", "images.csv"
TABLE_TIME_SHARE = 0.03  # The tables are written again as often as this share of the time allows.


class Done(TypedDict):
    """One picture's results."""

    name: str
    stem: str  # of its output files
    stamp: list[int]  # of the picture's file
    size: list[int]
    hit_limit: bool
    files: list[str]  # that were written for it
    entries: list[Entry]
    channels: int  # of the picture's file
    rows: list[Row]  # of objects.csv
    totals: Row  # of images.csv


class Journal:
    """A file of JSON lines: the job, then a `Done` for each picture."""

    def __init__(
        self, outputs: Outputs, job: dict[str, Any], categories: list[Entry], pictures: Mapping[str, tuple[str, Stamp]]
    ) -> None:
        """`pictures` gives the stem and stamp of each picture, in order. Earlier results count if those still hold."""
        self.outputs, self.job, self.categories, self.pictures = outputs, job, categories, pictures
        self.path = outputs.folder / ".segtrain-journal"
        self.objects = self._channels = 0
        self.files: list[str] = []
        self.at_the_limit: list[str] = []
        self._names: set[str] = set()
        for done in self._earlier():
            self._count(done)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def was_begun(self) -> bool:
        """Whether this very job has run here before, and not finished."""
        return next(json_lines(self.path), None) == self.job

    def begin(self) -> None:
        """Drop from the file all that does not count."""
        with replacing(self.path) as file:
            file.write(_line(self.job))
            file.writelines(_line(done) for done in self._earlier() if done["name"] in self)

    def add_all(self, results: Iterable[Done]) -> None:
        """The tables are written from time to time, and however this ends."""
        next_tables = 0.0
        try:
            for done in results:
                with self.path.open("ab") as file:
                    file.write(_line(done))
                self._count(done)
                if (began := time.monotonic()) >= next_tables:
                    self.write_tables()
                    next_tables = began + (time.monotonic() - began) / TABLE_TIME_SHARE
        finally:
            self.write_tables()

    def remove(self) -> None:
        self.path.unlink()

    def write_tables(self) -> None:
        """Of the pictures done so far. Only one picture's results are in memory at a time."""
        ids, images = {name: number for number, name in enumerate(self.pictures, 1)}, []
        columns, writing = object_columns(self._channels), self.outputs.writing
        with writing(TABLES[0]) as predictions, writing(TABLES[2]) as table, writing(TABLES[3]) as totals:
            totals.write(as_csv([image_columns([category["name"] for category in self.categories])]))
            separator = b""
            predictions.write(b"[")
            table.write(as_csv([columns]))
            for done in self._all():
                name, (height, width) = done["name"], done["size"]
                image_id = ids.setdefault(name, len(ids) + 1)
                images.append(
                    {"id": image_id, "file_name": name, "height": height, "width": width, "objects": len(done["rows"])}
                )
                for entry in done["entries"]:
                    predictions.write(
                        separator + json.dumps(entry | {"image_id": image_id, "file_name": name}).encode()
                    )
                    separator = b", "
                table.write(as_csv(row + [""] * (len(columns) - len(row)) for row in done["rows"]))
                totals.write(as_csv([done["totals"]]))
            predictions.write(b"]\n")
        self.outputs.write_json(TABLES[1], {"images": images, "categories": self.categories})

    def _all(self) -> Iterator[Done]:
        lines = json_lines(self.path)
        if next(lines, None) == self.job:
            yield from lines

    def _earlier(self) -> Iterator[Done]:
        for done in self._all():
            is_current = self.pictures.get(done["name"]) == (done["stem"], tuple(done["stamp"]))
            if is_current and all((self.outputs.folder / name).exists() for name in done["files"]):
                yield done

    def _count(self, done: Done) -> None:
        self._names.add(done["name"])
        self.objects += len(done["rows"])
        self._channels = max(self._channels, done["channels"])
        self.files += done["files"]
        if done["hit_limit"]:
            self.at_the_limit.append(done["name"])


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
