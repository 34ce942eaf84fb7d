"""From folders to a catalog: recognise the layout, read every file, and keep the result until a file changes."""

import hashlib
import heapq
import json
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from segtrain.config.options import AUTO, DataOptions
from segtrain.data import accounting, class_lists, classes, picture_kinds, plausibility, twins
from segtrain.data.catalog import IMAGE, LIKENESS, NO_SPLIT, OBJECT, Catalog, Findings
from segtrain.data.inspection import EVENTS, Inspected, Read, inspect
from segtrain.data.label_maps import LabelMap
from segtrain.data.layouts import recognise
from segtrain.data.masks import evidence, values
from segtrain.data.masks.reading import Reading
from segtrain.data.records import OBJECT as NAMELESS
from segtrain.data.records import SPLITS, Listing, Record
from segtrain.data.tree import Tree, list_tree
from segtrain.errors import BadFile, SegtrainError, Unreadable
from segtrain.pictures import decoding
from segtrain.runtime.console import printable, some
from segtrain.runtime.files import bundled, cache_folder, replacing
from segtrain.runtime.machine import in_parallel, workers_for

HEADERS_READ = 8
BYTES_PER_PIXEL = 20  # of memory, at the peak of reading a picture and its mask
_NOT_PART_OF_A_SCAN = (
    "val_fraction",
    "split_seed",
    "group",
    "split",
    "skip_bad",
    "image_size",
    "short_side",
    "scale",
    "extra_roots",
)


def located(options: DataOptions) -> DataOptions:
    """`options` with absolute paths, and the bundled sample if it names no data."""
    sample = bundled("data/sample")
    paths = {key: getattr(options, key) for key in ("root", "val_root", "annotations", "val_annotations", "classes")}
    paths["root"] = options.root or (Path(options.annotations).parent if options.annotations else sample)
    absolute = {
        key: os.path.realpath(os.path.expanduser(path)) for key, path in paths.items() if isinstance(path, str | Path)
    }
    extra_roots = [os.path.realpath(os.path.expanduser(path)) for path in options.extra_roots]
    return options.model_copy(update=absolute | {"extra_roots": extra_roots})


def scan(options: DataOptions) -> Catalog:
    """The catalog of the data that a `located` options names. Faulty files are left out, and listed in its findings."""
    assert options.root
    trees = [list_tree(options.root, "data.root", leave_out=options.val_root)]
    if options.val_root:
        trees.append(list_tree(options.val_root, "data.val_root", leave_out=options.root))

    settings = repr({key: value for key, value in options.model_dump().items() if key not in _NOT_PART_OF_A_SCAN})
    cache = cache_folder() / f"{hashlib.sha1(ascii(settings).encode()).hexdigest()}.npz"
    stamp = _stamp(trees, options)
    with suppress(Exception):  # A missing or damaged cache only costs a scan.
        if saved := Catalog.load(cache, stamp):
            return saved

    catalog, faults = _read(trees, options)
    may_pass = any(isinstance(fault, Unreadable) for fault in faults)
    if not may_pass and not any(cache.is_relative_to(tree.root) for tree in trees):
        with suppress(SegtrainError), replacing(cache) as file:
            catalog.save(file, stamp)
    return catalog


def _stamp(trees: list[Tree], options: DataOptions) -> str:
    """Changes with any file that a scan reads, and with the code, which may read the same files differently."""
    named = [
        Path(path) for path in (options.annotations, options.val_annotations, options.classes) if isinstance(path, str)
    ]
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    statuses = [path.stat() for path in [*named, *code] if path.exists()]
    return repr(([tree.stamp for tree in trees], [(status.st_size, status.st_ctime_ns) for status in statuses]))


