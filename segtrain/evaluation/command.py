"""`segtrain evaluate`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrain import pictures
from segtrain.checkpoint import Checkpoint
from segtrain.config import AUTO, Config, relocated
from segtrain.console import log
from segtrain.data.dataset import DataSet, Images, open_data
from segtrain.data.scan import located
from segtrain.devices import choose_device, take_over
from segtrain.errors import BadFile, SegtrainError
from segtrain.evaluation import coco_files
from segtrain.evaluation.exam import Exam
from segtrain.evaluation.outcome import described, publish
from segtrain.evaluation.scoring import limit_for, score
from segtrain.files import output_folder
from segtrain.prediction.detector import Detector, engine_of, require_trained_size


def evaluate(config: Config, given: set[str]) -> None:
    if config.predictions and config.checkpoint:
        raise SegtrainError("checkpoint and predictions are both set. Give one.")
    if config.predictions:
        _score_file(config, config.predictions)
    else:
        _score_model(config, given)


def _score_file(config: Config, predictions: str) -> None:
    annotations = config.data.annotations or config.data.val_annotations
    if not annotations:
        raise SegtrainError("Results need their truth. Add data.annotations=TRUTH.json.")
    truth = coco_files.read_truth(annotations)
    results = coco_files.read_results(predictions, truth, annotations)
    limit = limit_for(truth) if config.model.max_detections == AUTO else config.model.max_detections
    folder = output_folder(config.run.dir, "evaluate", [config.data.root])
    about = f"{predictions} against {annotations} ({len(truth['images'])} images)"
    publish(folder, truth, results, score(truth, results, limit, config.evaluate.scorer), about)


def _score_model(config: Config, given: set[str]) -> None:
    device = choose_device(config.device)
    take_over(device)
    saved = Checkpoint.load(config.checkpoint)
    require_trained_size(config)
    named = config.data.root or config.data.annotations
    root = str(located(config.data).root) if named else saved.config["data.root"]
    own = not named or _holds_the_runs_data(root, saved)
    if own:  # Read it as the run did.
        recorded = relocated(saved.config, root)
        config = config.updated({key: recorded[key] for key in recorded.keys() - given if key.startswith("data.")})
    data = open_data(config.data)
    for line in data.summary(with_splits=False):
        log.info(line)
    for line in data.findings.problems + data.all.catalog.findings.notes:
        log.warning(line)
    images, which = _chosen_images(data, saved, own)
    images = replace(images, intensity=saved.spec.intensity or images.intensity)
    folder = output_folder(config.run.dir, "evaluate", [data.config.root, data.config.val_root])

    exam = Exam(images, saved.spec.class_names)
    limit = config.model.max_detections
    if limit == AUTO:
        same = np.isin(images.digests, saved.data["val"]).all()  # Then the run's limit gives the run's figures.
        limit = saved.spec.max_detections if same else max(saved.spec.max_detections, limit_for(exam.truth))
    engine = engine_of(saved, device, config.model.engine if "model.engine" in given else None)
    answers = exam.answers(Detector(engine, config.predict, limit=limit), range(len(images)))
    results = [entry for entries in answers.values() for entry in entries]
    threshold = saved.score_threshold if config.predict.score_threshold == AUTO else config.predict.score_threshold
    scored = score(exam.truth, results, limit, config.evaluate.scorer)
    publish(
        folder,
        exam.truth,
        results,
        scored,
        described(images, which, saved.data["train"]),
        images,
        threshold,
        saved.progress,
    )


def _holds_the_runs_data(root: str, saved: Checkpoint) -> bool:
    example = saved.data["example"]
    try:
        return pictures.decode(Path(root, example["path"])).digest() == example["digest"]
    except BadFile:
        return False


def _chosen_images(data: DataSet, saved: Checkpoint, own: bool) -> tuple[Images, str]:
    split, everything = data.config.split, data.all
    name, given = "validation" if split == "val" else split, everything.catalog.given_split(split)
    if split != "test" and not len(everything.catalog.given_split("val")):
        found = np.flatnonzero(np.isin(everything.digests, saved.data[split]))
        whole = np.isin(saved.data[split], everything.digests).all()
        if len(found) and (own or (whole and np.isin(everything.digests, saved.data["train"]).any())):
            part = "" if whole else f"what is left of the {len(saved.data[split])} images of "
            return everything.narrowed(found), f"{part}the {name} split that the run recorded"
    if len(given):
        same = split != "test" and np.array_equal(everything.digests[given], saved.data[split])
        return everything.narrowed(given), f"the {name} split that " + (
            "the run recorded" if same else "the folder has"
        )
    if split == "test":
        raise SegtrainError(
            f"{data.config.root} has no test split. Leave data.split out, or point data.root at the test images."
        )
    return everything, f"the whole folder, which has no {name} split"
