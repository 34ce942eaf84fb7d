"""The files under a folder, and what their names say."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from segtrain import pictures
from segtrain.errors import BadFile, SegtrainError

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_WORDS = frozenset(
    "image images img imgs im picture pictures pics photo photos frames raw input inputs original originals "
    "jpegimages pngimages scans sat".split()
)
MASK_WORDS = frozenset(
    "mask masks msk label labels lbl annotation annotations annot ann anns gt gts groundtruth truth seg segs "
    "segmentation segmentations target targets instance instances trimap trimaps manual".split()
)
FILLER_WORDS = frozenset("set data dataset dir folder split ground coco png jpg jpeg tif tiff bmp gif".split())
_GLUED = re.compile(rf"^({'|'.join(_SPLIT_WORDS)})({'|'.join(IMAGE_WORDS | MASK_WORDS | FILLER_WORDS)})$")
_WORD = re.compile(r"\d+|[^\W\d_]+")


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
        return self.ending(*pictures.EXTENSIONS)


class TailIndex:
    """Finds paths by how they end, since label files often hold another machine's paths."""

    def __init__(self, paths: Iterable[str], key: Callable[[str], str] = str) -> None:
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for tail in _tails(key(path)):
                self._by_tail[tail].append(path)

    def find(self, wanted: str) -> tuple[list[str], int]:
        """The paths that share the longest tail with `wanted`, and how many steps that tail has."""
        tail = next((tail for tail in _tails(wanted) if tail in self._by_tail), None)
        return (self._by_tail[tail], tail.count("/") + 1) if tail else ([], 0)


def _tails(path: str) -> list[str]:
    steps = [step for step in plain(path).split("/") if step]
    return ["/".join(steps[first:]) for first in range(len(steps))]


def plain(name: str) -> str:
    """A name as Windows and macOS would match it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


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


def parts(name: str) -> tuple[str, str]:
    """A file's folder, and its name without the extension."""
    folder, _, file = name.rpartition("/")
    return folder, file.rpartition(".")[0]


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """`PedMasks`, `train_images` and `val2017` each make two lower-case words."""
    name = re.sub(r"^(images|labels)Tr$", r"\1 train", re.sub(r"^(images|labels)Ts$", r"\1 test", name))
    found = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return tuple(part for word in found for part in _GLUED.sub(r"\1 \2", word).split())


def split_named(name: str) -> str | None:
    """The split that a name holds: `stage1_train`, `val_masks` and `test_v2` name one, and `train_val` does not."""
    named = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


@lru_cache(4096)
def split_of(folder: str) -> str | None:
    """The split of the deepest folder on this path that names one."""
    return next(filter(None, map(split_named, reversed(folder.split("/")))), None)


def is_split_word(word: str) -> bool:
    return word in _SPLIT_WORDS


def natural(text: str) -> list[tuple[int, int | str]]:
    """A sort key that puts 2 before 10."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in re.split(r"(\d+)", text)]


def role_named(name: str) -> str | None:
    """Whether a folder's name says "image" or "mask". In `mask_images` the first word wins."""
    found = set(words(name))
    return "mask" if found & MASK_WORDS else "image" if found & IMAGE_WORDS else None


@lru_cache(4096)
def folder_role(folder: str) -> str | None:
    """The role of the deepest folder on this path that names one."""
    return next(filter(None, map(role_named, reversed(folder.split("/")))), None)