def _read(trees: list[Tree], options: DataOptions) -> tuple[Catalog, list[BadFile]]:
    listing = _listing(trees, options)
    _settle_unlabelled(listing, options)
    mask_paths = [path for record in listing.records if record.labels for path in record.labels.value_files()]
    label_map = _label_map(listing, trees[0], options, look=bool(mask_paths) or listing.numbered_classes)
    workers = _workers(listing.records)
    reading = Reading()
    if mask_paths:
        found = evidence.survey(mask_paths, options.smoothed is True, workers)
        reading = values.decide(found, options, label_map, listing.class_masks, listing.several_masks)
        known = label_map.classes if label_map else list(reading.names.values())
        reading = replace(reading, only_class=known[0] if len(known) == 1 else None)

    results = _inspect_all(listing.records, reading, options, workers)
    faults = [result for result in results if isinstance(result, BadFile)]
    good = [(record, result) for record, result in zip(listing.records, results) if isinstance(result, Inspected)]
    preprocess, good, misfits = picture_kinds.settle(good, options)
    faults += misfits
    plausibility.ask_about_crowds(good, options)
    used = {
        name for _, one in good for name, crowd in zip(one.class_names, one.objects.rows["crowd"]) if name and not crowd
    }
    settled = classes.settle(used, listing, reading, label_map, options)
    good = [(record, _with_labels(result, settled.labels, options)) for record, result in good]
    plausibility.ask_about_specks(good, settled.names if reading.kind == "classes" else [], options)

    decisions = listing.decisions + _what_makes_an_object(listing, reading, bool(mask_paths))
    if listing.possible_classes and used == {NAMELESS}:
        listing.notes.append(
            f"The folders {some(listing.possible_classes, 12)} may be classes, and are read as one. If they are, set "
            "data.class_folders=true; if they are slides or patients, keep each on one side with data.group."
        )
    findings = Findings(
        layout=listing.layout,
        reading=printable(" ".join(decisions)) or None,
        class_names=settled.names,
        category_ids=settled.category_ids,
        preprocess=preprocess.to_dict(),
        problems=[printable(str(problem)) for problem in (*listing.problems, *faults)],
        notes=[printable(note) for note in (*listing.notes, *_event_notes(good))],
        passed_over=accounting.passed_over(listing, trees),
    )
    return _packed(findings, good), faults


def _listing(trees: list[Tree], options: DataOptions) -> Listing:
    """Of data.root, with the validation images of data.val_root or data.val_annotations in place of its own."""
    listing = recognise(trees[0], options)
    listing.consulted += [path for path in (options.classes,) if isinstance(path, str)]
    if not (options.val_root or options.val_annotations):
        return listing
    elsewhere = bool(options.val_root)
    other = recognise(trees[-1], options.model_copy(update={"annotations": options.val_annotations}))
    val = [record for record in other.records if record.split == "val" and record.labels and elsewhere]
    if val:
        other.leave_out(
            "pictures under data.val_root outside its validation split", [r for r in other.records if r.split != "val"]
        )
    val = val or [record for record in other.records if record.labels or elsewhere]
    taken = {record.path for record in val}
    # One annotation file for all the pictures leaves them with no split, and the validation file picks from them.
    replaced = [r for r in listing.records if r.split == "val" or (r.path in taken and not (r.labels and elsewhere))]
    listing.leave_out("validation pictures under data.root, since others were given", replaced)
    listing.records += [replace(record, split="val") for record in val]
    listing.problems += other.problems
    listing.consulted += other.consulted
    listing.class_order += other.class_order
    listing.decisions += [line for line in other.decisions if line not in listing.decisions]
    for reason, paths in other.passed_over.items():
        listing.pass_over(reason, paths)
    listing.category_ids.pop("val", None)
    if val and val[0].split in other.category_ids:
        listing.category_ids["val"] = other.category_ids[val[0].split]
    return listing


def _settle_unlabelled(listing: Listing, options: DataOptions) -> None:
    unlabelled = [record for record in listing.records if not record.labels]
    if options.unlabelled == "skip" or (options.unlabelled == AUTO and not listing.unlabelled_is_background):
        listing.leave_out("pictures without labels (data.unlabelled=background trains on them as empty)", unlabelled)
        return
    if not any(record.labels and record.split == "test" for record in listing.records):
        listing.leave_out("pictures of a test split without labels", [r for r in unlabelled if r.split == "test"])
    if names := [record.name for record in listing.records if not record.labels]:
        listing.notes.append(
            f"{len(names)} images have no labels and count as background (data.unlabelled=skip leaves them out): "
            + some(names)
        )


