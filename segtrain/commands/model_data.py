"""The labelled images that a trained model is tried on: its run's own, or those that the user names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrain.checkpoint import relocated
from segtrain.config.options import Options
from segtrain.data.catalog import EXTRA
from segtrain.data.dataset import DataSet, Images, open_data
from segtrain.data.scan import located
from segtrain.data.splits import with_latest_labels
from segtrain.errors import BadFile, SegtrainError
from segtrain.evaluation.evaluator import DatasetEvaluator
from segtrain.evaluation.scoring import limit_for
from segtrain.pictures import decoding
from segtrain.prediction.trained import Trained, preprocess_for
from segtrain.runtime.console import log, some


@dataclass(frozen=True)
class ModelData:
    saved: Trained
    data: DataSet
    is_own: bool  # It is the data that the run trained on, wherever that has moved.

    @classmethod
    def open(cls, saved: Trained, options: Options) -> "ModelData":
        root = str(located(options.data).root) if is_named(options) else saved.config["data.root"]
        is_own = not is_named(options) or _holds_the_runs_data(root, saved)
        if is_own:  # Read it as the run did.
            recorded = relocated(saved.config, root)
            if gone := [one for one in recorded["data.extra_roots"] if not Path(one).is_dir()]:
                log.warning(f"The run also trained on folders that are gone, and are left out: {some(gone)}")
                recorded["data.extra_roots"] = [one for one in recorded["data.extra_roots"] if one not in gone]
            options = options.updated(
                {key: recorded[key] for key in recorded.keys() - options.given if key.startswith("data.")}
            )
        preprocess = preprocess_for(saved, options)
        if preprocess.channels and not preprocess.all_channels:  # The other channels may then differ between pictures.
            options = options.updated({"data.channels": preprocess.channels})
        return cls(saved, open_data(options.data).seen_by(preprocess), is_own)

    def images(self, split: str) -> tuple[Images, str]:
        """The images that stand for a split, and what they are."""
        data, saved, is_own, everything = self.data, self.saved, self.is_own, self.data.all
        name, given = "validation" if split == "val" else split, everything.catalog.given_split(split)
        if split == "test":
            if not len(given):
                raise SegtrainError(
                    f"{data.options.root} has no test split. "
                    "Leave data.split out, or point data.root at the test images."
                )
            return everything.narrowed(given), "the test split that the folder has"

        recorded = saved.data.val if split == "val" else saved.data.train
        if not len(everything.catalog.given_split("val")) or (split == "train" and is_own):
            is_copy = everything.catalog.images["split"] == EXTRA if split == "val" else False
            found = np.flatnonzero(np.isin(everything.digests, recorded) & np.logical_not(is_copy))
            found = with_latest_labels(everything.catalog, found)
            is_whole = np.isin(recorded, everything.digests).all()
            if len(found) and (is_own or (is_whole and np.isin(everything.digests, saved.data.train).any())):
                part = "" if is_whole else f"what is left of the {len(recorded)} images of "
                return everything.narrowed(found), f"{part}the {name} split that the run recorded"
        if len(given):
            whose = "the run recorded" if np.array_equal(everything.digests[given], recorded) else "the folder has"
            return everything.narrowed(given), f"the {name} split that {whose}"
        return everything, f"the whole folder, which has no {name} split"


def scoring_limit(saved: Trained, evaluator: DatasetEvaluator) -> int:
    """On detections. On the run's own split, the run's limit gives the run's figures."""
    own = saved.spec.max_detections
    is_the_runs_split = np.isin(evaluator.images.digests, saved.data.val).all()
    return own if is_the_runs_split else max(own, limit_for(evaluator.truth))


def is_named(options: Options) -> bool:
    return bool(options.data.root or options.data.annotations)


def _holds_the_runs_data(root: str, saved: Trained) -> bool:
    example = saved.data.example
    try:
        return decoding.decode(Path(root, example["path"])).digest() == example["digest"]
    except BadFile:
        return False
