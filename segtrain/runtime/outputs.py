"""Where a command writes. It never replaces a file that it reads or that segtrain did not write.

A hidden manifest in the folder lists what each command wrote there, with sizes and times, so that a file which the
user has since changed counts as theirs.
"""

import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from segtrain.errors import SegtrainError
from segtrain.runtime.files import json_lines, replacing

RUN_RECORD = "run.json"  # marks a training run's folder
Stamp = tuple[int, int]  # a file's size, and the time of its last change


def output_folder(wanted: str | None, command: str, data_folders: Iterable[str | None]) -> Path:
    """Create `wanted`, or a new folder under runs/. It may not lie inside any of the `data_folders`."""
    base = Path(wanted or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{command}").expanduser().resolve()
    for source in filter(None, data_folders):
        if base.is_relative_to(Path(source).resolve()):
            raise SegtrainError(
                f"{base} lies inside {source}, which is never written to. Set run.dir to another place."
            )
    for attempt in itertools.count(1):
        folder = base if attempt == 1 else base.with_name(f"{base.name}_{attempt}")
        try:
            folder.mkdir(parents=True, exist_ok=bool(wanted))
            return folder
        except OSError as error:
            if wanted or not folder.is_dir():
                raise SegtrainError(
                    f"Cannot create {folder} ({error.strerror}). Set run.dir to another place."
                ) from None
    raise AssertionError("unreachable")


def stamp_of(path: str | Path) -> Stamp:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class Outputs:
    """One command's files in a folder."""

    def __init__(self, folder: Path, command: str, names: Iterable[str], inputs: Iterable[str | Path | None]) -> None:
        """`names` are the files and folders that it writes, and `inputs` the files that it reads."""
        self.folder, self._manifest = folder, folder / f".segtrain-{command}"
        self._stamps: dict[str, list[Stamp]] = defaultdict(list)
        for name, *stamp in json_lines(self._manifest):
            self._stamps[name].append((stamp[0], stamp[1]))
        # Only the names below are ever removed, whatever a manifest says.
        self._names = list(names)
        self._earlier = [name for top in self._names for name in self._files_at(top)]
        read = {os.path.realpath(os.path.expanduser(path)) for path in inputs if path}
        for name in self._earlier:
            path = folder / name
            if os.path.realpath(path) in read:
                raise SegtrainError(f"{command} reads {path}, and would replace it. Set run.dir to another place.")
            if not self._is_ours(name):
                whose = "of a training run" if (folder / RUN_RECORD).exists() else f"that {command} did not write"
                raise SegtrainError(
                    f"{folder} holds {name}, a file {whose}, or one changed since. Set run.dir to another place."
                )

    def remove_earlier(self, keep: Iterable[str] = ()) -> None:
        """Remove what this command wrote here before, so that old results never mix with new ones."""
        for top in self._names:  # A kill leaves the file that was being written.
            for partial in [*self.folder.glob(f".{top}.*.partial"), *self.folder.glob(f"{top}/**/.*.partial")]:
                partial.unlink()
        kept = set(keep)
        for name in self._earlier:
            if name not in kept:
                (self.folder / name).unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):  # It is not empty.
                        (self.folder / parent).rmdir()
        self._earlier = [name for name in self._earlier if name in kept]
        with replacing(self._manifest) as file:
            file.writelines(_manifest_line(name, self.folder / name) for name in self._earlier)

    @contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[IO[bytes]]:
        """A file is listed before it takes its name, so that a kill leaves none unlisted."""
        with replacing(self.folder / name, durable) as file:
            yield file
            file.flush()
            with self._manifest.open("ab") as manifest:
                manifest.write(_manifest_line(name, file.name))

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as file:
            file.write(text.encode("utf-8", "backslashreplace"))

    def write_json(self, name: str, value: Any, indent: int | None = None) -> None:
        self.write_text(name, json.dumps(value, indent=indent, allow_nan=False) + "\n")

    def _files_at(self, name: str) -> list[str]:
        path = self.folder / name
        if not path.is_dir():
            return [name] if os.path.lexists(path) else []
        found = [Path(folder, file) for folder, _, files in os.walk(path, followlinks=True) for file in files]
        return [file.relative_to(self.folder).as_posix() for file in found if not file.name.startswith(".")]

    def _is_ours(self, name: str) -> bool:
        path = self.folder / name
        return not path.is_symlink() and stamp_of(path) in self._stamps.get(name, ())


def _manifest_line(name: str, path: str | Path) -> bytes:
    return json.dumps([name, *stamp_of(path)]).encode() + b"\n"
