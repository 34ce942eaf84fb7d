"""ImageJ's ROIs: a RoiSet.zip for each picture, or a .roi file for each object."""

import json
import re
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from segtrain.config.options import DataOptions
from segtrain.data.layouts import shapes
from segtrain.data.layouts.pairing import pair
from segtrain.data.layouts.shapes import FILES_SAMPLED, BoxesOnly, well_formed
from segtrain.data.masks import codes
from segtrain.data.masks.reading import Reading
from segtrain.data.names import file_of
from segtrain.data.records import UNCLASSIFIED, Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import Tree, spread
from segtrain.errors import BadFile
from segtrain.structures import Size

MOST_BYTES = 2**28  # of one picture's ROIs, unpacked
_OWN_WORDS = re.compile(r"(?<![a-z])rois?([ _-]?sets?)?(?![a-z])|roisets?", re.I)
# `predict` writes this before a ROI's class, as JSON, so that a name such as CD8+ or type-2 is not taken for a counter.
CLASS_PROPERTY = "segtrain_class: "
_OUTLINED = ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED


@dataclass(slots=True)
class RoiFiles(Labels):
    path: str
    paths: list[str]
    class_field: str | None
    digits_count: bool  # in names, as in CD4 and CD8
    spelled_out: set[str]  # classes that are known exactly

    def files(self) -> list[str]:
        return self.paths

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        rois = [roi for path in self.paths for roi in _read(path)]
        if len({(roi.z_position, roi.t_position) for roi in rois} - {(0, 0)}) > 1 or (
            len({roi.position for roi in rois} - {0}) > 1 and not any(roi.c_position for roi in rois)
        ):
            raise BadFile(self.path, "has ROIs on several slices of a stack. Save a picture and a set for each slice.")
        with well_formed(self.path, "a ROI"):
            outlines = list(map(_outlines, rois))
            shapes.require_inside([np.concatenate(own) for own in outlines if own], picture_size, self.path)
            known = self.spelled_out | _spelled_out(rois)
            objects, events = shapes.with_area(self._object(*pair, picture_size, known) for pair in zip(rois, outlines))
        return Drawn(None, objects, events=events)

    def _object(self, roi: ImagejRoi, outlines: list[np.ndarray], size: Size, known: set[str]) -> Labelled | None:
        if not outlines:
            return None
        name = _attributes(roi, self.digits_count, known).get(self.class_field or "", UNCLASSIFIED)
        return Labelled(name, codes.even_odd([shapes.filled(points, size) for points in outlines]))


def find(tree: Tree, options: DataOptions) -> Listing | None:
    files = tree.ending(".roi") + [name for name in tree.ending(".zip") if _is_roi_set(tree.path(name))]
    if not files:
        return None
    sampled, first = [], tree.path(files[0])
    for name in spread(files, FILES_SAMPLED):
        with suppress(BadFile):  # It is reported when it is used.
            sampled.append(_read(tree.path(name)))
    rois, digits_count = [roi for own in sampled for roi in own], any(map(_repeats_a_numbered_name, sampled))
    if rois and all(roi.roitype == ROI_TYPE.RECT and not roi.composite for roi in rois):
        raise BoxesOnly(first)
    known = _spelled_out(rois)
    field = shapes.class_field([_attributes(roi, digits_count, known) for roi in rois], options, first, any_name=False)
    field = field or ("name" if len(known) > 1 else None)
    listing = Listing("ImageJ ROIs", numbered_classes=True)
    if field:
        listing.decisions.append(f"Classes are from each ROI's {field}.")

    pictures = shapes.pictures_beside(tree, files)
    as_paired = {_OWN_WORDS.sub(" labels ", name[:-4]).strip().replace(" /", "/") + name[-4:]: name for name in files}
    pairs, orphans = pair(pictures, list(as_paired))
    for picture in pictures:
        paths = [tree.path(as_paired[match.name]) for match in pairs.get(picture, [])]
        sets = [path for path in paths if path.lower().endswith(".zip")]
        if len(sets) > 1:
            listing.fault(sets[0], f"labels {picture}, and so does {sets[1]}. Join them in ImageJ, or remove one.")
            listing.consulted += [*paths, tree.path(picture)]
        else:
            paths = sets or paths  # Loose files beside a set are its unpacked copy.
            listing.records.append(
                Record.of(tree, picture, RoiFiles(paths[0], paths, field, digits_count, known) if paths else None)
            )
    for name in orphans:
        listing.lacks_picture(tree.path(as_paired[name]))
    return listing


