"""Errors meant for users."""


class SegtrainError(Exception):
    """Something the user can put right. The message names the file or key, and the remedy."""


class BadFile(SegtrainError):
    """One file cannot be used. Commands that read many files collect these and go on."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


class Stopped(SegtrainError):
    """A run was stopped by a signal, and has been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
