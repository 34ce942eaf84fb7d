"""`segtrain export`: a trained model for use without segtrain. It is scored beside its checkpoint."""

import io
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.commands import results
from segtrain.commands.model_data import ModelData, is_named, scoring_limit
from segtrain.config.options import AUTO, Options
from segtrain.data.dataset import Images
from segtrain.errors import SegtrainError
from segtrain.evaluation.evaluator import DatasetEvaluator, Evaluation
from segtrain.model.spec import LOWEST_SCORE, Limits, ModelSpec
from segtrain.prediction.export import alone, for_onnx, for_torchvision, int8, loader
from segtrain.prediction.onnx_model import RECORD_KEY, OnnxModel, session_for
from segtrain.prediction.trained import LIMIT_KEYS, Trained, detector_for, limits_for, threshold_for
from segtrain.runtime.console import figure, log, progress, table
from segtrain.runtime.outputs import Outputs, output_folder
from segtrain.structures import Instances, Threshold

MOST_SCORED = 100  # pictures
MOST_UNTILED_PIXELS = 2**23  # once resized. Run alone, an export does not tile, and past this takes many GB.
USUAL_LOSS, USUAL_INT8_LOSS = 0.005, 0.01  # of the score by which best.pt is chosen
CPU = torch.device("cpu")
ALONE = "export, run alone"
Scores = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """The images that an export and its checkpoint are scored on."""

    evaluator: DatasetEvaluator
    about: str
    options: Options
    limit: int  # of detections that count in an image

    def of_model(self, model: Trained) -> Evaluation:
        """As `evaluate` scores it."""
        detector = detector_for(model, self.options, CPU, limits_for(model, self.options, self.limit))
        found = self.evaluator.evaluate(detector, Threshold(model.score_threshold))
        assert found
        return found

    def of_files(self, find: Callable[[str], Instances], saved: Checkpoint) -> Evaluation:
        """Of what `find` gives for each picture's path."""
        images, entries = self.evaluator.images, []
        for i in progress(range(len(images)), "Scoring"):
            entries += self.evaluator.entries(i, find(images.path(i)), saved.spec, self.limit)
        return self.evaluator.scored(entries, saved.spec, self.limit, Threshold(saved.score_threshold))


def export(options: Options) -> Path:
    """Returns the model's file."""
    is_onnx = options.format == "onnx"
    if options.export.int8 and not is_onnx:
        raise SegtrainError("export.int8=true is for ONNX. Add format=onnx.")
    saved = Checkpoint.load(options.checkpoint)
    saved = replace(saved, score_threshold=threshold_for(saved, options).usual)
    # Unless a threshold is asked for, the model keeps every object that AP counts, and the caller applies one.
    min_score = LOWEST_SCORE if options.predict.score_threshold == AUTO else saved.score_threshold
    limits = limits_for(saved, options, min_score=min_score)

    source = _data(saved, options)
    roots = source.data.folders if source else []
    names = ["model.onnx"] if is_onnx else ["model.pt", for_torchvision.LOADER]
    folder = output_folder(options.run.dir, "export", [saved.config["data.root"], *roots])
    outputs = Outputs(folder, f"export-{options.format}", names, [checkpoint_file(options.checkpoint)])
    content, scores = (_as_onnx if is_onnx else _as_torchvision)(saved, options, limits, source)

    with outputs.writing(names[0]) as file:
        file.write(content)
    if not is_onnx:
        outputs.write_text(names[1], for_torchvision.loader_source())
    log.info(f"Wrote {' and '.join(str(folder / name) for name in names)}. docs/export.md shows how to run it.")
    if scores:
        _announce(scores, options)
    return folder / names[0]


def _as_onnx(
    saved: Checkpoint, options: Options, limits: Limits, source: ModelData | None
) -> tuple[bytes, Scores | None]:
    spec = saved.spec
    log.info("Tracing the model.")
    network = for_onnx.network_graph(saved, options.export.int8)
    if options.export.int8 and source:
        images, which = source.images("train")
        log.info(f"Calibrating for int8 on up to {int8.CALIBRATION_PICTURES} images of {which}.")
        network = int8.quantised(network, spec, replace(limits, min_score=LOWEST_SCORE), images)
    settings = {key: value for key, value in saved.config.items() if key.startswith("data.")}
    settings |= {key: options.flat()[key] for key in LIMIT_KEYS} | {"predict.min_objectness": limits.min_objectness}
    model = OnnxModel(for_onnx.whole_graph(network, spec, limits), spec, saved.score_threshold, settings, saved.data)

    scores = None
    if source:
        trial = _trial(source, options, untiled=False)
        assert trial
        found = {"checkpoint": trial.of_model(saved), "export": trial.of_model(model)}
        if _fit_in_one_pass(trial.evaluator.images, spec).all():
            session = session_for(model.graph, CPU)
            found[ALONE] = trial.of_files(partial(alone.found_by_onnxruntime, session, spec), saved)
        scores = _scores(trial.about, found)
    metadata = _description(saved) | {"scores": scores, RECORD_KEY: model.record()}
    return for_onnx.serialised(model.graph, metadata), scores


