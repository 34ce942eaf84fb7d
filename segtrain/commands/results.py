"""What `train` and `evaluate` end with: a table, the JSON files and the report."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segtrain.checkpoint import DataRecord, Progress
from segtrain.data.dataset import Images
from segtrain.evaluation import counts
from segtrain.evaluation.evaluator import Evaluation
from segtrain.evaluation.mistakes import Mistakes, sort_mistakes
from segtrain.report.scores_page import scores_page
from segtrain.runtime.console import figure, log, some, table
from segtrain.training.run_folder import RESULTS

COLUMNS = "AP", "AP50", "AP75", "APs", "APm", "APl"
MOST_CLASSES_SHOWN = 20


class Summary(NamedTuple):
    metrics: dict[str, Any]
    mistakes: Mistakes | None  # if the results have masks
    files: dict[str, str]  # the text of each, in the order to write them


def summarised(found: Evaluation, about: str, progress: Progress | None, loss: float | None = None) -> Summary:
    """`about` says what was scored, and `loss` is the validation loss, if it is known."""
    metrics: dict[str, Any] = found.scored.metrics | {"scored": about, "judged_by_dice": list(found.pixel_classes)}
    metrics |= {"duplicates_suppressed": found.duplicates_suppressed, "val_loss": loss}
    mistakes = None
    if matches := found.matches:
        mistakes = sort_mistakes(found.scored, matches, found.threshold)
        interval = matches.interval()
        metrics["segm_AP_interval"] = list(interval) if interval else None
        metrics["at_threshold"] = {
            "score_threshold": found.threshold.plain(found.scored.class_names),
            "precision": mistakes.precision,
            "recall": mistakes.recall,
            **mistakes.counts,
        }
        metrics["by_threshold"] = counts.by_threshold(matches, found.scored)
    if progress:
        metrics["train"] = {"steps": progress.steps, "images": progress.images, "seconds": progress.seconds}
    texts = [
        json.dumps(found.results, allow_nan=False) + "\n",
        json.dumps(found.truth, allow_nan=False) + "\n",
        scores_page(metrics, found.scored, mistakes, found.images, progress),
        json.dumps(metrics, indent=2, allow_nan=False) + "\n",
    ]
    return Summary(metrics, mistakes, dict(zip(RESULTS, texts)))


def announce(summary: Summary, folder: Path) -> None:
    metrics, mistakes = summary.metrics, summary.mistakes
    kinds = {name: metrics[key] for name, key in (("mask", "segm"), ("box", "bbox")) if metrics[key]}
    log.info(f"\nScored {metrics['scored']}.")
    if thin := metrics["judged_by_dice"]:
        dice = some([f"{name} {figure(metrics['pixels']['per_class'].get(name))}" for name in thin], MOST_CLASSES_SHOWN)
        log.info(f"Dice of the thin classes: {dice}.")
        log.info("One gap splits such an object, so the scores below, which count objects, say little about them.")
    rows = [(name, *(figure(scores[column]) for column in COLUMNS)) for name, scores in kinds.items()]
    log.info(table([("", *COLUMNS), *rows]))
    name, scores = next(iter(kinds.items()))
    per_class = [(text, figure(value)) for text, value in scores["per_class"].items() if value is not None]
    if 1 < len(per_class) <= MOST_CLASSES_SHOWN:
        log.info(table([("class", f"{name} AP"), *per_class]))
    if interval := metrics.get("segm_AP_interval"):
        log.info(f"Mask AP is within {interval[0]:.3f} to {interval[1]:.3f} on 95% of resamples of these images.")
    if mistakes:
        log.info(
            f"Objects that score over {mistakes.threshold} have precision {figure(mistakes.precision)} and recall "
            f"{figure(mistakes.recall)}. Their pixels have Dice {figure(metrics['pixels']['dice'])} and IoU "
            f"{figure(metrics['pixels']['iou'])}."
        )
        if not thin:
            error = metrics["count_error"]["mean_absolute"]
            log.info(
                f"TP / (TP + FP + FN) is {figure(metrics['matching']['0.5'])} at IoU 0.5, and an image's count is off "
                f"by {figure(error, 1)} on average."
            )
    log.info(f"Report: {folder / 'report.html'}")


def described(images: Images, which: str, record: DataRecord) -> str:
    """`which` images these are, and how many of them trained the model."""
    seen = int(np.isin(images.digests, record.history("").train).sum())
    if seen:
        return f"{which} ({len(images)} images; {seen} of them are training images, so this is not a validation score)"
    return f"{which} ({len(images)} images)"
