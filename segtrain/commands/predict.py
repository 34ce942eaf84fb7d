"""`segtrain predict`: find the objects in many pictures. It writes as it goes, and can go on where it stopped."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from segtrain.checkpoint import checkpoint_file
from segtrain.config.options import PIXEL_KEYS, Options
from segtrain.errors import BadFile, SegtrainError, Stopped
from segtrain.pictures import decoding, drawing
from segtrain.pictures.pixel_size import pixel_size
from segtrain.prediction import formats, measurements, outlines
from segtrain.prediction.detector import Found
from segtrain.prediction.journal import TABLES, Done, Journal
from segtrain.prediction.sources import Source, sources_of
from segtrain.prediction.trained import Trained, detector_for, limits_for, load_trained, preprocess_for, threshold_for
from segtrain.runtime import devices
from segtrain.runtime.console import counted, log, progress, some
from segtrain.runtime.outputs import Outputs, output_folder, stamp_of
from segtrain.runtime.stopping import StopRequest
from segtrain.structures import Instances, Size

MOST_IDS = 65535  # in a 16-bit mask
_CLASS_LIST = "dataset/classes.json"
_DECIDING_KEYS = *PIXEL_KEYS, "input", "model.engine", "model.max_detections", "model.test_proposals"


def predict(options: Options, stop: StopRequest | None = None) -> Path:
    """Returns the folder of results."""
    sources, input_folder = sources_of(options.input)
    device, saved = devices.choose_device(options.device), load_trained(options.checkpoint)
    threshold, preprocess = threshold_for(saved, options), preprocess_for(saved, options)
    # Without run.dir the results go under runs/, which is passed over when a folder is listed.
    folder = output_folder(options.run.dir, "predict", [input_folder] if options.run.dir else [])
    outputs = Outputs(
        folder, "predict", [*TABLES, "overlays", "dataset", "geojson", "rois"], [source.path for source in sources]
    )
    journal = _open_journal(outputs, options, saved, sources)
    todo = [source for source in sources if source.name not in journal]
    if len(todo) < len(sources):
        log.info(f"Going on: {counted(len(sources) - len(todo), 'picture')} were done before.")

    stop, faults = stop or StopRequest(), {}
    raw: dict[Source, np.ndarray] = {}  # the files' own values, of the pictures that are on their way

    def read(source: Source) -> np.ndarray | None:
        try:
            decoded = decoding.decode(source.path)
            picture, raw[source] = preprocess.prepare(decoded, source.path), decoded.values
            return picture
        except BadFile as error:
            faults[source.name] = error
            return None

    def write(source: Source, picture: np.ndarray, found: Found) -> Done:
        return _write_one(outputs, options, saved, source, picture, raw.pop(source), found)

    with devices.using(device), stop.deferring():
        detector = detector_for(saved, options, device, limits_for(saved, options), threshold)
        with closing(detector.each(todo, read, write, stop)) as results:
            journal.add_all(progress(results, "Predicting", len(todo)))
    if stop.signal_number and len(journal) + len(faults) < len(sources):
        message = f"Stopped by a signal, with {len(journal)} of {len(sources)} pictures done and written."
        raise Stopped(f"{message} To go on, give the same command with run.dir={folder}", stop.signal_number)

    log.info(f"{journal.objects} objects scoring over {threshold} in {len(journal)} images. Results: {folder}")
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
    outputs: Outputs,
    options: Options,
    saved: Trained,
    source: Source,
    picture: np.ndarray,
    raw: np.ndarray,
    found: Found,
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
    for name, content in _outline_files(options, source, objects, size, saved.spec.class_names):
        with outputs.writing(name, durable=False) as file:
            file.write(content)
        files.append(name)
    pixel, class_names = pixel_size(source.path), saved.spec.class_names
    return Done(
        name=source.name,
        stem=source.stem,
        stamp=list(stamp_of(source.path)),
        size=list(size),
        hit_limit=found.hit_limit,
        files=files,
        entries=formats.coco_entries(objects, size, 0, saved.data.category_ids),
        channels=raw.shape[2],
        rows=measurements.object_rows(objects, source.name, class_names, raw, pixel),
        totals=measurements.image_row(objects, source.name, len(class_names), size, pixel),
    )


def _outline_files(
    options: Options, source: Source, objects: Instances, size: Size, class_names: list[str]
) -> Iterator[tuple[str, bytes]]:
    if "geojson" in options.predict.formats:
        yield f"geojson/{source.stem}.geojson", outlines.as_geojson(objects, class_names)
    if "imagej" in options.predict.formats and max(size) > outlines.MOST_IMAGEJ_SIDE:
        log.warning(
            f"{source.name} is over {outlines.MOST_IMAGEJ_SIDE} px long, too long for ImageJ's ROIs. It gets none."
        )
    elif "imagej" in options.predict.formats:
        yield f"rois/{source.stem}_RoiSet.zip", outlines.as_roi_set(objects, class_names)
