"""Connection-level limits, which apply before a request reaches the ASGI app."""

import asyncio
import re
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 65_536  # the request line and the headers combined
MAX_TCP_USER_TIMEOUT_MS = 2**31 - 1
# Java's HTTP client sends `Upgrade: h2c` by default. uvicorn declines the upgrade, but httptools then skips the
# request body, so the header is removed before parsing. The pattern cannot match past the end of the headers.
H2C_UPGRADE_PATTERN = re.compile(rb"\A((?:[^\r\n]++\r\n)+?)upgrade: *h2c\r\n", re.IGNORECASE)


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's httptools protocol, with a header size limit and a timeout for receiving headers.

    uvicorn's h11 protocol limits header size and handles h2c itself, but is about 20% slower per request and per byte.
    """

    def __init__(self, *args: Any, max_idle_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_idle_seconds = max_idle_seconds
        self._header_bytes: int | None = None  # header bytes received so far; None unless headers are being parsed
        self._is_between_requests = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Without this, the kernel keeps a closed connection until the client reads its data. The timeout is twice
            # `max_idle_seconds`, so that `IdleTimeoutMiddleware` times out first.
            timeout_ms = min(int(2_000 * self._max_idle_seconds), MAX_TCP_USER_TIMEOUT_MS)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # The chunk in which the headers start is not counted, because it may also hold the previous request's body.
        is_continuation = self._header_bytes is not None
        super().data_received(H2C_UPGRADE_PATTERN.sub(rb"\1", data) if self._is_between_requests else data)
        if is_continuation and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"Request header size exceeds the fixed limit of {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        self._is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._header_timer.cancel()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():
            self._start_header_timer()

    def _start_header_timer(self) -> None:
        """Abort the connection unless the next request's headers are complete within `max_idle_seconds`."""
        self._header_timer = self.loop.call_later(self._max_idle_seconds, self.transport.abort)
