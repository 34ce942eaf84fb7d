import numpy as np
import torch
from scenes import SHARED, needs_shared
from torchvision.models.detection.roi_heads import paste_masks_in_image

import segtrain
from segtrain.model import mask_geometry
from segtrain.model.network import Detections
from segtrain.model.parity import random_sample
from segtrain.model.spec import ModelSpec
from segtrain.prediction.pasting import Paster
from segtrain.structures import Instances


def pasted(grid, box, size, geometry="aligned"):
    found = Detections(box[None], np.ones(1, int), np.ones(1), grid[None], grid[None, None][:, :0])
    return Paster(ModelSpec([], mask_geometry=geometry), size, size)(found, np.zeros(0), (0, 0, 0, 0)).masks[0]


def round_trip(truth, size):
    """Mean IoU of masks with themselves, through targets on boxes jittered by 0.3 px."""
    random, ious = np.random.default_rng(0), []
    for box, mask in zip(truth.boxes, truth.masks):
        roi = (box + random.normal(0, 0.3, 4)).astype(np.float32)
        layout, pixels = torch.tensor([[0, *mask.pixels.shape]]), torch.from_numpy(mask.pixels.flatten())
        one = mask_geometry.RoiTruth(
            torch.from_numpy(roi)[None], torch.tensor([0]), torch.from_numpy(box)[None], layout, pixels
        )
        (target,) = mask_geometry.targets(one, 28)
        both = Instances.from_masks([mask, pasted(target.numpy(), roi, size)], [1, 1]).full_masks(size)
        ious.append(both.all(0).sum() / both.any(0).sum())
    return ious


def test_round_trip():
    assert np.mean(round_trip(random_sample((200, 200), 100, 1, 0, largest=0.15).truth, (200, 200))) >= 0.98


@needs_shared
def test_round_trip_on_real_nuclei():
    images = segtrain.load_dataset(SHARED / "data/nuclei", "val").images
    assert np.mean([iou for i in range(10) for iou in round_trip(images.truth(i), images.size(i))]) >= 0.98


def test_the_stock_geometry_pastes_as_torchvision_does():
    random = torch.Generator().manual_seed(0)
    grids, corners = torch.rand(40, 1, 28, 28, generator=random), torch.rand(40, 2, 2, generator=random).sort(1).values
    boxes = corners.flatten(1) * torch.tensor([120, 90, 120, 90])
    for grid, box, wanted in zip(grids, boxes, paste_masks_in_image(grids, boxes, (90, 120))):
        mask = pasted(grid[0].numpy(), box.numpy(), (90, 120), "stock")
        differing = Instances.from_masks([mask], [1]).full_masks((90, 120)).sum(0) != (wanted[0] > 0.5).numpy()
        assert differing.sum() <= 1
