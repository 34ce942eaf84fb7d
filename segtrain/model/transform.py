"""The stock model's transform, changed to preprocess and to paste masks as training did."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

from segtrain.model.boxes import grown
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import RGB, Preprocess, resample
from segtrain.structures import Size

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STOCK_SHORT_SIDE, STOCK_LONG_SIDE = 800, 1333


class TrainedTransform(GeneralizedRCNNTransform):
    """Takes a tensor [C, H, W] as `Predictor` does. Stock's `min_size` and `max_size` cannot express every scale."""

    def __init__(self, preprocess: Preprocess, mask_margin: float = 0.0) -> None:
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if preprocess.depth > RGB:  # The channels are not colours, so all are treated alike.
            mean, std = [sum(mean) / RGB] * preprocess.depth, [sum(std) / RGB] * preprocess.depth
        resize = preprocess.resize
        super().__init__(resize.short_side or STOCK_SHORT_SIDE, resize.long_side or STOCK_LONG_SIDE, mean, std)
        self.preprocess, self.mask_margin = preprocess, mask_margin

    def stretch(self, image: Tensor) -> Tensor:
        """The network's channels, as floats from 0 to 1."""
        prepared = self.preprocess.prepare(decoding.from_memory(image))
        return torch.from_numpy(prepared.transpose(2, 0, 1).copy()).to(image.device) / 255

    def normalize(self, image: Tensor) -> Tensor:
        """Only to 0 to 1. The mean and deviation come after resizing, which rounds."""
        return self.stretch(image)

    def resize(self, image: Tensor, target: dict[str, Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor] | None]:
        size = image.shape[-2], image.shape[-1]
        new_size = self.preprocess.resize.size(size)
        resized = resample((image * 255).round().byte().permute(1, 2, 0).cpu().numpy(), new_size)
        image = super().normalize(torch.from_numpy(resized.transpose(2, 0, 1).copy()).to(image.device) / 255)
        if target is not None:
            target["boxes"] = resize_boxes(target["boxes"], size, new_size)
            target["masks"] = F.interpolate(target["masks"][:, None], new_size, mode="nearest-exact")[:, 0]
        return image, target

    def postprocess(
        self, result: list[dict[str, Tensor]], image_shapes: list[Size], original_image_sizes: list[Size]
    ) -> list[dict[str, Tensor]]:
        """A mask spans its box and the margin."""
        if self.training:
            return result
        with_margins = [found | {"boxes": grown(found["boxes"], self.mask_margin)} for found in result]
        pasted = super().postprocess(with_margins, image_shapes, original_image_sizes)
        for found, tight, shape, size in zip(pasted, result, image_shapes, original_image_sizes):
            found["boxes"] = resize_boxes(tight["boxes"], shape, size)
        return pasted

    def __repr__(self) -> str:
        return f"TrainedTransform({self.preprocess})"
