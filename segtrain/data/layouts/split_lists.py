"""Splits given as lists of names: `train.txt` and `val.txt`, or Pascal VOC's ImageSets."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from segtrain.config.options import DataOptions
from segtrain.data.layouts.pairing import telling
from segtrain.data.names import TailIndex, file_of, names_only_a_split, split_named, stem_of
from segtrain.data.records import SPLITS, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import BadFile
from segtrain.pictures import decoding
from segtrain.runtime.console import counted, some
from segtrain.runtime.files import read_text


def apply(tree: Tree, listing: Listing, options: DataOptions) -> None:
    """Give listed pictures their split. One in several lists is kept from training.

    A list may take pictures out of a train folder, unless its own split has a folder too.
    """
    lists = _lists(tree, listing)
    by_folder = {record.split for record in listing.records}
    loose = [record for record in listing.records if record.split is None]
    if not any(record.labels for record in loose):
        loose = []
    in_train = [record for record in listing.records if record.split == "train"]
    if not lists or not (loose or in_train):
        return
    finder, unmatched, has_train_list = _Finder(loose or in_train), {}, False
    for name in sorted(lists, key=lambda name: SPLITS.index(lists[name])):
        path, split = tree.path(name), lists[name]
        if not loose and split in by_folder:
            listing.pass_over("split lists where the folders give the split", [path])
            continue
        lines = [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]
        found = {line: finder.find(line, path) for line in lines}
        missing = [line for line, records in found.items() if not records]
        if len(missing) == len(found) and (name.lower().endswith(".csv") or not names_only_a_split(stem_of(name))):
            continue  # such as training_log.txt
        if name.lower().endswith(".csv") and missing[:1] == lines[:1]:
            del missing[0]  # its header
        listing.consulted.append(path)
        for record in (record for records in found.values() for record in records):
            if record.split in listing.category_ids:
                listing.category_ids.setdefault(split, listing.category_ids[record.split])
            record.split = split
        has_train_list |= split == "train" and len(missing) < len(found)
        if missing:
            unmatched[path] = missing
        listing.decisions.append(f"{name} lists {counted(len(found) - len(missing), f'{split} image')}.")

    unlisted = [record for record in loose if record.split is None]
    labelled = [record.name for record in unlisted if record.labels]
    for path, missing in unmatched.items():
        if labelled and not (has_train_list and options.unlisted == "skip" and len(missing) < len(labelled) / 2):
            # The pictures in no list may be the ones meant, and must not be trained on.
            raise BadFile(
                path,
                f"lists {some(missing)}, which no picture is called, while {some(labelled)} are in no list. "
                "Correct those lines, or remove them.",
            )
        listing.pass_over("listed names that match no picture", (f"{file_of(path)}: {line}" for line in missing))
    if has_train_list:
        settle_unlisted(listing, [record for record in unlisted if record.labels], options, "no split list")


def settle_unlisted(listing: Listing, unlisted: list[Record], options: DataOptions, where: str) -> None:
    """Where the training pictures are named, the others may be held out for a test, so they are not trained on."""
    if options.unlisted == "skip":
        listing.leave_out(f"pictures in {where} (data.unlisted=train trains on them)", unlisted)
    elif unlisted:
        listing.decisions.append(f"{counted(len(unlisted), 'image')} in {where} are trained on.")


def _lists(tree: Tree, listing: Listing) -> dict[str, str]:
    """The files that may be lists, with the split of each."""
    names = [name for name in tree.ending(".txt", ".lst", ".csv") if split_named(stem_of(name))]
    stems = set(map(stem_of, tree.pictures)) if names else set()
    names = [name for name in names if stem_of(name) not in stems and tree.path(name) not in listing.consulted]
    # VOC keeps lists for other tasks, and for each class, beside the ones for masks.
    for_masks = [name for name in names if "imagesets/segmentation/" in name.lower()]
    general = [name for name in names if "imagesets/main/" not in name.lower() or "_" not in stem_of(name)]
    general = [name for name in general if not name.lower().endswith(".csv") or names_only_a_split(stem_of(name))]
    return {name: str(split_named(stem_of(name))) for name in for_masks or general}


class _Finder:
    """Finds the pictures that a line means, though the list be older than they are, or saved by a spreadsheet."""

    def __init__(self, records: list[Record]) -> None:
        self._records = {record.path: record for record in records}
        self._by_name = TailIndex(self._records)
        self._by_stem = TailIndex(self._records, lambda path: os.path.splitext(path)[0])
        self._by_words: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self._records:
            self._by_words[telling(path)].append(path)

    def find(self, line: str, source: str) -> list[Record]:
        paths = next(filter(None, self._guesses(line)), [])
        labelled = [path for path in paths if self._records[path].labels]
        if len(labelled) > 1:
            raise BadFile(source, f"{line!r} fits {labelled[0]} and {labelled[1]}. List paths, with their folders.")
        return [self._records[path] for path in paths]

    def _guesses(self, line: str) -> Iterator[list[str]]:
        """The strictest first. A line may go on with the mask's path, or a class."""
        texts = [text.strip("\"' ") for text in (line, re.split(r"[,;\t]", line)[0], line.split()[0])]
        stems = [os.path.splitext(text)[0] if text.lower().endswith(decoding.EXTENSIONS) else text for text in texts]
        for text, stem in zip(texts, stems):
            yield self._by_name.find(text)[0]
            yield self._by_stem.find(stem)[0]
        for stem in stems:  # without leading zeros
            if key := telling(stem.replace("\\", "/").removesuffix(".0") + ".png"):
                yield self._by_words.get(key, [])
