"""Adding the folders of data.extra_roots to a data set. Each is scanned on its own, so it may have any layout."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrain.config.options import DataOptions, configure
from segtrain.data import twins
from segtrain.data.catalog import EXTRA, Catalog, Findings, Packed
from segtrain.data.classes import as_named_in, new_category_ids
from segtrain.data.records import OBJECT
from segtrain.data.scan import scan
from segtrain.errors import SegtrainError
from segtrain.pictures.preprocess import Preprocess
from segtrain.runtime.console import counted, printable, some

_FOR_EVERY_FOLDER = "single_class", "min_area", "unlabelled", "crowds", "skip_bad", "channels", "intensity"
_FOR_ONE_LAYOUT = (
    *("mask_folder", "mask_suffix", "masks", "background", "void", "smoothed", "inverted"),
    *("rle_order", "classes", "class_folders", "class_field"),
)


def scan_all(options: DataOptions) -> Catalog:
    """Of a `located` options."""
    catalog = scan(options)
    layout, others = catalog.findings.layout, [options.root, options.val_root]
    for root in options.extra_roots:
        for other in filter(None, others):
            if Path(root).is_relative_to(other) or Path(other).is_relative_to(root):
                raise SegtrainError(f"data.extra_roots has {root}, which overlaps {other}. Keep the folders apart.")
        if not os.path.isdir(root):
            raise SegtrainError(f"data.extra_roots has {root}, which is not a folder. Check the path.")
        catalog = _joined(catalog, _scan_extra(root, options, layout), root, options)
        others.append(root)
    if options.extra_roots:
        catalog.likeness["group"] = _groups_across_folders(catalog)
    return catalog


def _scan_extra(root: str, options: DataOptions, layout: str) -> Catalog:
    """Settings that explain data.root's labels apply to a folder of the same layout, or one that needs explaining."""

    def with_settings(keys: tuple[str, ...]) -> Catalog:
        return scan(configure({"data.root": root} | {f"data.{key}": getattr(options, key) for key in keys}).data)

    with suppress(SegtrainError):  # If the other settings do not mend it, the error comes again.
        if (catalog := with_settings(_FOR_EVERY_FOLDER)).findings.layout != layout:
            return catalog
    return with_settings(_FOR_EVERY_FOLDER + _FOR_ONE_LAYOUT)


def _joined(main: Catalog, extra: Catalog, root: str, options: DataOptions) -> Catalog:
    if not len(extra.images):
        raise SegtrainError(
            "\n  ".join(
                [f"data.extra_roots has {root}, which holds no usable labelled image.", *extra.findings.problems[:10]]
            )
        )
    _require_same_kind(main.findings, extra.findings, root)
    names, labels = _joined_classes(main.findings.class_names, extra.findings.class_names, root, options)

    images, objects, likeness = extra.images.copy(), extra.objects.copy(), extra.likeness.copy()
    is_held_out = np.isin(np.arange(len(images)), [*extra.given_split("val"), *extra.given_split("test")])
    images["split"], images["first"] = EXTRA, images["first"] + len(main.objects)
    objects["label"], objects["end"] = labels[objects["label"]], objects["end"] + len(main.runs)
    likeness["group"] += main.likeness["group"].max(initial=-1) + 1
    top = os.path.commonpath([os.path.dirname(one) for one in options.extra_roots])  # Each turn's is called dataset.
    prefix = printable(f"{Path(root).relative_to(top).as_posix()}/").encode()
    whole = Catalog(
        findings=_joined_findings(main.findings, extra, names, root, is_held_out),
        images=np.concatenate((main.images, images)),
        likeness=np.concatenate((main.likeness, likeness)),
        thumbnails=np.concatenate((main.thumbnails, extra.thumbnails)),
        paths=np.concatenate((main.paths, extra.paths)),
        names=np.concatenate((main.names, np.array([prefix + name for name in extra.names], "S"))),
        ids=np.concatenate((main.ids, np.full(len(images), b"null"))),
        objects=np.concatenate((main.objects, objects)),
        runs=np.concatenate((main.runs, extra.runs)),
        thickness=np.concatenate((main.thickness, extra.thickness)),
    )
    return _narrowed(whole, np.append(np.ones(len(main.images), bool), ~is_held_out), whole.objects["label"] >= 0)


