"""From folders to a catalog: recognise the layout, read every file, and keep the result until a file changes."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from segtrain.config import AUTO, DataConfig
from segtrain.console import some
from segtrain.data import label_maps, mask_values
from segtrain.data.catalog import IMAGE, NO_SPLIT, OBJECT, Catalog, Findings
from segtrain.data.inspection import Inspected, inspect
from segtrain.data.layouts import recognise
from segtrain.data.mask_evidence import survey
from segtrain.data.mask_values import Reading
from segtrain.data.records import SPLITS, Listing, Record
from segtrain.data.tree import Tree, list_tree, natural
from segtrain.errors import SegtrainError
from segtrain.files import bundled, replacing
from segtrain.machine import in_parallel

_NOT_PART_OF_A_SCAN = ("val_fraction", "split_seed", "split", "skip_bad", "image_size", "short_side", "scale")
_EVENT_NOTES = {
    "resized": "{count} images have labels at another resolution, resized by nearest neighbour: {names}",
    "small": "{count} objects under data.min_area, or specks in lossy masks, were dropped, from {names}",
    "empty": "{count} objects cover no pixel and were dropped, from {names}",
    "crowd": "{count} crowd regions are trained neither as objects nor as background (see data.crowds), in {names}",
    "exif_unclear": "{count} images have an EXIF rotation that their labels' shape cannot confirm; look at {names}",
    "exif_stored": "{count} images have labels drawn before their EXIF rotation, now turned with them: {names}",
}


def located(config: DataConfig) -> DataConfig:
    """`config` with absolute paths, and the bundled sample if it names no data."""
    sample = bundled("data/sample")
    paths = {key: getattr(config, key) for key in ("root", "val_root", "annotations", "val_annotations", "classes")}
    paths["root"] = config.root or (Path(config.annotations).parent if config.annotations else sample)
    absolute = {
        key: os.path.realpath(os.path.expanduser(path)) for key, path in paths.items() if isinstance(path, str | Path)
    }
    return replace(config, **absolute)  # type: ignore[arg-type]


def scan(config: DataConfig) -> Catalog:
    """The catalog of the data that a `located` config names. Faulty files are left out, and listed in its findings."""
    assert config.root
    tree = list_tree(config.root, "data.root", leave_out=config.val_root)
    val_tree = list_tree(config.val_root, "data.val_root", leave_out=config.root) if config.val_root else None

    settings = repr({key: value for key, value in asdict(config).items() if key not in _NOT_PART_OF_A_SCAN})
    named = [path for path in (config.annotations, config.val_annotations, config.classes) if isinstance(path, str)]
    code = sorted(Path(__file__).parents[1].rglob("*.py"))  # A new version may read the same files differently.
    statuses = [path.stat() for path in [*map(Path, named), *code] if path.exists()]
    stamps = [(status.st_size, status.st_ctime_ns) for status in statuses]
    stamp = repr((tree.stamp, val_tree and val_tree.stamp, stamps))
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).resolve()
    cache = home / "segtrain" / f"{hashlib.sha1(ascii(settings).encode()).hexdigest()}.npz"
    with suppress(Exception):  # A missing or damaged cache only costs a scan.
        if saved := Catalog.load(cache, stamp):
            return saved

    catalog = _read_all(_listing(tree, val_tree, config), tree, config)
    if not any(cache.is_relative_to(root) for root in (config.root, config.val_root) if root):
        with suppress(SegtrainError), replacing(cache) as file:
            catalog.save(file, stamp)
    return catalog


def _listing(tree: Tree, val_tree: Tree | None, config: DataConfig) -> Listing:
    listing = recognise(tree, config, config.annotations)
    if not (val_tree or config.val_annotations):
        return listing
    other = recognise(val_tree or tree, config, config.val_annotations)
    val = [record for record in other.records if record.split == "val" and record.labels and val_tree]
    val = val or [record for record in other.records if record.labels or val_tree]
    taken = {record.path for record in val}
    if unused := sum(
        record.split == "val" and record.path not in taken and bool(record.labels) for record in listing.records
    ):
        listing.notes.append(f"{unused} validation images under data.root are not used, since others were given")
    # One annotation file for all the pictures leaves them with no split, and the validation file picks from them.
    kept = [r for r in listing.records if r.split != "val" and (r.path not in taken or (r.labels and val_tree))]
    listing.records = kept + [replace(record, split="val") for record in val]
    listing.problems += other.problems
    listing.class_order += other.class_order
    listing.category_ids.pop("val", None)
    if val and val[0].split in other.category_ids:
        listing.category_ids["val"] = other.category_ids[val[0].split]
    return listing


def _reading(listing: Listing, tree: Tree, config: DataConfig) -> Reading | None:
    paths = [path for record in listing.records if record.labels for path in record.labels.value_files()]
    if not paths:
        return None
    if config.classes is None:
        label_map = label_maps.found_in(tree, listing.notes) or listing.label_map
    else:
        label_map = label_maps.from_setting(config.classes)
    return mask_values.decide(survey(paths), config, label_map, listing.class_masks, listing.several_masks)


def _read_all(listing: Listing, tree: Tree, config: DataConfig) -> Catalog:
    notes, records = listing.notes, listing.records
    if unlabelled := [record.name for record in records if not record.labels]:
        if config.unlabelled == "background" or (config.unlabelled == AUTO and listing.unlabelled_is_background):
            fate = "count as background (data.unlabelled=skip leaves them out)"
            labelled_splits = {record.split for record in records if record.labels}
            records = [record for record in records if record.split != "test" or "test" in labelled_splits]
        else:
            fate = "are left out (data.unlabelled=background trains on them as empty)"
            records = [record for record in records if record.labels]
        notes.append(f"{len(unlabelled)} images have no labels and {fate}: {some(unlabelled)}")

    reading = _reading(listing, tree, config)
    job = partial(inspect, reading=reading or Reading(), config=config)
    results = list(in_parallel(job, records, "Checking files"))
    seen = {event for result in results if isinstance(result, Inspected) for event in result.events}
    if "exif_stored" in seen and "exif_upright" not in seen:  # Then those whose shape cannot tell were drawn so too.
        for i, result in enumerate(results):
            if isinstance(result, Inspected) and "exif_unclear" in result.events:
                results[i] = job(records[i], labels_ignore_exif=True)

    problems = listing.problems + [result for result in results if isinstance(result, str)]
    good = [(record, result) for record, result in zip(records, results) if isinstance(result, Inspected)]
    for event, wording in _EVENT_NOTES.items():
        if hit := {record.path: result.events[event] for record, result in good if event in result.events}:
            notes.append(wording.format(count=sum(hit.values()), names=some([os.path.basename(path) for path in hit])))
    crowds = sum(result.events.get("crowd", 0) for _, result in good)
    if config.crowds == AUTO and 2 * crowds > sum(len(result.class_names) for _, result in good):
        raise SegtrainError(
            f"Most annotations in {tree.root} are marked iscrowd, as some tools mark every painted mask. "
            "If they are single objects, set data.crowds=objects; if they are crowds, data.crowds=ignore."
        )
    names = _class_names(listing, reading, [result for _, result in good])
    ranges = np.array([result.value_range for _, result in good if result.value_range])
    intensity = (
        (float(ranges[:, 0].min()), float(max(ranges[:, 1].max(), ranges[:, 0].min() + 1e-6))) if len(ranges) else None
    )
    ids = {split or "": _category_ids(known, names) for split, known in listing.category_ids.items()}
    notes += reading.notes if reading else ()
    return _packed(
        Findings(listing.layout, str(reading) if reading else None, names, ids, intensity, problems, notes), good
    )


def _class_names(listing: Listing, reading: Reading | None, results: list[Inspected]) -> list[str]:
    """Those with an object in any split, in the user's order where there is one."""
    used = {
        name
        for one in results
        for name, crowd in zip(one.class_names, one.objects.rows["crowd"])
        if name is not None and not crowd
    }
    ids = {name: number for known in listing.category_ids.values() for name, number in known.items()}
    ordered = sorted(listing.class_order, key=lambda name: natural(str(ids.get(name, ""))))
    ordered += [*(reading.names.values() if reading else ()), *sorted(used, key=natural)]
    return [name for name in dict.fromkeys(ordered) if name in used]