def _as_torchvision(
    saved: Checkpoint, options: Options, limits: Limits, source: ModelData | None
) -> tuple[bytes, Scores | None]:
    detections = limits.detections or saved.spec.max_detections  # for stock's own options, which need a number
    spec = replace(saved.spec, test_proposals=limits.proposals, max_detections=detections)
    content = for_torchvision.content(replace(saved, spec=spec), limits) | _description(saved)

    scores = None
    if source and (trial := _trial(source, options, untiled=True)):
        model = loader.Model(content).eval()
        model.maskrcnn.roi_heads.score_thresh = LOWEST_SCORE  # AP counts these, even if the export drops them.
        exported = trial.of_files(partial(alone.found_by_loader, model, spec), saved)
        scores = _scores(trial.about, {"checkpoint": trial.of_model(saved), "export": exported})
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


def _trial(source: ModelData, options: Options, untiled: bool) -> Trial | None:
    spec, (images, which) = source.saved.spec, source.images("val")
    chosen = np.flatnonzero(_fit_in_one_pass(images, spec)) if untiled else np.arange(len(images))
    if not len(chosen):
        log.warning("The export is not scored: the loader does not tile, and these pictures need it. Use format=onnx.")
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(chosen)[:MOST_SCORED])
    evaluator = DatasetEvaluator(images.narrowed(images.indices[chosen]), spec.class_names)
    which = which if len(chosen) == len(images) else f"a part of {which}"
    about = results.described(evaluator.images, which, source.saved.data)
    return Trial(
        evaluator, about, options, limits_for(source.saved, options, scoring_limit(source.saved, evaluator)).detections
    )


def _fit_in_one_pass(images: Images, spec: ModelSpec) -> np.ndarray:
    sizes = (spec.preprocess.resize.size(images.size(i)) for i in range(len(images)))
    return np.array([math.prod(size) <= MOST_UNTILED_PIXELS for size in sizes])


def _description(saved: Checkpoint) -> dict[str, Any]:
    """What a user of either file needs to know."""
    preprocess = saved.spec.preprocess
    intensity = preprocess.intensity
    percentiles = {"least_contrast": intensity.least_contrast, "ground": intensity.ground}
    return {
        "class_names": saved.spec.class_names,
        "suppress_duplicates": saved.spec.suppress_duplicates,
        "pixel_labels": list(saved.spec.pixel_labels),
        "score_threshold": saved.score_threshold,
        "channels": preprocess.channels,
        "intensity": intensity.fixed,
        "percentiles": percentiles if intensity.deep and not intensity.fixed else None,
        "resize": asdict(preprocess.resize),
    }


def _scores(about: str, found: dict[str, Evaluation]) -> Scores:
    return {"scored": about} | {
        name: {"mask_AP": one.mask_ap, "box_AP": one.box_ap, "dice": one.dice, "score": one.model_score}
        for name, one in found.items()
    }


def _announce(scores: Scores, options: Options) -> None:
    names = [name for name in ("checkpoint", "export", ALONE) if name in scores]
    rows = [(name, *(figure(scores[name][key]) for key in ("mask_AP", "box_AP", "dice"))) for name in names]
    log.info(f"Scored on {scores['scored']}:\n{table([('', 'mask AP', 'box AP', 'Dice'), *rows])}")
    if options.predict.score_threshold != AUTO:
        log.info("AP counts objects down to a score of 0.05. Run alone, this export drops those under its threshold.")
        names = names[:2]
    loss = (scores["checkpoint"]["score"] or 0) - min(scores[name]["score"] or 0 for name in names)
    if options.export.int8 and loss > USUAL_INT8_LOSS:
        log.warning(f"int8 costs this model {loss:.3f}. If that is too much, leave export.int8 out.")
    elif not options.export.int8 and loss > USUAL_LOSS:
        log.warning(f"The export scores {loss:.3f} less than its checkpoint. docs/export.md gives the usual causes.")
