"""The physical size of a pixel, where a TIFF file states it."""

import math
import re
from contextlib import suppress
from typing import Any, NamedTuple
from xml.etree import ElementTree

from segtrain.runtime.threads import ignoring_warnings

_MICROMETRES = "micron", "microns", "um", "\u00b5m", "\u03bcm", "\\u00b5m"
# Of TIFF's ResolutionUnit. Inches are left out: most programs write them for print, whatever the scale.
_CENTIMETRE = 3
_PRINT_DPI, _UNITS_PER_INCH = (72, 96, 150, 200, 300, 600), {"cm": 2.54, "inch": 1}
_PROJECTED, _METRE = 1, 9001  # GeoTIFF's codes
_MERCATORS = 3395, 3785, 3857  # EPSG codes of the maps whose metres are true only at the equator


class PixelSize(NamedTuple):
    height: float
    width: float
    unit: str


def pixel_size(path: str) -> PixelSize | None:
    """From OME's, ImageJ's or GeoTIFF's tags, or a resolution in centimetres."""
    if not path.lower().endswith((".tif", ".tiff")):
        return None
    import tifffile

    # Odd metadata only costs the physical columns.
    with suppress(ArithmeticError, KeyError, TypeError, ValueError, ElementTree.ParseError), ignoring_warnings():
        with tifffile.TiffFile(path) as tiff:
            size, is_transposed = _stated(tiff), tiff.pages.first.tags.valueof("Orientation", 1) >= 5
        if size and all(0 < side < math.inf for side in size[:2]):
            return PixelSize(size.width, size.height, size.unit) if is_transposed else size
    return None


def _stated(tiff: Any) -> PixelSize | None:
    if tiff.is_ome:
        pixels = next(
            (one for one in ElementTree.fromstring(tiff.ome_metadata).iter() if one.tag.endswith("Pixels")), None
        )
        if pixels is not None and pixels.get("PhysicalSizeX"):
            sides = pixels.attrib["PhysicalSizeY"], pixels.attrib["PhysicalSizeX"]
            return PixelSize(float(sides[0]), float(sides[1]), _spelled(pixels.get("PhysicalSizeXUnit", "um")))
    if geo := tiff.geotiff_metadata:
        in_metres = geo["GTModelTypeGeoKey"] == _PROJECTED and geo["ProjLinearUnitsGeoKey"] == _METRE
        is_true = in_metres and geo.get("ProjectedCSTypeGeoKey") not in _MERCATORS
        return PixelSize(geo["ModelPixelScale"][1], geo["ModelPixelScale"][0], "m") if is_true else None

    tags = tiff.pages.first.tags
    height, width = (tags[name].value[1] / tags[name].value[0] for name in ("YResolution", "XResolution"))
    unit = str((tiff.imagej_metadata or {}).get("unit", ""))
    if re.fullmatch("(pixels?)?", unit):
        unit = "cm" if tags.valueof("ResolutionUnit") == _CENTIMETRE else ""
    is_for_print = any(math.isclose(_UNITS_PER_INCH.get(unit, 0) / width, dpi, rel_tol=0.002) for dpi in _PRINT_DPI)
    return PixelSize(height, width, _spelled(unit)) if unit and not is_for_print else None


def _spelled(unit: str) -> str:
    return "um" if unit.lower() in _MICROMETRES else unit
