"""Errors meant for users."""

from typing import Any


class SegtrainError(Exception):
    """Something the user can put right. The message names the file or key, and the remedy."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Errors cross between processes. The default would call a subclass's __init__ with the finished message."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class BadFile(SegtrainError):
    """One file cannot be used. Commands that read many files collect these and go on."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"{path}: {reason}")


class Unreadable(BadFile):
    """The system would not give a file's bytes. That may pass, so it is never remembered as the file's fault."""

    def __init__(self, path: object, error: OSError) -> None:
        super().__init__(path, f"cannot be read ({error.strerror}). Check the path and its permissions.")


class OutOfMemory(SegtrainError):
    """Memory ran out over a file. The file is not at fault, so it is never skipped."""

    def __init__(self, path: object) -> None:
        super().__init__(f"Memory ran out while reading {path}. Free some, and try again.")


class Stopped(SegtrainError):
    """A command was stopped by a signal, and has saved its work."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
