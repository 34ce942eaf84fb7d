"""Class names for mask values, from `data.classes` or a label map file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segtrain.console import some
from segtrain.data.mask_files import COLOUR, code_of, spelled
from segtrain.data.tree import Tree
from segtrain.errors import BadFile, SegtrainError
from segtrain.files import read_json, read_text, read_yaml

FILE_NAME = re.compile(
    r"_?(classes|class_?(names|dict|map)|label_?(map|names|colors)|labels|dataset(?=\.json))\.(txt|csv|json|ya?ml)",
    re.I,
)
_BACKGROUND = re.compile(r"_*(background|bg|unlabell?ed)_*", re.I)
_VOID = re.compile(r"_*(ignored?|void)_*", re.I)
_SEPARATORS = re.compile(r"\s*[,;:\t]\s*")
_HEADINGS = re.compile(r"(class|label|category|pixel)?[ _]?(names?|ids?|index|values?)?|r|g|b|red|green|blue", re.I)


@dataclass(frozen=True)
class LabelMap:
    """Names in order (`listed`), names of given values (`by_code`), or both."""

    source: str
    given: bool  # by the user, and not merely found in the folder
    listed: list[str] = field(default_factory=list)
    by_code: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._objects())

    @property
    def void(self) -> int | None:
        return next((code for code, name in self.by_code.items() if code and _VOID.fullmatch(name)), None)

    def only_name(self) -> str:
        return self._objects()[0]

    def names_for(self, codes: list[int], palette: dict[int, int]) -> dict[int, str]:
        """A name for each of `codes`, the values in use; `palette` gives the colours of those that index one."""
        table = self.by_code
        if table and all(palette.get(code) in table for code in codes) and max(table) >= COLOUR:
            table = {code: table[palette[code]] for code in codes}
        elif self.listed and not set(codes) <= table.keys():
            names = self._objects()
            if any(map(_BACKGROUND.fullmatch, self.listed)) and max(codes, default=0) < len(self.listed):
                table = dict(enumerate(self.listed))
            elif max(codes, default=0) <= len(names):
                if not self.given and len(names) == len(self.listed) == max(codes, default=0) + 1:
                    raise BadFile(
                        self.source,
                        f"it is unclear whether {names[0]!r} stands for 0 or 1. If 0, rename it `background`; if 1, "
                        "put a line `background` before it.",
                    )
                table = dict(enumerate(names, 1))
            elif len(names) == len(codes) and not table and (self.given or max(codes) < COLOUR):
                table = dict(zip(codes, names))
        unnamed = [spelled(code) for code in codes if code not in table]
        if unnamed:
            raise SegtrainError(
                f"{self.source} has no name for the mask values {some(unnamed, 8)}. Give each value a name."
            )
        return {code: table[code] for code in codes}

    def _objects(self) -> list[str]:
        void = self.void
        names = self.listed or [name for code, name in self.by_code.items() if code != void]
        return names[1:] if names and (_BACKGROUND.fullmatch(names[0]) or self.by_code.get(0) == names[0]) else names


def from_setting(classes: Any, source: str = "data.classes", given: bool = True) -> LabelMap:
    """From a list of names, a map between values and names in either direction, or the path of a file."""
    if isinstance(classes, str):
        return from_file(classes, given)
    if isinstance(classes, dict) and len(classes) == 1 and isinstance(next(iter(classes.values())), dict):
        classes = next(iter(classes.values()))
    if isinstance(classes, dict):
        classes = classes.get("names", classes.get("labels", classes.get("classes", classes)))
    if isinstance(classes, list) and all(isinstance(name, str | int) for name in classes):
        return LabelMap(source, given, listed=[str(name) for name in classes])
    try:
        if isinstance(classes, list):
            classes = {entry["id"]: entry for entry in classes}
        classes = {key: value["name"] if isinstance(value, dict) else value for key, value in classes.items()}
        pairs = [(key, value) if str(key).isdigit() else (value, key) for key, value in classes.items()]
        return LabelMap(
            source, given, by_code={code_of(v if isinstance(v, list) else int(v)): str(n) for v, n in pairs}
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadFile(
            source, "is neither a list of class names nor a map of values to names. Write it as one."
        ) from None


def from_file(path: str, given: bool) -> LabelMap:
    """A line holds a name alone, a name and a value, or a name and a colour (r, g, b), in either order."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        return from_setting(read_json(path) if suffix == ".json" else read_yaml(path), path, given)
    rows, channels = [], "rgb"
    for line in read_text(path).splitlines():
        cells = [text for cell in _SEPARATORS.split(line) if (text := cell.strip().strip('"').strip())]
        if len(cells) == 1 and re.match(r"\d+\s+\S", cells[0]):
            cells = re.split(r"(?<=\d)\s+", cells[0], maxsplit=3 if re.match(r"(\d+\s+){3}\S", cells[0]) else 1)
        if cells and not cells[0].startswith("#") and cells[0] != "__ignore__":
            numbers = [int(float(cell)) for cell in cells if re.fullmatch(r"\d+(\.0+)?", cell)]
            words = [cell for cell in cells if not re.fullmatch(r"\d+(\.0+)?", cell)]
            if len(words) > 1 and not numbers and all(map(_HEADINGS.fullmatch, words)):
                channels = "".join(word[0].lower() for word in words if word[0].lower() in "rgb") or channels
            else:
                rows.append((words[0] if words else cells[-1], numbers if words else numbers[:-1], cells))
    valued = [(name, numbers) for name, numbers, _ in rows if numbers]
    if not valued:
        return LabelMap(path, given, listed=[name for _, _, cells in rows for name in cells])
    if any(len(numbers) not in (1, 3, 4) or max(numbers[1:], default=0) > 255 for _, numbers in valued):
        raise BadFile(path, "has a line that is not a name with a value or with r, g, b. Correct it.")
    by_code = {numbers[0]: name for name, numbers in valued if len(numbers) != 3}
    by_code |= {
        code_of([numbers[channels.find(letter) - 3] for letter in "rgb"]): name
        for name, numbers in valued
        if len(numbers) != 1
    }
    in_order = all(len(numbers) == 3 for _, numbers in valued)  # colours alone: the lines count the ids
    return LabelMap(path, given, [name for name, _ in valued] if in_order else [], by_code)


def found_in(tree: Tree, notes: list[str]) -> LabelMap | None:
    """The label map that a folder holds. Such a name may belong to anything, so a file that is none is passed over."""
    maps = []
    for name in tree.ending(".txt", ".csv", ".json", ".yaml", ".yml"):
        if FILE_NAME.fullmatch(name.rpartition("/")[2]):
            try:
                maps.append(from_file(tree.path(name), given=False))
            except BadFile as error:
                notes.append(f"Not used for class names: {error}")
    first = min(maps, key=lambda one: one.source.count("/"), default=None)
    for other in maps:
        if (
            first
            and Path(other.source).name == Path(first.source).name
            and (other.listed, other.by_code) != (first.listed, first.by_code)
        ):
            raise SegtrainError(
                f"{first.source} and {other.source} name the classes differently. Make the masks agree, "
                "or choose with data.classes."
            )
    return first
