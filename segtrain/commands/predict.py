"""`segtrain predict`: find the objects in many pictures. It writes as it goes, and can go on where it stopped."""

import glob
import os
import shutil
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from segtrain.checkpoint import checkpoint_file
from segtrain.config.options import PIXEL_KEYS, Options
from segtrain.data import accounting
from segtrain.data.names import in_mask_folder
from segtrain.data.tree import list_tree
from segtrain.errors import BadFile, SegtrainError, Stopped
from segtrain.pictures import decoding, drawing
from segtrain.prediction import formats
from segtrain.prediction.detector import Found
from segtrain.prediction.journal import TABLES, Done, Journal
from segtrain.prediction.trained import Trained, detector_for, limits_for, load_trained, preprocess_for, threshold_for
from segtrain.runtime import devices
from segtrain.runtime.console import counted, log, printable, progress, some
from segtrain.runtime.outputs import Outputs, output_folder, stamp_of
from segtrain.runtime.stopping import StopRequest

MOST_IDS = 65535  # in a 16-bit mask
_CLASS_LIST = "dataset/classes.json"
_DECIDING_KEYS = *PIXEL_KEYS, "input", "model.engine", "model.max_detections", "model.test_proposals"


@dataclass(frozen=True)
class Source:
    """One picture to predict on."""

    path: str
    name: str  # as the results call it
    stem: str  # of its output files, which no other picture's share


def predict(options: Options, stop: StopRequest | None = None) -> Path:
    """Returns the folder of results."""
    sources, input_folder = _sources(options.input)
    device, saved = devices.choose_device(options.device), load_trained(options.checkpoint)
    threshold, preprocess = threshold_for(saved, options), preprocess_for(saved, options)
    # Without run.dir the results go under runs/, which is passed over when a folder is listed.
    folder = output_folder(options.run.dir, "predict", [input_folder] if options.run.dir else [])
    outputs = Outputs(folder, "predict", [*TABLES, "overlays", "dataset"], [source.path for source in sources])
    journal = _open_journal(outputs, options, saved, sources)
    todo = [source for source in sources if source.name not in journal]
    if len(todo) < len(sources):
        log.info(f"Going on: {counted(len(sources) - len(todo), 'picture')} were done before.")

    stop, faults = stop or StopRequest(), {}

    def read(source: Source) -> np.ndarray | None:
        try:
            return preprocess.read(source.path)
        except BadFile as error:
            faults[source.name] = error
            return None

    with devices.using(device), stop.deferring():
        detector = detector_for(saved, options, device, limits_for(saved, options, min_score=threshold))
        with closing(detector.each(todo, read, partial(_write_one, outputs, options, saved), stop)) as results:
            journal.add_all(progress(results, "Predicting", len(todo)))
    if stop.signal_number and len(journal) + len(faults) < len(sources):
        message = f"Stopped by a signal, with {len(journal)} of {len(sources)} pictures done and written."
        raise Stopped(f"{message} To go on, give the same command with run.dir={folder}", stop.signal_number)

    log.info(f"{journal.objects} objects scoring over {threshold:.3f} in {len(journal)} images. Results: {folder}")
    if journal.at_the_limit:
        log.warning(
            "These images reached the limit on detections, so their counts are too low. "
            f"Raise model.max_detections: {some(journal.at_the_limit, 50)}"
        )
    if faults:
        listed = "\n".join(f"  {faults[name]}" for name in sorted(faults))
        raise SegtrainError(f"{counted(len(faults), 'file')} failed; the rest are done:\n{listed}")
    journal.remove()
    return folder


