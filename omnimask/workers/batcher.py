"""Dynamic batching of concurrent calls to a codec."""

import asyncio
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def create_codec_executor(device: torch.device) -> ThreadPoolExecutor:
    """Create a single-thread executor. On a GPU it has its own CUDA stream, so it overlaps with the backbone."""

    def initialize_cuda_stream() -> None:
        torch.cuda.set_device(device.index or 0)
        stream = torch.cuda.Stream(priority=-1)  # high priority: codec work is short and latency-sensitive
        stream.wait_stream(torch.cuda.default_stream())  # the weights were written on the default stream
        torch.cuda.set_stream(stream)

    initializer = initialize_cuda_stream if device.type == "cuda" else None
    return ThreadPoolExecutor(max_workers=1, thread_name_prefix="omnimask-codec", initializer=initializer)


def get_max_batch_size(device: torch.device, max_gpu_batch_size: int) -> int:
    """Return 1 on a CPU, where one item already uses all cores and batching would only add latency."""
    return 1 if device.type == "cpu" else max_gpu_batch_size


class Batcher[Item, Result]:
    """Batch queued calls, up to `max_batch_size`. There is no batching delay.

    One batch runs at a time, which bounds memory. A failed batch is split in half and retried until only the failing
    item gets the exception, so `process_batch` must leave its items unmodified when it raises.
    """

    def __init__(
        self, process_batch: Callable[[list[Item]], Sequence[Result]], max_batch_size: int, executor: ThreadPoolExecutor
    ) -> None:
        self._process_batch = process_batch
        self._max_batch_size = max_batch_size
        self._executor = executor
        self._queue: deque[tuple[Item, Future[Result]]] = deque()

    async def __call__(self, item: Item) -> Result:
        future: Future[Result] = Future()
        self._queue.append((item, future))
        self._executor.submit(self._run_next_batch)
        return await asyncio.wrap_future(future)

    def _run_next_batch(self) -> None:
        batch: list[tuple[Item, Future[Result]]] = []
        while self._queue and len(batch) < self._max_batch_size:
            item, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                batch.append((item, future))
        if batch:
            self._run_batch(batch)

    def _run_batch(self, batch: list[tuple[Item, Future[Result]]]) -> None:
        try:
            results = self._process_batch([item for item, _ in batch])
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # frees the failed batch's tensors
            if len(batch) == 1:
                _, future = batch[0]
                future.set_exception(error)
            else:
                midpoint = len(batch) // 2
                self._run_batch(batch[:midpoint])
                self._run_batch(batch[midpoint:])
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
