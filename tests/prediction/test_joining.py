"""Long objects across tiles, with a stand-in network that outlines each bright piece of its tile."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scenes import mask_ious

from data import make_curves
from segtrain.data.masks.codes import components
from segtrain.model.engine import Detections, Output
from segtrain.model.spec import ModelSpec
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction.detector import Detector, Inference
from segtrain.structures import Mask

SPEC = ModelSpec(["crack", "spot"], preprocess=Preprocess(), tile_overlap=64, cut_labels=(1,))


def detect(batch, _limits):
    """The first two channels show cracks, which may cross, and the third shows spots."""
    height, width = batch.sizes[0].tolist()
    planes = batch.images[0, :height, :width].numpy().transpose(2, 0, 1) > 0
    found = [(label, piece) for label, plane in zip((1, 1, 2), planes) for piece in components(Mask.tight(plane))]
    grids = [
        np.asarray(Image.fromarray(piece.pixels * np.float32(1)).resize((28, 28), Image.BOX)) for _, piece in found
    ]
    detections = Detections(
        boxes=np.array([piece.box for _, piece in found], np.float32).reshape(-1, 4),
        labels=np.array([label for label, _ in found], np.int64),
        scores=np.full(len(found), 0.9, np.float32),
        grids=np.array(grids, np.float32).reshape(-1, 28, 28),
        blends=np.zeros((len(found), 0, 28, 28), np.float32),
    )
    no_maps = np.zeros((height, width, 0), np.float32)
    return [Output(detections, no_maps, no_maps)]


@pytest.mark.parametrize("seed", range(5))
def test_cracks_come_out_once_and_whole_even_where_they_cross(seed):
    random, planes = np.random.default_rng(seed), [Image.new("L", (700, 500)) for _ in range(3)]
    along, down = np.linspace(10, 690, 8), np.linspace(10, 490, 6)
    ImageDraw.Draw(planes[0]).line(list(zip(along, random.uniform(220, 280, 8))), 255, 9, "curve")
    ImageDraw.Draw(planes[1]).line(list(zip(random.uniform(320, 380, 6), down)), 255, 9, "curve")
    ImageDraw.Draw(planes[2]).ellipse((140, 140, 180, 180), 255)
    engine = SimpleNamespace(spec=SPEC, device=torch.device("cpu"), detect=detect)
    engine.eval = lambda: engine
    found = Detector(engine, Inference(SPEC.limits(), tile_size=192))(np.dstack(planes)).instances
    assert sorted(found.labels.tolist()) == [1, 1, 2]
    assert mask_ious(np.stack(planes) > 0, found.full_masks((500, 700))).max(1).min() > 0.8


@pytest.mark.parametrize(("tile_size", "flip"), [(None, False), (128, False), (200, True), (333, False)])
def test_class_maps_give_each_curve_whole_whatever_the_tiles(tile_size, flip):
    def maps_of_the_first_channel(batch, _limits):
        nothing = Detections(*(np.zeros((0, *shape), np.float32) for shape in ((4,), (), (), (28, 28), (0, 28, 28))))
        nothing = replace(nothing, labels=np.zeros(0, np.int64))
        views = [image[:height, :width].numpy() for image, (height, width) in zip(batch.images, batch.sizes.tolist())]
        return [Output(nothing, view[..., :0], view[..., :1] / 255) for view in views]

    classes = np.asarray(make_curves.scene(np.random.default_rng(0), 500)[1])[:, :471]
    picture = np.dstack([(classes == make_curves.CURVE) * np.uint8(204)] * 3)
    picture[0, :9] = 204  # a speck
    engine = SimpleNamespace(spec=replace(SPEC, pixel_labels=(1,)), device=torch.device("cpu"))
    engine.eval, engine.detect = lambda: engine, maps_of_the_first_channel
    found = Detector(engine, Inference(SPEC.limits(), tile_size=tile_size, flip=flip))(picture).instances
    assert found.scores.tolist() == pytest.approx([0.8, 0.8])
    assert [mask.pixels.shape[1] for mask in found.masks] == [471, 471]
    np.testing.assert_array_equal(found.full_masks(classes.shape).sum(0), classes == make_curves.CURVE)
