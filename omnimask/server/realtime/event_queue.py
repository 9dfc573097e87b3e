"""The queue of server events for one websocket."""

import asyncio
import json

from fastapi import WebSocket

from omnimask.server.ids import generate_id

MAX_QUEUED_BYTES = 8_000_000  # above this, `wait_for_capacity` blocks until the client has read everything


class EventQueue:
    """Outgoing events. `put` never blocks, so no other task runs between a state change and its events."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._queued_bytes = 0

    def put(self, event_type: str, **fields: object) -> None:
        message = json.dumps({"type": event_type, "event_id": generate_id("event_"), **fields})
        self._queued_bytes += len(message)
        self._queue.put_nowait(message)

    async def wait_for_capacity(self) -> None:
        if self._queued_bytes > MAX_QUEUED_BYTES:
            await self._queue.join()

    async def send_forever(self, websocket: WebSocket) -> None:
        while True:
            message = await self._queue.get()
            await websocket.send_text(message)
            self._queued_bytes -= len(message)
            self._queue.task_done()
