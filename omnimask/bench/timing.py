"""Device-synchronized timers, and traces of the stages and passes that a `StatsCollector` reports."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from omnimask.stats import PassStats, Stage, StatsCollector


def measure_seconds(
    function: Callable[[], object], device: torch.device, repeats: int = 1, warmup_count: int = 0
) -> float:
    """Return the median duration of `repeats` calls of `function`. `device` is synchronized before and after each."""
    synchronize = torch.get_device_module(device).synchronize
    durations = []
    for _ in range(warmup_count + repeats):
        synchronize(device)
        start = time.perf_counter()
        function()
        synchronize(device)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[warmup_count:])


class StageSpan(NamedTuple):
    """One execution of a stage, with timestamps from `time.perf_counter`."""

    stage: Stage
    start: float
    end: float


@dataclass
class Trace:
    spans: list[StageSpan] = field(default_factory=list)
    passes: list[PassStats] = field(default_factory=list)

    def sum_stage_seconds(self) -> dict[Stage, float]:
        """Return the total seconds of each stage. Stages overlap, so their sum may exceed the elapsed time."""
        totals: dict[Stage, float] = {}
        for stage, start, end in self.spans:
            totals[stage] = totals.get(stage, 0) + end - start
        return totals

    def compute_idle_seconds(self, start: float, end: float) -> float:
        """Return the seconds between the timestamps `start` and `end` during which no stage ran."""
        idle_seconds = 0.0
        busy_until = start
        for span in sorted(self.spans, key=lambda span: span.start):
            idle_seconds += max(min(span.start, end) - busy_until, 0)
            busy_until = max(busy_until, span.end)
        return idle_seconds + max(end - busy_until, 0)


@contextmanager
def record_trace(stats: StatsCollector) -> Iterator[Trace]:
    """Yield a trace that receives every stage and pass that is reported to `stats` inside the block."""
    trace = Trace()

    def record_span(stage: Stage, seconds: float) -> None:
        now = time.perf_counter()
        trace.spans.append(StageSpan(stage, now - seconds, now))

    _wait_until_idle(stats)
    with stats.subscribe(trace.passes.append, record_span):
        yield trace
        _wait_until_idle(stats)


def _wait_until_idle(stats: StatsCollector) -> None:
    """Wait for running stages to finish: a step resolves its future shortly before it reports its duration."""
    while stats.busy_seconds:
        time.sleep(0.001)


def get_hardware_info(device: torch.device) -> dict[str, Any]:
    """Return the hardware fields of a JSON report. The keys are a public interface."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    return {"device": name, "cores": os.cpu_count(), "threads": torch.get_num_threads(), "torch": torch.__version__}
