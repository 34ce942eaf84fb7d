"""Splits given as lists of names: `train.txt` and `val.txt`, or Pascal VOC's ImageSets."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from segtrain.config.options import DataOptions
from segtrain.data.layouts.pairing import telling
from segtrain.data.names import TailIndex, file_of, folder_of, names_only_a_split, split_named, stem_of
from segtrain.data.records import SPLITS, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.pictures import decoding
from segtrain.runtime.console import counted, some
from segtrain.runtime.files import read_text

_HELD_OUT = re.compile(r"(?<![a-z])(eval|evaluation|dev|h[eo]ld[ _-]?out)(?![a-z])", re.I)
_SPLIT_TABLE = re.compile(r".*(splits?|folds?)(?![a-z]).*", re.I)


def apply(tree: Tree, listing: Listing, options: DataOptions) -> None:
    """Give listed pictures their split, and settle those that neither a list nor a folder gives one."""
    by_folder = {record.split for record in listing.records}
    has_train_list = _apply_lists(tree, listing, options, by_folder)
    loose = [record for record in listing.records if record.split is None and record.labels]
    if has_train_list:
        settle_unlisted(listing, loose, options, "no split list")
    elif "train" in by_folder:
        held_out = [record for record in loose if _HELD_OUT.search(folder_of(record.name))]
        settle_unlisted(listing, held_out, options, "folders that seem held out, which data.val_root may name")
        if others := [record.name for record in loose if not _HELD_OUT.search(folder_of(record.name))]:
            listing.notes.append(f"{len(others)} images lie in no split's folder, and join training: {some(others)}")
    tables = [name for name in tree.ending(".csv", ".json", ".xlsx") if _SPLIT_TABLE.fullmatch(stem_of(name))]
    if tables and by_folder == {None} and tree.path(tables[0]) not in listing.consulted:
        listing.notes.append(
            f"{tables[0]} may give a split, and is not read. Write it as train.txt, val.txt and test.txt."
        )


def _apply_lists(tree: Tree, listing: Listing, options: DataOptions, by_folder: set[str | None]) -> bool:
    """Returns whether a list names the training pictures.

    A picture in several lists is kept from training. If all pictures have a folder's split, a list may still take some
    out of the train folder, unless its own split has a folder too.
    """
    lists = _lists(tree, listing)
    has_loose = any(record.split is None and record.labels for record in listing.records)
    open_to_lists = [record for record in listing.records if record.split == (None if has_loose else "train")]
    if not lists or not open_to_lists:
        return False
    finder, unmatched = _Finder(open_to_lists), {}
    members: dict[str, set[str]] = {}  # the paths in each list
    for name in sorted(lists, key=lambda name: SPLITS.index(lists[name])):
        path, split = tree.path(name), lists[name]
        if not has_loose and split in by_folder:
            listing.pass_over("split lists where the folders give the split", [path])
            continue
        records, missing = finder.read(path)
        if not records and (name.lower().endswith(".csv") or not names_only_a_split(stem_of(name))):
            continue  # such as training_log.txt
        listing.consulted.append(path)
        listing.decisions.append(f"{name} lists {counted(len(records), f'{split} image')}.")
        members[name], unmatched[path] = {record.path for record in records}, missing
        for record in records:
            if record.split in listing.category_ids:
                listing.category_ids.setdefault(split, listing.category_ids[record.split])
            record.split = split
    _check_overlap(members, lists, listing)

    has_train_list = any(lists[name] == "train" and paths for name, paths in members.items())
    unlisted = [record.name for record in open_to_lists if record.split is None and record.labels]
    for path, missing in unmatched.items():
        # The pictures in no list may be the ones meant, unless they are far more, and are left out in any case.
        is_harmless = has_train_list and options.unlisted == "skip" and 2 * len(missing) < len(unlisted)
        if missing and unlisted and not is_harmless:
            raise BadFile(
                path,
                f"lists {some(missing)}, which no picture is called, while {some(unlisted)} are in no list. "
                "Correct those lines, or remove them.",
            )
        listing.pass_over("listed names that match no picture", (f"{file_of(path)}: {line}" for line in missing))
    return has_train_list


def _check_overlap(members: dict[str, set[str]], splits: dict[str, str], listing: Listing) -> None:
    counts = Counter(splits[name] for name in members)
    for first, second in combinations(members, 2):
        shared = members[first] & members[second]
        if not shared or splits[first] == splits[second]:
            continue
        if max(counts[splits[first]], counts[splits[second]]) > 1:
            raise SegtrainError(
                f"{first} and {second} share pictures, and there are {len(members)} lists, as for several folds. "
                "Keep the lists of one fold in the folder, and move the others out."
            )
        listing.notes.append(
            f"{len(shared)} images are in both {first} and {second}, and go to {splits[second]} alone."
        )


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

    def read(self, path: str) -> tuple[list[Record], list[str]]:
        """The pictures that a list names, and the lines that name none."""
        lines = [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]
        found = {line: self._find(line, path) for line in lines}
        if path.lower().endswith(".csv") and lines and (not found[lines[0]] or lines[0].startswith(",")):
            del found[lines[0]]  # its header
        records = {record.path: record for own in found.values() for record in own}
        return list(records.values()), [line for line, own in found.items() if not own]

    def _find(self, line: str, source: str) -> list[Record]:
        paths = next(filter(None, self._guesses(line)), [])
        labelled = [path for path in paths if self._records[path].labels]
        if len(labelled) > 1:
            raise BadFile(source, f"{line!r} fits {labelled[0]} and {labelled[1]}. List paths, with their folders.")
        return [self._records[path] for path in paths]

    def _guesses(self, line: str) -> Iterator[list[str]]:
        """The strictest first. A line may go on with the mask's path, or a class."""
        cells = re.split(r"[,;\t]", line)
        named = [cell for cell in cells if cell.strip("\"' ").lower().endswith(decoding.EXTENSIONS)]  # after an index
        texts = [text.strip("\"' ") for text in (line, (named or cells)[0], line.split()[0])]
        stems = [os.path.splitext(text)[0] if text.lower().endswith(decoding.EXTENSIONS) else text for text in texts]
        for text, stem in zip(texts, stems):
            yield self._by_name.find(text)[0]
            yield self._by_stem.find(stem)[0]
        for stem in stems:  # without leading zeros
            if key := telling(stem.replace("\\", "/").removesuffix(".0") + ".png"):
                yield self._by_words.get(key, [])
