"""Pictures with mask files: in folders of their own or side by side, one to a picture or one to an object."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from segtrain.data import mask_files
from segtrain.data.layouts.pairing import Match, pair
from segtrain.data.mask_files import Coded
from segtrain.data.mask_values import Reading
from segtrain.data.records import MAX_OBJECTS, OBJECT, Drawn, Labelled, Labels, Listing, Record, no_picture
from segtrain.data.tree import IMAGE_WORDS, MASK_WORDS, Tree, folder_role, parts, split_of, words
from segtrain.errors import BadFile, SegtrainError
from segtrain.structures import Mask, Size

_PREVIEWS = re.compile(r"(?<![a-z])(viz|visuali[sz]ation|overlays?)(?![a-z])", re.I)  # labels drawn for the eye


@dataclass(slots=True)
class MaskFile(Labels):
    """One file whose values the data set's `Reading` explains."""

    path: str

    def value_files(self) -> list[str]:
        return [self.path]

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        coded = _codes(self.path, reading)
        objects = list(islice(_objects(coded, reading), MAX_OBJECTS + 1))
        if reading.void is not None and (void := Mask.tight(coded.codes == reading.void)).pixels.size:
            objects.append(Labelled(None, void, True))
        return Drawn(coded.size, objects, coded.lossy)


@dataclass(slots=True)
class MaskFiles(Labels):
    """Several files, each with its class name and whether it holds one object or all of that class."""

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
            found = list(islice(_objects(coded, reading), MAX_OBJECTS + 1))
            if one_object and found and reading.kind == "binary":
                found = [found[0]._replace(mask=mask_files.union([one.mask for one in found]))]
            objects += [one._replace(class_name=name or one.class_name) for one in found]
            lossy |= coded.lossy
        masks = [one.mask for one in objects]
        if masks and not reading.forced and mask_files.union(masks).area < 0.6 * sum(mask.area for mask in masks):
            raise BadFile(
                self.path,
                f"mostly overlaps the picture's other masks, such as {self.files[-1][0]}. If they are copies or "
                f"rivals, keep one (data.mask_folder picks a folder); if all count, set data.masks={reading.kind}.",
            )
        return Drawn(size or picture_size, objects, lossy)


def find(tree: Tree, mask_folder: str | None) -> Listing | None:
    files = [name for name in tree.pictures if not _PREVIEWS.search(name)] or tree.pictures
    best: tuple[list[str], dict[str, str], dict[str, list[Match]], list[str]] | None = None
    for pictures, masks in _sortings(files, mask_folder):
        if pictures and masks:
            pairs, orphans = pair(pictures, list(masks))
            best = (pictures, masks, pairs, orphans) if not best or len(pairs) > len(best[2]) else best
            if not orphans and 2 * len(pairs) > len(pictures):
                break
    if not best:
        return None
    pictures, masks, pairs, orphans = best
    paths = {name: tree.path(real) for name, real in masks.items()}
    listing = Listing("images and masks", [], [no_picture(paths[name]) for name in orphans])
    rests = [match.rest for matches in pairs.values() for match in matches if match.rest is not None]
    named = bool(rests) and _name_classes(rests)
    # One file each, as in `a/image.png` and `a/mask.png`, is an ordinary mask whatever its name.
    if rests and (named or any(len(matches) > 1 for matches in pairs.values())):
        listing.several_masks = True
        listing.layout = "images and several masks to each" + ", with classes from their names" * named

    for picture in pictures:
        matches, labels = pairs.get(picture, []), None
        if len(whole := [paths[match.name] for match in matches if match.rest is None]) > 1:
            raise SegtrainError(
                f"{whole[0]} and {whole[1]} are both masks of {picture}. "
                "Name the folder to use with data.mask_folder, or remove one."
            )
        if matches and listing.several_masks:
            labels = MaskFiles(
                paths[matches[0].name],
                [(paths[match.name], *_meaning(match, named, len(matches))) for match in matches],
            )
        found = labels or (MaskFile(paths[matches[0].name]) if matches else None)
        listing.records.append(Record(tree.path(picture), picture, split_of(parts(picture)[0]), found))
    return listing


def _sortings(files: list[str], mask_folder: str | None) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Ways to tell pictures from masks, the likeliest first. Masks map the name to pair by to the real one."""

    def apart(masks: list[str]) -> tuple[list[str], dict[str, str]]:
        chosen = dict(zip(masks, masks))
        return [name for name in files if name not in chosen], chosen

    in_folders = apart([name for name in files if folder_role(parts(name)[0]) == "mask"])
    if mask_folder:
        pattern = re.compile(rf"(?<![^/]){re.escape(mask_folder.strip('/'))}/", re.I)
        pictures = [name for name in in_folders[0] or files if not pattern.search(name)]
        yield pictures, {pattern.sub(_as_masks, name): name for name in files if pattern.search(name)}
        return
    yield in_folders
    held = {name: MASK_WORDS.intersection(words(parts(name)[1])) for name in files}
    counts = Counter(word for found in held.values() for word in found)
    telling = {word for word, count in counts.items() if len(files) / 10 <= count < len(files)}
    yield apart([name for name in files if held[name] & telling])
    for word, _ in counts.most_common(2):
        yield apart([name for name in files if word in held[name]])
    photos = {parts(name) for name in files if name.lower().endswith((".jpg", ".jpeg"))}
    yield apart([name for name in files if parts(name) in photos and not name.lower().endswith((".jpg", ".jpeg"))])


def _as_masks(found: re.Match) -> str:
    return f"{split_of(found[0]) or ''} masks/"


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
    if named and match.rest.endswith("/"):
        return match.rest[:-1], False
    return (" ".join(_class_words(match.rest)), bool(re.search(r"\d", match.rest))) if named else (None, True)


def _codes(path: str, reading: Reading) -> Coded:
    coded = mask_files.read_codes(path)
    return coded.by_colour() if reading.by_colour else coded


def _objects(coded: Coded, reading: Reading) -> Iterator[Labelled]:
    name = reading.only_name or OBJECT
    if reading.kind == "binary":
        return (Labelled(name, part) for part in mask_files.components(_foreground(coded, reading)))
    regions = mask_files.by_value(coded.codes, (reading.background, reading.void))
    if reading.kind == "instances":
        return (Labelled(name, region) for _, region in regions)
    return (Labelled(reading.names[code], part) for code, region in regions for part in mask_files.components(region))


def _foreground(coded: Coded, reading: Reading) -> Mask:
    if not reading.soft:
        inside = coded.codes != reading.background
        return Mask.tight(inside if reading.void is None else inside & (coded.codes != reading.void))
    level = np.abs(
        mask_files.brightness(coded.codes).astype(np.int32) - int(mask_files.brightness(np.array(reading.background)))
    )
    clean = not coded.lossy and level.max() == 1  # a 0/1 mask among soft ones
    return Mask.tight(level > (0 if clean else reading.peak / 2))
