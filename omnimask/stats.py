"""Timing and throughput statistics. The engine and the codecs report them; metrics and benchmarks subscribe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

Stage = Literal["backbone", "speech_encoder", "speech_decoder", "image_encoder", "image_decoder", "voice_activity"]


class PassStats(NamedTuple):
    """The size of one forward pass of the backbone over a batch."""

    job_count: int
    token_count: int  # tokens processed by the layers
    logit_row_count: int  # rows processed by the LM head
    flops: int  # floating-point operations in the matmuls and attention


PassListener = Callable[[PassStats], None]
StageListener = Callable[[Stage, float], None]  # receives the duration in seconds


class StatsCollector:
    """Dispatches statistics to listeners. They run on the thread that did the work, so they must not block."""

    def __init__(self) -> None:
        self.stage_listeners: list[StageListener] = []
        self.pass_listeners: list[PassListener] = []
        self._start_times: dict[object, float] = {}  # one entry per stage in progress, on any thread

    @property
    def busy_seconds(self) -> float:
        """The age of the oldest denoising step or codec batch in progress, or 0 if there is none."""
        start_times = self._start_times.copy().values()
        return time.perf_counter() - min(start_times) if start_times else 0.0

    @contextmanager
    def subscribe(self, on_pass: PassListener, on_stage: StageListener = lambda stage, seconds: None) -> Iterator[None]:
        """Register both listeners for the duration of the context."""
        self.pass_listeners.append(on_pass)
        self.stage_listeners.append(on_stage)
        try:
            yield
        finally:
            self.pass_listeners.remove(on_pass)
            self.stage_listeners.remove(on_stage)

    @contextmanager
    def time_stage(self, stage: Stage) -> Iterator[None]:
        """Report the duration of a block or a decorated function to the stage listeners, unless it raises."""
        key = object()
        self._start_times[key] = time.perf_counter()
        try:
            yield
            seconds = time.perf_counter() - self._start_times[key]
            for listener in self.stage_listeners:
                listener(stage, seconds)
        finally:
            del self._start_times[key]

    def record_pass(self, pass_stats: PassStats) -> None:
        for listener in self.pass_listeners:
            listener(pass_stats)
