"""COCO JSON, in COCO's own layout, Roboflow's, or anywhere else that its pictures can be found from."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrain import rle
from segtrain.config.options import DataOptions
from segtrain.data.layouts.locating import Locator, split_of_file
from segtrain.data.layouts.shapes import BoxesOnly, are_shares, well_formed
from segtrain.data.masks.reading import Reading
from segtrain.data.names import plain, split_named, stem_of, words
from segtrain.data.records import Drawn, Labelled, Labels, Listing
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.runtime.files import read_json
from segtrain.structures import Mask, Size

_OTHER_TASKS = {"captions", "keypoints", "panoptic", "stuff"}
_USUAL_WORDS = {"coco", "annotations", "annotation", "instances"}


@dataclass(slots=True)
class Annotations(Labels):
    path: str
    image_name: str
    size: Size | None
    objects: list[tuple[str, Any, bool]]  # class name, segmentation, crowd

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        size, objects = self.size or picture_size, []
        with well_formed(self.path, f"an annotation of {self.image_name}"):
            if not all(outline for _, outline, _ in self.objects):
                raise BoxesOnly(self.path, f" for an object in {self.image_name}")
            shares = are_shares(polygon for _, outline, _ in self.objects for polygon in _polygons(outline))
            for name, outline, crowd in self.objects:
                if shares and not isinstance(outline, dict):
                    outline = [(np.reshape(one, (-1, 2)) * size[::-1]).ravel().tolist() for one in _polygons(outline)]
                objects.append(Labelled(name, mask_of(outline, size), crowd))
        return Drawn(size, objects, events=("shares",) if shares else ())


def mask_of(segmentation: Any, size: Size) -> Mask:
    """From polygons, or either form of RLE."""
    if not isinstance(segmentation, dict):
        return rle.from_polygons(_polygons(segmentation), size)
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"its RLE is of size {segmentation['size']}, and the image of {list(size)}")
    return rle.decode(segmentation)


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(key), list) for key in ("images", "annotations", "categories")
    )


def find(tree: Tree, options: DataOptions) -> Listing | None:
    listing = Listing("COCO JSON")
    if not options.annotations:
        files = _discover(tree, listing)
    elif options.annotations.lower().endswith(".csv"):
        return None
    else:
        content = read_json(options.annotations)
        files = {options.annotations: content} if _holds_instances(content) else {}
    if not files:
        if listing.problems:
            raise SegtrainError("\n".join(listing.problems))
        return None
    locator = Locator(tree, listing, given=bool(options.annotations))
    for path, content in files.items():
        with well_formed(path, "an entry"):
            _add(listing, locator, path, content)
    locator.add_unlabelled()
    return listing


def _holds_instances(content: Any) -> bool:
    return is_coco(content) and not any("segments_info" in one for one in content["annotations"][:1])


def _polygons(segmentation: Any) -> list[list[float]]:
    if isinstance(segmentation, dict):
        return []
    return segmentation if all(isinstance(part, list) for part in segmentation) else [segmentation]


def _discover(tree: Tree, listing: Listing) -> dict[str, Any]:
    """The files with outlines. Captions, keypoints and JSON that describes one picture are passed over."""
    stems = set(map(stem_of, tree.pictures))
    files, boxes_only = {}, None
    for name in tree.ending(".json"):
        path, stem = tree.path(name), stem_of(name)
        if stem in stems or _OTHER_TASKS.intersection(words(stem)):
            continue
        try:
            content = read_json(path)
        except BadFile as error:
            if split_named(stem) or _USUAL_WORDS.intersection(words(name)):
                listing.problems.append(str(error))
            continue
        with well_formed(path, "an entry"):
            if not _holds_instances(content):
                continue
            if content["annotations"] and not any(one.get("segmentation") for one in content["annotations"]):
                boxes_only = BoxesOnly(path)
                listing.problems.append(str(boxes_only))
            else:
                files[path] = content
    if boxes_only and not any(content["annotations"] for content in files.values()):
        raise boxes_only

    # A file of all the images, beside the files that it was split into, adds nothing.
    whole = [path for path in files if not split_of_file(tree, path)]
    in_splits = {_image_name(image) for path in files.keys() - whole for image in files[path]["images"]}
    repeats = [path for path in whole if in_splits and in_splits.issuperset(map(_image_name, files[path]["images"]))]
    listing.pass_over("COCO files whose images are all in the splits' own files", repeats)
    return {path: content for path, content in files.items() if path not in repeats}


def _add(listing: Listing, locator: Locator, path: str, content: Any) -> None:
    used = {annotation["category_id"] for annotation in content["annotations"]}
    categories = sorted(content["categories"], key=lambda category: category["id"])
    repeats = Counter(category["name"] for category in categories if category["id"] in used)
    names = {c["id"]: f"{c['name']} ({c['id']})" if repeats[c["name"]] > 1 else str(c["name"]) for c in categories}
    if used - names.keys():
        raise ValueError(f"category {next(iter(used - names.keys()))} is not among the categories")
    for category in categories:
        if category["id"] in used and category["name"] in (None, ""):
            raise ValueError(f"category {category['id']} has no name")
    listing.class_order += [name for number, name in names.items() if number in used]
    ids = {names[number]: number for number in sorted(names, key=used.__contains__)}  # a used id beats a namesake

    objects = defaultdict(list)
    for annotation in content["annotations"]:
        entry = names[annotation["category_id"]], annotation.get("segmentation"), annotation.get("iscrowd") in (1, "1")
        objects[annotation["image_id"]].append(entry)
    images = {image["id"]: image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise ValueError("two images share an id")
    for unknown in objects.keys() - images.keys():
        listing.fault(path, f"has annotations for image id {unknown!r}, which it does not list. Remove them.")

    entries = []
    for image_id, image in images.items():
        size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        name = str(image["file_name"])
        entries.append((name, Annotations(path, name, size, objects[image_id]), image_id))
    for record in locator.add(path, entries):
        listing.category_ids[record.split] = ids


def _image_name(image: Any) -> str:
    return plain(str(image.get("file_name"))) if isinstance(image, dict) else ""
