"""Pictures with mask files: in folders of their own or side by side, one to a picture or one to an object."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from segtrain.data import mask_files
from segtrain.data.layouts.pairing import Match, pair
from segtrain.data.mask_files import Coded
from segtrain.data.mask_values import Reading
from segtrain.data.records import MAX_OBJECTS, OBJECT, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import IMAGE_WORDS, MASK_WORDS, Tree, folder_role, parts, split_of, words
from segtrain.errors import BadFile, SegtrainError
from segtrain.structures import Mask, Size


@dataclass(slots=True)
class MaskFile(Labels):
    """One file whose values the data set's `Reading` explains."""

    path: str

    def value_files(self) -> list[str]:
        return [self.path]

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        coded = _codes(self.path, reading)
        name = reading.only_name or OBJECT
        regions = (
            mask_files.by_value(coded.codes, (reading.background, reading.void)) if reading.kind != "binary" else ()
        )
        if reading.kind == "binary":
            found = (Labelled(name, part) for part in mask_files.components(_foreground(coded, reading)))
        elif reading.kind == "instances":
            found = (Labelled(name, region) for _, region in regions)
        else:
            found = (
                Labelled(reading.names[code], part)
                for code, region in regions
                for part in mask_files.components(region)
            )
        objects = list(islice(found, MAX_OBJECTS + 1))
        if reading.void is not None and (void := Mask.tight(coded.codes == reading.void)).pixels.size:
            objects.append(Labelled(None, void, True))
        return Drawn(coded.size, objects, coded.lossy)


@dataclass(slots=True)
class MaskFiles(Labels):
    """Binary files, each with its class name and whether it holds one object or all of that class."""

    path: str
    files: list[tuple[str, str | None, bool]]

    def value_files(self) -> list[str]:
        return [path for path, _, _ in self.files]

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        size, objects, lossy = None, [], False
        for path, name, one_object in self.files:
            coded = _codes(path, reading)
            if coded.size != (size := size or coded.size):
                raise BadFile(
                    path, f"is not the size of {self.path}, which labels the same picture. Export both again."
                )
            region, lossy = _foreground(coded, reading), lossy or coded.lossy
            masks = [region] if one_object and region.pixels.size else mask_files.components(region)
            objects += [Labelled(name or reading.only_name or OBJECT, mask) for mask in islice(masks, MAX_OBJECTS + 1)]
        return Drawn(size or picture_size, objects, lossy)


def find(tree: Tree, mask_folder: str | None) -> Listing | None:
    pictures, masks, renamed = _sort_out(tree.pictures, mask_folder)
    if not masks or not pictures:
        return None
    pairs, orphans = pair(pictures, masks)
    listing = Listing("images and masks", [])
    paths = {name: tree.path(renamed.get(name, name)) for name in masks}
    listing.problems += [
        f"{paths[name]}: this mask has no picture. Put the picture back, or remove the mask." for name in orphans
    ]
    rests = [match.rest for matches in pairs.values() for match in matches if match.rest is not None]
    named = bool(rests) and _name_classes(rests)
    if not named and all(len(matches) == 1 for matches in pairs.values()):  # as in `a/image.png` and `a/mask.png`
        pairs, rests = {picture: [Match(matches[0].name)] for picture, matches in pairs.items()}, []
    if rests:
        listing.mask_kind = "binary"
        listing.layout = "images and several masks to each" + (", with classes from their names" if named else "")

    for picture in pictures:
        matches, labels = pairs.get(picture, []), None
        if len(whole := [paths[match.name] for match in matches if match.rest is None]) > 1 and not rests:
            raise SegtrainError(
                f"{whole[0]} and {whole[1]} are both masks of {picture}. "
                "Name the folder to use with data.mask_folder, or remove one."
            )
        if matches and rests:
            files = [(paths[match.name], *_meaning(match, named, len(matches))) for match in matches]
            labels = MaskFiles(files[0][0], files)
        found = labels or (MaskFile(whole[0]) if whole else None)
        listing.records.append(Record(tree.path(picture), picture, split_of(parts(picture)[0]), found))
    return listing


def _sort_out(files: list[str], mask_folder: str | None) -> tuple[list[str], list[str], dict[str, str]]:
    """Pictures, masks, and the real names of masks that are paired as if their folder were called `masks`."""
    role = lru_cache(None)(folder_role)
    roles = {name: role(parts(name)[0]) for name in files}
    renamed = {}
    if mask_folder:
        pattern = re.compile(rf"(?<![^/]){re.escape(mask_folder.strip('/'))}/", re.I)
        renamed = {pattern.sub(_as_masks, name): name for name in files if pattern.search(name)}
        masks, rest = list(renamed), [name for name in files if roles[name] != "mask" and not pattern.search(name)]
    elif {"mask"} < set(roles.values()):
        masks, rest = (
            [name for name in files if roles[name] == "mask"],
            [name for name in files if roles[name] != "mask"],
        )
    else:  # Side by side: masks are those with the mask word that fewest names share.
        held = {name: MASK_WORDS.intersection(words(parts(name)[1])) for name in files}
        common = {
            word for word, count in Counter(w for found in held.values() for w in found).items() if count == len(files)
        }
        masks, rest = (
            [name for name in files if held[name] - common],
            [name for name in files if not held[name] - common],
        )
        return rest, masks, renamed
    return rest, masks, renamed


def _as_masks(found: re.Match) -> str:
    return f"{split_of(found[0]) or ''} masks/"


def _class_words(rest: str) -> list[str]:
    return [word for word in words(rest) if not word.isdigit() and word not in MASK_WORDS | IMAGE_WORDS]


def _name_classes(rests: list[str]) -> bool:
    """`cat_1` and `dog` name classes; numbers, hashes and single letters only tell files apart."""
    names = {" ".join(_class_words(rest)) for rest in rests}
    plain = all(re.fullmatch(r"\d*[\W_]*[^\d]+[\d\W_]*", rest) for rest in rests)
    return plain and min(map(len, names)) >= 2 and len(names) <= max(2, len(rests) // 2)


def _meaning(match: Match, named: bool, files: int) -> tuple[str | None, bool]:
    """A file's class, and whether it is one object. One named for a class alone holds all of that class."""
    if match.rest is None:
        return None, files > 1
    return (" ".join(_class_words(match.rest)), bool(re.search(r"\d", match.rest))) if named else (None, True)


def _codes(path: str, reading: Reading) -> Coded:
    coded = mask_files.read_codes(path)
    return coded.by_colour() if reading.by_colour else coded


def _foreground(coded: Coded, reading: Reading) -> Mask:
    if not reading.soft:
        inside = coded.codes != reading.background
        return Mask.tight(inside if reading.void is None else inside & (coded.codes != reading.void))
    level = np.abs(
        mask_files.brightness(coded.codes).astype(np.int32) - int(mask_files.brightness(np.array(reading.background)))
    )
    clean = not coded.lossy and level.max() == 1  # a 0/1 mask among soft ones
    return Mask.tight(level > (0 if clean else reading.peak / 2))
