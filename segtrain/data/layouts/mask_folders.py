"""Pictures with mask files: in folders of their own or side by side, one to a picture or one to an object."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from segtrain.config.options import DataOptions
from segtrain.data.layouts import class_folders
from segtrain.data.layouts.mask_files import MaskFile, MaskFiles, Part, choice_between
from segtrain.data.layouts.pairing import Match, pair, telling
from segtrain.data.masks.codes import is_pickled
from segtrain.data.names import (
    IMAGE_WORDS,
    MASK_FILE_WORDS,
    MASK_WORDS,
    file_of,
    folder_of,
    in_mask_folder,
    split_of,
    stem_of,
    words,
)
from segtrain.data.records import Labels, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import SegtrainError

_PREVIEW = re.compile(r"(?<![a-z])(viz|visuali[sz]ation|overlays?)(?![a-z])", re.I)  # labels drawn for the eye
_ENDING = re.compile(r"[\W_][^\W_]*[^\W\d_][^\W_]*$")  # a name's last word, with its separator
LEAST_TELLING = 0.1  # A word marks the masks if this share of the files' names hold it.
RIVAL_FOLDERS_TRIED = 3


class Sorting(NamedTuple):
    """Files told apart. `masks` maps the name that each is paired by to its real one."""

    pictures: list[str]
    masks: dict[str, str]


class Paired(NamedTuple):
    sorting: Sorting
    pairs: dict[str, list[Match]]
    orphans: list[str]


def find(tree: Tree, options: DataOptions) -> Listing | None:
    previews = _previews(tree.pictures)
    files = [name for name in tree.pictures if name not in previews]
    paired = _paired(files, options)
    arrays = [name for name in tree.ending(".npy") if not is_pickled(tree.path(name))]
    if arrays and (not paired or len(paired.pairs) < len(paired.sorting.pictures)):
        with suppress(*([SegtrainError] if paired and paired.pairs else [])):
            with_arrays = _paired(files + arrays, options)
            if with_arrays and (not paired or len(with_arrays.pairs) > len(paired.pairs)):
                paired = with_arrays
    if not paired:
        return None
    if not (options.mask_folder or options.mask_suffix):
        _require_one_set(paired, files)

    listing = _listing(tree, paired)
    listing.pass_over("previews of labels", map(tree.path, sorted(previews)))
    if options.mask_folder or options.mask_suffix:
        taken = {*paired.sorting.pictures, *paired.sorting.masks.values()}
        listing.pass_over("masks of another set", (tree.path(name) for name in files if name not in taken))
    _leave_out_figure(listing)
    class_folders.apply(listing, tree, options)
    return listing


def suffix_choices(files: list[str]) -> str:
    """The settings that would take files beside the pictures as their masks."""
    return " or ".join(f"data.mask_suffix={ending}" for ending in _endings(files))


def _previews(files: list[str]) -> set[str]:
    """Files named as overlays of another file. Those that pair up as picture and mask are data, whatever their name."""
    suspects = [name for name in files if _PREVIEW.search(name)]
    if not suspects or len(suspects) == len(files):
        return set()
    data = set()
    for pictures, masks in _sortings(suspects):
        if pictures and masks:
            pairs, _ = pair(pictures, list(masks))
            data |= {*pairs, *(match.name for matches in pairs.values() for match in matches)}
    others = {telling(name) for name in files if not _PREVIEW.search(name)}
    return {name for name in suspects if name not in data and telling(_PREVIEW.sub("", name)) in others}


def _paired(files: list[str], options: DataOptions) -> Paired | None:
    """By the first sorting that pairs nearly all, or else the one that pairs most."""
    best = None
    sortings = [_as_given(files, options)] if options.mask_folder or options.mask_suffix else _sortings(files)
    for sorting in sortings:
        if sorting.pictures and sorting.masks:
            paired = Paired(sorting, *pair(sorting.pictures, list(sorting.masks)))
            if not best or len(paired.pairs) > len(best.pairs):
                best = paired
            if not paired.orphans and 2 * len(paired.pairs) > len(sorting.pictures):
                break
    return best


def _sortings(files: list[str]) -> Iterator[Sorting]:
    """Ways to tell pictures from masks, the likeliest first."""
    yield _apart(files, list(filter(in_mask_folder, files)))
    held = {name: MASK_FILE_WORDS.intersection(words(stem_of(name))) for name in files}
    counts = Counter(word for found in held.values() for word in found)
    marks = {word for word, count in counts.items() if LEAST_TELLING * len(files) <= count < len(files)}
    yield _apart(files, [name for name in files if held[name] & marks])
    for word, _ in counts.most_common(2):
        yield _apart(files, [name for name in files if word in held[name]])
    yield _apart(files, list(filter(_is_array, files)))
    photos = {name.rpartition(".")[0] for name in files if _is_jpeg(name)}
    yield _apart(files, [name for name in files if name.rpartition(".")[0] in photos and not _is_jpeg(name)])


def _apart(files: list[str], masks: list[str]) -> Sorting:
    chosen = dict(zip(masks, masks))
    return Sorting([name for name in files if name not in chosen and not _is_array(name)], chosen)


def _as_given(files: list[str], options: DataOptions) -> Sorting:
    """By data.mask_folder and data.mask_suffix. Masks of other sets are neither masks nor pictures."""
    masks = dict(zip(files, files))
    if options.mask_folder:
        folder = re.compile(rf"(?<![^/]){re.escape(options.mask_folder.strip('/'))}/", re.I)
        masks = {folder.sub(_as_masks, name): name for name in files if folder.search(name)}
    if options.mask_suffix:
        masks = _by_suffix(masks, options.mask_suffix)
    chosen = set(masks.values())
    rest = [name for name in files if name not in chosen and not _is_array(name)]
    rest = [name for name in rest if not in_mask_folder(name)] or rest
    companions = tuple(_endings(files)) if options.mask_suffix else ()
    return Sorting([name for name in rest if not stem_of(name).endswith(companions)], masks)


def _by_suffix(masks: dict[str, str], suffix: str) -> dict[str, str]:
    """The masks whose names end so, with or without the extension, to be paired as if they did not."""
    pattern = re.compile(rf"{re.escape(suffix)}(\.\w+)?$", re.I)
    chosen = {name: real for name, real in masks.items() if pattern.search(file_of(name))}
    if suffix.startswith("."):  # An extension alone chooses the masks that bear their pictures' very names.
        in_folders = {name: real for name, real in chosen.items() if in_mask_folder(name)} or chosen
        others = tuple(_endings(list(in_folders)))
        return {name: real for name, real in in_folders.items() if not stem_of(name).endswith(others)}
    return {pattern.sub(".png", name): real for name, real in chosen.items()}


def _as_masks(found: re.Match) -> str:
    return f"{split_of(found[0]) or ''} masks/"


def _endings(files: list[str]) -> list[str]:
    """What sets of files add to the pictures' names: `_label` and `_fg` beside `a.png`, or beside `a_rgb.png`."""
    bases, endings = set(), []
    for name in files:
        stem = name.rpartition(".")[0]
        found = _ENDING.search(file_of(stem))
        bases.add(stem)
        if found and found[0][1:].casefold() in IMAGE_WORDS | {"rgb"}:
            bases.add(stem.removesuffix(found[0]))
        elif found:
            endings.append((stem.removesuffix(found[0]), found[0]))
    counts = Counter(ending for base, ending in endings if base in bases)
    return sorted(ending for ending, count in counts.items() if count >= LEAST_TELLING * len(files))