def _groups_across_folders(catalog: Catalog) -> np.ndarray:
    """[I]: each folder's own groups of twins, joined where an extra picture has twins in another."""
    across, own = catalog.twin_groups().tolist(), catalog.likeness["group"].tolist()
    an_extra = {across[i]: i for i in np.flatnonzero(catalog.images["split"] == EXTRA).tolist()}
    a_member = {group: i for i, group in enumerate(own)}
    links = [(i, an_extra.get(group, i)) for i, group in enumerate(across)]
    return twins.joined(len(own), links + [(i, a_member[group]) for i, group in enumerate(own)])


def _require_same_kind(main: Findings, extra: Findings, root: str) -> None:
    first, second = (Preprocess.from_dict(one.preprocess) for one in (main, extra))
    if first.channels != second.channels or second.intensity.deep > first.intensity.deep:
        raise SegtrainError(
            f"The pictures in {root} have other channels or more bits than those in data.root. "
            "Save them alike, or choose the same channels of both with data.channels."
        )


def _joined_classes(main: list[str], extra: list[str], root: str, options: DataOptions) -> tuple[list[str], np.ndarray]:
    """All the names, and the new label of each of `extra`'s labels from 0 on; -1 for a class that is not wanted."""
    renamed = main if options.single_class and main and extra else as_named_in(extra, main)
    if main and extra and [OBJECT] in (main, extra) and not set(main) & set(renamed):
        raise SegtrainError(
            f"The classes are {some(main, 6)} in data.root and {some(extra, 6)} in {root}, so they cannot be joined by "
            "name. Name the nameless one in a classes.txt beside its masks, or set data.single_class=true."
        )
    names = main + [name for name in renamed if name not in main and not options.only_classes]
    return names, np.array([0, *(names.index(name) + 1 if name in names else -1 for name in renamed)])


def _joined_findings(
    main: Findings, catalog: Catalog, names: list[str], root: str, is_held_out: np.ndarray
) -> Findings:
    """`catalog` is the extra folder's."""
    extra, new = catalog.findings, names[len(main.class_names) :]
    line = (
        f"Extra folder: {printable(root)}, read as {extra.layout}, with {counted(int((~is_held_out).sum()), 'image')}."
    )
    reasons = {f"{reason}, in {printable(root)}": paths for reason, paths in extra.passed_over.items()}
    if is_held_out.any():
        reasons[f"validation and test pictures in {printable(root)}"] = [
            catalog.name(i) for i in np.flatnonzero(is_held_out).tolist()
        ]
    return replace(
        main,
        reading="\n".join(filter(None, (main.reading, line, extra.reading))),
        class_names=names,
        category_ids={split: ids + new_category_ids(new, ids) for split, ids in main.category_ids.items()},
        problems=main.problems + extra.problems,
        notes=main.notes + extra.notes + ([f"{printable(root)} adds the classes {some(new, 12)}"] if new else []),
        passed_over=main.passed_over | reasons,
    )


def _narrowed(catalog: Catalog, kept_images: np.ndarray, kept_objects: np.ndarray) -> Catalog:
    owners = catalog.owners()
    kept_objects = kept_objects & kept_images[owners]
    packed = Packed(catalog.objects, catalog.runs.tobytes(), catalog.thickness).kept(kept_objects)
    images = catalog.images[kept_images]
    images["count"] = np.bincount(owners[kept_objects], minlength=len(kept_images))[kept_images]
    images["first"] = images["count"].cumsum() - images["count"]
    per_image = ("likeness", "thumbnails", "paths", "names", "ids")
    return replace(
        catalog,
        images=images,
        objects=packed.rows,
        runs=np.frombuffer(packed.runs, np.uint8),
        thickness=packed.thickness,
        **{name: getattr(catalog, name)[kept_images] for name in per_image},
    )
