"""`segtrain export`: a trained model for use without segtrain. It is scored beside its checkpoint."""

import io
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.commands.model_data import ModelData, is_named
from segtrain.config.options import AUTO, Options
from segtrain.errors import SegtrainError
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.model.spec import LOWEST_SCORE, Limits
from segtrain.prediction.export import for_onnx, for_torchvision, int8, loader
from segtrain.prediction.onnx_model import RECORD_KEY, OnnxModel
from segtrain.prediction.trained import Trained, detector_for, limits_for, threshold_for
from segtrain.runtime.console import counted, figure, log, progress, table
from segtrain.runtime.outputs import Outputs, output_folder

MOST_SCORED = 100  # pictures
MOST_UNTILED_PIXELS = 2**23  # once resized. The torchvision loader does not tile, and past this would take many GB.
USUAL_LOSS, USUAL_INT8_LOSS = 0.005, 0.01  # of the score by which best.pt is chosen
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Trial:
    """The images that an export and its checkpoint are scored on."""

    evaluator: DatasetEvaluator
    about: str
    options: Options
    limit: int  # of detections that count in an image

    def of_model(self, model: Trained) -> Evaluation:
        """As `evaluate` scores it."""
        detector = detector_for(model, self.options, CPU, limits_for(model.spec, self.options, self.limit))
        found = self.evaluator.evaluate(detector, model.score_threshold)
        assert found
        return found

    def of_loader(self, content: dict[str, Any], saved: Checkpoint) -> Evaluation:
        """With all that AP counts, even if the export applies a threshold."""
        model = loader.Model(content | {"options": content["options"] | {"box_score_thresh": LOWEST_SCORE}}).eval()
        images, results = self.evaluator.images, []
        for i in progress(range(len(images)), "Scoring"):
            found = for_torchvision.found_by_loader(model, saved.spec.preprocess, images.path(i))
            results += self.evaluator.entries(i, found, saved.spec, self.limit)
        return self.evaluator.scored(results, saved.spec, self.limit, saved.score_threshold)


def export(options: Options) -> Path:
    """Returns the model's file."""
    is_onnx = options.format == "onnx"
    if options.export.int8 and not is_onnx:
        raise SegtrainError("export.int8=true is for ONNX. Add format=onnx.")
    saved = Checkpoint.load(options.checkpoint)
    saved = replace(saved, score_threshold=threshold_for(saved, options))
    # Unless a threshold is asked for, the model keeps every object that AP counts, and the caller applies one.
    min_score = LOWEST_SCORE if options.predict.score_threshold == AUTO else saved.score_threshold
    limits = limits_for(saved.spec, options, min_score=min_score)

    source = _data(saved, options)
    names = ["model.onnx"] if is_onnx else ["model.pt", for_torchvision.LOADER]
    folder = output_folder(options.run.dir, "export", [saved.config["data.root"], options.data.root])
    outputs = Outputs(folder, f"export-{options.format}", names, [checkpoint_file(options.checkpoint)])
    trial = _trial(source, options) if source else None
    if is_onnx:
        content, scores = _as_onnx(saved, limits, trial, source if options.export.int8 else None)
    else:
        content, scores = _as_torchvision(saved, limits, trial)

    with outputs.writing(names[0]) as file:
        file.write(content)
    if not is_onnx:
        outputs.write_text(names[1], for_torchvision.loader_source())
    log.info(f"Wrote {' and '.join(str(folder / name) for name in names)}. docs/export.md shows how to run it.")
    if scores:
        _announce(scores, options)
    return folder / names[0]


def _as_onnx(
    saved: Checkpoint, limits: Limits, trial: Trial | None, calibration: ModelData | None
) -> tuple[bytes, dict[str, Any] | None]:
    log.info("Tracing the model.")
    network = for_onnx.network_graph(saved)
    if calibration:
        images, which = calibration.images("train")
        log.info(f"Calibrating for int8 on {which}.")
        network = int8.quantised(network, saved.spec, replace(limits, min_score=LOWEST_SCORE), images)
    reading = {key: value for key, value in saved.config.items() if key.startswith("data.")}
    graph = for_onnx.whole_graph(network, saved.spec, limits)
    model = OnnxModel(graph, saved.spec, saved.score_threshold, reading, saved.data)
    scores = _scores(trial.about, trial.of_model(saved), trial.of_model(model)) if trial else None
    return for_onnx.serialised(graph, _description(saved) | {"scores": scores, RECORD_KEY: model.record()}), scores


