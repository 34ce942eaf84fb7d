"""The page that `train` and `evaluate` write."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from segtrain import rle
from segtrain.checkpoint import Progress
from segtrain.data.dataset import Images
from segtrain.evaluation.evaluator import Evaluation
from segtrain.evaluation.mistakes import Mistakes
from segtrain.evaluation.pixels import dice_by_image
from segtrain.evaluation.scoring import Scored
from segtrain.pictures import drawing
from segtrain.pictures.preprocess import resample
from segtrain.report import charts
from segtrain.report.page import render
from segtrain.structures import Instances, Threshold, scaled

PICTURES = 4  # of the worst images, and of the best
MOST_CURVES, MOST_CONFUSED = 10, 25
PICTURE_SIDE = 512
CURES = {
    "missed": (
        "A true object with no detection. Train longer, raise the image scale if they are small, "
        "or label more like them."
    ),
    "spurious": (
        "A detection on no true object. Look for objects that the labels lack, and add images of such backgrounds."
    ),
    "duplicate": "A second detection of an object already found. Train longer, or raise the score threshold.",
    "wrong class": (
        "The right outline under another name. Check that the classes confused below are labelled consistently."
    ),
    "poor outline": (
        "The right class, at an IoU of 0.1 to 0.5. Raise the image scale, and check how touching objects are labelled."
    ),
}


def scores_page(
    metrics: dict[str, Any],
    scored: Scored,
    mistakes: Mistakes | None,
    images: Images | None,
    progress: Progress | None,
) -> str:
    names = [category["name"] for category in scored.truth["categories"]]
    real = [entry["category_id"] - 1 for entry in scored.truth["annotations"] if not entry["iscrowd"]]
    objects = np.bincount(np.array(real, int), minlength=len(names))
    commonest = [k for k in np.argsort(-objects, kind="stable").tolist() if objects[k]]
    all_thin = bool(commonest) and all(names[k] in metrics["judged_by_dice"] for k in commonest)
    values: dict[str, Any] = {"charts": _training_charts(progress) if progress else {}, "galleries": {}, "confused": []}
    if mistakes:
        precision = np.asarray(scored.mask_scorer.eval["precision"])[..., 0, -1]
        recall, shown = np.linspace(0, 1, 101), sorted(commonest[:MOST_CURVES])
        curves = {names[k]: (recall, precision[0, :, k]) for k in shown}
        title = "Precision and recall, at mask IoU 0.5"
        if len(shown) == 1:
            title, curves = (
                "Precision and recall",
                {f"mask IoU {0.5 + t / 20:.2f}": (recall, precision[t, :, shown[0]]) for t in (0, 5, 8)},
            )
        values["charts"] |= {
            title: charts.lines(curves, "recall", "precision", True),
            "Counts against truth": charts.against_truth(mistakes.true, mistakes.found),
        }
        values["threshold_tables"] = _threshold_tables(metrics["by_threshold"], [names[k] for k in commonest])
        involved = mistakes.confusion.sum(0) + mistakes.confusion.sum(1)
        values["confused"] = sorted(
            k for k in np.argsort(-involved[:-1], kind="stable")[:MOST_CONFUSED].tolist() if involved[k]
        ) + [len(names)]
        values["galleries"] = _galleries(scored, mistakes, images, all_thin) if images else {}
    classes = [(k + 1, names[k], int(objects[k])) for k in commonest]
    return render(
        "scores.html",
        metrics=metrics,
        mistakes=mistakes,
        cures=CURES,
        all_thin=all_thin,
        classes=classes,
        names=[*names, "background"],
        **values,
    )


def sample_overlays(found: Evaluation) -> list[Image.Image]:
    """Truth beside prediction, for the same few images each time."""
    assert found.images
    chosen = np.unique(np.linspace(0, len(found.images) - 1, PICTURES).astype(int)).tolist()
    return [drawing.side_by_side(*truth_and_prediction(found.scored, found.images, i, found.threshold)) for i in chosen]


def truth_and_prediction(
    scored: Scored, images: Images, i: int, threshold: Threshold
) -> tuple[Image.Image, Image.Image]:
    """Two overlays of image `i`."""
    number, size = sorted(images.ids).index(images.ids[i]) + 1, images.size(i)
    names, small = [category["name"] for category in scored.truth["categories"]], scaled(size, PICTURE_SIDE / max(size))
    picture, least = resample(images.picture(i), small), threshold.of(names)

    def drawn(entries: list[dict[str, Any]]) -> Image.Image:
        own = [entry for entry in entries if entry["image_id"] == number]
        own = [entry for entry in own if entry.get("score", 2) > least[entry["category_id"] - 1]]
        # Void is listed for each class, and in parts.
        own = list(
            {entry["segmentation"]["counts"] if entry.get("iscrowd") else entry["id"]: entry for entry in own}.values()
        )
        masks = [rle.decode(entry["segmentation"]).resized(size, small) for entry in own]
        found = Instances.from_masks(
            masks, [entry["category_id"] for entry in own], [entry.get("iscrowd", 0) for entry in own]
        )
        return drawing.overlay(picture, found, names)

    return drawn(scored.truth["annotations"]), drawn(scored.results)


def _galleries(scored: Scored, mistakes: Mistakes, images: Images, by_dice: bool) -> dict[str, list[dict[str, Any]]]:
    position = sorted(range(len(images)), key=images.ids.__getitem__)  # of each image, in the scorer's order
    merit = dice_by_image(scored, mistakes.threshold.of(scored.class_names)) if by_dice else mistakes.image_f1
    worst_first = np.lexsort((mistakes.true, merit)).tolist()
    count = min(PICTURES, (len(images) + 1) // 2)

    def shown(n: int) -> dict[str, Any]:
        pair = truth_and_prediction(scored, images, position[n], mistakes.threshold)
        caption = f"{mistakes.true[n]} true, {mistakes.found[n]} found, {mistakes.right[n]} right"
        if by_dice:
            caption = f"Dice {merit[n]:.3f}"
        return {"name": images.name(position[n]), "pictures": list(map(charts.picture, pair)), "caption": caption}

    chosen = {"The worst images": worst_first[:count], "The best images": worst_first[count:][::-1][:count]}
    return {title: list(map(shown, numbers)) for title, numbers in chosen.items() if numbers}


def _threshold_tables(by_threshold: dict[str, Any], commonest: list[str]) -> list[dict[str, Any]]:
    """For all classes together and, if there are several, for each. The commonest have charts too."""
    steps, per_class = by_threshold["thresholds"], by_threshold["per_class"]
    tables = [{"name": "All classes" if len(per_class) > 1 else "All objects", "charted": True} | by_threshold["all"]]
    if len(per_class) > 1:
        tables += [{"name": name, "charted": name in commonest[:MOST_CURVES]} | own for name, own in per_class.items()]
    for table in tables:
        shares = {
            "precision": table["precision"],
            "recall": table["recall"],
            "wrongly passed": [
                count / table["pictures_with"] for count in table["wrongly_passed"] if table["pictures_with"]
            ],
            "wrongly flagged": [
                count / table["pictures_without"] for count in table["wrongly_flagged"] if table["pictures_without"]
            ],
        }
        curves = {name: (steps, np.array(values, float)) for name, values in shares.items() if values}
        table["chart"] = table["charted"] and charts.lines(curves, "score threshold", "share", True)
    return tables


def _training_charts(progress: Progress) -> dict[str, str]:
    def curves(points: Sequence[Mapping[str, Any]], keys: list[str]) -> dict[str, charts.Curve]:
        return {
            key.replace("_", " "): ([point["step"] for point in points], [point[key] for point in points])
            for key in keys
        }

    found = {}
    if losses := progress.losses:
        found["Training losses"] = charts.lines(
            curves(losses, [key for key in losses[0] if key != "step"]), "step", "loss"
        )
    if losses and (measured := [point for point in progress.scores if point["loss"] is not None]):
        totals = [sum(value for key, value in point.items() if key != "step") for point in losses]
        both = {
            "training": ([point["step"] for point in losses], totals),
            "validation": curves(measured, ["loss"])["loss"],
        }
        found["Training and validation loss"] = charts.lines(both, "step", "total loss")
    if len(progress.scores) > 1 and progress.scores[-1]["score"] is not None:
        keys = [
            key
            for key in ("mask_AP", "box_AP", "dice")
            if all(dict(point)[key] is not None for point in progress.scores)
        ]
        found["Validation scores"] = charts.lines(curves(progress.scores, keys), "step", "score")
    return found
