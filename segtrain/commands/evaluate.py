"""`segtrain evaluate`: score a model on labelled images, or a results file against its truth."""

from pathlib import Path
from typing import Any

import numpy as np

from segtrain.checkpoint import Checkpoint, checkpoint_file, relocated
from segtrain.commands import results
from segtrain.config.options import AUTO, Options
from segtrain.data.dataset import DataSet, Images, open_data
from segtrain.data.scan import located
from segtrain.errors import BadFile, SegtrainError
from segtrain.evaluation import coco_files
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.evaluation.scoring import limit_for
from segtrain.pictures import decoding
from segtrain.prediction.detector import Detector, preprocess_for, threshold_for
from segtrain.runtime import devices
from segtrain.runtime.console import log
from segtrain.runtime.outputs import Outputs, output_folder
from segtrain.training.run_folder import RESULTS


def evaluate(options: Options) -> dict[str, Any]:
    """Returns what metrics.json holds."""
    if options.predictions and options.checkpoint:
        raise SegtrainError("checkpoint and predictions are both set. Give one.")
    outputs, summary = _score_file(options, options.predictions) if options.predictions else _score_model(options)
    outputs.remove_earlier()
    for name, text in summary.files.items():
        outputs.write_text(name, text)
    results.announce(summary, outputs.folder)
    return summary.metrics


def _score_file(options: Options, predictions: str) -> tuple[Outputs, results.Summary]:
    annotations = options.data.annotations or options.data.val_annotations
    if not annotations:
        raise SegtrainError("Results need their truth. Add data.annotations=TRUTH.json.")
    truth = coco_files.read_truth(annotations)
    entries = coco_files.read_results(predictions, truth, annotations)
    folder = output_folder(options.run.dir, "evaluate", [options.data.root])
    outputs = Outputs(folder, "evaluate", RESULTS, [predictions, annotations])

    limit, threshold = options.model.max_detections, options.predict.score_threshold
    limit = limit_for(truth) if limit == AUTO else limit
    found = Evaluation.of(truth, entries, limit, options.evaluate.scorer, None if threshold == AUTO else threshold)
    return outputs, results.summarised(
        found, f"{predictions} against {annotations} ({len(truth['images'])} images)", None
    )


def _score_model(options: Options) -> tuple[Outputs, results.Summary]:
    device, saved = devices.choose_device(options.device), Checkpoint.load(options.checkpoint)
    is_named = bool(options.data.root or options.data.annotations)
    root = str(located(options.data).root) if is_named else saved.config["data.root"]
    is_own = not is_named or _holds_the_runs_data(root, saved)
    if is_own:  # Read it as the run did.
        recorded = relocated(saved.config, root)
        options = options.updated(
            {key: recorded[key] for key in recorded.keys() - options.given if key.startswith("data.")}
        )
    preprocess = preprocess_for(saved, options)
    if preprocess.channels and not preprocess.all_channels:  # The other channels may then differ between pictures.
        options = options.updated({"data.channels": preprocess.channels})
    data = open_data(options.data).seen_by(preprocess)
    for line in data.summary(with_splits=False):
        log.info(line)
    for line in data.findings.problems + data.findings.notes:
        log.warning(line)
    images, which = _chosen_images(data, saved, is_own)
    folder = output_folder(options.run.dir, "evaluate", [data.options.root, data.options.val_root])
    outputs = Outputs(folder, "evaluate", RESULTS, [checkpoint_file(options.checkpoint), *data.named_files()])

    evaluator = DatasetEvaluator(images, saved.spec.class_names, options.evaluate.scorer)
    is_the_runs_split = np.isin(images.digests, saved.data.val).all()  # Then the run's limit gives the run's figures.
    if options.model.max_detections == AUTO and not is_the_runs_split:
        options = options.updated({"model.max_detections": max(saved.spec.max_detections, limit_for(evaluator.truth))})
    with devices.using(device):
        found = evaluator.evaluate(Detector.of(saved, options, device), threshold_for(saved, options))
    assert found
    return outputs, results.summarised(found, results.described(images, which, saved.data), saved.progress)


def _holds_the_runs_data(root: str, saved: Checkpoint) -> bool:
    example = saved.data.example
    try:
        return decoding.decode(Path(root, example["path"])).digest() == example["digest"]
    except BadFile:
        return False


def _chosen_images(data: DataSet, saved: Checkpoint, is_own: bool) -> tuple[Images, str]:
    """The images to score, and what they are."""
    split, everything = data.options.split, data.all
    name, given = "validation" if split == "val" else split, everything.catalog.given_split(split)
    if split == "test":
        if not len(given):
            raise SegtrainError(
                f"{data.options.root} has no test split. Leave data.split out, or point data.root at the test images."
            )
        return everything.narrowed(given), "the test split that the folder has"

    recorded = saved.data.val if split == "val" else saved.data.train
    if not len(everything.catalog.given_split("val")):
        found = np.flatnonzero(np.isin(everything.digests, recorded))
        is_whole = np.isin(recorded, everything.digests).all()
        if len(found) and (is_own or (is_whole and np.isin(everything.digests, saved.data.train).any())):
            part = "" if is_whole else f"what is left of the {len(recorded)} images of "
            return everything.narrowed(found), f"{part}the {name} split that the run recorded"
    if len(given):
        whose = "the run recorded" if np.array_equal(everything.digests[given], recorded) else "the folder has"
        return everything.narrowed(given), f"the {name} split that {whose}"
    return everything, f"the whole folder, which has no {name} split"
