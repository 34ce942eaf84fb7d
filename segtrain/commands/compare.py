"""`segtrain compare`: whether runs really differ, on the validation images that they share."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.commands.model_data import ModelData, is_named, scoring_limit
from segtrain.config.options import Options, configure
from segtrain.data.dataset import Images
from segtrain.errors import SegtrainError
from segtrain.evaluation.comparison import compared
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.prediction.trained import Trained, detector_for, limits_for, load_trained, preprocess_for, threshold_for
from segtrain.report.page import render
from segtrain.runtime import devices
from segtrain.runtime.console import counted, figure, log, printable, some, table
from segtrain.runtime.outputs import Outputs, output_folder

COMPARISON, REPORT = "comparison.json", "report.html"
MOST_ROWS_SHOWN = 40
_NOT_SETTINGS_OF_THE_MODEL = "run.dir", "resume"


def compare(options: Options) -> dict[str, Any]:
    """Returns what comparison.json holds."""
    if not options.runs:
        raise SegtrainError("No runs were named. Add runs=[RUN_DIR,RUN_DIR].")
    records = [_without_weights(load_trained(path)) for path in options.runs]
    source = ModelData.open(records[0], options)
    images, about = _shared_images(source, records, options)
    folder = output_folder(options.run.dir, "compare", source.data.folders)
    outputs = Outputs(folder, "compare", [COMPARISON, REPORT], map(checkpoint_file, options.runs))

    evaluations = [_evaluated(load_trained(path), images, options) for path in options.runs]
    classes, results = compared(evaluations)
    if not classes:
        raise SegtrainError(
            f"No class that all the runs know has an object in {about}. Compare runs of the same classes."
        )
    thin = sorted({name for one in evaluations for name in one.pixel_classes})
    comparison: dict[str, Any] = {
        "scored": about,
        "measure": f"mask AP, with Dice in its place for {some(thin, 12)}" if thin else "mask AP",
        "runs": [{"name": name} | result for name, result in zip(_short_names(options.runs), results)],
        "settings": _differing([record.config for record in records]),
    }
    outputs.remove_earlier()
    outputs.write_json(COMPARISON, comparison, indent=2)
    outputs.write_text(REPORT, render("comparison.html", **comparison))
    _announce(comparison)
    log.info(f"Report: {folder / REPORT}")
    return comparison


def compare_sweep(first: Options, runs: Sequence[Path]) -> None:
    """What a `--multirun` of trainings ends with. They are done, so a fault here is only a warning."""
    wanted = first.run.dir and os.path.join(os.path.dirname(first.run.dir), "comparison")
    try:
        compare(configure({"runs": list(runs), "run.dir": wanted, "device": first.device}))
    except SegtrainError as error:
        log.warning(f"The runs are not compared. {error}")


def _without_weights(saved: Trained) -> Trained:
    """So that many runs fit into memory. Each is loaded again when its turn comes."""
    return (
        replace(saved, model={}, outline={}, training=None)
        if isinstance(saved, Checkpoint)
        else replace(saved, graph=None)
    )


def _shared_images(source: ModelData, records: Sequence[Trained], options: Options) -> tuple[Images, str]:
    """With the labels that the first run's data, or the named data, has now. No run has trained on any of them."""
    images, which = source.images(source.data.options.split)
    usable = ~np.isin(images.digests, np.concatenate([record.data.history("").train for record in records]))
    if is_named(options) or options.data.split != "val":
        about = f"{counted(int(usable.sum()), 'image')} of {which}, that no run trained on"
    else:
        for record in records:
            usable &= np.isin(images.digests, record.data.val)
        about = f"the {counted(int(usable.sum()), 'validation image')} that the runs share"
    if not usable.any():
        raise SegtrainError(
            "The runs share no validation image that none of them trained on. "
            "Point data.root at labelled images that are new to them all."
        )
    return images.narrowed(images.indices[usable]), about


def _evaluated(saved: Trained, images: Images, options: Options) -> Evaluation:
    device = devices.choose_device(options.device)
    images = replace(images, preprocess=preprocess_for(saved, options))
    evaluator = DatasetEvaluator(images, saved.spec.class_names, options.evaluate.scorer, every_class=False)
    limits = limits_for(saved, options, scoring_limit(saved, evaluator))
    with devices.using(device):
        found = evaluator.evaluate(detector_for(saved, options, device, limits), threshold_for(saved, options))
    assert found
    return found


def _short_names(paths: Sequence[str]) -> list[str]:
    """Less the folder that they all lie in."""
    whole = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    top = os.path.commonpath(list(map(os.path.dirname, whole)))
    return [printable(os.path.relpath(path, top)) for path in whole]


def _differing(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = [
        key for key in configs[0] if all(key in config for config in configs) and key not in _NOT_SETTINGS_OF_THE_MODEL
    ]
    values = {key: [config[key] for config in configs] for key in keys}
    return {key: own for key, own in values.items() if any(value != own[0] for value in own)}


def _announce(comparison: dict[str, Any]) -> None:
    runs = comparison["runs"]
    if settings := comparison["settings"]:
        rows = [(key, *("null" if value is None else value for value in values)) for key, values in settings.items()]
        log.info(f"Settings that differ:\n{table([('', *(run['name'] for run in runs)), *rows])}")

    def row(name: str, one: dict[str, Any]) -> tuple[str, ...]:
        if one["verdict"] is None:
            return name, figure(one["score"]), "", "", ""
        low, high = one["interval"]
        return name, figure(one["score"]), f"{one['difference']:+.3f}", f"{low:+.3f} to {high:+.3f}", one["verdict"]

    lines = [("", "score", "difference", "95% interval", f"against {runs[0]['name']}"), row(runs[0]["name"], runs[0])]
    by_class = 1 < len(runs[0]["per_class"]) <= MOST_ROWS_SHOWN // (len(runs) - 1)
    for run in runs[1:]:
        lines.append(row(run["name"], run))
        lines += [row(f"  {name}", one) for name, one in run["per_class"].items() if by_class]
    log.info(f"The score is {comparison['measure']}, on {comparison['scored']}:\n{table(lines)}")