def _workers(records: list[Record]) -> int:
    """As many as memory holds of the largest pictures, which are looked for among the largest files."""

    def file_size(record: Record) -> int:
        with suppress(OSError):
            return os.path.getsize(record.path)
        return 0

    largest = heapq.nlargest(HEADERS_READ, records, key=file_size)
    pixels = max((decoding.pixels_of(record.path) for record in largest), default=0)
    return workers_for(pixels * BYTES_PER_PIXEL)


def _label_map(listing: Listing, tree: Tree, options: DataOptions, look: bool) -> LabelMap | None:
    if options.classes is not None:
        return class_lists.from_setting(options.classes)
    return (class_lists.found_in(tree, listing) or listing.label_map) if look else None


def _inspect_all(
    records: list[Record], reading: Reading, options: DataOptions, workers: int
) -> list[Inspected | BadFile]:
    job = partial(inspect, reading=reading, options=options)
    results = list(in_parallel(job, records, "Checking files", workers))
    seen = {event for result in results if isinstance(result, Inspected) for event in result.events}
    if "exif_stored" in seen and "exif_upright" not in seen:  # Then those whose shape cannot tell were drawn so too.
        for i, result in enumerate(results):
            if isinstance(result, Inspected) and "exif_unclear" in result.events:
                results[i] = job(records[i], labels_ignore_exif=True)
    return results


def _with_labels(result: Inspected, labels: dict[str, int], options: DataOptions) -> Inspected:
    """Objects of classes that were not chosen become background. A crowd of a class with no object is void."""
    rows = result.objects.rows
    rows["label"] = [labels.get(name, 0) if name else 0 for name in result.class_names]
    if not options.only_classes:
        return result
    is_void = np.array([name is None for name in result.class_names], bool)
    return result._replace(objects=result.objects.kept((rows["label"] > 0) | is_void))


def _what_makes_an_object(listing: Listing, reading: Reading, from_values: bool) -> list[str]:
    meanings = sorted({text for record in listing.records if record.labels for text in record.labels.meanings(reading)})
    if from_values:
        return [reading.described(meanings)]
    return [f"{text[0].upper()}{text[1:]}." for text in meanings]


def _event_notes(good: Read) -> list[str]:
    notes = []
    for event, wording in EVENTS.items():
        if hit := {record.path: result.events[event] for record, result in good if event in result.events}:
            notes.append(wording.format(count=sum(hit.values()), names=some([os.path.basename(path) for path in hit])))
    return notes


def _packed(findings: Findings, good: Read) -> Catalog:
    images, likeness = np.zeros(len(good), IMAGE), np.zeros(len(good), LIKENESS)
    objects_before = bytes_before = 0
    for i, (record, result) in enumerate(good):
        rows, split = result.objects.rows, NO_SPLIT if record.split is None else SPLITS.index(record.split)
        images[i] = *result.size, split, result.digest, objects_before, len(rows)
        rows["end"] += bytes_before
        objects_before += len(rows)
        bytes_before += len(result.objects.runs)
    paths = np.array([os.fsencode(record.path) for record, _ in good], "S")
    names = np.array([printable(record.name).encode() for record, _ in good], "S")
    ids = np.array([json.dumps(record.image_id).encode() for record, _ in good], "S")
    objects = np.frombuffer(b"".join(result.objects.rows.tobytes() for _, result in good), OBJECT)
    runs = np.frombuffer(b"".join(result.objects.runs for _, result in good), np.uint8)
    thickness = np.frombuffer(b"".join(result.objects.thickness.tobytes() for _, result in good), np.float32)
    thumbnails = np.array([result.thumbnail for _, result in good], np.uint8).reshape(-1, twins.SIDE, twins.SIDE)
    catalog = Catalog(findings, images, likeness, thumbnails, paths, names, ids, objects, runs, thickness)
    likeness["group"] = catalog.twin_groups()
    likeness["look"] = [zlib.crc32(thumbnail.tobytes()) for thumbnail in thumbnails]
    return catalog
