"""How much of the user's own masks survives the mask head's 28 x 28 grid."""

import numpy as np
import torch

from segtrain.data.dataset import Images
from segtrain.model import mask_geometry
from segtrain.structures import Mask

OBJECTS_TRIED = 300
GOOD_ENOUGH = 0.8


def round_trip_iou(mask: Mask) -> float:
    """The IoU that a perfect mask head would reach on this object, given its exact box."""
    height, width = mask.pixels.shape
    box = torch.tensor([[0.0, 0.0, width, height]])
    target = mask_geometry.targets(
        torch.from_numpy(mask.pixels.flatten()), torch.tensor([[0, height, width]]), box, box
    )
    back = mask_geometry.paste(target[0].numpy(), box[0].numpy(), (height, width))
    shared = int((mask.pixels[back.slices] & back.pixels).sum())
    return shared / (mask.area + back.area - shared)


def thin_object_warnings(images: Images) -> list[str]:
    rows, _ = images.objects()
    labels, ceilings = images.catalog.objects["label"][rows], {}
    each = max(OBJECTS_TRIED // len(images.class_names), 5)
    for label in np.unique(labels):
        own = rows[labels == label]
        tried = (images.catalog.instances(row[None]).masks[0] for row in own[:: len(own) // each + 1])
        ceilings[images.class_names[label - 1]] = np.mean([round_trip_iou(mask) for mask in tried])
    thin = [f"{name} {value:.2f}" for name, value in ceilings.items() if value < GOOD_ENOUGH]
    advice = "Labelling long objects in shorter pieces raises it."
    return [
        "Some objects are too thin for 28 x 28 masks. A perfect model would reach a mean IoU of: "
        f"{', '.join(thin)}. {advice}"
    ] * bool(thin)
