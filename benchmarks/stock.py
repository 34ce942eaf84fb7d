"""Stock torchvision on a run's weights, as a user would write it. It imports nothing of segtrain.

python benchmarks/stock.py CHECKPOINT RESULTS.json PICTURE ...

It gets the run's scale, anchors, mask pooler and threshold, and stock's 1,000 proposals, or three for each of the run's
detections if that is more. Pictures must be 8-bit.
"""

import json
import sys
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.models.detection.anchor_utils import AnchorGenerator


class Stock:
    def __init__(self, checkpoint: str) -> None:
        saved = torch.load(checkpoint, weights_only=True)
        spec = saved["spec"]
        self.rule, proposals = spec["preprocess"]["resize"], max(1000, 3 * spec["max_detections"])
        self.model = torchvision.models.get_model(
            spec["name"],
            weights=None,
            weights_backbone=None,
            num_classes=len(spec["class_names"]) + 1,
            box_score_thresh=saved["score_threshold"],
            box_detections_per_img=spec["max_detections"],
            rpn_pre_nms_top_n_test=proposals,
            rpn_post_nms_top_n_test=proposals,
        ).eval()
        self.model.load_state_dict(saved["model"])
        sizes = [(size,) for size in spec["anchor_sizes"]]
        self.model.rpn.anchor_generator = AnchorGenerator(sizes, [spec["anchor_ratios"]] * len(sizes))
        self.model.roi_heads.mask_roi_pool.output_size = spec["mask_pool"], spec["mask_pool"]

    @torch.inference_mode()
    def __call__(self, path: str) -> dict[str, Any]:
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) / 255
        short, long = sorted(image.shape[1:])
        wishes = [(self.rule["scale"], 1), (self.rule["long_side"], long), (self.rule["short_side"], short)]
        factor = min((wanted / side for wanted, side in wishes if wanted), default=1)
        self.model.transform.min_size, self.model.transform.max_size = (round(short * factor),), round(long * factor)
        (found,) = self.model([image])
        return found | {"masks": found["masks"][:, 0] > 0.5}


if __name__ == "__main__":
    stock, results = Stock(sys.argv[1]), []
    for picture in sys.argv[3:]:
        objects = stock(picture)
        for label, score, mask in zip(objects["labels"].tolist(), objects["scores"].tolist(), objects["masks"]):
            counts = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()  # type: ignore[union-attr]
            results.append({"file_name": picture, "label": label, "score": score, "counts": counts})
    with open(sys.argv[2], "w") as file:
        json.dump(results, file)
