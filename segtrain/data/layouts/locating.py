"""Label files that cover many pictures, as COCO's, VIA's and Kaggle's do: finding the pictures that they name."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable

from segtrain.data.names import TailIndex, folder_of, folder_role, split_named, stem_of
from segtrain.data.records import Labels, Listing, Record
from segtrain.data.tree import Tree
from segtrain.errors import SegtrainError


class Locator:
    """Adds the pictures that label files name to a listing, and at the end those that none names."""

    def __init__(self, tree: Tree, listing: Listing, given: bool) -> None:
        """A file that the user has `given` by name takes its split from the setting, and not from its own name."""
        self.tree, self.listing, self.given = tree, listing, given
        self._by_name = TailIndex(tree.pictures)
        self._by_stem: TailIndex | None = None
        self._sources: dict[tuple[str, str | None], str] = {}

    def add(self, path: str, entries: Iterable[tuple[str, Labels | None, int | str | None]]) -> list[Record]:
        """Each entry is a picture's name as the file at `path` has it, its labels and its id."""
        entries, tree = list(entries), self.tree
        self.listing.consulted.append(path)
        file_split = None if self.given else split_of_file(tree, path)
        located = self._locate([name for name, _, _ in entries], _name_under(tree, path), file_split)
        added = []
        for (name, labels, image_id), picture in zip(entries, located):
            if picture is None:
                if labels:
                    self.listing.fault(
                        path, f"names {name}, which is missing or not unique under {tree.root}. Put it back."
                    )
                else:
                    self.listing.pass_over("listed names with neither picture nor labels", [name])
            elif labels:
                split = file_split or tree.split_of(folder_of(picture))
                if (other := self._sources.setdefault((picture, split), path)) != path:
                    raise SegtrainError(f"{other} and {path} both label {name}. Choose one with data.annotations.")
                added.append(Record(tree.path(picture), name, split, labels, image_id))
        self.listing.records += added
        return added

    def add_unlabelled(self) -> None:
        labelled = {picture for picture, _ in self._sources}
        self.listing.records += [
            Record.of(self.tree, name, None) for name in self.tree.pictures if name not in labelled
        ]

    def _find(self, name: str) -> tuple[list[str], int]:
        """A name may lack its extension."""
        paths, steps = self._by_name.find(name)
        if paths:
            return paths, steps
        if self._by_stem is None:
            self._by_stem = TailIndex(self.tree.pictures, lambda picture: os.path.splitext(picture)[0])
        return self._by_stem.find(name)

    def _locate(self, wanted: list[str], label_file: str, split: str | None) -> list[str | None]:
        """Find each name. Where several pictures bear it, the folder that best suits the whole file decides."""
        found = [self._find(name) for name in wanted]
        candidates = [{"/".join(path.split("/")[:-steps]): path for path in paths} for paths, steps in found]
        votes, home = Counter(base for bases in candidates for base in bases), folder_of(label_file)

        def fitness(base: str) -> tuple[bool, bool, int]:
            nearness = len(os.path.commonprefix([base.split("/"), home.split("/")])) if home else 0
            return split is not None and self.tree.split_of(base) == split, folder_role(base) != "mask", nearness

        merits = {base: (*fitness(base), folder_role(base) == "image", base == home, votes[base]) for base in votes}
        ranked = sorted(votes, key=merits.__getitem__, reverse=True)
        is_clear = len(ranked) == 1 or (len(ranked) > 1 and merits[ranked[0]] > merits[ranked[1]])
        best = ranked[0] if is_clear else None
        # A folder that repeats names of the best one holds other files: masks, depth maps, another split's pictures.
        mirrors = {base for bases in candidates if best in bases for base in bases}
        others = {base for base in votes if best is None or (base not in mirrors and fitness(base) >= fitness(best))}

        located: list[str | None] = []
        for bases in candidates:
            alike = [path for base, path in bases.items() if base in others]
            if best in bases:
                located.append(bases[best])
            else:
                located.append(alike[0] if len(alike) == 1 else None)
        # A picture that two entries reach belongs to the one that names it more exactly.
        claims = defaultdict(list)
        for (_, steps), name, path in zip(found, wanted, located):
            claims[path].append((steps, name))
        owners = {path: max(claimed)[1] for path, claimed in claims.items()}
        return [path if owners[path] == name else None for name, path in zip(wanted, located)]


def split_of_file(tree: Tree, path: str) -> str | None:
    name = _name_under(tree, path)
    return split_named(stem_of(name)) or tree.split_of(folder_of(name))


def _name_under(tree: Tree, path: str) -> str:
    return os.path.relpath(path, tree.root).replace(os.sep, "/")
