"""Errors in the format of the Realtime API."""

from pydantic import ValidationError

from omnimask.errors import InputError
from omnimask.server.errors import format_validation_errors
from omnimask.server.middleware.request_context import report_stream_error
from omnimask.server.sse import Event


class RealtimeError(InputError):
    """An invalid event with one of OpenAI's error codes, which clients use to tell harmless errors from fatal ones."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


def serialize_error(error: Exception) -> Event:
    """Return OpenAI's error object for `error`. An error that the client did not cause is also logged."""
    if isinstance(error, ValidationError):
        error = InputError(*format_validation_errors(error.errors(include_input=False)))
    if isinstance(error, InputError):
        code = error.code if isinstance(error, RealtimeError) else "invalid_value"
        return {"type": "invalid_request_error", "code": code, "message": str(error), "param": error.param}
    return {"type": "server_error", "code": "server_error", "message": report_stream_error(error), "param": None}
