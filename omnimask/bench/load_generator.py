"""A closed-loop load generator: each client sends its next request as soon as it has the previous response."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import NamedTuple

# Sends a request and blocks until the response is complete. Returns the timestamp of its first audio, if it has any.
type Client[Request] = Callable[[Request], float | None]


class RequestTiming(NamedTuple):
    """Timestamps from `time.perf_counter`, which are comparable across the processes of a machine."""

    start_time: float
    end_time: float
    first_audio_time: float | None


def run_clients[Request](clients: Sequence[Client[Request]], requests: Sequence[Request]) -> list[RequestTiming]:
    """Run each client in its own thread, with `requests` assigned round-robin."""
    start_barrier = Barrier(len(clients))

    def run_client(client_index: int) -> list[RequestTiming]:
        timings = []
        start_barrier.wait()
        for request in requests[client_index :: len(clients)]:
            start_time = time.perf_counter()
            first_audio_time = clients[client_index](request)
            timings.append(RequestTiming(start_time, time.perf_counter(), first_audio_time))
        return timings

    with ThreadPoolExecutor(len(clients)) as executor:
        return [timing for timings in executor.map(run_client, range(len(clients))) for timing in timings]


def compute_throughput(timings: Sequence[RequestTiming]) -> float:
    """Return the number of requests per second."""
    elapsed_seconds = max(timing.end_time for timing in timings) - min(timing.start_time for timing in timings)
    return len(timings) / elapsed_seconds


def compute_percentile(values: Sequence[float], fraction: float) -> float:
    """Return the nearest-rank percentile, which is always one of `values`."""
    return sorted(values)[math.ceil(fraction * len(values)) - 1]
