"""Large pictures, decoded once into the cache folder and mapped from there, so that a crop reads only its own pixels.

Workers, ranks and later runs share the files. One takes its name only once it is whole, so a kill or a full disk leaves
nothing wrong behind; a picture that is not stored is just decoded again.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from segtrain.errors import SegtrainError
from segtrain.runtime.files import cache_folder, replacing

MOST_OF_THE_DISK = 0.5  # of what would be free without the store
IDLE_SECONDS = 3600  # A picture that was used more lately may be another run's, and is not dropped for a new one.
LOCKS = 256


@dataclass(frozen=True)
class PictureStore:
    folder: Path
    most_bytes: int

    @classmethod
    def in_cache(cls, gigabytes: float, data_folders: list[str | None]) -> "PictureStore | None":
        folder = cache_folder() / "pictures"
        if not gigabytes or any(folder.is_relative_to(root) for root in data_folders if root):
            return None
        return cls(folder, int(gigabytes * 1e9))

    def get(self, identity: str, shape: tuple[int, int, int], make: Callable[[], np.ndarray]) -> np.ndarray:
        """The uint8 picture that `make` gives. `identity` says all that its pixels depend on."""
        key = hashlib.sha1(identity.encode()).hexdigest()
        path = self.folder / f"{key}.raw"
        picture = _mapped(path, shape)
        if picture is not None:
            return picture
        with suppress(OSError):  # The folder cannot be written to.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The pictures are the user's alone.
            with FileLock(self.folder / f".lock{int(key, 16) % LOCKS}"):  # Another process may be making it.
                picture = _mapped(path, shape)
                if picture is None:
                    picture = make()
                    self._keep(path, picture)
        return make() if picture is None else picture

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes fit, once the pictures that have long been idle are dropped as needed."""
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if not entry.name.startswith(".lock"):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        held = sum(file_size for _, file_size, _ in files)
        limit = min(self.most_bytes, MOST_OF_THE_DISK * (shutil.disk_usage(self.folder).free + held))
        for used_at, file_size, path in sorted(files):
            if held + size <= limit or size > limit or time.time() - used_at < IDLE_SECONDS:
                break
            Path(path).unlink(missing_ok=True)
            held -= file_size
        return held + size <= limit

    def _keep(self, path: Path, picture: np.ndarray) -> None:
        with FileLock(self.folder / ".lock"), suppress(SegtrainError):  # one writer, so that the bound holds
            for partial in self.folder.glob(".*.partial"):  # Under the lock, any such is a killed process's.
                partial.unlink()
            if self.has_room(picture.nbytes):
                with replacing(path) as file:
                    file.write(np.ascontiguousarray(picture).data)


def _mapped(path: Path, shape: tuple[int, int, int]) -> np.ndarray | None:
    """None if the file is missing or cut short."""
    try:
        picture = np.memmap(path, np.uint8, "r", shape=shape)
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        os.utime(path)
    return picture
