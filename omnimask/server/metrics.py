"""The server's Prometheus metrics."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from omnimask.engine.engine import Engine
from omnimask.server.state import ServerState
from omnimask.stats import PassStats, Stage

NAMESPACE = "omnimask"
DURATION_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1_800)
TOKEN_COUNT_BUCKETS = tuple(2**exponent for exponent in range(4, 15))
JOB_COUNT_BUCKETS = tuple(2**exponent for exponent in range(9))


class ServerMetrics:
    """The metrics of one app, in a registry of their own."""

    def __init__(self, engine: Engine, server_state: ServerState) -> None:
        self._stats = engine.stats
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        self.requests = self._add_counter("requests", "Completed requests and websockets.", labels=("route", "status"))
        self.errors = self._add_counter(
            "errors", "Errors by status code, or `midway` after the status was sent.", labels=("route", "kind")
        )
        self.request_seconds = self._add_histogram(
            "request_seconds", "Time to the last byte of a response.", DURATION_BUCKETS, labels=("route",)
        )
        self.first_audio_seconds = self._add_histogram(
            "first_audio_seconds", "Time to the first audio of a response.", DURATION_BUCKETS, labels=("route",)
        )
        stage_seconds = self._add_histogram(
            "stage_seconds", "Duration of one batch in the backbone or a codec.", DURATION_BUCKETS, labels=("stage",)
        )
        self._get_stage_histogram = cache(stage_seconds.labels)  # called on every step
        self._pass_tokens = self._add_histogram("pass_tokens", "Tokens in a forward pass.", TOKEN_COUNT_BUCKETS)
        self._pass_jobs = self._add_histogram("pass_jobs", "Jobs in a forward pass.", JOB_COUNT_BUCKETS)

        self._add_gauge("open_requests", "Active requests and websockets.", lambda: len(server_state.active_requests))
        self._add_gauge("queue_jobs", "Running and queued jobs in the engine.", lambda: engine.job_count)
        self._add_gauge(
            "step_seconds", "Age of the oldest running step or codec batch.", lambda: self._stats.busy_seconds
        )
        self._add_gauge("ready", "1 while the server accepts requests.", lambda: not server_state.not_ready_reason)
        self._add_gauge("loop_tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))

    def subscribe_to_stats(self) -> AbstractContextManager[None]:
        """Return a context manager that records the engine's forward passes and every stage's duration."""
        return self._stats.subscribe(self._record_pass, self._record_stage)

    def _record_stage(self, stage: Stage, seconds: float) -> None:
        self._get_stage_histogram(stage).observe(seconds)

    def _record_pass(self, pass_stats: PassStats) -> None:
        self._pass_tokens.observe(pass_stats.token_count)
        self._pass_jobs.observe(pass_stats.job_count)

    def _add_counter(self, name: str, description: str, labels: Sequence[str]) -> Counter:
        return Counter(name, description, labels, namespace=NAMESPACE, registry=self.registry)

    def _add_histogram(
        self, name: str, description: str, buckets: Sequence[float], labels: Sequence[str] = ()
    ) -> Histogram:
        return Histogram(name, description, labels, namespace=NAMESPACE, registry=self.registry, buckets=buckets)

    def _add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(name, description, namespace=NAMESPACE, registry=self.registry).set_function(get_value)