def _is_roi_set(path: str) -> bool:
    if _OWN_WORDS.search(file_of(path)):
        return True
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return bool(_members(archive))
    return False


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    names = ((member, file_of(member.filename).lower()) for member in archive.infolist())
    return [member for member, name in names if name.endswith(".roi") and not name.startswith("._")]


def _read(path: str) -> list[ImagejRoi]:
    try:
        if path.lower().endswith(".roi"):
            return [ImagejRoi.frombytes(Path(path).read_bytes())]
        with zipfile.ZipFile(path) as archive:
            members = _members(archive)
            if sum(member.file_size for member in members) > MOST_BYTES:
                raise BadFile(path, f"unpacks to more than {MOST_BYTES >> 20} MiB. Cut the picture into pieces.")
            return [ImagejRoi.frombytes(archive.read(member)) for member in members]
    except (BadFile, MemoryError):
        raise
    except Exception as error:  # Both readers fail on a damaged file in many ways.
        raise BadFile(path, f"cannot be read as ImageJ ROIs ({error}). Save it again from the ROI Manager.") from None


def _outlines(roi: ImagejRoi) -> list[np.ndarray]:
    """Each [n, 2]. A composite ROI has several, and one inside another is a hole. Lines, points and text have none."""
    if roi.composite:
        try:
            return [np.asarray(points, float) for points in roi.coordinates(multi=True) if len(points)]
        except RuntimeError as error:  # curves, which roifile does not follow
            raise ValueError(f"{roi.name}: {error}") from None
    if roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        return []
    if roi.roitype == ROI_TYPE.RECT:
        return [shapes.rectangle(roi.left, roi.top, roi.right, roi.bottom)]
    if roi.roitype == ROI_TYPE.OVAL:
        x_radius, y_radius = (roi.right - roi.left) / 2, (roi.bottom - roi.top) / 2
        return [shapes.ellipse(roi.left + x_radius, roi.top + y_radius, x_radius, y_radius)]
    points = np.asarray(roi.coordinates(), float)
    return [points] if roi.roitype in _OUTLINED and len(points) else []


def _spelled_out(rois: list[ImagejRoi]) -> set[str]:
    texts = (text for roi in rois for text in re.findall(f'^{CLASS_PROPERTY}(".*")$', roi.props, re.M))
    return set(map(json.loads, texts))


def _attributes(roi: ImagejRoi, digits_count: bool, known: set[str]) -> dict[str, str]:
    """Its group and its name, less the counter that keeps names apart: `cell-2` is `cell`, and `0012-0345` is none."""
    name = _without_counter(roi.name) if digits_count else re.sub(r"[\d\W_]+$", "", roi.name)
    # The name still decides, since renaming is how a class is corrected in ImageJ.
    for classes in (_spelled_out([roi]), known):
        if fitting := [one for one in classes if re.fullmatch(rf"{re.escape(one)}(-\d+)*", roi.name)]:
            name = max(fitting, key=len)
            break
    return {key: str(value) for key, value in (("name", name), ("group", roi.group)) if value}


def _without_counter(name: str) -> str:
    return re.sub(r"(^\d+)?(-\d+)+$|_\d+$", "", name)


def _repeats_a_numbered_name(rois: list[ImagejRoi]) -> bool:
    """`CD4` and `CD4-1` in one picture show that the 4 belongs to the class. `cell1` and `cell2` only count."""
    names = Counter(_without_counter(roi.name) for roi in rois)
    return any(count > 1 and name[-1:].isdecimal() for name, count in names.items())