def _sources(wanted: str | None) -> tuple[list[Source], str | None]:
    """The pictures, and the folder if that is what was given. Files that are passed over are named."""
    if wanted is None:
        raise SegtrainError("No pictures were named. Add input=FILE, input=FOLDER or input='FOLDER/*.png'.")
    path, folder, masks = os.path.expanduser(wanted), None, []
    if os.path.isfile(path):
        return [Source(path, printable(os.path.basename(path)), Path(path).stem)], None
    if os.path.isdir(path):
        folder = top = path
        names = list_tree(path, "input", leave_out=os.path.realpath("runs")).files
    else:
        matches = sorted(os.path.abspath(one) for one in glob.glob(path, recursive=True) if os.path.isfile(one))
        top = os.path.commonpath(list(map(os.path.dirname, matches))) if matches else ""
        names = [Path(one).relative_to(top).as_posix() for one in matches]

    pictures = [name for name in names if name.lower().endswith(decoding.EXTENSIONS)]
    if folder and not all(map(in_mask_folder, pictures)):
        masks = list(filter(in_mask_folder, pictures))
    others = [name for name in names if not name.lower().endswith(decoding.EXTENSIONS)]
    passed_over = {
        "pictures in folders whose names say masks (give such a folder itself as input)": masks,
        accounting.UNREAD_PICTURES: list(filter(accounting.is_unread_picture, others)),
        "files that are not pictures": [name for name in others if not accounting.is_unread_picture(name)],
    }
    lines = accounting.described({reason: list(map(printable, own)) for reason, own in passed_over.items() if own}, 10)
    if not pictures:
        raise SegtrainError("\n  ".join([f"input={wanted} matches no picture. Check the path.", *lines]))
    for line in lines:
        log.warning(line)
    pictures = sorted(set(pictures) - set(masks))
    stems = _distinct_stems(pictures)
    return [Source(os.path.join(top, name), printable(name), stem) for name, stem in zip(pictures, stems)], folder


def _distinct_stems(names: list[str]) -> list[str]:
    """`a.jpg` and `a.png` keep their extensions, so that they do not write one file, even where case does not count."""
    bare = [os.path.splitext(name)[0] for name in names]
    counts, taken, stems = Counter(map(str.casefold, bare)), set(), []
    for name, stem in zip(names, bare):
        stem = stem if counts[stem.casefold()] == 1 else name
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


def _open_journal(outputs: Outputs, options: Options, saved: Trained, sources: list[Source]) -> Journal:
    """What an interrupted run of this very job did is kept. All other earlier results are removed."""
    settings = {
        key: value for key, value in options.flat().items() if key in _DECIDING_KEYS or key.startswith("predict.")
    }
    file = checkpoint_file(options.checkpoint).resolve()
    job = settings | {"checkpoint": [str(file), *stamp_of(file)]}
    current = {}
    for source in sources:
        with suppress(OSError):  # It is reported when it is read.
            current[source.name] = source.stem, stamp_of(source.path)
    categories = [{"id": number, "name": name} for number, name in zip(saved.data.category_ids, saved.spec.class_names)]
    journal = Journal(outputs, job, categories, current)
    if not journal.was_begun and (outputs.folder / "dataset/images").exists():
        raise SegtrainError(f"{outputs.folder / 'dataset'} holds an earlier data set. Set run.dir to a new folder.")
    outputs.remove_earlier(keep=journal.files)
    journal.begin()
    if options.predict.masks:
        outputs.write_json(_CLASS_LIST, dict(enumerate(["background", *saved.spec.class_names])), indent=2)
    return journal


def _write_one(
    outputs: Outputs, options: Options, saved: Trained, source: Source, picture: np.ndarray, found: Found
) -> Done:
    objects, size, files = found.instances, (picture.shape[0], picture.shape[1]), []

    def save(name: str, image: Image.Image, kind: str, **quality: int) -> None:
        with outputs.writing(name, durable=False) as file:
            image.save(file, kind, **quality)
        files.append(name)

    if options.predict.overlays:
        overlay = drawing.for_viewing(picture, objects, saved.spec.class_names)
        save(f"overlays/{source.stem}.jpg", overlay, "JPEG", quality=90)
    if options.predict.masks and len(objects) > MOST_IDS:
        log.warning(f"{source.name} has more than {MOST_IDS} objects, too many for a 16-bit mask. It gets none.")
    elif options.predict.masks:  # in Pascal VOC's layout, the one that holds both object ids and classes as masks
        for kind, values in zip(("Object", "Class"), formats.id_masks(objects, size)):
            save(f"dataset/Segmentation{kind}/{source.stem}.png", Image.fromarray(values), "PNG")
        files.append(f"dataset/images/{source.stem}{os.path.splitext(source.path)[1]}")
        with open(source.path, "rb") as original, outputs.writing(files[-1], durable=False) as copy:
            shutil.copyfileobj(original, copy)
    return Done(
        name=source.name,
        stem=source.stem,
        stamp=list(stamp_of(source.path)),
        size=list(size),
        hit_limit=found.hit_limit,
        files=files,
        entries=formats.coco_entries(objects, size, 0, saved.data.category_ids),
        rows=formats.csv_rows(objects, source.name, saved.spec.class_names),
    )
