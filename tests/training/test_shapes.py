"""How thin classes are told, and what the plan does with them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scenes import dotted, opened, save

from segtrain import SegtrainError
from segtrain.config.options import configure
from segtrain.model.spec import STOCK, ModelSpec
from segtrain.training.cost import Hardware
from segtrain.training.plan import plan
from segtrain.training.preflight import profiles
from segtrain.training.shapes import class_shapes

CPU, GPU = Hardware(False, 1, 300, 300), Hardware(True, 1, 50_000, 50_000)
SIDE = 400
DRAWINGS = {
    "small discs": lambda draw: [draw.ellipse((40 * k, 30 * k, 40 * k + 20, 30 * k + 20), k) for k in range(1, 8)],
    "a large star": lambda draw: draw.polygon([(200, 10), (310, 380), (20, 140), (380, 140), (90, 380)], 1),
    "lines apart": lambda draw: [draw.line((0, 90 * k - 80, SIDE, 90 * k + 100), k, 3) for k in (1, 2, 3)],
    "lines that cross": lambda draw: [draw.line((0, y, SIDE, SIDE - y), k, 3) for k, y in enumerate((20, 380, 60), 1)],
}


def planned(root, drawing, hardware=CPU, trained=None, **settings):
    for n in range(4):
        mask = Image.new("L", (SIDE, SIDE))
        DRAWINGS[drawing](ImageDraw.Draw(mask))
        split = "train" if n else "val"
        save(root / split / f"images/{n}.png", np.random.default_rng(n).integers(0, 255, (SIDE, SIDE), np.uint8))
        save(root / split / f"masks/{n}.png", np.asarray(mask))
    train, val = profiles(opened(root, masks="instances"))
    made = plan(configure(dotted({"train__max_minutes": 5} | settings)), train, val, hardware, trained)
    assert plan(configure(made.config.as_settings()), train, val, hardware, None).config.model == made.config.model
    return made


@pytest.mark.parametrize("hardware", [CPU, GPU])
@pytest.mark.parametrize(
    ("drawing", "head", "pixel_classes"),
    [
        ("small discs", False, []),
        ("a large star", True, []),
        ("lines apart", True, ["object"]),
        ("lines that cross", True, []),
    ],
)
def test_the_head_is_on_where_it_pays(tmp_path, drawing, head, pixel_classes, hardware):
    made = planned(tmp_path, drawing, hardware)
    assert (made.config.model.outline_head, made.config.model.pixel_classes, made.warnings) == (head, pixel_classes, [])


@pytest.mark.parametrize(("name", "wanted"), [("crack", []), ("object", ["crack"]), ("other", ["crack"])])
def test_a_class_that_the_first_weights_detect_is_not_handed_to_a_new_head(tmp_path, name, wanted):
    planned(tmp_path, "lines apart")
    data = profiles(opened(tmp_path, masks="instances", classes=["crack"]))
    assert plan(configure({}), *data, CPU, ModelSpec([name])).config.model.pixel_classes == wanted


def test_a_hairline_across_a_wide_picture_is_one_object(tmp_path):
    x = np.arange(9000)
    mask = Image.new("L", (9000, 300))
    ImageDraw.Draw(mask).line(np.stack((x, 150 + 140 * np.sin(x / 150)), 1).ravel().tolist(), 255)
    for folder in ("images", "masks"):
        save(tmp_path / folder / "crack.png", np.asarray(mask))
    (shape,) = class_shapes(opened(tmp_path).all).values()
    assert shape.thin and shape.separate


def test_thin_lines_keep_their_pixels_and_only_those_that_cross_need_small_tiles(tmp_path):
    apart, crossing = (planned(tmp_path / name, name).config for name in ("lines apart", "lines that cross"))
    assert apart.resize.factor((SIDE, SIDE)) == crossing.resize.factor((SIDE, SIDE)) == 1
    assert crossing.validation.tile_size == crossing.augment.crop < SIDE < apart.validation.tile_size


@pytest.mark.parametrize(
    "settings", [{"recipe": "torchvision"}, {"model__engine": "torchvision"}, {"model__outline_head": False}], ids=str
)
def test_without_the_head_thin_objects_are_warned_of(tmp_path, settings):
    made = planned(tmp_path, "lines apart", **settings)
    assert (made.config.model.outline_head, made.config.model.pixel_classes) == (False, [])
    assert "too thin" in made.warnings[-1]


@pytest.mark.parametrize("trained", [STOCK, ModelSpec(["a"], mask_pool=7, mask_margin=0.1, outline_head=True)])
def test_trained_heads_keep_their_rois(tmp_path, trained):
    model = planned(tmp_path, "small discs", trained=trained).config.model
    wanted = trained.mask_pool, trained.mask_margin, trained.outline_head
    assert (model.mask_pool, model.mask_margin, model.outline_head) == wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__pixel_classes": ["crack"]}, "names crack. The data's classes are: object"),
        ({"model__pixel_classes": ["object"], "model__outline_head": False}, "needs the outline head"),
        ({"model__outline_head": True, "model__engine": "torchvision"}, "model.outline_head is for model.engine=fast"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, settings, message):
    with pytest.raises(SegtrainError, match=message):
        planned(tmp_path, "small discs", **settings)
