"""Middleware that limits concurrent requests, request body size and idle time."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnimask.server.errors import format_body_size_error
from omnimask.server.state import AbortCallback, ServerState
from omnimask.settings import Limits

RETRY_HEADERS = {"Retry-After": "1"}
# The total size of buffered JSON bodies is limited to this multiple of `max_upload_megabytes`.
MAX_BUFFERED_UPLOADS = 10
SMALL_BODY_BYTES = 1_000_000  # a body up to this size is exempt from the `MAX_BUFFERED_UPLOADS` limit


@dataclass
class ConcurrencyLimitMiddleware:
    """Tracks POST requests and websockets, and rejects new ones at `max_requests` or when the server is not ready.

    An accepted request is aborted only by `ServerState.abort_requests`.
    """

    app: ASGIApp
    server_state: ServerState
    max_requests: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket" and scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        if reason := self.server_state.not_ready_reason:
            raise HTTPException(503, reason, RETRY_HEADERS | {"Connection": "close"})
        active_requests = self.server_state.active_requests
        if len(active_requests) >= self.max_requests:
            message = f"The server has reached max_requests={self.max_requests}. Retry shortly."
            raise HTTPException(429, message, RETRY_HEADERS)
        async with _open_abort_scope() as abort:
            active_requests.add(abort)
            try:
                return await self.app(scope, receive, send)
            finally:
                active_requests.remove(abort)


@dataclass
class BodyLimitMiddleware:
    """Enforces the body limits that FastAPI's `max_body_size` does not cover.

    FastAPI limits the bytes received, but rejects an excessive Content-Length in plain text, so that header is checked
    here first. This middleware also limits the value count of each JSON body, and the total size of all JSON bodies.
    """

    app: ASGIApp
    limits: Limits
    buffered_bytes: int = 0  # total over the JSON bodies of active requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        max_body_bytes = get_max_body_bytes(self.limits)
        if int(headers.get("content-length", 0)) > max_body_bytes:
            raise HTTPException(413, format_body_size_error(self.limits))
        if headers.get("content-type", "").lower().startswith("multipart/"):  # uploaded files are spooled to disk
            return await self.app(scope, receive, send)
        received_bytes = 0
        value_count = 0

        async def receive_json() -> Message:
            nonlocal received_bytes, value_count
            message = await receive()
            if chunk := message.get("body"):
                received_bytes += len(chunk)
                self.buffered_bytes += len(chunk)
                value_count += count_json_values(chunk)
                if value_count > self.limits.max_json_values:
                    raise HTTPException(413, format_json_size_error(self.limits))
                if received_bytes > SMALL_BODY_BYTES and self.buffered_bytes > MAX_BUFFERED_UPLOADS * max_body_bytes:
                    reason = (
                        f"Buffered request bodies exceed {MAX_BUFFERED_UPLOADS} times "
                        f"max_upload_megabytes={self.limits.max_upload_megabytes:g}. Retry shortly."
                    )
                    raise HTTPException(429, reason, RETRY_HEADERS)
            return message

        try:
            return await self.app(scope, receive_json, send)
        finally:
            self.buffered_bytes -= received_bytes


@dataclass
class IdleTimeoutMiddleware:
    """Aborts a request with 408 if the client stops sending the body or reading the response for `max_idle_seconds`."""

    app: ASGIApp
    max_idle_seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        loop = asyncio.get_running_loop()
        timeout_error = HTTPException(408, format_idle_error(self.max_idle_seconds))
        is_receiving_body = scope["type"] == "http"

        async def await_with_timeout[T](operation: Awaitable[T]) -> T:
            timer = loop.call_later(self.max_idle_seconds, abort, timeout_error)
            try:
                return await operation
            finally:
                timer.cancel()

        async def receive_with_timeout() -> Message:
            nonlocal is_receiving_body
            message = await (await_with_timeout(receive()) if is_receiving_body else receive())
            is_receiving_body = message.get("more_body", False)
            return message

        def send_with_timeout(message: Message) -> Awaitable[None]:
            return await_with_timeout(send(message))

        async with _open_abort_scope() as abort:
            return await self.app(scope, receive_with_timeout, send_with_timeout)


def get_max_body_bytes(limits: Limits) -> int:
    return int(min(limits.max_upload_megabytes * 1e6, sys.maxsize))  # the setting may be infinite


def count_json_values(data: bytes) -> int:
    """Estimate the number of values in JSON `data`, without parsing it, from its commas and opening brackets."""
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def format_json_size_error(limits: Limits) -> str:
    return f"JSON value count exceeds max_json_values={limits.max_json_values}, which grows with max_tokens."


def format_idle_error(max_idle_seconds: float) -> str:
    return f"Idle time exceeds max_idle_seconds={max_idle_seconds:g}."


@asynccontextmanager
async def _open_abort_scope() -> AsyncIterator[AbortCallback]:
    """Yield a callback `abort(error)` that cancels the `async with` block and makes it raise `error`."""
    errors: list[Exception] = []

    def abort(error: Exception) -> None:
        with suppress(RuntimeError):  # the block is already exiting
            timeout.reschedule(0)
            errors.append(error)

    try:
        async with asyncio.timeout(None) as timeout:
            yield abort
    except TimeoutError:
        if not errors:
            raise
        raise errors.pop() from None
