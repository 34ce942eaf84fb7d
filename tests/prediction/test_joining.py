"""Long objects across tiles, with a stand-in network that outlines each bright piece of its tile."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scenes import mask_ious
from stand_ins import bright_pieces, stand_in

from data import make_curves
from segtrain.model.network import Detections, Output
from segtrain.model.spec import ModelSpec
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction.detector import Detector, Inference

SPEC = ModelSpec(["crack", "spot"], preprocess=Preprocess(), tile_overlap=64, cut_labels=(1,))


@pytest.mark.parametrize("seed", range(5))
def test_cracks_come_out_once_and_whole_even_where_they_cross(seed):
    random, planes = np.random.default_rng(seed), [Image.new("L", (700, 500)) for _ in range(3)]
    along, down = np.linspace(10, 690, 8), np.linspace(10, 490, 6)
    ImageDraw.Draw(planes[0]).line(list(zip(along, random.uniform(220, 280, 8))), 255, 9, "curve")
    ImageDraw.Draw(planes[1]).line(list(zip(random.uniform(320, 380, 6), down)), 255, 9, "curve")
    ImageDraw.Draw(planes[2]).ellipse((140, 140, 180, 180), 255)
    network = stand_in(SPEC, bright_pieces)
    found = Detector(network, Inference(SPEC.limits(), tile_size=192))(np.dstack(planes)).instances
    assert sorted(found.labels.tolist()) == [1, 1, 2]
    assert mask_ious(np.stack(planes) > 0, found.full_masks((500, 700))).max(1).min() > 0.8


@pytest.mark.parametrize(("tile_size", "flip"), [(None, False), (128, False), (200, True), (333, False)])
def test_class_maps_give_each_curve_whole_whatever_the_tiles(tile_size, flip):
    def maps_of_the_first_channel(image):
        nothing = Detections(*(np.zeros((0, *shape), np.float32) for shape in ((4,), (), (), (28, 28), (0, 28, 28))))
        nothing = replace(nothing, labels=np.zeros(0, np.int64))
        return Output(nothing, image[..., :0], image[..., :1] / 255)

    classes = np.asarray(make_curves.scene(np.random.default_rng(0), 500)[1])[:, :471]
    picture = np.dstack([(classes == make_curves.CURVE) * np.uint8(204)] * 3)
    picture[0, :9] = 204  # a speck
    network = stand_in(replace(SPEC, pixel_labels=(1,)), maps_of_the_first_channel)
    found = Detector(network, Inference(SPEC.limits(), tile_size=tile_size, flip=flip))(picture).instances
    assert found.scores.tolist() == pytest.approx([0.8, 0.8])
    assert [mask.pixels.shape[1] for mask in found.masks] == [471, 471]
    np.testing.assert_array_equal(found.full_masks(classes.shape).sum(0), classes == make_curves.CURVE)
