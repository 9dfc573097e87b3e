"""Async utilities that process the segments of a long input concurrently and yield the results in order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from contextlib import aclosing

MAX_CONCURRENT_ITEMS = 8  # large enough for batching, and bounds the resources that one request holds


async def map_ordered[Item, Result](
    function: Callable[[Item], AsyncGenerator[Result, None]], items: AsyncIterable[Item] | Iterable[Item]
) -> AsyncGenerator[Result, None]:
    """Run `function` on up to `MAX_CONCURRENT_ITEMS` items concurrently, and yield all results in item order.

    Results must not be None, which is the queues' end marker. Closing the generator cancels the remaining work.
    """
    task_queue: asyncio.Queue[tuple[asyncio.Task[None], asyncio.Queue[Result | None]] | None] = asyncio.Queue()
    pending_tasks: set[asyncio.Task[None]] = set()
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_ITEMS)

    async def process_item(item: Item, result_queue: asyncio.Queue[Result | None]) -> None:
        try:
            async with aclosing(function(item)) as results:
                async for result in results:
                    result_queue.put_nowait(result)
        finally:
            result_queue.put_nowait(None)

    async def start_tasks() -> None:
        try:
            async_items = items if isinstance(items, AsyncIterable) else _iterate_async(items)
            async for item in async_items:
                await semaphore.acquire()
                result_queue: asyncio.Queue[Result | None] = asyncio.Queue()
                task = asyncio.create_task(process_item(item, result_queue))
                pending_tasks.add(task)
                task_queue.put_nowait((task, result_queue))
        finally:
            task_queue.put_nowait(None)

    producer_task = asyncio.create_task(start_tasks())
    pending_tasks.add(producer_task)
    try:
        while entry := await task_queue.get():
            task, result_queue = entry
            while (result := await result_queue.get()) is not None:
                yield result
            await task  # propagates its exception
            pending_tasks.remove(task)
            semaphore.release()
        await producer_task
    finally:
        for task in pending_tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # marks the exception as retrieved, so that asyncio does not log it


async def prioritize_first[Result](
    results: AsyncGenerator[Result, None], is_first: bool, first_result_ready: asyncio.Event
) -> AsyncGenerator[Result, None]:
    """Yield from `results`, waiting for `first_result_ready` before starting unless `is_first`.

    Of the generators that use the same event, the first runs alone until it yields or ends. Batching it with the
    others would increase the time to the first result.
    """
    if not is_first:
        await first_result_ready.wait()
    try:
        async with aclosing(results):
            async for result in results:
                first_result_ready.set()
                yield result
    finally:
        first_result_ready.set()


async def iterate_in_thread[Item](items: Iterator[Item]) -> AsyncGenerator[Item, None]:
    """Advance a blocking iterator in a worker thread. Its items must not be None."""
    while (item := await asyncio.to_thread(lambda: next(items, None))) is not None:
        yield item


async def _iterate_async[Item](items: Iterable[Item]) -> AsyncGenerator[Item, None]:
    for item in items:
        yield item
