"""`segtrain review`: the labels that look wrong, and the pictures to label next."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.checkpoint import checkpoint_file
from segtrain.commands.model_data import ModelData
from segtrain.config.options import Options
from segtrain.data.dataset import Images
from segtrain.errors import BadFile
from segtrain.evaluation import label_next
from segtrain.evaluation.label_next import Candidate, Look
from segtrain.evaluation.suspects import KINDS, Review, Suspect, reviewed, suspects
from segtrain.evaluation.truth import as_the_model_names_them
from segtrain.pictures import drawing
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction.detector import Detector, Found
from segtrain.prediction.sources import Source, sources_of
from segtrain.prediction.trained import detector_for, limits_for, load_trained, threshold_for
from segtrain.report import charts, review_page
from segtrain.runtime import devices
from segtrain.runtime.console import counted, log, printable, progress, table
from segtrain.runtime.outputs import Outputs, output_folder
from segtrain.runtime.sheets import as_csv, as_text
from segtrain.structures import Instances

SUSPECTS, LABEL_NEXT, REPORT = "suspects.csv", "label_next.csv", "report.html"
CANDIDATE_SIDE = 384


@dataclass(frozen=True)
class Reviewer:
    detector: Detector  # that keeps weak detections too
    least: np.ndarray  # [classes], the score threshold of each
    images: Images
    labels: np.ndarray  # the model's label for each of the data's, from 0 on; 0 where it has none

    @property
    def class_names(self) -> list[str]:
        return self.detector.spec.class_names

    def truth(self, i: int) -> Instances:
        """Objects of classes that the model lacks are void."""
        truth = self.images.truth(i)
        labels = self.labels[truth.labels]
        return replace(truth, labels=labels, crowd=truth.crowd | (labels == 0))

    def confident(self, found: Instances) -> Instances:
        return found[found.passes(self.least)]

    def reviews(self, with_looks: bool) -> tuple[list[Review], list[Look]]:
        def finish(i: int, picture: np.ndarray, found: Found) -> tuple[Review, Look | None]:
            look = Look.of(self.images.name(i), picture, self.confident(found.instances)) if with_looks else None
            return reviewed(i, self.truth(i), found.instances), look

        results = self.detector.each(range(len(self.images)), self.images.picture, finish)
        both = list(progress(results, "Reviewing", len(self.images)))
        return [review for review, _ in both], [look for _, look in both if look]

    def cards(self, chosen: Sequence[Suspect]) -> list[dict[str, Any]]:
        """Their images go through the model again, so that no image's masks had to be kept."""
        names = ["", *self.class_names] if len(self.class_names) > 1 else ["", ""]
        top = os.path.dirname(os.path.commonprefix([self.images.path(i) for i in range(len(self.images))])) + os.sep

        def finish(i: int, picture: np.ndarray, found: Found) -> dict[Suspect, list[str]]:
            crops, truth, objects = {}, self.truth(i), found.instances
            for one in (suspect for suspect in chosen if suspect.image == i):
                is_itself = np.array([mask.box == one.box for mask in objects.masks], bool)
                shown = objects[is_itself | objects.passes(self.least)]
                crops[one] = review_page.close_ups(one, picture, (truth, shown), self.class_names)
            return crops

        results = self.detector.each(sorted({one.image for one in chosen}), self.images.picture, finish)
        crops = {one: pair for own in results for one, pair in own.items()}
        return [
            {"suspect": one, "pictures": crops[one], "name": printable(self.images.path(one.image).removeprefix(top))}
            | {"labelled": names[one.label], "found": names[one.found_label]}
            for one in chosen
        ]

    def candidates(self, sources: Sequence[Source], preprocess: Preprocess) -> list[Candidate]:
        def read(source: Source) -> np.ndarray | None:
            try:
                return preprocess.read(source.path)
            except BadFile as error:
                log.warning(f"Not ranked: {error}")
                return None

        def finish(source: Source, picture: np.ndarray, found: Found) -> Candidate:
            objects = self.confident(found.instances)
            doubt = label_next.doubt(found.instances, self.least)
            return Candidate(Look.of(source.name, picture, objects), doubt, len(objects))

        return list(progress(self.detector.each(sources, read, finish), "Ranking", len(sources)))

    def overlays(self, sources: Sequence[Source], preprocess: Preprocess) -> list[str]:
        def finish(_source: Source, picture: np.ndarray, found: Found) -> str:
            objects = self.confident(found.instances)
            return charts.picture(drawing.overlay(picture, objects, self.class_names, CANDIDATE_SIDE))

        return list(self.detector.each(sources, lambda source: preprocess.read(source.path), finish))


