"""`segtrain predict`."""

import glob
import os
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from segtrain import draw, pictures
from segtrain.config import Config
from segtrain.console import log, progress, some
from segtrain.data.names import in_mask_folder
from segtrain.data.tree import list_tree
from segtrain.devices import choose_device, take_over
from segtrain.errors import BadFile, SegtrainError
from segtrain.files import output_folder, write_json, write_text
from segtrain.machine import read_ahead
from segtrain.prediction import results
from segtrain.prediction.detector import require_trained_size
from segtrain.prediction.predictor import Predictor
from segtrain.structures import Instances

LARGEST_OVERLAY = 4096
MOST_IDS = 65535


def predict(config: Config, given: set[str]) -> None:
    files, source_folder = _inputs(config.input)
    require_trained_size(config)
    take_over(choose_device(config.device))
    engine = config.model.engine if "model.engine" in given else None
    limit = config.model.max_detections if "model.max_detections" in given else None
    predictor = Predictor(config.checkpoint, config.device, engine, limit, **asdict(config.predict))  # type: ignore[arg-type]
    inside = source_folder if config.run.dir else None  # runs/ is passed over when the folder is listed
    folder = output_folder(config.run.dir, "predict", [inside])
    if config.predict.masks and (folder / "dataset").exists():
        raise SegtrainError(f"{folder / 'dataset'} exists, and may hold corrected masks. Set run.dir to a new folder.")

    def read(name: str) -> Image.Image | BadFile:
        try:
            return predictor.prepared(files[name])
        except BadFile as error:
            return error

    stems = Counter(os.path.splitext(name)[0].casefold() for name in files)
    entries, images, rows, full, faults = [], [], [], [], []
    for image_id, (name, picture) in enumerate(
        zip(files, progress(read_ahead(read, files), "Predicting", len(files))), 1
    ):
        if isinstance(picture, BadFile):
            faults.append(picture)
            continue
        size, (found, hit_limit) = (picture.height, picture.width), predictor.detector(picture)
        full += [name] * hit_limit
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1], "objects": len(found)})
        entries += [
            entry | {"file_name": name} for entry in results.coco_entries(found, size, image_id, predictor.category_ids)
        ]
        rows += results.csv_rows(found, name, predictor.class_names)
        stem = os.path.splitext(name)[0]
        stem = stem if stems[stem.casefold()] == 1 else name  # a.jpg and a.png must not write one file
        if config.predict.overlays:
            drawn = draw.overlay(
                picture, found, predictor.class_names, min(max(*size, 512), LARGEST_OVERLAY), scores=True
            )
            drawn.save(_made_room(folder / "overlays" / f"{stem}.jpg"), quality=90)
        if config.predict.masks and len(found) > MOST_IDS:
            faults.append(
                BadFile(name, f"has more than {MOST_IDS} objects, too many for a 16-bit mask. Use predictions.json.")
            )
        elif config.predict.masks:
            _write_labelled(folder / "dataset", files[name], stem, found, picture)

    categories = [{"id": number, "name": name} for number, name in zip(predictor.category_ids, predictor.class_names)]
    write_json(folder / "predictions.json", entries)
    write_json(folder / "images.json", {"images": images, "categories": categories})
    write_text(folder / "objects.csv", results.csv_text(rows))
    if config.predict.masks:
        write_json(
            folder / "dataset" / "classes.json", dict(enumerate(["background", *predictor.class_names])), indent=2
        )
    log.info(
        f"{len(rows)} objects scoring over {predictor.score_threshold:.3f} in {len(images)} images. Results: {folder}"
    )
    if full:
        log.warning(
            "These images reached the limit on detections, so their counts are too low. "
            f"Raise model.max_detections: {some(full, 50)}"
        )
    if faults:
        raise SegtrainError(
            f"{len(faults)} files failed; the rest are done:\n" + "\n".join(f"  {fault}" for fault in faults)
        )


def _inputs(wanted: str | None) -> tuple[dict[str, str], str | None]:
    """The pictures' paths by name, and the folder if that is what was given."""
    if wanted is None:
        raise SegtrainError("No pictures were named. Add input=FILE, input=FOLDER or input='FOLDER/*.png'.")
    path = os.path.expanduser(wanted)
    if os.path.isfile(path):
        return {os.path.basename(path): path}, None
    if os.path.isdir(path):
        tree = list_tree(path, "input", leave_out=os.path.realpath("runs"))
        names = [name for name in tree.pictures if not in_mask_folder(name)] or tree.pictures
        if len(names) < len(tree.pictures):
            log.info(f"{len(tree.pictures) - len(names)} files in folders of masks are passed over.")
        files, folder = {name: tree.path(name) for name in names}, path
    else:
        found = sorted(
            os.path.abspath(one) for one in glob.glob(path, recursive=True) if one.lower().endswith(pictures.EXTENSIONS)
        )
        top = os.path.commonpath(list(map(os.path.dirname, found))) if found else ""
        files, folder = {os.path.relpath(one, top): one for one in found}, None
    if not files:
        raise SegtrainError(f"input={wanted} matches no picture. Check the path.")
    return files, folder


def _write_labelled(root: Path, source: str, stem: str, found: Instances, picture: Image.Image) -> None:
    """In Pascal VOC's layout, the one that holds both object ids and classes as masks."""
    shutil.copyfile(source, _made_room(root / "images" / (stem + os.path.splitext(source)[1])))
    for kind, values in zip(("Object", "Class"), results.id_masks(found, (picture.height, picture.width))):
        Image.fromarray(values).save(_made_room(root / f"Segmentation{kind}" / f"{stem}.png"))


def _made_room(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
