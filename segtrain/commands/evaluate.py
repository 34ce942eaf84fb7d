"""`segtrain evaluate`: score a model on labelled images, or a results file against its truth."""

from typing import Any

from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.commands import results
from segtrain.commands.model_data import ModelData, scoring_limit
from segtrain.config.options import AUTO, Options
from segtrain.errors import SegtrainError
from segtrain.evaluation import coco_files
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.evaluation.scoring import limit_for
from segtrain.prediction.trained import asked_threshold, detector_for, limits_for, load_trained, threshold_for
from segtrain.runtime import devices
from segtrain.runtime.console import log
from segtrain.runtime.outputs import Outputs, output_folder
from segtrain.structures import Threshold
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

    limit = limit_for(truth) if options.model.max_detections == AUTO else options.model.max_detections
    asked = options.predict.score_threshold
    found = Evaluation.of(
        truth, entries, limit, options.evaluate.scorer, Threshold(asked) if isinstance(asked, int | float) else None
    )
    if isinstance(asked, dict):  # The other classes take the best threshold, which is only now known.
        threshold = asked_threshold(options, found.scored.class_names, found.threshold.usual)
        found = Evaluation.of(truth, entries, limit, options.evaluate.scorer, threshold)
    return outputs, results.summarised(
        found, f"{predictions} against {annotations} ({len(truth['images'])} images)", None
    )


def _score_model(options: Options) -> tuple[Outputs, results.Summary]:
    device, saved = devices.choose_device(options.device), load_trained(options.checkpoint)
    source = ModelData.open(saved, options)
    data = source.data
    for line in data.summary(with_splits=False):
        log.info(line)
    for line in data.findings.problems + data.findings.notes:
        log.warning(line)
    images, which = source.images(data.options.split)
    folder = output_folder(options.run.dir, "evaluate", data.folders)
    outputs = Outputs(folder, "evaluate", RESULTS, [checkpoint_file(options.checkpoint), *data.named_files()])

    evaluator = DatasetEvaluator(images, saved.spec.class_names, options.evaluate.scorer, not data.options.only_classes)
    limits = limits_for(saved, options, scoring_limit(saved, evaluator))
    with devices.using(device):
        found = evaluator.evaluate(detector_for(saved, options, device, limits), threshold_for(saved, options))
    assert found
    progress = saved.progress if isinstance(saved, Checkpoint) else None
    return outputs, results.summarised(found, results.described(images, which, saved.data), progress)