def review(options: Options) -> Path:
    """Returns the folder of results."""
    sources, input_folder = sources_of(options.input) if options.input else ([], None)
    device, saved = devices.choose_device(options.device), load_trained(options.checkpoint)
    data = ModelData.open(saved, options).data
    images = data.all.narrowed(np.union1d(data.splits["train"].indices, data.splits["val"].indices))
    images = images if len(images) else data.all
    folder = output_folder(options.run.dir, "review", [*data.folders, input_folder if options.run.dir else None])
    read: list[str | Path] = [checkpoint_file(options.checkpoint), *data.named_files()]
    outputs = Outputs(folder, "review", [SUSPECTS, LABEL_NEXT, REPORT], read)

    spec = saved.spec
    names = as_the_model_names_them(images.class_names, spec.class_names)
    labels = np.array([0, *(spec.class_names.index(name) + 1 if name in spec.class_names else 0 for name in names)])
    with devices.using(device):
        unsuppressed = options.updated({"predict.suppress_duplicates": False})  # A rival class is evidence.
        detector = detector_for(saved, unsuppressed, device, limits_for(saved, options))
        reviewer = Reviewer(detector, threshold_for(saved, options).of(spec.class_names), images, labels)
        reviews, looks = reviewer.reviews(with_looks=bool(sources))
        found = suspects(reviews)
        cards = reviewer.cards(review_page.shown(found))
        ranked = label_next.ranked(reviewer.candidates(sources, images.preprocess), looks) if sources else []
        first, by_name = ranked[: review_page.CANDIDATES_SHOWN], {source.name: source for source in sources}
        overlays = reviewer.overlays([by_name[one.look.name] for one in first], images.preprocess)

    about = f"{counted(len(images), 'image')} of {printable(' and '.join(filter(None, data.folders)))}"
    page = review_page.review_page(about, found, cards, list(zip(first, overlays)))
    outputs.remove_earlier()
    with outputs.writing(SUSPECTS) as file:
        file.write(as_csv(_suspect_rows(found, images, spec.class_names)))
    if sources:
        rows = [(as_text(one.look.name), f"{one.doubt:.2f}", one.objects, as_text(one.copy_of)) for one in ranked]
        with outputs.writing(LABEL_NEXT) as file:
            file.write(as_csv([("image", "score", "objects", "near_copy_of"), *rows]))
    outputs.write_text(REPORT, page)

    counts = Counter(one.kind for one in found)
    log.info(f"Reviewed {about}.\n{table([('kind', 'suspects'), *((kind, counts[kind]) for kind in KINDS)])}")
    if sources:
        log.info(f"Ranked {counted(len(ranked), 'unlabelled picture')}, in {folder / LABEL_NEXT}")
    log.info(f"Report: {folder / REPORT}")
    return folder


def _suspect_rows(found: Sequence[Suspect], images: Images, class_names: list[str]) -> list[Sequence[object]]:
    names = ["", *map(as_text, class_names)]
    rows: list[Sequence[object]] = [
        ("image", "kind", "x0", "y0", "x1", "y1", "score", "labelled_as", "found_as", "path")
    ]
    for one in found:
        place = as_text(images.name(one.image)), one.kind, *one.box
        rows.append(
            (*place, f"{one.score:.4f}", names[one.label], names[one.found_label], printable(images.path(one.image)))
        )
    return rows
