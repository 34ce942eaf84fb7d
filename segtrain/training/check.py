"""`segtrain check`: how the data is understood, what is wrong with it, and how it would be trained on."""

from dataclasses import asdict

import numpy as np
from PIL import Image

from segtrain import draw
from segtrain.config import AUTO, Config
from segtrain.console import log, table
from segtrain.data.dataset import DataSet
from segtrain.data.profile import Profile
from segtrain.data.scan import located, scan
from segtrain.data.stream import SampleStream
from segtrain.devices import choose_device
from segtrain.errors import SegtrainError
from segtrain.files import output_folder, write_json, write_text
from segtrain.model.weights import coco_places
from segtrain.report.dataset_page import dataset_page
from segtrain.training.ceiling import thin_object_warnings
from segtrain.training.planning import plan_for, resize_of

AUGMENTED_PICTURES = 12


def check(config: Config, _given: set[str]) -> None:
    settings = located(config.data)
    data = DataSet.of(scan(settings), settings)
    folder = output_folder(config.run.dir, "check", [settings.root, settings.val_root])
    warnings, rows, augmented = data.warnings(), [], []
    start = config.model.weights
    trained_heads = coco_places(config.model.name)[1].exists() if start == AUTO else start not in ("imagenet", "none")
    try:
        plan = plan_for(config, data, choose_device(config.device), 1, trained_heads)
    except SegtrainError as error:  # The data may be meant for evaluation only.
        warnings.append(str(error))
    else:
        rows, augmented = plan.rows(), _augmented(data, config.updated(plan.values))
        warnings += thin_object_warnings(data.splits["train"])

    profiles = {name: Profile.of(part) for name, part in data.splits.items() if len(part)}
    classes = {
        name: {split: int(profile.class_objects[k]) for split, profile in profiles.items()}
        for k, name in enumerate(data.all.class_names)
    }
    whole = Profile.of(data.all)
    facts = {
        "root": settings.root,
        **asdict(data.findings),
        "fingerprint": data.all.catalog.fingerprint(),
        "images": {name: len(part) for name, part in data.splits.items()},
        "objects": classes,
        "image_long_side": _spread(whole.image_sizes.max(1)),
        "object_side": _spread(whole.object_sides),
        "objects_per_image": _spread(whole.counts),
        "notes": warnings,
        "plan": {key: {"value": value, "reason": reason} for key, value, reason in rows},
        "splits": data.names(),
    }
    write_json(folder / "dataset.json", facts, indent=2)
    write_text(folder / "report.html", dataset_page(data, whole, facts, augmented))

    log.info("\n".join(data.summary()))
    if classes:
        log.info(
            table([("class", *profiles), *((name, *counts.values()) for name, counts in list(classes.items())[:30])])
        )
    if rows:
        log.info(f"Plan, on this machine:\n{table(rows)}")
    for line in warnings + (data.findings.problems if settings.skip_bad else []):
        log.warning(line)
    log.info(f"Report: {folder / 'report.html'}")
    data.require_usable()


def _augmented(data: DataSet, planned: Config) -> list[tuple[str, Image.Image]]:
    stream = SampleStream(data.splits["train"], resize_of(planned), planned.augment, planned.seed)
    samples = (stream[n] for n in range(AUGMENTED_PICTURES))
    return [
        (one.name, draw.overlay(Image.fromarray(one.image), one.truth, data.all.class_names, 384, one.grid))
        for one in samples
    ]


def _spread(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    return dict(
        zip(("min", "p10", "median", "p90", "max"), np.quantile(values, [0, 0.1, 0.5, 0.9, 1]).round(1).tolist())
    )
