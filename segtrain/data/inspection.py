"""Reading one picture and its labels in full, to find what is wrong before training does."""

from collections import Counter
from typing import NamedTuple

from segtrain import pictures
from segtrain.config import AUTO, DataConfig
from segtrain.data.catalog import Packed
from segtrain.data.mask_values import Reading
from segtrain.data.records import MAX_OBJECTS, Drawn, Record
from segtrain.errors import BadFile
from segtrain.structures import Size, Turn

SPECK_AREA = 10  # pixels; what lossy compression leaves beside an edge


class Inspected(NamedTuple):
    size: Size
    digest: int
    value_range: pictures.Range | None
    class_names: list[str | None]
    objects: Packed
    events: dict[str, int]  # counts of what was done or seen, for the notes


def inspect(record: Record, reading: Reading, config: DataConfig, labels_ignore_exif: bool = False) -> Inspected | str:
    """What `record` holds, or what is wrong with it."""
    try:
        picture = pictures.decode(record.path)
        drawn = record.labels.read(picture.size, reading) if record.labels else Drawn(picture.size, [])
        source = record.labels.path if record.labels else record.path
        if len(drawn.objects) > MAX_OBJECTS:
            raise BadFile(
                source, f"has more than {MAX_OBJECTS:,} objects in one picture. Check data.masks, or cut it up."
            )
        turn, events = _turn_for(drawn.size, picture, labels_ignore_exif)
        if not _same_shape(turn.size(drawn.size), picture.size):
            sizes = f"{drawn.size[1]} x {drawn.size[0]}, and {record.path} is {picture.size[1]} x {picture.size[0]}"
            raise BadFile(source, f"is drawn at {sizes}. Export the labels at the picture's shape.")
    except BadFile as error:
        return str(error)

    events["resized"] = int(turn.size(drawn.size) != picture.size)
    smallest = config.min_area if config.min_area != AUTO else SPECK_AREA if drawn.lossy else 0
    kept = []
    for one in drawn.objects:
        mask = one.mask.turned(turn, drawn.size).resized(turn.size(drawn.size), picture.size)
        if not mask.pixels.size:
            events["empty"] += 1
        elif not one.crowd and mask.area < smallest:
            events["small"] += 1
        else:
            crowd = one.crowd and (one.class_name is None or config.crowds != "objects")
            events["crowd"] += crowd and one.class_name is not None
            kept.append(one._replace(mask=mask, crowd=crowd))
    return Inspected(
        picture.size,
        picture.digest(),
        pictures.value_range(picture.values),
        [one.class_name for one in kept],
        Packed.of([one.mask for one in kept], [one.crowd for one in kept]),
        dict(+events),
    )


def _turn_for(size: Size, picture: pictures.Decoded, labels_ignore_exif: bool) -> tuple[Turn, Counter[str]]:
    """Labels drawn in a tool that ignores EXIF must be turned as the picture was. Their shape tells, unless square."""
    if picture.turn == Turn():
        return Turn(), Counter()
    upright, stored = _same_shape(size, picture.size), _same_shape(picture.turn.size(size), picture.size)
    seen = "exif_unclear" if upright and stored else "exif_stored" if stored else "exif_upright"
    return picture.turn if stored and (labels_ignore_exif or not upright) else Turn(), Counter([seen])


def _same_shape(first: Size, second: Size) -> bool:
    """Whether the smaller is the larger scaled down, to within rounding."""
    (height, width), (big_height, big_width) = sorted((first, second), key=sum)
    return abs(height * big_width - width * big_height) < max(big_height, big_width)
