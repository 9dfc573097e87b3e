"""Receiving websocket messages, with limits on message size and idle time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from fastapi import WebSocket, status
from fastapi.websockets import WebSocketState

from omnimask.errors import InputError
from omnimask.server.middleware.limits import count_json_values, format_idle_error, format_json_size_error
from omnimask.server.state import STOPPING_MESSAGE, ServerState
from omnimask.settings import Limits

POLL_INTERVAL_SECONDS = 0.5  # between idle checks
DRAINING_IDLE_TIMEOUT_SECONDS = 1


async def receive_messages(
    websocket: WebSocket, is_busy: Callable[[], bool], has_pending_input: Callable[[], bool]
) -> AsyncIterator[bytes]:
    """Yield messages until the client disconnects, or exceeds `max_message_mebibytes` or `max_idle_seconds`.

    The connection does not count as idle while `is_busy()` is true. A draining server closes it after
    `DRAINING_IDLE_TIMEOUT_SECONDS`, unless `has_pending_input()` reports text or audio that would be lost.
    """
    limits: Limits = websocket.app.state.context.settings
    server_state: ServerState = websocket.app.state.server_state
    last_activity_time = time.monotonic()
    while True:
        try:
            async with asyncio.timeout(POLL_INTERVAL_SECONDS):
                event = await websocket.receive()
        except TimeoutError:
            if is_busy():
                last_activity_time = time.monotonic()
                continue
            idle_seconds = time.monotonic() - last_activity_time
            if server_state.is_draining and not has_pending_input() and idle_seconds > DRAINING_IDLE_TIMEOUT_SECONDS:
                await _close_websocket(websocket, status.WS_1012_SERVICE_RESTART, STOPPING_MESSAGE)
                return
            if idle_seconds > limits.max_idle_seconds:
                reason = format_idle_error(limits.max_idle_seconds)
                await _close_websocket(websocket, status.WS_1008_POLICY_VIOLATION, reason)
                return
            continue
        if event["type"] == "websocket.disconnect":
            return
        message = event.get("bytes") or (event.get("text") or "").encode()
        if len(message) > limits.max_message_mebibytes * 2**20:
            reason = f"Message size exceeds max_message_mebibytes={limits.max_message_mebibytes:g}."
            await _close_websocket(websocket, status.WS_1009_MESSAGE_TOO_BIG, reason)
            return
        yield message
        last_activity_time = time.monotonic()


def validate_json_size(message: bytes, limits: Limits) -> None:
    """Raise InputError if `message` has more than `limits.max_json_values` values."""
    if count_json_values(message) > limits.max_json_values:
        raise InputError(format_json_size_error(limits))


async def _close_websocket(websocket: WebSocket, code: int, reason: str) -> None:
    if websocket.application_state == WebSocketState.CONNECTED:
        await websocket.close(code, reason)
