"""Exceptions with user-facing messages."""


class OmnimaskError(Exception):
    """The base class of every error that a user can act on."""


class InputError(OmnimaskError, ValueError):
    """The request is invalid or exceeds a limit. `param` is the name of the invalid field, if it is known."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class CutShortError(OmnimaskError):
    """The model's output is incomplete, even at the maximum canvas length. `partial` is the text that it generated."""

    def __init__(self, message: str, partial: str = "") -> None:
        super().__init__(message)
        self.partial = partial


class StartupError(OmnimaskError):
    """The model cannot be loaded with the given files, settings or hardware."""