def _category_ids(known: dict[str, int], names: list[str]) -> list[int | str]:
    """The user's id of each class; one that their file lacks gets a new one."""
    fresh = max((number for number in known.values() if isinstance(number, int)), default=0)
    return [known.get(name, fresh + label) for label, name in enumerate(names, 1)]


def _packed(findings: Findings, good: list[tuple[Record, Inspected]]) -> Catalog:
    labels: dict[str | None, int] = defaultdict(
        int, {name: label for label, name in enumerate(findings.class_names, 1)}
    )
    images = np.zeros(len(good), IMAGE)
    totals: Counter[str] = Counter()
    for i, (record, result) in enumerate(good):
        rows, split = result.objects.rows, NO_SPLIT if record.split is None else SPLITS.index(record.split)
        images[i] = *result.size, split, result.digest, totals["objects"], len(rows)
        rows["label"] = [labels[name] for name in result.class_names]
        rows["end"] += totals["bytes"]
        totals.update(objects=len(rows), bytes=len(result.objects.runs))
    texts = [
        [record.path for record, _ in good],
        [record.name for record, _ in good],
        [json.dumps(record.image_id) for record, _ in good],
    ]
    paths, names, ids = (np.array([os.fsencode(text) for text in column], "S") for column in texts)
    objects = np.frombuffer(b"".join(result.objects.rows.tobytes() for _, result in good), OBJECT)
    runs = np.frombuffer(b"".join(result.objects.runs for _, result in good), np.uint8)
    return Catalog(findings, images, paths, names, ids, objects, runs)
