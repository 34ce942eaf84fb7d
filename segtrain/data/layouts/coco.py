"""COCO JSON, in COCO's own layout, Roboflow's, or anywhere else that its pictures can be found from."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from segtrain import rle
from segtrain.data.layouts.shapes import BoxesOnly, well_formed
from segtrain.data.mask_values import Reading
from segtrain.data.records import Drawn, Labelled, Labels, Listing, Record
from segtrain.data.tree import TailIndex, Tree, folder_role, parts, plain, split_named, split_of, words
from segtrain.errors import BadFile, SegtrainError
from segtrain.files import read_json
from segtrain.structures import Mask, Size


@dataclass(slots=True)
class Annotations(Labels):
    path: str
    image_name: str
    size: Size | None
    objects: list[tuple[str, Any, bool]]  # class name, segmentation, crowd

    def read(self, picture_size: Size, reading: Reading) -> Drawn:
        size, objects = self.size or picture_size, []
        with well_formed(self.path, f"an annotation of {self.image_name}"):
            for name, outline, crowd in self.objects:
                if not outline:
                    raise BoxesOnly(self.path, f" for an object in {self.image_name}")
                objects.append(Labelled(name, mask_of(outline, size), crowd))
        return Drawn(size, objects)


def mask_of(segmentation: Any, size: Size) -> Mask:
    """From polygons, or either form of RLE."""
    if not isinstance(segmentation, dict):
        return rle.from_polygons(
            segmentation if all(isinstance(p, list) for p in segmentation) else [segmentation], size
        )
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"its RLE is of size {segmentation['size']}, and the image of {list(size)}")
    return rle.decode(segmentation)


def find(tree: Tree, annotations: str | None) -> Listing | None:
    listing = Listing("COCO JSON", [])
    files = {annotations: read_json(annotations)} if annotations else _discover(tree, listing)
    if annotations and not is_coco(files[annotations]):
        raise BadFile(annotations, "is not COCO JSON: it needs images, annotations and categories. Check the path.")
    if not files:
        if listing.problems:
            raise SegtrainError("\n".join(listing.problems))
        return None
    index = TailIndex(tree.pictures)
    for path, content in files.items():
        with well_formed(path, "an entry"):
            _add(listing, tree, index, path, content, named_split=not annotations)

    sources: dict[tuple[str, str | None], str] = {}
    for record in listing.records:
        assert record.labels
        if (other := sources.setdefault((record.path, record.split), record.labels.path)) != record.labels.path:
            raise SegtrainError(
                f"{other} and {record.labels.path} both label {record.name}. Choose one with data.annotations."
            )
    used = {record.path for record in listing.records}
    unused = [name for name in tree.pictures if tree.path(name) not in used]
    listing.records += [Record(tree.path(name), name, split_of(parts(name)[0]), None) for name in unused]
    return listing


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(key), list) for key in ("images", "annotations", "categories")
    )


def _discover(tree: Tree, listing: Listing) -> dict[str, Any]:
    """The files with outlines. Captions, keypoints and JSON that describes one picture are passed over."""
    stems = {parts(name)[1] for name in tree.pictures}
    files, boxes_only = {}, None
    for name in tree.ending(".json"):
        stem = parts(name)[1]
        if stem in stems or {"captions", "keypoints", "panoptic", "stuff"} & set(words(stem)):
            continue
        try:
            content = read_json(tree.path(name))
        except BadFile as error:
            if split_named(stem) or {"coco", "annotations", "annotation", "instances"} & set(words(name)):
                listing.problems.append(str(error))
            continue
        if is_coco(content):
            if content["annotations"] and not any(
                isinstance(a, dict) and a.get("segmentation") for a in content["annotations"]
            ):
                boxes_only = BoxesOnly(tree.path(name))
                listing.problems.append(str(boxes_only))
            else:
                files[tree.path(name)] = content
    if boxes_only and not any(content["annotations"] for content in files.values()):
        raise boxes_only
    # A file of all the images, beside the files that it was split into, adds nothing.
    in_splits = {_image_name(i) for path, one in files.items() if _split_of_file(tree, path) for i in one["images"]}
    return {
        path: content
        for path, content in files.items()
        if _split_of_file(tree, path) or not in_splits or not set(map(_image_name, content["images"])) <= in_splits
    }


def _add(listing: Listing, tree: Tree, index: TailIndex, path: str, content: Any, named_split: bool) -> None:
    used = {annotation["category_id"] for annotation in content["annotations"]}
    categories = sorted(content["categories"], key=lambda category: category["id"])
    repeats = Counter(category["name"] for category in categories if category["id"] in used)
    names = {c["id"]: f"{c['name']} ({c['id']})" if repeats[c["name"]] > 1 else str(c["name"]) for c in categories}
    if used - names.keys():
        raise ValueError(f"category {next(iter(used - names.keys()))} is not among the categories")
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
        listing.problems.append(
            f"{path}: has annotations for image id {unknown!r}, which it does not list. Remove them."
        )

    file_split = _split_of_file(tree, path) if named_split else None
    located = _locate(
        [_image_name(image) for image in images.values()], index, os.path.relpath(path, tree.root), file_split
    )
    for image, name in zip(images.values(), located):
        if name is None:
            listing.problems.append(
                f"{path}: names {image['file_name']}, which is missing or not unique under {tree.root}. Put it back."
            )
            continue
        split = file_split or split_of(parts(name)[0])
        size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        labels = Annotations(path, image["file_name"], size, objects[image["id"]])
        listing.records.append(Record(tree.path(name), image["file_name"], split, labels, image["id"]))
        listing.category_ids[split] = ids


def _locate(wanted: list[str], index: TailIndex, json_name: str, split: str | None) -> list[str | None]:
    """Find each file name. Where several pictures bear it, the folder that best suits the whole file decides."""
    found = [index.find(name) for name in wanted]
    candidates = [{"/".join(path.split("/")[:-steps]): path for path in paths} for paths, steps in found]
    votes, home = Counter(base for bases in candidates for base in bases), parts(json_name)[0]

    def in_split(base: str) -> bool:
        return split is not None and split_of(base) == split

    def merit(base: str) -> tuple[bool, bool, int, bool, bool, int]:
        nearness, role = len(os.path.commonprefix([base.split("/"), home.split("/")])), folder_role(base)
        return in_split(base), role != "mask", nearness, role == "image", base == home, votes[base]

    merits = sorted(((merit(base), base) for base in votes), reverse=True)
    best = merits[0][1] if merits and [rank for rank, _ in merits[:2]].count(merits[0][0]) == 1 else None
    located = []
    for bases in candidates:  # A namesake among masks, or another split's or file's pictures, is a different file.
        alike = [path for base, path in bases.items() if best is None or merit(base)[:4] >= merit(best)[:4]]
        located.append(bases[best] if best in bases else alike[0] if len(alike) == 1 else None)
    # So is one that another entry names more exactly.
    claims = {
        path: name
        for (_, name, path) in sorted(
            (steps, name, path) for (_, steps), name, path in zip(found, wanted, located) if path
        )
    }
    return [path if path and claims[path] == name else None for name, path in zip(wanted, located)]


def _split_of_file(tree: Tree, path: str) -> str | None:
    folder, stem = parts(os.path.relpath(path, tree.root).replace(os.sep, "/"))
    return split_named(stem) or split_of(folder)


def _image_name(image: Any) -> str:
    return plain(str(image.get("file_name"))) if isinstance(image, dict) else ""
