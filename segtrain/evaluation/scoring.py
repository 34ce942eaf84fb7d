"""COCO's box and mask AP, for any limit on detections and any ids."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from segtrain.model.spec import detection_limit
from segtrain.rle import Entry

_SIZES = {"s": 1, "m": 2, "l": 3}


@dataclass(frozen=True)
class Scored:
    """`truth` and `results` with images, categories and entries numbered from 1, and the scorer that matched them."""

    metrics: dict[str, Any]
    truth: dict[str, Any]
    results: list[Entry]
    mask_scorer: Any  # a COCOeval that has run, or None if the results have no masks

    @property
    def class_names(self) -> list[str]:
        return [category["name"] for category in self.truth["categories"]]


def limit_for(truth: dict[str, Any]) -> int:
    images = [str(entry["image_id"]) for entry in truth["annotations"] if not entry.get("iscrowd")]
    return detection_limit(int(np.unique(images, return_counts=True)[1].max(initial=0)))


def score(truth: dict[str, Any], results: list[Entry], limit: int, scorer: str = "hotcoco") -> Scored:
    """Score COCO `results`, whose masks are RLE, against a COCO data set."""
    truth, results = _renumbered(truth, results)
    metrics: dict[str, Any] = {"segm": None, "bbox": None, "max_detections": limit}
    mask_scorer = None
    if all("segmentation" in entry for entry in results):
        # With a box beside it, pycocotools would give a mask the box's area, and shift AP by size.
        masks = [entry | {"area": float(coco_mask.area(entry["segmentation"]))} for entry in results]
        results = [{"bbox": coco_mask.toBbox(entry["segmentation"]).tolist()} | entry for entry in masks]
        mask_scorer = _run(truth, results, "segm", limit, scorer)
        metrics["segm"] = _summary(mask_scorer, truth)
    boxes = [_without(entry, "segmentation") | {"area": entry["bbox"][2] * entry["bbox"][3]} for entry in results]
    box_truth = truth | {"annotations": [_without(entry, "segmentation") for entry in truth["annotations"]]}
    metrics["bbox"] = _summary(_run(box_truth, boxes, "bbox", limit, scorer), truth)
    return Scored(metrics, truth, results, mask_scorer)


def by_class_name(categories: list[Entry], values: list[float | None]) -> dict[str, float | None]:
    """A value for each of the categories, which may share names."""
    named: dict[str, float | None] = {}
    for number, (category, value) in enumerate(zip(categories, values), 1):
        name = category["name"]
        if named.get(name) is None or value is not None:  # An unused namesake never hides a class.
            named[name if named.get(name) is None else f"{name} ({number})"] = value
    return named


def _renumbered(truth: dict[str, Any], results: list[Entry]) -> tuple[dict[str, Any], list[Entry]]:
    """The scorers take an id of 0 for "unmatched". Order is kept, since it breaks ties between scores."""
    images, categories = (sorted(truth[key], key=lambda one: one["id"]) for key in ("images", "categories"))
    image_ids, category_ids = (
        {one["id"]: number for number, one in enumerate(kind, 1)} for kind in (images, categories)
    )

    def entries(listed: list[Entry], keys: tuple[str, ...]) -> list[Entry]:
        return [
            {key: entry[key] for key in keys if key in entry}
            | {
                "id": number,
                "image_id": image_ids[entry["image_id"]],
                "category_id": category_ids[entry["category_id"]],
            }
            for number, entry in enumerate(listed, 1)
        ]

    renumbered = {
        "images": [
            {
                "id": image_ids[one["id"]],
                "file_name": str(one.get("file_name", one["id"])),
                "height": one["height"],
                "width": one["width"],
            }
            for one in images
        ],
        "categories": [{"id": category_ids[one["id"]], "name": str(one["name"])} for one in categories],
        "annotations": entries(truth["annotations"], ("bbox", "segmentation", "area", "iscrowd")),
    }
    return renumbered, entries(results, ("bbox", "segmentation", "score"))


def _run(truth: dict[str, Any], results: list[Entry], kind: str, limit: int, scorer: str) -> Any:
    found = truth | {"annotations": [entry | {"iscrowd": 0} for entry in results]}
    # Void is a crowd of every class. One with no detection of its class to excuse would only cost time.
    places = {(entry["image_id"], entry["category_id"]) for entry in results}
    counted = [
        one for one in truth["annotations"] if not one.get("iscrowd") or (one["image_id"], one["category_id"]) in places
    ]
    truth = truth | {"annotations": counted}
    with contextlib.redirect_stdout(io.StringIO()):
        if scorer == "hotcoco":
            import hotcoco

            evaluator: Any = hotcoco.COCOeval(hotcoco.COCO(truth), hotcoco.COCO(found), kind)
        else:
            from pycocotools.coco import COCO
            from pycocotools.cocoeval import COCOeval

            indexes = COCO(), COCO()
            for index, content in zip(indexes, (truth, found)):
                index.dataset = content  # type: ignore[assignment]
                index.createIndex()
            evaluator = COCOeval(*indexes, kind)  # type: ignore[arg-type]
        evaluator.params.maxDets = [min(1, limit), min(10, limit), limit]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def _summary(evaluator: Any, truth: dict[str, Any]) -> dict[str, Any]:
    """Read off the arrays, because `summarize` gives -1 unless the limit is 100."""
    arrays = evaluator.eval
    precision = np.asarray(arrays["precision"])[..., -1]  # [IoU, recall, class, size]
    recall = np.asarray(arrays["recall"])  # [IoU, class, size, limit]

    def mean(values: np.ndarray) -> float | None:
        defined = values[values > -1]
        return round(float(defined.mean()), 12) if defined.size else None

    per_class = by_class_name(truth["categories"], [mean(precision[:, :, k, 0]) for k in range(precision.shape[2])])
    return {
        "AP": mean(precision[..., 0]),
        "AP50": mean(precision[0, ..., 0]),
        "AP75": mean(precision[5, ..., 0]),
        **{f"AP{name}": mean(precision[..., size]) for name, size in _SIZES.items()},
        "AR1": mean(recall[:, :, 0, 0]),
        "AR10": mean(recall[:, :, 0, 1]),
        "AR": mean(recall[:, :, 0, 2]),
        **{f"AR{name}": mean(recall[:, :, size, 2]) for name, size in _SIZES.items()},
        "per_class": per_class,
    }


def _without(entry: Entry, key: str) -> Entry:
    return {name: value for name, value in entry.items() if name != key}
