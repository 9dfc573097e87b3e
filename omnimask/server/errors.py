"""Conversion of exceptions to error responses in OpenAI's format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from omnimask.errors import CutShortError, InputError
from omnimask.server.schemas.responses import ErrorDetail, ErrorResponse
from omnimask.settings import Limits

INTERNAL_ERROR_MESSAGE = "Internal server error. The server log has the cause."
FASTAPI_BODY_SIZE_MESSAGE = "Content Too Large"  # the detail of the exception that `max_body_size` raises
MAX_QUOTED_CHARACTERS = 300
ERROR_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def register_error_handlers(app: FastAPI, limits: Limits) -> None:
    """Handle the exceptions that routes raise on purpose. `RequestContextMiddleware` handles all others."""

    @app.exception_handler(InputError)
    async def handle_input_error(_: Request, error: InputError) -> JSONResponse:
        return build_error_response(400, str(error), error.param)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        message, param = format_validation_errors(error.errors())
        return build_error_response(400, message, param)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> JSONResponse:
        message = format_body_size_error(limits) if error.detail == FASTAPI_BODY_SIZE_MESSAGE else error.detail
        return build_error_response(error.status_code, message, headers=error.headers)

    @app.exception_handler(CutShortError)
    async def handle_truncation_error(_: Request, error: CutShortError) -> JSONResponse:
        return build_error_response(422, str(error))


def build_error_response(
    status_code: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(_build_error_body(status_code, message, param), status_code, headers)


def format_error_event(status_code: int, message: str) -> str:
    """Format the final server-sent event of a failed stream."""
    event = {"type": "error"} | _build_error_body(status_code, message)
    return f"data: {json.dumps(event)}\n\n"


def format_body_size_error(limits: Limits) -> str:
    return f"Request body size exceeds max_upload_megabytes={limits.max_upload_megabytes:g}."


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> tuple[str, str | None]:
    """Return a message for the most deeply nested of pydantic's `errors`, and the path of the invalid field."""
    error = max(errors, key=lambda error: len(error["loc"]))
    if error["type"] == "json_invalid":
        return f"The JSON is not valid: {error['ctx']['error']}.", None
    if isinstance(error.get("input"), bytes) and tuple(error["loc"]) == ("body",):
        return "Send the body as JSON, with the header 'Content-Type: application/json'.", None
    param = _sanitize_text(".".join(str(part) for part in error["loc"] if part != "body"))
    reason = _sanitize_text(error["msg"]).removeprefix("Value error, ")
    return f"{param or 'The body'}: {reason}.", param or None


@contextmanager
def set_error_param(param: str) -> Iterator[None]:
    """Set `param` on an `InputError` raised in the block, unless it already names a request field."""
    try:
        yield
    except InputError as error:
        error.param = error.param or param
        raise


def _build_error_body(status_code: int, message: str, param: str | None = None) -> dict[str, Any]:
    default_type = "invalid_request_error" if status_code < 500 else "server_error"
    error_type = ERROR_TYPES_BY_STATUS.get(status_code, default_type)
    return ErrorResponse(error=ErrorDetail(message=message, type=error_type, param=param, code=None)).model_dump()


def _sanitize_text(text: str) -> str:
    """Truncate `text` and replace invalid Unicode, because pydantic quotes unknown tags and keys verbatim."""
    return text[:MAX_QUOTED_CHARACTERS].encode(errors="replace").decode()