def _require_one_set(paired: Paired, files: list[str]) -> None:
    """A second set of masks either pairs with the same pictures, or lies in folders where nothing has paired."""
    for picture, matches in paired.pairs.items():
        whole = [match.name for match in matches if match.rest is None]
        if len(whole) > 1:
            raise SegtrainError(f"{whole[0]} and {whole[1]} are both masks of {picture}. {choice_between(*whole[:2])}")
    in_use = {file_of(folder_of(match.name)) for matches in paired.pairs.values() for match in matches}
    unused = Counter(file_of(folder_of(name)) for name in paired.orphans)
    choices = []
    for folder in [name for name, _ in unused.most_common() if name and name not in in_use][:RIVAL_FOLDERS_TRIED]:
        masks = [name for name in paired.orphans if file_of(folder_of(name)) == folder]
        renamed = [re.sub(r"[^/]+/(?=[^/]+$)", "masks/", name) for name in masks]
        pairs, _ = pair(paired.sorting.pictures, renamed)
        if 2 * len(pairs) > len(masks) and (not paired.pairs or not paired.pairs.keys().isdisjoint(pairs)):
            choices.append(folder)
    if choices and len(in_use) <= RIVAL_FOLDERS_TRIED:
        settings = " or ".join(f"data.mask_folder={name}" for name in sorted({*in_use, *choices} - {""}))
        raise SegtrainError(f"There is more than one set of masks (see {paired.orphans[0]}). Choose with {settings}.")


