"""Charts and pictures as data URIs, so that a page needs no other file and their text can never be markup."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from segtrain.pictures import drawing

_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, in any script.
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}
Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


def picture(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85, subsampling=0)
    return _uri("image/jpeg", encoded.getvalue())


def lines(curves: Mapping[str, Curve], x_label: str, y_label: str, unit_square: bool = False) -> str:
    def plot(axes: Any) -> None:
        drawn = [
            axes.plot(*curve, color=_ink(n), marker="o" if len(curve[0]) < 25 else "", markersize=4)[0]
            for n, curve in enumerate(curves.values(), 1)
        ]
        labels, below = [name[:28] for name in curves], (0.5, -0.18)
        axes.legend(drawn, labels, loc="upper center", bbox_to_anchor=below, ncols=2 if len(curves) > 6 else 3)
        axes.set_ylim(0, 1.02 if unit_square else None)
        axes.set_xlim(0, 1 if unit_square else None)

    return _chart(plot, x_label, y_label)


def histogram(values: np.ndarray, x_label: str, y_label: str, log: bool = False) -> str:
    def plot(axes: Any) -> None:
        low, high = values.min(), values.max()
        if log and high > 4 * low:
            axes.hist(values, np.geomspace(low, high, 31), color=_ink(1), rwidth=0.9)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            width = max(1, np.ceil((high - low) / 30))
            axes.hist(
                values,
                np.arange(low - 0.5 - 2 * width * (low == high), high + 3 * width, width),
                color=_ink(1),
                rwidth=0.9,
            )

    return _chart(plot, x_label, y_label)


def against_truth(true: np.ndarray, found: np.ndarray) -> str:
    def plot(axes: Any) -> None:
        axes.axline((0, 0), slope=1, color="#9aa3af", linewidth=1)
        axes.scatter(true, found, s=22, color=_ink(1), alpha=0.7, rasterized=len(true) > 2000)

    return _chart(plot, "true objects in an image", "objects found")


def _chart(plot: Callable[[Any], None], x_label: str, y_label: str) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    encoded = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore")  # about glyphs that only the browser needs
        figure = Figure(figsize=(4.8, 3.2))
        axes = figure.add_axes((0.13, 0.15, 0.84, 0.82), xlabel=x_label, ylabel=y_label)
        plot(axes)
        figure.savefig(encoded, format="svg", bbox_inches="tight", metadata={"Date": None})
    return _uri("image/svg+xml", encoded.getvalue())


def _ink(number: int) -> tuple[float, ...]:
    """A class's overlay colour, darkened for a white page."""
    return tuple(0.8 * value / 255 for value in drawing.colour(number))


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
