"""The rows of objects.csv and images.csv."""

import numpy as np
from skimage import measure

from segtrain.data.masks.codes import union
from segtrain.pictures.pixel_size import PixelSize
from segtrain.runtime.sheets import as_text
from segtrain.structures import Instances, Mask, Size

Row = list[object]
_SHAPE = "area", "perimeter", "length", "width"


def object_columns(channels: int) -> list[str]:
    first = ["image", "object", "class", "score", "area", "centroid_x", "centroid_y", "x0", "y0", "x1", "y1"]
    physical = [f"{name}_in_units" for name in _SHAPE]
    return [
        *first,
        *_SHAPE[1:],
        "touches_border",
        "unit",
        *physical,
        *(f"mean_{channel}" for channel in range(channels)),
    ]


def object_rows(
    found: Instances, image_name: str, class_names: list[str], raw: np.ndarray, pixel: PixelSize | None
) -> list[Row]:
    """`raw` [H, W, C] holds the values of the picture's file."""
    rows = []
    for number, (box, label, mask, score) in enumerate(zip(found.boxes, found.labels, found.masks, found.scores), 1):
        centre, shape, means = (box[:2] + box[2:]) / 2, [0.0] * len(_SHAPE), []
        physical: list[object] = [""] * (1 + len(_SHAPE))
        if mask.area:
            centre = _centroid(mask)[::-1] + (mask.x + 0.5, mask.y + 0.5)
            shape = [mask.area, measure.perimeter_crofton(mask.pixels), *_axes(mask)]  # Crofton's favours no direction.
            means = [plane[mask.pixels.view(bool)].mean(dtype=float) for plane in np.moveaxis(raw[mask.slices], 2, 0)]
        if mask.area and pixel:
            physical = [as_text(pixel.unit), *_physical(mask, shape, pixel)]
        rows.append(
            [
                *(as_text(image_name), number, as_text(class_names[label - 1]), f"{score:.4f}", mask.area),
                *(f"{value:.2f}" for value in (*centre, *box, *shape[1:])),
                int(_touches_border(mask, (raw.shape[0], raw.shape[1]))),
                *physical,
                *(f"{value:.6g}" for value in means),
            ]
        )
    return rows


def image_columns(class_names: list[str]) -> list[str]:
    by_class = [f"{kind}_{name}" for name in class_names for kind in ("count", "area")]
    return ["image", "width", "height", "objects", "area", "unit", "area_in_units", "one_pixel_in_units", *by_class]


def image_row(found: Instances, image_name: str, classes: int, size: Size, pixel: PixelSize | None) -> Row:
    """A pixel that two objects share counts once."""
    area, physical = union(found.masks).area, ["", "", ""]
    if pixel:
        one_pixel = pixel.height * pixel.width
        physical = [as_text(pixel.unit), f"{area * one_pixel:.6g}", f"{one_pixel:.6g}"]
    row: Row = [as_text(image_name), size[1], size[0], len(found), area, *physical]
    for label in range(1, classes + 1):
        own = found[found.labels == label]
        row += [len(own), union(own.masks).area]
    return row


def _centroid(mask: Mask) -> np.ndarray:
    """(row, column) within the mask's box."""
    height, width = mask.pixels.shape
    return np.array([mask.pixels.sum(1) @ np.arange(height), mask.pixels.sum(0) @ np.arange(width)]) / mask.area


def _axes(mask: Mask, spacing: tuple[float, float] = (1, 1)) -> list[float]:
    """The length and width of the ellipse of equal moments. `regionprops` gives the same, in twice the time."""
    moments = measure.moments_central(mask.pixels, _centroid(mask) * spacing, order=2, spacing=spacing)
    return [4 * variance**0.5 for variance in measure.inertia_tensor_eigvals(mask.pixels, moments)]


def _physical(mask: Mask, shape: list[float], pixel: PixelSize) -> list[str]:
    """The library has no perimeter for pixels that are not square."""
    if np.isclose(pixel.height, pixel.width, rtol=1e-3, atol=0):
        return [f"{value * pixel.width**power:.6g}" for value, power in zip(shape, (2, 1, 1, 1))]
    return [f"{mask.area * pixel.height * pixel.width:.6g}", "", *(f"{axis:.6g}" for axis in _axes(mask, pixel[:2]))]


def _touches_border(mask: Mask, size: Size) -> bool:
    x0, y0, x1, y1 = mask.box
    return bool(mask.area) and (x0 == 0 or y0 == 0 or x1 == size[1] or y1 == size[0])