def _as_torchvision(saved: Checkpoint, limits: Limits, trial: Trial | None) -> tuple[bytes, dict[str, Any] | None]:
    spec = replace(
        saved.spec, test_proposals=limits.proposals, max_detections=limits.detections or saved.spec.max_detections
    )
    content = for_torchvision.content(replace(saved, spec=spec), limits) | _description(saved)
    scores = _scores(trial.about, trial.of_model(saved), trial.of_loader(content, saved)) if trial else None
    written = io.BytesIO()
    torch.save(content | {"scores": scores}, written)
    return written.getvalue(), scores


def _data(saved: Checkpoint, options: Options) -> ModelData | None:
    """A checkpoint may be exported far from its data, unless that is needed or named."""
    try:
        return ModelData.open(saved, options)
    except SegtrainError as error:
        if is_named(options):
            raise
        if options.export.int8:
            raise SegtrainError(f"int8 is calibrated on training pictures. Give them with data.root. {error}") from None
        log.warning(f"The export is not scored, since the run's data cannot be read. Give it with data.root. {error}")
        return None


def _trial(source: ModelData, options: Options) -> Trial | None:
    spec, (images, which) = source.saved.spec, source.images("val")
    chosen = np.arange(len(images))
    if options.format != "onnx":
        areas = np.array([math.prod(spec.preprocess.resize.size(images.size(i))) for i in range(len(images))])
        chosen = chosen[areas <= MOST_UNTILED_PIXELS]
    if not len(chosen):
        log.warning("The export is not scored: the loader does not tile, and these pictures need it. Use format=onnx.")
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(chosen)[:MOST_SCORED])
    evaluator = DatasetEvaluator(images.narrowed(images.indices[chosen]), spec.class_names)
    about = f"{counted(len(chosen), 'image')} of {which}"
    return Trial(evaluator, about, options, limits_for(spec, options, source.detection_limit(evaluator)).detections)


def _description(saved: Checkpoint) -> dict[str, Any]:
    """What a user of either file needs to know."""
    preprocess = saved.spec.preprocess
    intensity = preprocess.intensity
    percentiles = {"least_contrast": intensity.least_contrast, "ground": intensity.ground}
    return {
        "class_names": saved.spec.class_names,
        "pixel_labels": list(saved.spec.pixel_labels),
        "score_threshold": saved.score_threshold,
        "channels": preprocess.channels,
        "intensity": intensity.fixed,
        "percentiles": percentiles if intensity.deep and not intensity.fixed else None,
        "resize": asdict(preprocess.resize),
    }


def _scores(about: str, checkpoint: Evaluation, exported: Evaluation) -> dict[str, Any]:
    def figures(found: Evaluation) -> dict[str, float | None]:
        return {"mask_AP": found.mask_ap, "box_AP": found.box_ap, "dice": found.dice, "score": found.model_score}

    return {"scored": about, "checkpoint": figures(checkpoint), "export": figures(exported)}


def _announce(scores: dict[str, Any], options: Options) -> None:
    rows = [
        (name, *(figure(scores[name][key]) for key in ("mask_AP", "box_AP", "dice")))
        for name in ("checkpoint", "export")
    ]
    log.info(f"Scored on {scores['scored']}:\n{table([('', 'mask AP', 'box AP', 'Dice'), *rows])}")
    loss = scores["checkpoint"]["score"] - scores["export"]["score"]
    if options.export.int8 and loss > USUAL_INT8_LOSS:
        log.warning(f"int8 costs this model {loss:.3f}. If that is too much, leave export.int8 out.")
    elif not options.export.int8 and loss > USUAL_LOSS:
        log.warning(f"The export scores {loss:.3f} less than its checkpoint. docs/export.md gives the usual causes.")
