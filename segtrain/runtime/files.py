"""Reading and writing files."""

import json
import os
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import yaml

from segtrain.errors import BadFile, Unreadable


def bundled(name: str) -> Path:
    """A folder that ships with segtrain: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def own_version() -> str:
    project = bundled("conf").parent / "pyproject.toml"
    if not project.exists():
        return metadata.version("segtrain")
    # A checkout may not be installed, or may have moved on since.
    return re.findall(r'^version = "(.*)"', read_text(project), re.M)[0]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).resolve() / "segtrain"


def read_text(path: str | Path) -> str:
    try:
        return unicodedata.normalize("NFC", Path(path).read_text(encoding="utf-8-sig"))  # so that names compare equal
    except UnicodeDecodeError:
        raise BadFile(path, "is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise Unreadable(path, error) from None


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise BadFile(path, f"is not valid JSON ({error}). Export it again.") from None


def read_yaml(path: str | Path, as_text: bool = False) -> Any:
    """With `as_text` every value stays as it was typed: `no` is not False, and `010` is not 8."""
    try:
        return yaml.load(read_text(path), yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise BadFile(path, f"is not valid YAML ({' '.join(str(error).split())}). Correct it.") from None


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and, if `durable`, on disk."""
    partial = path.with_name(f".{path.name[:48]}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the OSError
        if not isinstance(cause, OSError):
            raise
        kept = " The earlier version of the file is intact." if path.exists() else ""
        raise BadFile(
            path, f"cannot be written ({cause.strerror}). Free some space or check the permissions.{kept}"
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def json_lines(path: Path) -> Iterator[Any]:
    """The values in a file that is written a line at a time, if it exists. A kill may have cut a line short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)
