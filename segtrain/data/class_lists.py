"""Reading class names: from `data.classes`, a plain list, a table, JSON or YAML."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from segtrain.data import tables
from segtrain.data.label_maps import LabelMap
from segtrain.data.masks.codes import code_of, spelled
from segtrain.data.names import file_of, stem_of
from segtrain.data.records import Listing
from segtrain.data.tables import Table, heading, whole_number
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.runtime.files import read_json, read_text, read_yaml

_FILE_NAME = re.compile(
    r"_?(classes|class_?(names|dict|map)|label_?(map|names|colors)|labels|dataset(?=\.json))\.(txt|[ct]sv|json|ya?ml)",
    re.I,
)
_VAGUE_NAMES = "labels", "dataset"  # A file so called may hold anything.

# Columns, the likeliest first.
_NAME_HEADINGS = tuple(
    "classname classnames labelname labelnames categoryname name names class classes label labels category".split()
)
_VALUE_HEADINGS = tuple(
    "pixelvalue maskvalue value pixel classid labelid categoryid id classindex index idx code class label".split()
)
_COLOUR_HEADINGS = "rgb", "color", "colour", "rgbvalues", "colorrgb", "hex"
_PICTURE_HEADINGS = {"file", "filename", "image", "imageid", "imagename", "img", "path"}

# The forms of a text file whose lines all give a value or a colour beside the name.
_RGB = r"\(?(?P<r>\d+)[\s,;]+(?P<g>\d+)[\s,;]+(?P<b>\d+)\)?"
_NAME = r"(?P<name>.*?[^\d\s,;:].*?)"
_VALUE_THEN_NAME = re.compile(rf"(?P<value>\d+) +{_NAME}")
_LINE_FORMS = [
    re.compile(rf"(?P<value>\d+)[\s,;:]+{_NAME}[\s,;:]+{_RGB}"),
    re.compile(rf"{_RGB}[\s,;:]+{_NAME}"),
    re.compile(rf"{_NAME}[\s,;:]+{_RGB}(:.*)?"),  # CVAT's labelmap.txt goes on with parts and actions
    re.compile(rf"(?P<value>\d+)\s*[,;:=\t]\s*{_NAME}"),
    _VALUE_THEN_NAME,
    re.compile(rf"{_NAME}\s*[,;:=\t]\s*(?P<value>\d+)"),
]

Entry = tuple[str, int | None, int | None]  # a name, its value and its colour's code


class NotAClassList(BadFile):
    def __init__(self, path: object) -> None:
        super().__init__(
            path, "is not a list of class names, nor a table or map of values and names. Write it as one of those."
        )


def is_class_list(name: str) -> bool:
    return _FILE_NAME.fullmatch(file_of(name)) is not None


def from_setting(classes: Any) -> LabelMap:
    """From a list of names, a map between values and names in either direction, or the path of a file."""
    return (
        from_file(classes, given=True) if isinstance(classes, str) else _from_structure(classes, "data.classes", True)
    )


def from_file(path: str, given: bool) -> LabelMap:
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        return _from_structure(read_json(path), path, given)
    if suffix in (".yaml", ".yml"):
        return _from_structure(read_yaml(path, as_text=True), path, given)
    is_csv = suffix in (".csv", ".tsv")
    if table := tables.read_table(path, _is_header if is_csv else _is_header_of_several):
        return _from_table(table, given)
    return _from_table(_without_header(path), given) if is_csv else _from_lines(path, given)


def found_in(tree: Tree, listing: Listing) -> LabelMap | None:
    """The outermost class list that a folder holds."""
    maps = []
    for name in filter(is_class_list, tree.ending(".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")):
        try:
            maps.append(from_file(tree.path(name), given=False))
        except NotAClassList:
            if stem_of(name).lower() not in _VAGUE_NAMES:
                raise
    if not maps:
        return None
    first = min(maps, key=lambda one: one.source.count("/"))
    namesakes = [one for one in maps if file_of(one.source) == file_of(first.source)]
    for other in namesakes:
        if (other.listed, other.by_code) != (first.listed, first.by_code):
            raise SegtrainError(
                f"{first.source} and {other.source} name the classes differently. Make the masks agree, "
                "or choose with data.classes."
            )
    listing.consulted += [one.source for one in namesakes]
    return first


def listed_names(path: str) -> list[str]:
    """The lines of a plain list, each one name. A heading and comments are left out."""
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    lines = [line for line in lines if not line.startswith("# ") and line != "__ignore__"]
    if lines and heading(lines[0]) in _NAME_HEADINGS and lines[0].casefold() != "label":  # which may be a class
        del lines[0]
    while lines and not lines[0]:
        del lines[0]
    if "" in lines:
        raise BadFile(
            path, f"has an empty line after {lines[lines.index('') - 1]!r}. Give that class a name, or remove the line."
        )
    return [_unquoted(line) for line in lines]


def checked_name(name: Any, source: str, where: str) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int) or not str(name).strip():
        raise BadFile(source, f"{where} has no name. Give it one, in quotes if it looks like a value.")
    return str(name).strip()


def _from_lines(path: str, given: bool) -> LabelMap:
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    for form in _LINE_FORMS:
        matches = [form.fullmatch(line) for line in lines]
        entries = [_entry(match.groupdict(), path) for match in matches if match]
        if 2 * len(entries) <= len(lines):
            continue
        unfit = [line for line, match in zip(lines, matches) if not match]
        if form is _VALUE_THEN_NAME and _are_names_with_numbers(entries, lines, unfit):
            break
        if faulty := [line for line in unfit if line != lines[0] or re.search(r"\d", line)]:  # but for a heading
            raise BadFile(path, f"the line {faulty[0]!r} is not in the form of the others. Correct it.")
        return _from_entries(entries, path, given, lines if form is _VALUE_THEN_NAME else [])
    if not lines:
        raise NotAClassList(path)
    return LabelMap(path, given, listed_names(path))


def _are_names_with_numbers(entries: list[Entry], lines: list[str], unfit: list[str]) -> bool:
    """`1 euro`, `2 euro` and `50 cent` are names: a table would give each name and value once, on every line."""
    names, values = {name for name, _, _ in entries}, {value or 0 for _, value, _ in entries}
    repeats = len(names) < len(entries) or len(values) < len(entries)
    return repeats or (bool(unfit) and max(values) > len(lines))


def _entry(fields: dict[str, str], path: str) -> Entry:
    colour = _colour([int(fields[channel]) for channel in "rgb"], path, fields["name"]) if "r" in fields else None
    return _unquoted(fields["name"]), int(fields["value"]) if "value" in fields else None, colour


def _is_header(cells: list[str]) -> bool:
    return any(cell in _NAME_HEADINGS for cell in cells) and not any(map(str.isdecimal, cells))


def _is_header_of_several(cells: list[str]) -> bool:
    """In a text file, `name` needs a second heading beside it to start a table."""
    known = {*_NAME_HEADINGS, *_VALUE_HEADINGS, *"rgb", "red"}
    return _is_header(cells) and len(known.intersection(cells)) > 1


def _without_header(path: str) -> Table:
    """Columns can be told apart only if one holds text, and the rest a value, a colour or both."""
    rows = tables.read_rows(path)
    if len(rows) == 1 and all(whole_number(cell) is None for cell in rows[0][1]):  # the names in one row
        return Table(path, ["name"], [(rows[0][0], [cell]) for cell in rows[0][1]])
    numeric = [[whole_number(cell) is not None for cell in cells] for _, cells in rows]
    if len(rows) > 1 and not any(numeric[0]) and any(numeric[1]):  # a header in words that are not known
        del rows[0], numeric[0]
    numbers = {0: [], 1: ["value"], 3: ["r", "g", "b"], 4: ["value", "r", "g", "b"]}.get(
        sum(numeric[0]) if rows else -1
    )
    if numbers is None or len(numeric[0]) != len(numbers) + 1:
        raise NotAClassList(path)
    return Table(path, [numbers.pop(0) if is_number else "name" for is_number in numeric[0]], rows)


def _from_table(table: Table, given: bool) -> LabelMap:
    if _PICTURE_HEADINGS.intersection(table.header) or not table.rows:
        raise NotAClassList(table.path)
    table.require_even_rows()

    def holds_numbers(name: str) -> bool:
        column = table.header.index(name)
        return 2 * sum(whole_number(cells[column]) is not None for _, cells in table.rows) > len(table.rows)

    # A column called `class` or `label` may hold either the names or the values.
    name_headings = [name for name in _NAME_HEADINGS if name in table.header]
    name_heading = next((name for name in name_headings if not holds_numbers(name)), name_headings[0])
    value_headings = [name for name in _VALUE_HEADINGS if name in table.header and name != name_heading]
    value_column = table.column(*(name for name in value_headings if name not in _NAME_HEADINGS or holds_numbers(name)))
    channels = [table.column(word[0], word) for word in ("red", "green", "blue")]
    colour_column = table.column(*_COLOUR_HEADINGS)
    if value_column is None and None in channels and colour_column is None:
        unknown = [name for name in table.header if name and name != name_heading and holds_numbers(name)]
        if unknown:
            raise BadFile(table.path, f"it is unclear what its column {unknown[0]!r} holds. Call the mask values `id`.")

    entries: list[Entry] = []
    for line, cells in table.rows:
        where = f"line {line}"
        name = checked_name(cells[table.header.index(name_heading)], table.path, where)
        value = None if value_column is None else _number(cells[value_column], table.path, where)
        colour = None
        if None not in channels:
            rgb = [_number(cells[column], table.path, where) for column in channels if column is not None]
            colour = _colour(rgb, table.path, where)
        elif colour_column is not None and (rgb := _colour_in(cells[colour_column])):
            colour = _colour(rgb, table.path, where)
        entries.append((name, value, colour))
    return _from_entries(entries, table.path, given)


def _from_structure(classes: Any, source: str, given: bool) -> LabelMap:
    if isinstance(classes, dict) and len(classes) == 1 and isinstance(inner := next(iter(classes.values())), dict):
        classes = classes if "name" in inner else inner
    if isinstance(classes, dict):
        keys = [key for key in ("names", "labels", "classes") if isinstance(classes.get(key), list | dict)]
        classes = classes[keys[0]] if keys else classes
    if isinstance(classes, list) and classes and not any(isinstance(name, list | dict) for name in classes):
        names = [checked_name(name, source, f"entry {number}") for number, name in enumerate(classes, 1)]
        return LabelMap(source, given, names)
    try:
        if isinstance(classes, list):
            classes = {entry["id"]: entry for entry in classes}
        entries = [_mapped(key, value, source) for key, value in classes.items()]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NotAClassList(source) from None
    if not entries:
        raise NotAClassList(source)
    return _from_entries(entries, source, given)


def _mapped(key: Any, value: Any, source: str) -> Entry:
    """One item of a map, which may run from value to name, or from name to value or colour."""
    if isinstance(value, list):
        return checked_name(key, source, f"the colour {value}"), None, _colour(list(map(int, value)), source, key)
    if str(key).isdecimal():
        return checked_name(value["name"] if isinstance(value, dict) else value, source, f"{key}"), int(key), None
    return checked_name(key, source, f"{value}"), int(value), None


def _from_entries(entries: list[Entry], source: str, given: bool, lines: Iterable[str] = ()) -> LabelMap:
    """Where no value is given, the order numbers the names."""
    has_values = any(value is not None for _, value, _ in entries)
    by_code: dict[int, str] = {}
    for name, value, colour in entries:
        code = value if has_values else colour
        if code is not None and by_code.setdefault(code, name) != name:
            raise BadFile(source, f"gives {spelled(code)} to both {by_code[code]!r} and {name!r}. Correct it.")
    by_colour = {colour: name for name, _, colour in entries if colour is not None}
    listed = [] if has_values else [name for name, _, _ in entries]
    return LabelMap(source, given, listed, by_colour | by_code, list(lines))


def _number(cell: str, path: str, where: str) -> int:
    number = whole_number(cell)
    if number is None:
        raise BadFile(path, f"{where} has {cell!r} where a whole number belongs. Correct it.")
    return number


def _colour_in(cell: str) -> list[int]:
    """From `#c80000` or `(200, 0, 0)`. Anything else, such as `red`, gives nothing."""
    if re.fullmatch(r"#[0-9a-f]{6}", cell, re.I):
        return list(bytes.fromhex(cell[1:]))
    numbers = re.findall(r"\d+", cell)
    return list(map(int, numbers)) if len(numbers) == 3 else []


def _colour(rgb: list[int], source: str, where: str) -> int:
    if len(rgb) != 3 or not all(0 <= channel <= 255 for channel in rgb):
        raise BadFile(source, f"{where} has {rgb}, which is not a colour from 0 to 255. Correct it.")
    return code_of(rgb)


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 2 and text[0] == text[-1] == '"' else text
