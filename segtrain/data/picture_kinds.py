"""Settling a data set's channels and intensity, from what its pictures hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from segtrain.config.options import AUTO, DataOptions
from segtrain.data.inspection import Inspected, Read
from segtrain.data.tree import spread
from segtrain.errors import BadFile, SegtrainError
from segtrain.pictures import decoding
from segtrain.pictures.preprocess import RGB, Intensity, Preprocess

MOST_MEASURED, LEAST_MEASURED, PIXELS_MEASURED = 32, 3, 200_000_000  # pictures, to learn the intensity rule from


def settle(good: Read, options: DataOptions) -> tuple[Preprocess, Read, list[BadFile]]:
    """The preprocessing but for its scale; the pictures that it fits; and the faults of those that it does not."""
    preprocess = _channels(good, options)
    faults = [_misfit(record.path, result, preprocess) for record, result in good]
    good = [one for one, fault in zip(good, faults) if fault is None]
    if options.channels:
        preprocess = replace(preprocess, file_depths=tuple(sorted({result.kind.channels for _, result in good})))
    deep = [(record, result) for record, result in good if result.kind.deep]
    intensity = Intensity()
    if options.intensity != AUTO:
        intensity = Intensity(deep=bool(deep), fixed=(options.intensity[0], options.intensity[1]))
        outside = {path: _outside(path, values, *options.intensity) for path, values in _measured(deep, preprocess)}
        faults += outside.values()
        good = [(record, result) for record, result in good if not outside.get(record.path)]
    elif deep:
        intensity = Intensity.learned(values for _, values in _measured(deep, preprocess))
    return replace(preprocess, intensity=intensity), good, [fault for fault in faults if fault]


def _channels(good: Read, options: DataOptions) -> Preprocess:
    if options.channels:
        return Preprocess(channels=tuple(options.channels))
    kinds = [result.kind for _, result in good]
    if telling := [record.path for record, result in good if result.kind.alpha_is_data]:
        counts = {kind.channels for kind in kinds}
        if len(counts) > 1:
            raise SegtrainError(
                f"{telling[0]} holds data, or a drawing, in its alpha channel, and other pictures have none. "
                "Flatten such pictures onto a background; or, to use the colours alone, set data.channels=[0,1,2]."
            )
        return _all_of(counts.pop())
    # Grey and RGB pictures go together, with or without alpha.
    counts_of = Counter(RGB if kind.colours == 1 else kind.colours for kind in kinds)
    usual = counts_of.most_common(1)[0][0] if kinds else RGB
    return Preprocess() if usual == RGB else _all_of(usual)


def _all_of(count: int) -> Preprocess:
    return Preprocess(channels=tuple(range(count)), file_depths=(count,))


def _misfit(path: str, result: Inspected, preprocess: Preprocess) -> BadFile | None:
    kind, wanted = result.kind, preprocess.channels
    has = f"has {kind.channels} channel{'s' if kind.channels > 1 else ''}"
    if wanted is None and kind.colours not in (1, RGB):
        return BadFile(path, f"{has}, and most pictures are grey or RGB. Save all alike, or choose with data.channels.")
    if wanted and preprocess.all_channels and len(wanted) not in (kind.channels, kind.colours):
        return BadFile(
            path, f"{has}, and most pictures have {len(wanted)}. Save all alike, or choose with data.channels."
        )
    is_grey_among_rgb = kind.colours == 1 and wanted == tuple(range(RGB))
    if wanted and max(wanted) >= kind.channels and not is_grey_among_rgb:
        return BadFile(path, f"{has}, so it lacks channel {max(wanted)} of data.channels. They are counted from 0.")
    return None


def _outside(path: str, values: np.ndarray, low: float, high: float) -> BadFile | None:
    least, most = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    if least < high and most > low:
        return None
    return BadFile(
        path,
        f"has objects, and data.intensity would leave it blank: its values go from {least:g} to {most:g}. "
        "Widen the range, or leave it out.",
    )


def _measured(deep: Read, preprocess: Preprocess) -> Iterator[tuple[str, np.ndarray]]:
    """Some of the pictures that hold objects: each one's path, and its channels in use."""
    if not deep:
        return
    with_objects = [one for one in deep if len(one[1].objects.rows)]
    usual_pixels = np.median([result.size[0] * result.size[1] for _, result in deep])
    most = int(np.clip(PIXELS_MEASURED // usual_pixels, LEAST_MEASURED, MOST_MEASURED))
    for record, _ in spread(with_objects, most):
        yield record.path, preprocess.chosen(decoding.decode(record.path), record.path)
