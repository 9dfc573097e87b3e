"""The cases of `omnimask bench`: combinations of task, input size, profile, interface and client count."""

import gc
import math
import statistics
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from multiprocessing import get_context
from typing import Any, NamedTuple, Self, cast

import uvicorn

from omnimask.bench.http_clients import HOST, HttpRequest, send_requests
from omnimask.bench.inputs import INPUT_SIZES, RequestFactory
from omnimask.bench.load_generator import RequestTiming, compute_percentile, compute_throughput, run_clients
from omnimask.bench.roofline import Roofline
from omnimask.bench.timing import Trace, record_trace
from omnimask.engine.engine import Engine
from omnimask.engine.request import Canvas, DenoiseOutput
from omnimask.engine.sampling_params import SamplingParams
from omnimask.errors import StartupError
from omnimask.omni import Omni
from omnimask.server.app import create_app

type EngineJobs = list[tuple[Canvas, SamplingParams]]  # everything that one request submitted to the engine


class BenchmarkCase(NamedTuple):
    task: str
    input_size: str
    profile: str
    interface: str  # "engine", "http" or "websocket"
    client_count: int


@dataclass(frozen=True)
class BenchmarkResult:
    request_count: int
    median_ms: float
    p95_ms: float
    first_audio_ms: float | None  # the median time to first audio
    requests_per_second: float
    passes_per_request: float
    stages_ms: dict[str, float]  # the mean time of a request in each stage
    overhead_ms: float | None  # the median time in which no stage runs; None with more than one client
    roofline_ratio: float | None  # the backbone's time divided by its roofline bound

    @classmethod
    def from_measurements(
        cls, case: BenchmarkCase, timings: Sequence[RequestTiming], trace: Trace, roofline: Roofline
    ) -> Self:
        request_count = len(timings)
        stage_seconds = trace.sum_stage_seconds()
        latencies_ms = [1e3 * (timing.end_time - timing.start_time) for timing in timings]
        first_audio_ms = [
            1e3 * (timing.first_audio_time - timing.start_time) for timing in timings if timing.first_audio_time
        ]

        overhead_ms = None
        if case.client_count == 1:
            idle_ms = [1e3 * trace.compute_idle_seconds(timing.start_time, timing.end_time) for timing in timings]
            overhead_ms = statistics.median(idle_ms)
        roofline_ratio = None
        if trace.passes:
            roofline_ratio = stage_seconds["backbone"] / sum(map(roofline.compute_min_seconds, trace.passes))

        return cls(
            request_count=request_count,
            median_ms=statistics.median(latencies_ms),
            p95_ms=compute_percentile(latencies_ms, 0.95),
            first_audio_ms=statistics.median(first_audio_ms) if first_audio_ms else None,
            requests_per_second=compute_throughput(timings),
            passes_per_request=sum(pass_stats.job_count for pass_stats in trace.passes) / request_count,
            stages_ms={stage: 1e3 * seconds / request_count for stage, seconds in stage_seconds.items()},
            overhead_ms=overhead_ms,
            roofline_ratio=roofline_ratio,
        )


class RecordingEngine:
    """A proxy for an `Engine` that can record submitted jobs, so that the "engine" interface can replay them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._recorded_jobs: EngineJobs | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, canvas: Canvas, params: SamplingParams) -> Future[DenoiseOutput]:
        if self._recorded_jobs is not None:
            # The callback belongs to the original request, and must not run on replay.
            self._recorded_jobs.append((replace(canvas, on_step=None), params))
        return self._engine.submit(canvas, params)

    @contextmanager
    def record_jobs(self) -> Iterator[EngineJobs]:
        """Yield a list that receives every job submitted inside the block."""
        self._recorded_jobs = []
        try:
            yield self._recorded_jobs
        finally:
            self._recorded_jobs = None


def build_cases(
    tasks: Sequence[str],
    input_sizes: Sequence[str],
    profiles: Sequence[str],
    interfaces: Sequence[str],
    client_counts: Collection[int],
) -> list[BenchmarkCase]:
    """Return the valid combinations of the arguments.

    Only "speak" has a websocket interface. A long input fills a batch by itself, so it runs only with the lowest
    client count.
    """
    combinations = product(tasks, input_sizes, profiles, interfaces, sorted(client_counts))
    return [
        case
        for case in map(BenchmarkCase._make, combinations)
        if case.input_size in INPUT_SIZES[case.task]
        and (case.interface != "websocket" or case.task == "speak")
        and (case.input_size == "short" or case.client_count == min(client_counts))
    ]


def measure_cases(
    omni: Omni,
    request_factory: RequestFactory,
    cases: Sequence[BenchmarkCase],
    min_request_count: int,
    roofline: Roofline,
) -> Iterator[tuple[BenchmarkCase, BenchmarkResult]]:
    """Serve `omni` and measure each case. `min_request_count` is rounded up to a multiple of the client count."""
    engine = omni.context.engine
    recording_engine = RecordingEngine(engine)
    served_omni = copy(omni)
    served_omni.context = replace(omni.context, engine=cast(Engine, recording_engine))
    api_key = omni.settings.api_key
    headers = {"Authorization": f"Bearer {api_key.get_secret_value()}"} if api_key else {}

    def send_to_server(interface: str, client_count: int, requests: list[HttpRequest]) -> list[RequestTiming]:
        return client_process.submit(send_requests, interface, port, headers, client_count, requests).result()

    @cache
    def record_jobs(task: str, input_size: str, profile: str) -> EngineJobs:
        """Send one untimed request, which also warms up its code path, and return the jobs that it submitted."""
        request = request_factory.build_request(task, input_size, profile)
        with recording_engine.record_jobs() as jobs:
            send_to_server("http", 1, [request])
        return jobs

    def replay_jobs(jobs: EngineJobs) -> None:
        for future in engine.submit_all(jobs):
            future.result()

    def measure_case(case: BenchmarkCase) -> BenchmarkResult:
        jobs = record_jobs(case.task, case.input_size, case.profile)
        request_count = math.ceil(min_request_count / case.client_count) * case.client_count
        if case.interface == "engine":
            with record_trace(engine.stats) as trace:
                timings = run_clients([replay_jobs] * case.client_count, [jobs] * request_count)
        else:
            requests = [
                request_factory.build_request(case.task, case.input_size, case.profile) for _ in range(request_count)
            ]
            with record_trace(engine.stats) as trace:
                timings = send_to_server(case.interface, case.client_count, requests)
        return BenchmarkResult.from_measurements(case, timings, trace, roofline)

    with (
        _serve_in_thread(served_omni) as port,
        ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as client_process,
    ):
        for case in cases:
            if engine.transformer.device.type == "cuda":
                measure_case(case)  # a warm-up: these batch shapes may need new CUDA graphs
            yield case, measure_case(case)


@contextmanager
def _serve_in_thread(omni: Omni) -> Iterator[int]:
    """Run a server in this process, so that its `StatsCollector` can be subscribed to, and yield its port."""
    config = uvicorn.Config(
        create_app(omni), host=HOST, port=0, ws_per_message_deflate=False, log_config=None, access_log=False
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, name="omnimask-server", daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise StartupError("The server did not start.")
        time.sleep(0.01)
    gc.freeze()  # matches the garbage collector configuration of `omnimask serve`
    try:
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        gc.unfreeze()
        server.should_exit = True
        thread.join()
