"""Labelled images, checked and split."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from segtrain import pictures
from segtrain.config import DataConfig
from segtrain.console import some
from segtrain.data.catalog import NO_SPLIT, Catalog
from segtrain.data.records import SPLITS
from segtrain.data.scan import located, scan
from segtrain.data.splits import split_indices
from segtrain.errors import SegtrainError
from segtrain.structures import Box, Instances, Size


@dataclass(frozen=True)
class Images:
    """Some of a catalog's images, and the range that those past 8 bits are stretched by."""

    catalog: Catalog
    indices: np.ndarray
    intensity: pictures.Range | None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_names(self) -> list[str]:
        return self.catalog.findings.class_names

    @property
    def digests(self) -> np.ndarray:
        return self.catalog.images["digest"][self.indices]

    @cached_property
    def ids(self) -> list[int | str]:
        """The user's own image ids where each image has one of its own; else numbers from 1."""
        own = [json.loads(text) for text in self.catalog.ids[self.indices]]
        usable = None not in own and len(set(own)) == len(own) and len(set(map(type, own))) == 1
        return own if usable else (self.indices + 1).tolist()

    @property
    def category_ids(self) -> list[int | str]:
        """The user's own id of each class, or its label."""
        split = self.catalog.images["split"][self.indices[0]]
        own = self.catalog.findings.category_ids.get("" if split == NO_SPLIT else SPLITS[split])
        return own or list(range(1, len(self.class_names) + 1))

    def name(self, i: int) -> str:
        return self.catalog.name(self.indices[i])

    def size(self, i: int) -> Size:
        image = self.catalog.images[self.indices[i]]
        return int(image["height"]), int(image["width"])

    def picture(self, i: int) -> Image.Image:
        return pictures.read(self.catalog.path(self.indices[i]), self.intensity)

    def truth(self, i: int, window: Box | None = None) -> Instances:
        """An image's objects; with a `window`, what lies inside it, in its coordinates."""
        rows = self.catalog.rows(self.indices[i])
        if window is None:
            return self.catalog.instances(rows)
        boxes = self.catalog.objects["box"][rows]
        near = self.catalog.instances(rows[(boxes[:, :2] < window[2:]).all(1) & (boxes[:, 2:] > window[:2]).all(1)])
        return near.with_masks(mask.cropped(window) for mask in near.masks)

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """The catalog rows of all objects but crowds, and the position here of each one's image."""
        position = np.full(len(self.catalog.images), -1)
        position[self.indices] = np.arange(len(self))
        owner = position[self.catalog.owners()]
        rows = np.flatnonzero((owner >= 0) & ~self.catalog.objects["crowd"])
        return rows, owner[rows]

    def narrowed(self, indices: np.ndarray) -> "Images":
        return replace(self, indices=indices)


@dataclass(frozen=True)
class DataSet:
    config: DataConfig  # with absolute paths
    all: Images
    splits: dict[str, Images]

    @classmethod
    def of(cls, catalog: Catalog, config: DataConfig) -> "DataSet":
        everything = Images(catalog, np.arange(len(catalog.images)), catalog.findings.intensity)
        splits = {name: everything.narrowed(indices) for name, indices in split_indices(catalog, config).items()}
        return cls(config, everything, splits)

    @property
    def problems(self) -> list[str]:
        return self.all.catalog.findings.problems

    def names(self) -> dict[str, list[str]]:
        return {split: [part.name(i) for i in range(len(part))] for split, part in self.splits.items()}

    def require_usable(self) -> None:
        """Raise on faulty files, all at once, unless they may be skipped."""
        if self.problems and not (self.config.skip_bad and len(self.all)):
            listed = "\n".join(f"  {problem}" for problem in self.problems[:200])
            more = "\n  `segtrain check` lists the rest." if len(self.problems) > 200 else ""
            remedy = "Mend them, or set data.skip_bad=true to go on without them" if len(self.all) else "None is usable"
            raise SegtrainError(f"{len(self.problems)} faults in {self.config.root}. {remedy}:\n{listed}{more}")
        if not len(self.all):
            raise SegtrainError(f"{self.config.root} holds no labelled image. Check data.root.")

    def summary(self, with_splits: bool = True) -> list[str]:
        """How the data was understood."""
        findings = self.all.catalog.findings
        counts = ", ".join(f"{len(part)} {name}" for name, part in self.splits.items() if len(part))
        given = len(self.all.catalog.given_split("val"))
        how = "" if given else f" (validation split off with data.split_seed={self.config.split_seed})"
        counts = f"{counts}{how}" if with_splits and counts else str(len(self.all))
        lines = [
            f"Data: {self.config.root}, read as {findings.layout}.",
            f"Images: {counts}. Objects: {len(self.all.objects()[0])}. Classes: {some(findings.class_names, 12)}.",
        ]
        if findings.reading:
            lines.append(findings.reading)
        if findings.intensity:
            lines.append("Pictures past 8 bits are stretched from {:g} to {:g}.".format(*findings.intensity))
        return lines

    def warnings(self) -> list[str]:
        train, found = self.splits["train"], list(self.all.catalog.findings.notes)
        for name in ("val", "test"):
            part = self.splits[name]
            if twins := [part.name(i) for i in np.flatnonzero(np.isin(part.digests, train.digests)).tolist()]:
                found.append(
                    f"{len(twins)} {name} images are identical to training images, which flatters scores: {some(twins)}"
                )
        for name in ("train", "val"):
            held = set(self.all.catalog.objects["label"][self.splits[name].objects()[0]].tolist())
            if absent := [text for label, text in enumerate(self.all.class_names, 1) if label not in held]:
                found.append(f"No {name} image has an object of the classes {some(absent, 6)}")
        return found


def open_data(config: DataConfig) -> DataSet:
    config = located(config)
    data = DataSet.of(scan(config), config)
    data.require_usable()
    return data
