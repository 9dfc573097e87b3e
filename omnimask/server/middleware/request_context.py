"""Per-request state: the request id, the access log, request metrics, and reporting of unhandled errors."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnimask.errors import OmnimaskError
from omnimask.server.errors import INTERNAL_ERROR_MESSAGE, build_error_response, format_error_event
from omnimask.server.metrics import ServerMetrics
from omnimask.server.middleware.auth import get_route_path

REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # a client's X-Request-Id that does not match is replaced
PROBE_ROUTES = ("/health", "/ready", "/metrics")  # logged only on failure
STATUS_WEBSOCKET_ACCEPTED = 101
STATUS_CLIENT_DISCONNECTED = 499  # nginx's convention
CLOSE_CODES_BY_STATUS = {408: status.WS_1008_POLICY_VIOLATION, 503: status.WS_1012_SERVICE_RESTART}
ERROR_SEND_TIMEOUT_SECONDS = 1

logger = logging.getLogger(__name__)
current_request: ContextVar[RequestContext] = ContextVar("current_request")


class ResponseAbortedError(Exception):
    """Raised to make the web server drop the connection, so that a truncated body never appears complete."""


class RequestContext:
    """The state of one request or websocket. It wraps ASGI `receive` and `send` to track the response's progress."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, metrics: ServerMetrics, route_paths: Collection[str]
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._route_paths = route_paths
        self.metrics = metrics
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        is_valid_id = REQUEST_ID_PATTERN.fullmatch(client_request_id)
        self.id = client_request_id if is_valid_id else f"req_{secrets.token_hex(12)}"
        self.start_time = time.perf_counter()
        self._status_code: int | None = None  # None until the response starts
        self._is_event_stream = False
        self._is_response_complete = False
        self._is_client_disconnected = False
        self._has_stream_failure = False

    @property
    def route(self) -> str:
        """The route's path template, or "other". It never contains client input, so it is safe in logs and labels."""
        if route := self._scope.get("route"):
            return route.path
        path = get_route_path(self._scope)
        return path if path in self._route_paths else "other"

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_response_complete:
            self._is_client_disconnected = True
        return message

    async def send(self, message: Message) -> None:
        message_type = message["type"]
        if message_type.endswith(("response.start", "websocket.accept")):
            headers = [*(message.get("headers") or ()), (b"x-request-id", self.id.encode())]
            message["headers"] = headers
            self._status_code = message.get("status", STATUS_WEBSOCKET_ACCEPTED)
            self._is_event_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        await self._send(message)
        is_last_body = message_type.endswith(".body") and not message.get("more_body")
        self._is_response_complete = is_last_body or message_type == "websocket.close"

    async def handle_error(self, error: Exception) -> None:
        """Report `error` to the client. Raise ResponseAbortedError if the response cannot be completed."""
        if isinstance(error, HTTPException):
            http_error = error
        else:
            logger.error("A request failed", exc_info=error)
            http_error = HTTPException(500, INTERNAL_ERROR_MESSAGE)
        if self._status_code:
            self.record_stream_failure()
        with suppress(OSError):  # the client has disconnected, or is not reading (TimeoutError is an OSError)
            async with asyncio.timeout(ERROR_SEND_TIMEOUT_SECONDS):
                await self._send_error(http_error)
        if not self._is_response_complete:
            raise ResponseAbortedError from None

    def record_stream_failure(self) -> None:
        """Count a failure that occurred after the status code was sent."""
        self._has_stream_failure = True
        self.metrics.errors.labels(self.route, "midway").inc()

    def record_completion(self) -> None:
        """Update the request metrics and write the access log entry."""
        duration_seconds = time.perf_counter() - self.start_time
        route = self.route
        status_code = self._status_code
        if not status_code or self._is_client_disconnected:
            status_code = STATUS_CLIENT_DISCONNECTED

        self.metrics.requests.labels(route, status_code).inc()
        if status_code >= 400:
            self.metrics.errors.labels(route, status_code).inc()
        elif route in PROBE_ROUTES:
            return
        elif status_code != STATUS_WEBSOCKET_ACCEPTED:
            self.metrics.request_seconds.labels(route).observe(duration_seconds)

        client_host, _ = self._scope.get("client") or (None, None)
        fields = {
            "method": self._scope.get("method", "WS"),
            "route": route,
            "status": status_code,
            "ms": round(1_000 * duration_seconds, 1),
            "client": client_host,
        }
        if self._has_stream_failure:
            fields["failed_midway"] = True
        level = logging.ERROR if status_code >= 500 or self._has_stream_failure else logging.INFO
        logger.log(level, "request", extra={"fields": fields})

    async def _send_error(self, error: HTTPException) -> None:
        """Send `error` as a JSON response, a websocket close frame or a server-sent event, if one is still possible."""
        if not self._status_code:
            response = build_error_response(error.status_code, error.detail, headers=error.headers)
            await response(self._scope, self.receive, self.send)
        elif self._is_response_complete:
            return
        elif self._status_code == STATUS_WEBSOCKET_ACCEPTED:
            code = CLOSE_CODES_BY_STATUS.get(error.status_code, status.WS_1011_INTERNAL_ERROR)
            await self.send({"type": "websocket.close", "code": code, "reason": error.detail})
        elif self._is_event_stream:
            event = format_error_event(error.status_code, error.detail)
            await self.send({"type": "http.response.body", "body": event.encode()})


@dataclass
class RequestContextMiddleware:
    """Sets `current_request`, and handles every exception, so that inner middleware can raise `HTTPException`."""

    app: ASGIApp
    metrics: ServerMetrics
    route_paths: Collection[str]  # used to label a request that is rejected before routing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request = RequestContext(scope, receive, send, self.metrics, self.route_paths)
        token = current_request.set(request)
        try:
            await self.app(scope, request.receive, request.send)
        except Exception as error:
            await request.handle_error(error)
        finally:
            request.record_completion()
            current_request.reset(token)
        return None


def report_stream_error(error: Exception) -> str:
    """Record an error that a route reports in its stream, after the status code. Return the client's message."""
    current_request.get().record_stream_failure()
    if isinstance(error, OmnimaskError):
        return str(error)
    logger.error("A streaming response failed", exc_info=error)
    return INTERNAL_ERROR_MESSAGE


def record_first_audio(start_time: float | None = None) -> None:
    """Record the time to first audio, from `start_time` (a `time.perf_counter` value) or from the request's start."""
    request = current_request.get()
    elapsed_seconds = time.perf_counter() - (start_time or request.start_time)
    request.metrics.first_audio_seconds.labels(request.route).observe(elapsed_seconds)
