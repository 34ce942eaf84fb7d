"""What the names of files and folders say: a split, a role, or nothing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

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
MASK_FILE_WORDS = MASK_WORDS | {"fg"}  # As a folder's name, `fg` usually holds pictures.
FILLER_WORDS = frozenset("set data dataset dir folder split ground coco rgb png jpg jpeg tif tiff bmp gif".split())
_LIST_WORDS = frozenset("list ids names files".split())
_GLUED = re.compile(rf"^({'|'.join(_SPLIT_WORDS)})({'|'.join(IMAGE_WORDS | MASK_WORDS | FILLER_WORDS)})$")
_WORD = re.compile(r"\d+|[^\W\d_]+")


def plain(name: str) -> str:
    """A name as Windows and macOS would match it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def file_of(name: str) -> str:
    return name.rpartition("/")[2]


def stem_of(name: str) -> str:
    """A file's own name, without the extension."""
    return file_of(name).rpartition(".")[0]


def natural(text: str) -> list[tuple[int, int | str]]:
    """A sort key that puts 2 before 10."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in re.split(r"(\d+)", text)]


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """`PedMasks`, `train_images` and `val2017` each make two lower-case words."""
    name = re.sub(r"^(images|labels)Tr$", r"\1 train", name)  # nnU-Net's folders
    name = re.sub(r"^(images|labels)Ts$", r"\1 test", name)
    found = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return tuple(part for word in found for part in _GLUED.sub(r"\1 \2", word).split())


def split_named(name: str) -> str | None:
    """The split that a name holds: `stage1_train`, `val_masks` and `test_v2` name one, and `train_val` does not."""
    named = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def names_only_a_split(name: str) -> bool:
    """True of `val`, `train2017` and `test_images`; false of `train_station` and `training_log`."""
    idle = _SPLIT_WORDS.keys() | IMAGE_WORDS | MASK_WORDS | FILLER_WORDS | _LIST_WORDS
    return split_named(name) is not None and all(word in idle or word.isdecimal() for word in words(name))


@lru_cache(4096)
def split_of(folder: str) -> str | None:
    """The split of the outermost folder on this path that names one."""
    return next(filter(None, map(split_named, folder.split("/"))), None)


def role_named(name: str) -> str | None:
    """Whether a folder's name says "image" or "mask". `mask_images` holds masks."""
    found = set(words(name))
    if found & MASK_WORDS:
        return "mask"
    return "image" if found & IMAGE_WORDS else None


@lru_cache(4096)
def folder_role(folder: str) -> str | None:
    """The role of the deepest folder on this path that names one."""
    return next(filter(None, map(role_named, reversed(folder.split("/")))), None)


def in_mask_folder(name: str) -> bool:
    return folder_role(folder_of(name)) == "mask"


class TailIndex:
    """Finds paths by how they end, since label files often hold another machine's paths."""

    def __init__(self, paths: Iterable[str], key: Callable[[str], str] = str) -> None:
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for tail in _tails(key(path)):
                self._by_tail[tail].append(path)

    def find(self, wanted: str) -> tuple[list[str], int]:
        """The paths that share the longest tail with `wanted`, and how many steps that tail has."""
        for tail in _tails(wanted):
            if tail in self._by_tail:
                return self._by_tail[tail], tail.count("/") + 1
        return [], 0


def _tails(path: str) -> list[str]:
    steps = [step for step in plain(path).split("/") if step]
    return ["/".join(steps[first:]) for first in range(len(steps))]
