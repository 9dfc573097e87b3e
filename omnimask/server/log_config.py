"""Logging to standard error, as JSON lines or, on a terminal, as plain text. The log never contains user content."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from omnimask.server.middleware.request_context import ResponseAbortedError, current_request

# An exception's message is logged only if it was raised in one of these modules, which handle tensors, token ids and
# model files. A message from any other module may quote a prompt.
SAFE_MESSAGE_MODULE_PREFIXES = (
    "torch.",
    "triton.",
    "omnimask.checkpoint.",
    "omnimask.device",
    "omnimask.engine.",
    "omnimask.kernels.",
    "omnimask.layers.",
    "omnimask.models.",
)


def configure_logging(level: str) -> None:
    """Log omnimask's records from `level` up, and other libraries' records from WARNING up.

    At lower levels libraries log URLs, which may contain API keys and prompts.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LogFormatter(plain_text=sys.stderr.isatty()))
    handler.addFilter(_should_log_record)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("omnimask").setLevel(level.upper())
    logging.captureWarnings(True)


class LogFormatter(logging.Formatter):
    """Formats a record with the current request id, the record's `fields` attribute, and a redacted traceback."""

    def __init__(self, plain_text: bool = False) -> None:
        super().__init__()
        self._plain_text = plain_text

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage().strip()
        if record.name == "asyncio":  # the remaining lines show the task, including its exception's message
            message = message.partition("\n")[0]
        fields: dict[str, Any] = {}
        if request := current_request.get(None):
            fields["request_id"] = request.id
        fields |= getattr(record, "fields", {})
        error = record.exc_info[1] if record.exc_info else None

        if self._plain_text:
            pairs = (f"{name}={value}" for name, value in fields.items())
            line = " ".join([timestamp, record.levelname, message, *pairs])
            return f"{line}\n{_format_redacted_traceback(error)}" if error else line
        entry = {"time": timestamp, "level": record.levelname.lower(), "logger": record.name, "message": message}
        entry |= fields
        if error:
            entry["exception"] = _format_redacted_traceback(error)
        return json.dumps(entry)


def _should_log_record(record: logging.LogRecord) -> bool:
    """Drop the web server's report of a `ResponseAbortedError`, whose cause is already logged."""
    return not (record.exc_info and record.exc_info[0] is ResponseAbortedError)


def _format_redacted_traceback(error: BaseException) -> str:
    """Format `error` and its causes, omitting each message that may contain user content."""
    causes = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
    if error.__cause__:
        causes.append(error.__cause__)
    elif error.__context__ and not error.__suppress_context__ and not causes:
        causes.append(error.__context__)
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if _has_safe_message(error) else ""
    own_traceback = f"Traceback (most recent call last):\n{frames}{type(error).__name__}{message}"
    return "\n\n".join([*map(_format_redacted_traceback, causes), own_traceback])


def _has_safe_message(error: BaseException) -> bool:
    """Return whether the innermost frame of `error` is in a module under `SAFE_MESSAGE_MODULE_PREFIXES`."""
    module_names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(module_names) and module_names[-1].startswith(SAFE_MESSAGE_MODULE_PREFIXES)
