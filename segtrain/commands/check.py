"""`segtrain check`: how the data is understood, what is wrong with it, and how it would be trained on."""

from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from segtrain.commands.start import first_weights, following, what_is_kept
from segtrain.config.options import AUTO, Options
from segtrain.config.run_config import RunConfig
from segtrain.data.dataset import DataSet
from segtrain.data.extra import scan_all
from segtrain.data.profile import Profile
from segtrain.data.samples import SampleStream
from segtrain.data.scan import located
from segtrain.errors import SegtrainError
from segtrain.model import downloads, weights
from segtrain.pictures import drawing
from segtrain.report.dataset_page import GALLERY, PICTURE_SIDE, dataset_page
from segtrain.runtime.console import log, table
from segtrain.runtime.devices import choose_device
from segtrain.runtime.outputs import Outputs, output_folder
from segtrain.training import preflight
from segtrain.training.cost import Hardware
from segtrain.training.plan import plan

MOST_CLASSES_SHOWN = 30
MOST_DRAWS = 10  # for each place in the gallery, which shows only samples with objects


def check(options: Options) -> dict[str, Any]:
    """Returns what dataset.json holds."""
    reading = located(options.data)
    data = DataSet.of(scan_all(reading), reading)
    choice = options.model.weights
    if choice in (AUTO, *weights.PUBLISHED):  # Nothing is downloaded for a check.
        is_coco = choice == "coco" or (choice == AUTO and downloads.coco_places(options.model.name)[1].exists())
        trained_heads = weights.coco_heads(options.model.name) if is_coco else None
    else:
        start, history = first_weights(choice, options.model.name)
        start = start.named_for(data.all.class_names)
        trained_heads, options = start.heads, following(start, options, data)
        reading = located(options.data)
        data = DataSet.of(scan_all(reading), reading, history)
    hardware = Hardware.of(choose_device(options.device), 1, options)
    folder = output_folder(options.run.dir, "check", data.folders)
    outputs = Outputs(folder, "check", ["dataset.json", "report.html"], data.named_files())

    warnings, rows, augmented = data.warnings(), [], []
    try:
        profiles = preflight.profiles(data)
    except SegtrainError as error:  # The data may be meant for evaluation only.
        warnings += [str(error)] if len(data.all) else []  # With no picture left, the faults say why.
    else:
        made = plan(options, *profiles, hardware, trained_heads)
        rows, augmented = made.rows(), _augmented(data, made.config)
        warnings += made.warnings

    facts = _facts(data, warnings, rows)
    page = dataset_page(data, facts, augmented)
    outputs.remove_earlier()
    outputs.write_json("dataset.json", facts, indent=2)
    outputs.write_text("report.html", page)

    log.info("\n".join(data.summary()))
    if classes := list(facts["objects"].items())[:MOST_CLASSES_SHOWN]:
        log.info(table([("class", *classes[0][1]), *((name, *counts.values()) for name, counts in classes)]))
    if trained_heads:
        log.info(what_is_kept(trained_heads, data.all.class_names))
    if rows:
        log.info(f"Plan, on this machine:\n{table(rows)}")
    for line in warnings + (data.findings.problems if reading.skip_bad else []):
        log.warning(line)
    log.info(f"Report: {folder / 'report.html'}")
    data.require_usable()
    return facts


def _facts(data: DataSet, warnings: list[str], plan_rows: list[tuple[str, str, str]]) -> dict[str, Any]:
    whole = Profile.of(data.all)
    counts = {split: Profile.of(part).class_objects.tolist() for split, part in data.splits.items() if len(part)}
    return {
        "root": data.options.root,
        **asdict(data.findings),
        "fingerprint": data.all.catalog.fingerprint(),
        "images": {split: len(part) for split, part in data.splits.items()},
        "objects": {name: {split: own[k] for split, own in counts.items()} for k, name in enumerate(whole.class_names)},
        "image_long_side": _spread(whole.image_sizes.max(1)),
        "object_side": _spread(whole.object_sides),
        "objects_per_image": _spread(whole.counts),
        "notes": warnings,
        "plan": {key: {"value": value, "reason": reason} for key, value, reason in plan_rows},
        "splits": data.names(),
    }


def _augmented(data: DataSet, config: RunConfig) -> list[tuple[str, Image.Image]]:
    stream = SampleStream(
        data.splits["train"], config.resize, config.augment, config.seed, cut_labels=config.cut_labels
    )
    drawn = map(stream.__getitem__, range(GALLERY * MOST_DRAWS))
    samples = islice((one for one in drawn if len(one.truth)), GALLERY)
    return [
        (one.name, drawing.overlay(one.image, one.truth, data.all.class_names, PICTURE_SIDE, one.grid))
        for one in samples
    ]


def _spread(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    quantiles = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}
    return {name: round(float(np.quantile(values, share)), 1) for name, share in quantiles.items()}
