"""Names for numbered classes, and which number each name stands for."""

import re
from dataclasses import dataclass, field

from segtrain.data.masks.codes import COLOUR, spelled
from segtrain.errors import BadFile, SegtrainError
from segtrain.runtime.console import counted, some

_BACKGROUND = re.compile(r"_*(background|bg|unlabell?ed)_*", re.I)
_VOID = re.compile(r"_*(ignored?|void)_*", re.I)


@dataclass(frozen=True)
class LabelMap:
    """Names in order (`listed`), names of given values (`by_code`), or both."""

    source: str
    given: bool  # by the user, and not merely found in the folder
    listed: list[str] = field(default_factory=list)
    by_code: dict[int, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # whole, where `10 cent` may be a name and not a value and a name

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def classes(self) -> list[str]:
        """The names, less those of the background and of void."""
        void = self.void
        if not self.listed:
            named = [name for code, name in self.by_code.items() if code not in (0, void)]
            return [name for name in named if not _BACKGROUND.fullmatch(name)]
        first = self.listed[0]
        return self.listed[1:] if _BACKGROUND.fullmatch(first) or self.by_code.get(0) == first else self.listed

    @property
    def void(self) -> int | None:
        return next((code for code, name in self.by_code.items() if code and _VOID.fullmatch(name)), None)

    def names_for(self, codes: list[int], palette: dict[int, int] | None = None) -> dict[int, str]:
        """A name for each of `codes`, the values in use; `palette` gives the colours of those that index one."""
        table = self.by_code
        if palette and table and max(table) >= COLOUR and all(palette.get(code) in table for code in codes):
            return {code: table[palette[code]] for code in codes}
        if self.lines and table.keys().isdisjoint(codes):
            return LabelMap(self.source, self.given, self.lines).names_for(codes)
        if self.listed and not set(codes) <= table.keys():
            table = self._numbered_for(codes)
        if unnamed := [spelled(code) for code in codes if code not in table]:
            lack = f"no name for the values {some(unnamed, 8)}"
            if not table:
                lack = f"{counted(len(self), 'name')} for the {len(codes)} values {some(unnamed, 12)}"
            raise SegtrainError(
                f"{self.source} has {lack}. Give each value a name; in a text file, each has a line of its own."
            )
        return {code: table[code] for code in codes}

    def _numbered_for(self, codes: list[int]) -> dict[int, str]:
        """The listed names count from 0 if 0 is a class or the list has the background, and otherwise from 1."""
        classes, highest = self.classes, max(codes, default=0)
        if (0 in codes or any(map(_BACKGROUND.fullmatch, self.listed))) and highest < len(self.listed):
            return dict(enumerate(self.listed))
        if highest <= len(classes):
            may_be_a_heading = classes[0].casefold() == "label"
            if len(classes) == len(self.listed) == highest + 1 and (not self.given or may_be_a_heading):
                raise BadFile(
                    self.source,
                    f"it is unclear whether {classes[0]!r} stands for 0 or 1. If it is a heading or stands for 0, "
                    "rename it `background`; if for 1, put a line `background` before it.",
                )
            return dict(enumerate(classes, 1))
        if len(classes) == len(codes) and not self.by_code and (self.given or highest < COLOUR):
            return dict(zip(codes, classes))
        return self.by_code
