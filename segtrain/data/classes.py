"""From the class names that the labels gave to the data set's own list: named, chosen and put in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from segtrain.config.options import DataOptions
from segtrain.data.label_maps import LabelMap
from segtrain.data.masks.codes import code_of, spelled
from segtrain.data.masks.reading import Reading
from segtrain.data.names import natural
from segtrain.data.records import OBJECT, UNCLASSIFIED, Listing
from segtrain.errors import SegtrainError
from segtrain.runtime.console import printable, some


@dataclass(frozen=True)
class Classes:
    names: list[str]  # label n is names[n - 1]
    labels: dict[str, int]  # by the name that the labels gave; objects of any other name are left out
    category_ids: dict[str, list[int | str]]  # the user's own id of each class, by split


def settle(
    used: set[str], listing: Listing, reading: Reading, label_map: LabelMap | None, options: DataOptions
) -> Classes:
    """`used` are the names with an object in any split."""
    ids = {name: number for known in listing.category_ids.values() for name, number in known.items()}
    ordered = sorted(listing.class_order, key=lambda name: natural(str(ids.get(name, ""))))
    ordered += [*reading.names.values(), *sorted(used, key=natural)]
    renamed = {name: name for name in ordered if name in used}  # in order
    if used == {UNCLASSIFIED}:
        renamed = {UNCLASSIFIED: OBJECT}
    elif UNCLASSIFIED in used and listing.numbered_classes and not (options.single_class or options.only_classes):
        others = sorted(used - {UNCLASSIFIED}, key=natural)
        raise SegtrainError(
            f"Some objects have no class, while others are {some(others, 6)}. Give them one; or leave them out with "
            f"data.only_classes=[{','.join(others)}]; or take all objects as one class with data.single_class=true."
        )
    if label_map and not used <= set(reading.names.values()) and not options.single_class:
        renamed = _named_by(label_map, renamed, listing)
    if options.only_classes:
        values = {name: spelled(code) for code, name in reading.names.items()} or {n: str(i) for n, i in ids.items()}
        renamed = _only(options.only_classes, renamed, values)
    if options.single_class:
        renamed = dict.fromkeys(renamed, _single_name(list(renamed.values()), label_map))

    names = list(dict.fromkeys(renamed.values()))
    labels = {old: names.index(new) + 1 for old, new in renamed.items()}
    own_ids = {} if options.single_class else listing.category_ids
    first_name = {new: old for old, new in reversed(renamed.items())}
    originals = [first_name[name] for name in names]
    category_ids = {split or "": _category_ids(known, originals) for split, known in own_ids.items()}
    return Classes([printable(name) for name in names], labels, category_ids)


def as_named_in(own: list[str], known: list[str]) -> list[str]:
    """`own`, with each class that is among the `known` spelled as it is there.

    Classes match by name, in any letter case. A single class with no name matches any single class.
    """
    if len(own) <= len(known) == 1 and (not own or OBJECT in own + known):
        return known[: len(own)]
    folded = {name.casefold(): name for name in known if name not in own}
    return [name if name in known else folded.pop(name.casefold(), name) for name in own]


def new_category_ids(names: list[str], taken: Sequence[int | str]) -> list[int | str]:
    """Of the same type as those `taken`, since the scorers sort them."""
    numbers = [number for number in taken if isinstance(number, int)]
    if len(numbers) < len(taken):
        return [f"new: {name}" for name in names]
    return [max(numbers, default=0) + count for count in range(1, len(names) + 1)]


def _named_by(label_map: LabelMap, names: dict[str, str], listing: Listing) -> dict[str, str]:
    """A label map names a nameless class or numbered ones, and puts named ones in order; or it is refused."""
    current = list(names.values())
    numbers = [name for name in current if name != UNCLASSIFIED]
    if current == [OBJECT] and len(label_map) == 1:
        return dict.fromkeys(names, label_map.classes[0])
    known = [*label_map.listed, *label_map.by_code.values()]
    if label_map.given and set(current) <= set(known):
        return dict(sorted(names.items(), key=lambda item: known.index(item[1])))
    if numbers and all(map(str.isdecimal, numbers)) and (label_map.given or listing.numbered_classes):
        table = label_map.names_for(sorted(map(int, numbers)))
        return {old: table[int(name)] if name in numbers else name for old, name in names.items()}
    if not label_map.given:
        listing.notes.append(f"{label_map.source} is not used, since the labels have no numbered classes to name.")
        return names
    have = "hold one class" if current == [OBJECT] else f"name their own classes ({some(current, 6)})"
    raise SegtrainError(
        f"data.classes gives {some(label_map.classes, 6)}, but the labels {have}. It names numbered classes, or a "
        "single nameless one: leave it out. To train on some of the classes, use data.only_classes."
    )


def _only(wanted: list, names: dict[str, str], values: dict[str, str]) -> dict[str, str]:
    """A class is chosen by its name, in any letter case, or by its mask value or id."""
    chosen: set[str] = set()
    for entry in wanted:
        text = spelled(code_of(entry)) if isinstance(entry, list) else str(entry)
        found = {old for old, name in names.items() if name == text}
        found = found or {old for old, name in names.items() if name.casefold() == text.casefold()}
        found = found or {old for old in names if text in (old, values.get(old))}
        if not found:
            raise SegtrainError(
                f"data.only_classes has {text}, but no object is of that class. "
                f"The classes are {some(list(dict.fromkeys(names.values())), 40)}."
            )
        chosen |= found
    return {old: name for old, name in names.items() if old in chosen}


def _single_name(names: list[str], label_map: LabelMap | None) -> str:
    if label_map and len(label_map) == 1:
        return label_map.classes[0]
    return names[0] if len(set(names)) == 1 and not names[0].isdecimal() else OBJECT


def _category_ids(known: dict[str, int], names: list[str]) -> list[int | str]:
    """The user's id of each class; one that their file lacks gets a new one."""
    lacking = [name for name in names if name not in known]
    ids = known | dict(zip(lacking, new_category_ids(lacking, list(known.values()))))
    return [ids[name] for name in names]
