"""The stock engine: torchvision's own forward pass, on our batches. It is the oracle and the baseline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

from segtrain.batch import Batch
from segtrain.model.engine import Detections, Engine
from segtrain.model.matching import on_ignored


class StockEngine(Engine):
    def forward(self, batch: Batch, proposals: list[Tensor] | None = None) -> dict[str, Tensor]:
        """`proposals`, if given, take the place of the RPN's."""
        _, losses = self._run(batch, batch.stock_targets(), proposals)
        return losses

    @torch.no_grad()
    def detect(self, batch: Batch) -> list[Detections]:
        found, _ = self._run(batch, None, None)
        fields = [(one["boxes"], one["labels"], one["scores"], one["masks"][:, 0]) for one in found]
        return [Detections(*(tensor.cpu().numpy() for tensor in one)) for one in fields]

    def _run(self, batch: Batch, targets: list | None, proposals: list[Tensor] | None) -> tuple[list, dict]:
        images = ImageList(self.normalised(batch).contiguous(), [tuple(size) for size in batch.sizes.tolist()])
        with self._float_outputs(), self._leaving_out(batch.ignored):
            features = self.model.backbone(images.tensors)
            own_proposals, rpn_losses = self.model.rpn(images, features, targets)
            found, losses = self.model.roi_heads(features, proposals or own_proposals, images.image_sizes, targets)
        return found, losses | rpn_losses

    @contextmanager
    def _float_outputs(self) -> Iterator[None]:
        """Stock gives anchors and boxes the type of the layers' outputs, which under AMP would move them by pixels."""
        heads = self.model.roi_heads
        with ExitStack() as stack:
            for layer in (self.model.backbone, self.model.rpn.head, heads.box_predictor, heads.mask_predictor):
                stack.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: _as_float(output)))
            yield

    @contextmanager
    def _leaving_out(self, ignored: Tensor | None) -> Iterator[None]:
        """Give negatives on crowd and void regions the label -1, which stock's samplers pass over."""
        if ignored is None:
            yield
            return

        def relabelling(owner: Any, method: str, labels_at: int) -> Any:
            assign = getattr(owner, method)

            def assign_and_relabel(candidates: list[Tensor], *truth: Any) -> Any:
                result = assign(candidates, *truth)
                for boxes, labels, regions in zip(candidates, result[labels_at], ignored):
                    labels[(labels == 0) & on_ignored(boxes[None], regions[None])[0]] = -1
                return result

            return patch.object(owner, method, assign_and_relabel)

        with (
            relabelling(self.model.rpn, "assign_targets_to_anchors", 0),
            relabelling(self.model.roi_heads, "assign_targets_to_proposals", 1),
        ):
            yield


def _as_float(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.float()
    if isinstance(output, dict):
        return {key: value.float() for key, value in output.items()}
    return type(output)(map(_as_float, output))
