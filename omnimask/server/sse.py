"""Streaming responses and server-sent events."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse

from omnimask.errors import OmnimaskError
from omnimask.server.errors import format_error_event
from omnimask.server.middleware.request_context import report_stream_error

Event = dict[str, Any]
NO_BUFFERING_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def prefetch_first_item[T](items: AsyncGenerator[T]) -> AsyncGenerator[T]:
    """Await the first of `items`, and return a generator of all of them.

    Call this before the response starts, so that an early failure can still set the status code.
    """
    first_item = await anext(items)

    async def iterate_items() -> AsyncGenerator[T]:
        async with aclosing(items):
            yield first_item
            async for item in items:
                yield item

    return iterate_items()


async def create_sse_response(events: AsyncGenerator[Event], headers: Mapping[str, str]) -> StreamingResponse:
    """Stream `events` as server-sent events. The stream ends with `[DONE]`, or with an error event if it fails."""
    prefetched_events = await prefetch_first_item(events)

    async def format_events() -> AsyncGenerator[str]:
        try:
            async with aclosing(prefetched_events):
                async for event in prefetched_events:
                    yield f"data: {json.dumps(event)}\n\n"
            yield "data: [DONE]\n\n"
        except OmnimaskError as error:
            yield format_error_event(400, report_stream_error(error))

    return StreamingResponse(
        format_events(), headers={**headers, **NO_BUFFERING_HEADERS}, media_type="text/event-stream"
    )
