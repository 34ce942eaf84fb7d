"""Labelled images, checked and split."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segtrain.config.options import DataOptions
from segtrain.data import accounting
from segtrain.data.catalog import EXTRA, NO_SPLIT, Catalog, Findings
from segtrain.data.extra import scan_all
from segtrain.data.records import SPLITS
from segtrain.data.scan import located
from segtrain.data.splits import NO_HISTORY, Groups, History, recorded_indices, related, split_indices
from segtrain.errors import SegtrainError
from segtrain.pictures.preprocess import Preprocess
from segtrain.runtime.console import counted, log, printable, some
from segtrain.structures import Box, Instances, Size

MOST_FAULTS_SHOWN = 200


@dataclass(frozen=True)
class Images:
    """Some of a catalog's images, and how their channels and intensity are taken."""

    catalog: Catalog
    indices: np.ndarray
    preprocess: Preprocess

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_names(self) -> list[str]:
        return self.catalog.findings.class_names

    @cached_property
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
        own = self.catalog.findings.category_ids.get("" if split in (NO_SPLIT, EXTRA) else SPLITS[split])
        return own or list(range(1, len(self.class_names) + 1))

    def name(self, i: int) -> str:
        return self.catalog.name(self.indices[i])

    def path(self, i: int) -> str:
        return self.catalog.path(self.indices[i])

    def size(self, i: int) -> Size:
        image = self.catalog.images[self.indices[i]]
        return int(image["height"]), int(image["width"])

    def picture(self, i: int) -> np.ndarray:
        """uint8 [H, W, C], at its own size."""
        return self.preprocess.read(self.path(i))

    def truth(self, i: int, window: Box | None = None, grid: Size | None = None) -> Instances:
        """An image's objects. With a `window`, what lies inside it, in its own pixels or on a `grid` that spans it."""
        rows = self.catalog.rows(self.indices[i])
        if window is None:
            return self.catalog.instances(rows)
        boxes = self.catalog.objects["box"][rows]
        near = rows[(boxes[:, :2] < window[2:]).all(1) & (boxes[:, 2:] > window[:2]).all(1)]
        return self.catalog.instances_within(near, window, grid or (window[3] - window[1], window[2] - window[0]))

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
    options: DataOptions  # with absolute paths
    all: Images
    splits: dict[str, Images]
    groups: Groups
    history: History  # of the weights that training starts from

    @classmethod
    def of(cls, catalog: Catalog, options: DataOptions, history: History = NO_HISTORY) -> "DataSet":
        everything = Images(catalog, np.arange(len(catalog.images)), Preprocess.from_dict(catalog.findings.preprocess))
        return cls(options, everything, {}, related(catalog, options), history).after(history)

    def after(self, history: History) -> "DataSet":
        """Split for a run that starts from weights with that history."""
        indices = split_indices(self.all.catalog, self.options, self.groups, history)
        return replace(self, splits={name: self.all.narrowed(own) for name, own in indices.items()}, history=history)

    def as_recorded(self, run: History) -> "DataSet":
        """With the split that a run made of it."""
        indices = recorded_indices(self.all.catalog, self.groups, run)
        return replace(self, splits={name: self.all.narrowed(own) for name, own in indices.items()})

    def seen_by(self, preprocess: Preprocess) -> "DataSet":
        """With a trained model's channels and intensity, in place of its own."""
        splits = {name: replace(part, preprocess=preprocess) for name, part in self.splits.items()}
        return replace(self, all=replace(self.all, preprocess=preprocess), splits=splits)

    @property
    def findings(self) -> Findings:
        return self.all.catalog.findings

    @property
    def folders(self) -> list[str | None]:
        """That are read, and so never written to."""
        return [self.options.root, self.options.val_root, *self.options.extra_roots]

    def named_files(self) -> list[str]:
        """The files that settings name, which may lie outside the roots."""
        named = self.options.annotations, self.options.val_annotations, self.options.classes
        return [path for path in named if isinstance(path, str)]

    def announce(self) -> None:
        for line in self.summary():
            log.info(line)
        for line in self.findings.problems + self.warnings():
            log.warning(line)

    def names(self) -> dict[str, list[str]]:
        return {split: [part.name(i) for i in range(len(part))] for split, part in self.splits.items()}

    def require_usable(self) -> None:
        """Raise on faulty files, all at once, unless they may be skipped."""
        problems = self.findings.problems
        if problems and not (self.options.skip_bad and len(self.all)):
            listed = "\n".join(f"  {problem}" for problem in problems[:MOST_FAULTS_SHOWN])
            more = "\n  `segtrain check` lists the rest." if len(problems) > MOST_FAULTS_SHOWN else ""
            remedy = "Mend them, or set data.skip_bad=true to go on without them" if len(self.all) else "None is usable"
            raise SegtrainError(f"{counted(len(problems), 'fault')} in {self.options.root}. {remedy}:\n{listed}{more}")
        if not len(self.all):
            lines = [f"{self.options.root} holds no labelled image. Check data.root."]
            raise SegtrainError("\n  ".join(lines + accounting.described(self.findings.passed_over)))

    def summary(self, with_splits: bool = True) -> list[str]:
        """How the data was understood."""
        findings, images = self.findings, str(len(self.all))
        if with_splits and len(self.all):
            images = ", ".join(f"{len(part)} {name}" for name, part in self.splits.items() if len(part))
            if not len(self.all.catalog.given_split("val")):
                groups = len(np.unique(self.groups.numbers))
                in_groups = f", in {groups} groups of related pictures" if groups < len(self.all) else ""
                images += f" (validation split off with data.split_seed={self.options.split_seed}{in_groups})"
        classes = some(findings.class_names, 12) or "none"
        lines = [
            f"Data: {printable(str(self.options.root))}, read as {findings.layout}.",
            f"Images: {images}. Objects: {len(self.all.objects()[0])}. Classes: {classes}.",
        ]
        if findings.reading:
            lines.append(findings.reading)
        lines += self.all.preprocess.described()
        return lines + accounting.described(findings.passed_over)

    def warnings(self) -> list[str]:
        found = list(self.findings.notes)
        if unmatched := [self.all.name(i) for i in self.groups.unmatched]:
            found.append(f"data.group does not match {counted(len(unmatched), 'image')}: {some(unmatched)}")
        extra = np.flatnonzero(self.all.catalog.images["split"] == EXTRA)
        held_out = self.groups.numbers[np.append(self.splits["val"].indices, self.splits["test"].indices)]
        if copies := [self.all.catalog.name(i) for i in extra[np.isin(self.groups.numbers[extra], held_out)].tolist()]:
            found.append(
                f"{len(copies)} extra images are copies of validation or test images, or in their group, and are not "
                f"trained on: {some(copies)}"
            )
        for name in ("val", "test"):
            found += self._leaks(name)
        for name in ("train", "val"):
            held = set(self.all.catalog.objects["label"][self.splits[name].objects()[0]].tolist())
            if absent := [text for label, text in enumerate(self.all.class_names, 1) if label not in held]:
                found.append(f"No {name} image has an object of the classes {some(absent, 6)}")
        return found

    def _leaks(self, split: str) -> list[str]:
        """The ways in which a split's pictures are not new to the model."""
        part, train = self.splits[split], self.splits["train"]
        identical = np.isin(part.digests, train.digests)
        related = np.isin(self.groups.numbers[part.indices], self.groups.numbers[train.indices])
        ways = {
            "are identical to training images": identical,
            "are near-copies of training images, or in their group": related & ~identical,
            f"trained {self.history.source}": np.isin(part.digests, self.history.train),
        }
        lines = []
        for way, chosen in ways.items():
            if names := [part.name(i) for i in np.flatnonzero(chosen).tolist()]:
                lines.append(f"{len(names)} {split} images {way}, which flatters scores: {some(names)}")
        return lines


def open_data(options: DataOptions, history: History = NO_HISTORY) -> DataSet:
    options = located(options)
    data = DataSet.of(scan_all(options), options, history)
    data.require_usable()
    return data
