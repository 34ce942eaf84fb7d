"""The page that `segtrain check` writes."""

from typing import Any

import numpy as np
from PIL import Image

from segtrain.data.dataset import DataSet
from segtrain.data.profile import Profile
from segtrain.pictures import drawing
from segtrain.report import charts
from segtrain.report.page import render

GALLERY, PICTURE_SIDE = 12, 384
MOST_LISTED = 1000


def dataset_page(data: DataSet, facts: dict[str, Any], augmented: list[tuple[str, Image.Image]]) -> str:
    images, profile, histograms = data.all, Profile.of(data.all), {}
    if len(profile.labels):
        histograms = {
            "Image size": charts.histogram(profile.image_sizes.max(1), "longer side, px", "images", log=True),
            "Object size": charts.histogram(
                profile.object_sides, "square root of the box's area, px", "objects", log=True
            ),
            "Objects per image": charts.histogram(profile.counts, "objects", "images"),
        }
    # From the emptiest image to the fullest. One without objects is enough.
    by_count = np.argsort(profile.counts, kind="stable")[max(int((profile.counts == 0).sum()) - 1, 0) :]
    spread = np.unique(np.linspace(0, len(by_count) - 1, min(GALLERY, len(by_count))).round().astype(int))
    gallery = [
        (
            f"{images.name(i)}: {profile.counts[i]} objects",
            drawing.overlay(images.picture(i), images.truth(i), images.class_names, PICTURE_SIDE),
        )
        for i in by_count[spread].tolist()
    ]
    galleries = {"As labelled": gallery, "As the model will see them, resized and augmented": augmented}
    return render(
        "dataset.html",
        facts=facts,
        most_listed=MOST_LISTED,
        summary=data.summary(),
        objects=len(profile.labels),
        most=max(profile.class_objects, default=1),
        histograms=histograms,
        galleries={
            title: [(name, charts.picture(one)) for name, one in shown] for title, shown in galleries.items() if shown
        },
    )
