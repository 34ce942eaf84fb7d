"""A results file and its truth, as other tools wrote them, made fit to score."""

from typing import Any

from segtrain import rle
from segtrain.data.layouts.coco import is_coco, mask_of
from segtrain.data.layouts.shapes import well_formed
from segtrain.errors import BadFile
from segtrain.rle import Entry
from segtrain.runtime.files import read_json
from segtrain.structures import Size


def read_truth(path: str) -> dict[str, Any]:
    """Boxes and areas stay as the file gives them, so that the figures are pycocotools' own."""
    truth = read_json(path)
    if not is_coco(truth):
        raise BadFile(path, "is not COCO JSON: it needs images, annotations and categories. Check data.annotations.")
    with well_formed(path, "an entry"):
        sizes, categories = _sizes(truth), {category["id"]: category["name"] for category in truth["categories"]}
        for entry in truth["annotations"]:
            _require_listed(entry, sizes, categories, path, path)
            if entry.get("segmentation"):
                mask = mask_of(entry["segmentation"], sizes[entry["image_id"]])
                entry["segmentation"] = rle.encode(mask, sizes[entry["image_id"]])
                entry.setdefault("bbox", [mask.x, mask.y, *mask.pixels.shape[::-1]])
                entry.setdefault("area", mask.area)
            else:
                entry.pop("segmentation", None)
            _, _, width, height = entry["bbox"] = [float(value) for value in entry["bbox"]]
            entry["area"], entry["iscrowd"] = float(entry.get("area", width * height)), int(entry.get("iscrowd") or 0)
    return truth


def read_results(path: str, truth: dict[str, Any], truth_name: str) -> list[Entry]:
    results = read_json(path)
    results = results.get("annotations") if isinstance(results, dict) else results
    if not isinstance(results, list):
        raise BadFile(path, "is not a list of COCO results. Check predictions.")
    sizes, categories = _sizes(truth), {category["id"] for category in truth["categories"]}
    with_masks = all("segmentation" in entry for entry in truth["annotations"])
    with well_formed(path, "a result"):
        with_masks &= any(entry.get("segmentation") for entry in results)
        for entry in results:
            _require_listed(entry, sizes, categories, path, truth_name)
            entry["score"] = float(entry.get("score", 1))
            outline, box = entry.pop("segmentation", None), entry.pop("bbox", None)
            if with_masks:
                entry["segmentation"] = rle.encode(
                    mask_of(outline or [], sizes[entry["image_id"]]), sizes[entry["image_id"]]
                )
            if box or not with_masks:
                x, y, width, height = map(float, box)
                entry["bbox"] = [x, y, width, height]
    return results


def _sizes(truth: dict[str, Any]) -> dict[Any, Size]:
    return {image["id"]: (int(image["height"]), int(image["width"])) for image in truth["images"]}


def _require_listed(entry: Entry, images: Any, categories: Any, path: str, truth_name: str) -> None:
    for key, listed in (("image_id", images), ("category_id", categories)):
        if entry[key] not in listed:
            raise BadFile(
                path, f"has {key} {entry[key]!r}, which {truth_name} does not list. Use files that belong together."
            )
