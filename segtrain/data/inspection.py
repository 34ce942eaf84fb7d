"""Reading one picture and its labels in full, to find what is wrong before training does."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from segtrain.config.options import AUTO, DataOptions
from segtrain.data import twins
from segtrain.data.catalog import Packed
from segtrain.data.masks.codes import SPECK_AREA
from segtrain.data.masks.reading import Reading
from segtrain.data.records import MAX_OBJECTS, Drawn, Record
from segtrain.errors import BadFile, OutOfMemory
from segtrain.pictures import decoding
from segtrain.structures import Size, Turn

EVENTS = {  # what may be done or seen in reading a picture, and the note on it
    "resized": "{count} images have labels at another resolution, resized by nearest neighbour: {names}",
    "shares": "{count} images have outlines from 0 to 1, read as shares of the width and height: {names}",
    "small": "{count} objects under data.min_area, or specks in lossy masks, were dropped, from {names}",
    "empty": "{count} objects cover no pixel and were dropped, from {names}",
    "no_area": "{count} points and lines have no area and were dropped, from {names}",
    "region": "{count} annotations only mark a region to look in and were dropped, from {names}",
    "crowd": "{count} crowd regions are trained neither as objects nor as background (see data.crowds), in {names}",
    "exif_unclear": "{count} images have an EXIF rotation that their labels' shape cannot confirm; look at {names}",
    "exif_stored": "{count} images have labels drawn before their EXIF rotation, now turned with them: {names}",
}


class PictureKind(NamedTuple):
    channels: int
    colours: int  # the channels that are not marked as alpha
    alpha_is_data: bool
    deep: bool  # past 8 bits


class Inspected(NamedTuple):
    size: Size
    digest: int
    thumbnail: np.ndarray
    kind: PictureKind
    class_names: list[str | None]
    objects: Packed
    events: dict[str, int]  # counts, by the names in EVENTS


Read = list[tuple[Record, Inspected]]


def inspect(
    record: Record, reading: Reading, options: DataOptions, labels_ignore_exif: bool = False
) -> Inspected | BadFile:
    """What `record` holds, or what is wrong with it."""
    try:
        return _inspected(record, reading, options, labels_ignore_exif)
    except BadFile as error:
        return error.with_traceback(None)
    except MemoryError:
        raise OutOfMemory(record.path) from None


def _inspected(record: Record, reading: Reading, options: DataOptions, labels_ignore_exif: bool) -> Inspected:
    picture = decoding.decode(record.path)
    count, alpha_is_data = picture.values.shape[2], picture.alpha_is_data()
    kind = PictureKind(count, count - picture.alpha, alpha_is_data, picture.values.dtype != np.uint8)
    digest, thumbnail = (
        picture.digest(),
        twins.thumbnail(picture.values[..., : count if alpha_is_data else kind.colours]),
    )
    picture = picture._replace(values=np.empty((*picture.size, 0)))  # Its memory is needed for the masks.
    drawn = record.labels.read(picture.size, reading) if record.labels else Drawn(picture.size, [])
    source = record.labels.path if record.labels else record.path
    if len(drawn.objects) > MAX_OBJECTS:
        raise BadFile(source, f"has more than {MAX_OBJECTS:,} objects in one picture. Check data.masks, or cut it up.")
    events = Counter(drawn.events)
    turn, size = Turn(), drawn.size or picture.size
    if picture.turn != Turn():
        turn, seen = _turn_for(drawn.size, picture, labels_ignore_exif)
        events[seen] += 1
    if not _same_shape(turn.size(size), picture.size):
        sizes = f"{size[1]} x {size[0]}, and {record.path} is {picture.size[1]} x {picture.size[0]}"
        raise BadFile(source, f"is drawn at {sizes}. Export the labels at the picture's shape.")
    events["resized"] = int(turn.size(size) != picture.size)

    smallest = options.min_area
    if smallest == AUTO:
        smallest = SPECK_AREA if drawn.lossy else 0
    kept = []
    for one in drawn.objects:
        mask = one.mask.turned(turn, size).resized(turn.size(size), picture.size)
        if not mask.pixels.size:
            events["empty"] += 1
        elif smallest and not one.crowd and mask.area < smallest:
            events["small"] += 1
        else:
            crowd = one.crowd and (one.class_name is None or options.crowds != "objects")
            events["crowd"] += crowd and one.class_name is not None
            kept.append(one._replace(mask=mask, crowd=crowd))
    return Inspected(
        size=picture.size,
        digest=digest,
        thumbnail=thumbnail,
        kind=kind,
        class_names=[one.class_name for one in kept],
        objects=Packed.of([one.mask for one in kept], [one.crowd for one in kept]),
        events=dict(+events),
    )


def _turn_for(size: Size | None, picture: decoding.Decoded, labels_ignore_exif: bool) -> tuple[Turn, str]:
    """Labels drawn in a tool that ignores EXIF must be turned as the picture was. Their shape tells, unless square."""
    if size is None:
        return Turn(), "exif_unclear"
    upright, stored = _same_shape(size, picture.size), _same_shape(picture.turn.size(size), picture.size)
    if upright and stored:
        return picture.turn if labels_ignore_exif else Turn(), "exif_unclear"
    return (picture.turn, "exif_stored") if stored else (Turn(), "exif_upright")


def _same_shape(first: Size, second: Size) -> bool:
    """Whether the smaller is the larger scaled down, to within rounding."""
    (height, width), (big_height, big_width) = sorted((first, second), key=sum)
    return abs(height * big_width - width * big_height) < max(big_height, big_width)
