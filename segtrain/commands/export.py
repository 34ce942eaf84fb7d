"""`segtrain export`: a trained model for use without segtrain."""

from dataclasses import replace
from pathlib import Path

from segtrain.checkpoint import Checkpoint, checkpoint_file
from segtrain.config.options import AUTO, Options
from segtrain.model.build import warn_of_stock_forward_pass
from segtrain.model.spec import LOWEST_SCORE
from segtrain.prediction.detector import limits_for, threshold_for
from segtrain.prediction.export import as_onnx, as_torchvision
from segtrain.runtime.console import log
from segtrain.runtime.outputs import Outputs, output_folder


def export(options: Options) -> Path:
    """Returns the file that it wrote."""
    saved = Checkpoint.load(options.checkpoint)
    limits, threshold = limits_for(saved.spec, options), threshold_for(saved, options)
    spec = replace(saved.spec, max_detections=limits.detections, test_proposals=limits.proposals)
    saved = replace(saved, spec=spec, score_threshold=threshold)
    # Unless a threshold is asked for, the model keeps every object that AP counts, and the caller applies one.
    min_score = LOWEST_SCORE if options.predict.score_threshold == AUTO else threshold

    name, convert = ("model.onnx", as_onnx) if options.format == "onnx" else ("model.pt", as_torchvision)
    folder = output_folder(options.run.dir, "export", [saved.config["data.root"]])
    outputs = Outputs(folder, f"export-{options.format}", [name], [checkpoint_file(options.checkpoint)])
    warn_of_stock_forward_pass(saved.spec, "An export")
    content = convert(saved, min_score)
    with outputs.writing(name) as file:
        file.write(content)
    log.info(f"Wrote {folder / name}. docs/prediction.md shows how to load it.")
    return folder / name
