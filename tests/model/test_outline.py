"""The outline head, and the classes that are taken from its maps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import NAMES, curved_scenes, mask_ious
from torch.nn import functional as F

from segtrain.batch import Batch, Sample, WantedMaps
from segtrain.checkpoint import Checkpoint
from segtrain.model import mask_geometry, outline
from segtrain.model.build import network_for, new_model
from segtrain.model.network import Detections
from segtrain.model.parity import random_sample
from segtrain.model.spec import ModelSpec
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction.detector import Detector, Inference
from segtrain.prediction.pasting import Paster
from segtrain.structures import Instances, Mask, Resize

WITH_HEAD = ModelSpec(NAMES, outline_head=True, mask_margin=0.05)


@pytest.mark.parametrize("scale", [0.6, 1, 1.7])
def test_a_new_head_changes_no_detection_of_a_trained_model(learned_as_stock, scale):
    saved = Checkpoint.load(learned_as_stock)
    spec = replace(saved.spec, preprocess=Preprocess(Resize(scale)))
    found = []
    for own in (spec, replace(spec, outline_head=True)):
        model = new_model(own)
        model.load_state_dict(saved.model, strict=False)
        detector = Detector(network_for("fast", model, own, torch.float32), Inference(spec.limits()))
        found.append(detector(curved_scenes()[3].image).instances)
    before, after = found
    size = curved_scenes()[3].image.shape[:2]
    assert before.full_masks(size).any()
    np.testing.assert_array_equal(before.full_masks(size), after.full_masks(size))
    np.testing.assert_array_equal(before.scores, after.scores)


def random_head_output(random, size, cells=14):
    """A box, its mask's logits and blends, and smooth bases."""
    corner = random.uniform(5, 15, 2)
    box = np.concatenate((corner, corner + random.uniform(12, 30, 2))).astype(np.float32)
    grids = torch.from_numpy(random.normal(0, 2, (1, 1 + outline.BASES, cells, cells))).float()
    bases = F.interpolate(
        torch.from_numpy(random.normal(0, 2, (1, outline.BASES, 12, 12))).float(), size, mode="bicubic"
    )
    return box, grids[:, 0], grids[:, 1:], bases.permute(0, 2, 3, 1)


def pasted(box, logits, blends, bases, size, window=None):
    found = Detections(box[None], np.ones(1, int), np.ones(1, np.float32), logits.sigmoid().numpy(), blends.numpy())
    height, width = bases.shape[1:3]
    x0, y0, x1, y1 = window = window or (0, 0, width, height)
    return Paster(WITH_HEAD, size, (height, width))(found, bases[0, y0:y1, x0:x1].numpy(), window)


@pytest.mark.parametrize("seed", range(5))
def test_training_and_prediction_draw_the_same_mask(seed):
    """The loss is least against the very mask that prediction pastes, and not against that mask moved by a pixel."""
    box, logits, blends, bases = random_head_output(np.random.default_rng(seed), (60, 64))
    (mask,) = pasted(box, logits, 100 * blends, bases, (60, 64)).masks

    def loss(shift):
        truth = mask_geometry.RoiTruth(
            rois=torch.from_numpy(box + 0.05 * np.tile(box[2:] - box[:2], 2) * np.float32([-1, -1, 1, 1]))[None],
            image=torch.tensor([0]),
            boxes=torch.tensor([mask.box]) + torch.tensor(shift * 2),
            layout=torch.tensor([[0, *mask.pixels.shape]]),
            pixels=torch.from_numpy(mask.pixels.flatten()),
        )
        return float(outline.outline_losses(logits, 100 * blends, bases, truth))

    assert loss([0.0, 0.0]) < 0.03
    assert min(loss(shift) for shift in ([1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0])) > 1


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_is_the_same_from_any_tile_and_in_a_larger_picture(seed):
    output = random_head_output(np.random.default_rng(seed), (60, 64))
    whole = pasted(*output, (60, 64)).full_masks((60, 64))
    np.testing.assert_array_equal(pasted(*output, (60, 64), window=(1, 0, 56, 55)).full_masks((60, 64)), whole)
    centres = pasted(*output, (540, 576)).full_masks((540, 576))[:, 4::9, 4::9]
    assert mask_ious(centres, whole)[0, 0] > 0.99


def test_maps_hold_their_classes_and_learn_nothing_from_padding_or_void():
    truth = random_sample((64, 64), 6, 3, seed=0).truth
    void = Mask(0, 0, np.ones((64, 16), np.uint8))
    labelled = Instances.from_masks([*truth.masks, void], [*truth.labels, 0], [*truth.crowd, True])
    samples = [Sample(np.zeros((64, 64, 3), np.uint8), labelled, (64, 64)), random_sample((96, 96), 0, 3, seed=0)]
    batch = Batch.of(samples, maps=WantedMaps(3, (2,)))
    wanted = truth[truth.labels == 2].full_masks((96, 96)).any(0)
    assert wanted.any()
    np.testing.assert_array_equal(batch.class_maps[0, ..., 0], 255 * wanted)
    np.testing.assert_array_equal(batch.semantic[0, ..., 1], wanted[4::8, 4::8])

    for loss, stride, classes in ((outline.class_map_loss, 1, 1), (outline.semantic_loss, 8, 3)):
        logits = torch.zeros(2, 96 // stride, 96 // stride, classes, requires_grad=True)
        loss(logits, batch).backward()
        learns = np.zeros((2, 96, 96), bool)
        learns[0, :64, 16:64] = learns[1] = True
        np.testing.assert_array_equal(logits.grad.abs().sum(-1) > 0, learns[:, ::stride, ::stride])
