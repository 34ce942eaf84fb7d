"""The files under a folder."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from segtrain.data.names import folder_of, names_only_a_split, split_named, split_of
from segtrain.errors import BadFile, SegtrainError
from segtrain.pictures import decoding

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_CLUTTER |= {"thumbs.db", "desktop.ini"}
Item = TypeVar("Item")


@dataclass
class Tree:
    """`files` are paths under `root`, with forward slashes, sorted. `stamp` changes when any of them does."""

    root: str
    files: list[str] = field(default_factory=list)
    stamp: str = ""

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def ending(self, *extensions: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(extensions)]

    @cached_property
    def pictures(self) -> list[str]:
        return self.ending(*decoding.EXTENSIONS)

    def split_of(self, folder: str) -> str | None:
        """The split that a folder of this tree gives to what it holds."""
        return split_of(f"{folder}/".removeprefix(self._wrapper))

    @cached_property
    def _wrapper(self) -> str:
        """A folder such as `training_data/` gives no split if it holds every picture, in `train/` and `val/`."""
        folders = [folder.split("/") for folder in set(map(folder_of, self.pictures))]
        shared = os.path.commonprefix(folders)
        inside = {split_named(step) for steps in folders for step in steps[len(shared) :] if names_only_a_split(step)}
        return "".join(f"{step}/" for step in shared) if "train" in inside and len(inside) > 1 else ""


def list_tree(root: str, key: str, leave_out: str | None = None) -> Tree:
    """Follows links, except into a folder that it is already inside. Hidden files and system clutter are left out."""
    if not os.path.isdir(root):
        raise SegtrainError(f"{key}={root} is not a folder. Point it at the folder that holds the images and labels.")
    entries: list[tuple[str, int, int]] = []

    def visit(folder: str, prefix: str, inside: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in inside or (prefix and real == leave_out):
            return
        try:
            with os.scandir(folder) as listed:
                for entry in listed:
                    if entry.name.startswith((".", "~$")) or entry.name.lower() in _CLUTTER:
                        continue
                    if entry.is_dir():
                        visit(entry.path, f"{prefix}{entry.name}/", (*inside, real))
                    elif entry.is_file():
                        status = entry.stat()
                        entries.append((prefix + entry.name, status.st_size, status.st_ctime_ns))
                    elif entry.is_symlink():  # broken, and reported when it is read
                        entries.append((prefix + entry.name, -1, 0))
        except OSError as error:
            raise BadFile(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None

    visit(root, "", ())
    entries.sort()
    return Tree(root, [name for name, _, _ in entries], hashlib.sha1(ascii(entries).encode()).hexdigest())


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most that many of the items, from all along the sequence."""
    return items[:: len(items) // most + 1]
