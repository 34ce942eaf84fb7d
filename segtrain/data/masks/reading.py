"""What a data set's mask values mean, and the objects that follow from that in one file."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from segtrain.data.masks import codes, smoothing
from segtrain.data.masks.codes import Coded, spelled
from segtrain.errors import BadFile
from segtrain.structures import Mask

NO_BACKGROUND = -(2**62)  # a code that no mask holds


@dataclass(frozen=True)
class Reading:
    kind: str = "binary"  # binary, instances or classes
    reason: str = ""
    background: int = 0
    void: int | None = None
    names: dict[int, str] = field(default_factory=dict)  # of class codes
    only_class: str | None = None  # of the whole data set, if it has but one
    by_colour: bool = False  # palette masks are read by colour, not by index
    cut: float | None = None  # for binary masks with soft edges: objects lie further than this from the background
    noisy: bool = False  # so that specks are not objects
    smoothed: bool = False  # ids and classes have fringes, which are removed
    inverted: frozenset[str] = frozenset()  # the paths of binary masks that are negatives of the rest
    turn_back: bool = False  # those are inverted again, and not refused
    forced: bool = False  # by data.masks

    @property
    def meaning(self) -> str:
        return {
            "binary": "each 8-connected region is an object, so objects that touch are merged",
            "instances": "each value is one object",
            "classes": "each 8-connected region of a value is an object, so those of one class that touch are merged",
        }[self.kind]

    def described(self, meanings: list[str]) -> str:
        """`meanings` say what makes one object, which also depends on the layout."""
        kind = "instance ids" if self.kind == "instances" else self.kind
        background = "No value is" if self.background == NO_BACKGROUND else f"{spelled(self.background)} is"
        void = "" if self.void is None else f", and {spelled(self.void)} is void"
        text = f"Masks are {kind}: {'; '.join(meanings)}. Why: {self.reason}. {background} the background{void}."
        if self.smoothed:
            text += " Fringes left by smoothing are removed."
        if self.turn_back and self.inverted:
            text += f" {len(self.inverted)} inverted masks are turned back."
        return text

    def read(self, path: str) -> Coded:
        """A file's codes, as this reading takes them."""
        if path in self.inverted and not self.turn_back:
            raise BadFile(
                path,
                "is mostly object, border and all, unlike the other masks. If it is inverted, set data.inverted=true "
                "to turn such masks back; if it is right, data.inverted=false.",
            )
        coded = codes.read_codes(path)
        if self.by_colour:
            coded = coded.by_colour()
        if self.smoothed:
            coded = coded._replace(codes=smoothing.sharpened(coded.codes))
        return coded._replace(lossy=coded.lossy or self.noisy or self.smoothed)

    def objects(self, coded: Coded, path: str) -> Iterator[tuple[str | None, Mask]]:
        """Each object's class, where the values give one, and its mask."""
        if self.kind == "binary":
            inside = self.foreground(coded.codes, coded.lossy and not self.noisy)
            region = Mask.tight(~inside if path in self.inverted else inside)
            yield from ((None, part) for part in codes.components(region))
            return
        for code, region in codes.by_value(coded.codes, (self.background, self.void)):
            if self.kind == "instances":
                yield None, region
            else:
                yield from ((self.names[code], part) for part in codes.components(region))

    def foreground(self, values: np.ndarray, lossy: bool) -> np.ndarray:
        """Which of one binary mask's codes are object."""
        if self.cut is None:
            inside = values != self.background
            return inside if self.void is None else inside & (values != self.void)
        is_zero_and_one = not lossy and self.background <= 1 and values.max() == 1  # a clean mask among soft ones
        cut = 0 if is_zero_and_one else self.cut
        return codes.in_bands(lambda band: codes.contrast(band, self.background) > cut, values)