def _listing(tree: Tree, paired: Paired) -> Listing:
    paths = {name: tree.path(real) for name, real in paired.sorting.masks.items()}
    listing = Listing("images and masks")
    for name in paired.orphans:
        listing.lacks_picture(paths[name])
    rests = [match.rest for matches in paired.pairs.values() for match in matches if match.rest is not None]
    named = bool(rests) and _name_classes(rests)
    # One file each, as in `a/image.png` and `a/mask.png`, is an ordinary mask whatever its name.
    if named or any(len(matches) > 1 for matches in paired.pairs.values()):
        listing.several_masks = True
        listing.layout = "images and several masks to each"
        if named:
            listing.decisions.append("Classes are from the names of the masks' files or folders.")

    for picture in paired.sorting.pictures:
        matches = paired.pairs.get(picture, [])
        labels: Labels | None = None
        if matches and listing.several_masks:
            parts = [Part(paths[match.name], *_meaning(match, named, len(matches))) for match in matches]
            labels = MaskFiles(parts[0].path, parts)
        elif matches:
            labels = MaskFile(paths[matches[0].name])
        listing.records.append(Record.of(tree, picture, labels))
    return listing


def _leave_out_figure(listing: Listing) -> None:
    """A figure saved as `dataset.jpg` and `dataset.png`, above the folders that hold the data, is no picture of it."""
    labelled = sorted((record for record in listing.records if record.labels), key=lambda one: one.name.count("/"))
    if len(labelled) < 3:
        return
    top, rest = labelled[0], labelled[1:]
    folder = folder_of(top.path)
    side_by_side = top.labels and folder_of(top.labels.path) == folder
    if side_by_side and all(folder_of(record.path).startswith(f"{folder}/") for record in rest):
        listing.leave_out("figures above the folders of pictures", [top])


def _class_words(rest: str) -> list[str]:
    return [word for word in words(rest) if not word.isdigit() and word not in MASK_WORDS | IMAGE_WORDS]


def _name_classes(rests: list[str]) -> bool:
    """`cat_1` and `dog` name classes; numbers, hashes and single letters only tell files apart."""
    if all(rest.endswith("/") for rest in rests):
        return True
    names = {" ".join(_class_words(rest)) for rest in rests}
    plain = all(re.fullmatch(r"\d*[\W_]*[^\d]+[\d\W_]*", rest) for rest in rests)
    return plain and min(map(len, names)) >= 2 and len(names) <= max(2, len(rests) // 2)


def _meaning(match: Match, named: bool, files: int) -> tuple[str | None, bool]:
    """A file's class, and whether it is one object. One named for a class alone holds all of that class."""
    if match.rest is None:
        return None, files > 1
    if not named:
        return None, True
    if match.rest.endswith("/"):
        return match.rest[:-1], False
    return " ".join(_class_words(match.rest)), bool(re.search(r"\d", match.rest))


def _is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def _is_jpeg(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg"))
