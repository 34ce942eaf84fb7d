"""Kaggle's CSV of run lengths: a row for each object, with `start length` pairs that count pixels from 1."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from segtrain import rle
from segtrain.config.options import AUTO, DataOptions
from segtrain.data import tables
from segtrain.data.layouts.locating import Locator
from segtrain.data.layouts.shapes import CLASS_FIELDS, well_formed
from segtrain.data.masks import codes
from segtrain.data.masks.reading import Reading
from segtrain.data.names import stem_of, words
from segtrain.data.records import UNCLASSIFIED, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tables import Table
from segtrain.data.tree import Tree, spread
from segtrain.errors import BadFile, SegtrainError
from segtrain.pictures import decoding
from segtrain.structures import Mask, Size

_RUN_HEADINGS = "encodedpixels", "rle", "rlemask", "maskrle", "encoding", "annotation", "segmentation", "mask", "pixels"
_IMAGE_HEADINGS = "imageid", "image", "img", "imagename", "filename", "file", "id"
_JOINED_HEADINGS = "imageidclassid", "imagelabel"  # as in `a.jpg_3`
_RUNS = re.compile(r"\[?\d+([\s,]+\d+)+\]?")
_NO_RUNS = {"", "-1", "nan", "na", "n/a", "none", "null", "[]"}

# The order of the pixels is the one that puts the outlines on the pictures' edges.
PICTURES_STUDIED, OBJECTS_STUDIED = 24, 20
CLEARLY_SHARPER = 2.0  # times the other order's contrast, over all objects together
CLEAR_MAJORITY = 3.0  # standard deviations from an even vote among the objects


@dataclass(slots=True)
class Encoding:
    """What all of a data set's rows share."""

    by_rows: bool = False
    first_pixel: int = 1
    whole_classes: bool = False  # a row holds all of a class in its picture


@dataclass(slots=True)
class Rows(Labels):
    path: str
    rows: list[tuple[int, str, str]]  # line number, class name, runs
    size: Size | None  # if the table states it
    encoding: Encoding

    def meanings(self, reading: Reading) -> set[str]:
        if self.encoding.whole_classes:
            return {"each 8-connected region of a row is an object, so objects that touch are merged"}
        return {"each row is one object"}

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        objects = []
        for name, mask in self.masks(self.size or picture_size, self.encoding.by_rows):
            parts = codes.components(mask) if self.encoding.whole_classes else [mask]
            objects += [Labelled(name, part) for part in parts]
        return Drawn(self.size, objects)

    def masks(self, size: Size, by_rows: bool, most: int | None = None) -> list[tuple[str, Mask]]:
        masks = []
        for line, name, text in self.rows[:most]:
            with well_formed(self.path, f"line {line}"):
                masks.append((name, _decoded(text, size, by_rows, self.encoding.first_pixel)))
        return masks


def find(tree: Tree, options: DataOptions) -> Listing | None:
    names = [name for name in tree.ending(".csv", ".tsv") if "submission" not in words(stem_of(name))]
    paths = [options.annotations] if options.annotations else map(tree.path, names)
    found = [table for path in paths if (table := _table(path))]
    if not found:
        return None
    listing, encoding = Listing("run-length CSV", numbered_classes=True), Encoding()
    locator = Locator(tree, listing, given=bool(options.annotations))
    for table in found:
        locator.add(table.path, ((name, rows, None) for name, rows in _by_picture(table, options, encoding).items()))
    labelled = [(record, record.labels) for record in listing.records if isinstance(record.labels, Rows)]
    locator.add_unlabelled()

    if any(re.match(r"\[?0\D", text) for _, labels in labelled for _, _, text in labels.rows):
        encoding.first_pixel = 0
    most_rows = max((count for _, one in labelled for count in Counter(row[1] for row in one.rows).values()), default=0)
    encoding.whole_classes = most_rows <= 1 if options.masks == AUTO else options.masks != "instances"
    if options.rle_order == AUTO:
        encoding.by_rows = _runs_along_rows([pair for pair in labelled if pair[1].rows], found[0].path)
    else:
        encoding.by_rows = options.rle_order == "rows"
    direction = "along rows" if encoding.by_rows else "down columns"
    listing.decisions.append(f"Runs go {direction}, and count pixels from {encoding.first_pixel}.")
    return listing


def _table(path: str) -> Table | None:
    """The table, if it names pictures and holds runs. Other CSV files may be anything, and need not be readable."""

    def is_header(cells: list[str]) -> bool:
        return not {*_IMAGE_HEADINGS, *_JOINED_HEADINGS}.isdisjoint(cells) and not {*_RUN_HEADINGS}.isdisjoint(cells)

    with suppress(BadFile):
        if table := tables.read_table(path, is_header):
            column = table.column(*_RUN_HEADINGS) or 0
            return table if any(_RUNS.fullmatch(cell) for _, row in table.rows for cell in row[column:][:1]) else None
    return None


