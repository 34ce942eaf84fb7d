"""What `train` and `evaluate` end with: a table, the JSON files and the report."""

from pathlib import Path
from typing import Any

import numpy as np

from segtrain.console import log, score, table
from segtrain.data.dataset import Images
from segtrain.evaluation.matches import Matches
from segtrain.evaluation.mistakes import sort_mistakes
from segtrain.evaluation.scoring import Entry, Scored
from segtrain.files import write_json, write_text
from segtrain.report.scores_page import scores_page

COLUMNS = "AP", "AP50", "AP75", "APs", "APm", "APl"


def publish(
    folder: Path,
    truth: dict[str, Any],
    results: list[Entry],
    scored: Scored,
    about: str,
    images: Images | None = None,
    threshold: float | None = None,
    progress: dict[str, Any] | None = None,
) -> None:
    """`about` says what was scored. Mistakes are counted at `threshold`, or at the one with the best F1."""
    metrics: dict[str, Any] = scored.metrics | {"scored": about}
    mistakes = None
    if scored.mask_scorer:
        matches = Matches.of(scored)
        mistakes = sort_mistakes(scored, matches, matches.best_threshold() if threshold is None else threshold)
        metrics["segm_AP_interval"] = matches.interval()
        metrics["at_threshold"] = {
            "score_threshold": mistakes.threshold,
            "precision": mistakes.precision,
            "recall": mistakes.recall,
            **mistakes.counts,
        }
    if progress:
        metrics["train"] = {key: progress[key] for key in ("steps", "images", "seconds")}
    write_json(folder / "predictions.json", results)
    write_json(folder / "ground_truth.json", truth)
    write_text(folder / "report.html", scores_page(metrics, scored, mistakes, images, progress))
    write_json(folder / "metrics.json", metrics, indent=2)  # last: a run that has it is finished

    kinds = [(name, metrics[key]) for name, key in (("mask", "segm"), ("box", "bbox")) if metrics[key]]
    log.info(f"\nScored {about}.")
    log.info(
        table([("", *COLUMNS), *((name, *(score(values[column]) for column in COLUMNS)) for name, values in kinds)])
    )
    name, values = kinds[0]
    per_class = [(text, score(value)) for text, value in values["per_class"].items() if value is not None]
    if 1 < len(per_class) <= 20:
        log.info(table([("class", f"{name} AP"), *per_class]))
    if metrics.get("segm_AP_interval"):
        log.info(
            "Mask AP is within {:.3f} to {:.3f} on 95% of resamples of these images.".format(
                *metrics["segm_AP_interval"]
            )
        )
    if mistakes:
        log.info(
            f"Scores over {mistakes.threshold:.2f} give precision {score(mistakes.precision)} and recall "
            f"{score(mistakes.recall)}."
        )
    log.info(f"Report: {folder / 'report.html'}")


def described(images: Images, which: str, trained_on: Any) -> str:
    """`which` images these are, and how many of them are among the digests `trained_on`."""
    seen = int(np.isin(images.digests, trained_on).sum())
    warning = f"; {seen} of them are training images, so this is not a validation score" if seen else ""
    return f"{which} ({len(images)} images{warning})"