def _by_picture(table: Table, options: DataOptions, encoding: Encoding) -> dict[str, Rows]:
    table.require_even_rows()
    runs, joined = table.column(*_RUN_HEADINGS), table.column(*_JOINED_HEADINGS)
    image = table.column(*_IMAGE_HEADINGS) if joined is None else joined
    height, width = table.column("height", "imgheight"), table.column("width", "imgwidth")
    label = table.column(tables.heading(options.class_field)) if options.class_field else table.column(*CLASS_FIELDS)
    if options.class_field and label is None:
        raise BadFile(table.path, f"has no column {options.class_field!r}. Correct data.class_field.")
    assert runs is not None and image is not None

    rows: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    sizes = {}
    for line, cells in table.rows:
        name, class_name = cells[image], cells[label] if label is not None else ""
        if joined is not None:
            name, _, class_name = name.rpartition("_")
        if not name:
            raise BadFile(table.path, f"line {line} names no picture. Correct it.")
        if (number := tables.whole_number(class_name)) is not None:
            class_name = str(number)
        own = rows[name]  # A row without runs says that its picture has been looked at.
        if cells[runs].lower() not in _NO_RUNS:
            own.append((line, class_name or UNCLASSIFIED, cells[runs]))
        if height is not None and width is not None:
            size = tables.whole_number(cells[height]), tables.whole_number(cells[width])
            if size[0] and size[1]:
                sizes[name] = size[0], size[1]
    return {name: Rows(table.path, own, sizes.get(name), encoding) for name, own in rows.items()}


def _decoded(text: str, size: Size, by_rows: bool, first_pixel: int) -> Mask:
    numbers = np.array(text.strip("[]").replace(",", " ").split(), np.int64)
    if len(numbers) % 2:
        raise ValueError("its numbers are not pairs of a start and a length")
    starts, lengths = numbers[0::2] - first_pixel, numbers[1::2]
    bounds = np.concatenate(([0], np.stack((starts, starts + lengths), 1).ravel(), [size[0] * size[1]]))
    counts = np.diff(bounds)
    if counts[-1] < 0:
        raise ValueError(f"its runs pass the end of a picture of {size[1]} x {size[0]}")
    if (counts < 0).any():
        raise ValueError("its runs overlap or are out of order; each start counts from the picture's first pixel")
    if not by_rows:
        return rle.decode({"size": size, "counts": counts.tolist()})
    turned = rle.decode({"size": size[::-1], "counts": counts.tolist()})
    return Mask(turned.y, turned.x, turned.pixels.T)


def _runs_along_rows(labelled: list[tuple[Record, Rows]], path: str) -> bool:
    """Competitions differ, and nothing in the file says. In a square picture either order gives tidy shapes."""
    contrasts = []  # of each object, for each order: where it lies, and somewhere else
    for record, labels in spread(labelled, PICTURES_STUDIED):
        with suppress(BadFile):  # It is reported when it is used.
            values = decoding.decode(record.path).values
            size, elsewhere = labels.size or values.shape[:2], values[::-1, ::-1]
            down, along = (labels.masks(size, by_rows, OBJECTS_STUDIED) for by_rows in (False, True))
            for (_, first), (_, second) in zip(down, along):
                masks = [mask.resized(size, values.shape[:2]) for mask in (first, second)]
                contrasts.append([[_edge_contrast(picture, mask) for picture in (values, elsewhere)] for mask in masks])
    if not contrasts:
        return False
    scores = np.array(contrasts)
    for order, other in ((0, 1), (1, 0)):
        in_place = scores[:, order, 0]
        if _clearly_sharper(in_place, scores[:, other, 0]) and _clearly_sharper(in_place, scores[:, order, 1]):
            return bool(order)
    raise SegtrainError(
        f"{path}: its outlines do not clearly follow the pictures' edges, whether the runs go down columns or along "
        "rows. If the pictures were resized after labelling, add the old `height` and `width` as columns. Otherwise "
        "set data.rle_order=columns (the usual) or data.rle_order=rows, and look at `segtrain check`'s overlays."
    )


def _clearly_sharper(first: np.ndarray, second: np.ndarray) -> bool:
    """By far over all objects together, or for a clear majority of them."""
    both = np.maximum(first + second, 1e-12)
    votes = np.sign(first - second)
    by_far = (first / both).sum() > CLEARLY_SHARPER * (second / both).sum()
    return bool(by_far or votes.sum() > CLEAR_MAJORITY * np.sqrt(np.count_nonzero(votes)))


def _edge_contrast(values: np.ndarray, mask: Mask, reach: int = 2) -> float:
    """How far the mean colour just inside a mask's outline is from that just outside."""
    x0, y0, x1, y1 = mask.box
    left, top = max(x0 - reach, 0), max(y0 - reach, 0)
    window = values[top : y1 + reach, left : x1 + reach]
    inside = np.zeros(window.shape[:2], bool)
    inside[Mask(x0 - left, y0 - top, mask.pixels).slices] = mask.pixels
    inner = inside & ~ndimage.minimum_filter(inside, 2 * reach + 1)
    outer = ~inside & ndimage.maximum_filter(inside, 2 * reach + 1)
    if not inner.any() or not outer.any():
        return 0.0
    return float(np.nan_to_num(np.abs(window[inner].mean(0, dtype=float) - window[outer].mean(0, dtype=float))).sum())
