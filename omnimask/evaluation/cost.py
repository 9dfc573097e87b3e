"""The forward passes, FLOPs and wall-clock time that inference takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from omnimask.stats import PassStats, StatsCollector


@dataclass
class InferenceCost:
    pass_count: int = 0  # a batched pass counts once for each of its jobs
    flops: int = 0
    seconds: float = 0.0

    @contextmanager
    def measure(self, stats: StatsCollector) -> Iterator[None]:
        """Accumulate the duration of the block, and every pass that is reported to `stats` inside it."""
        start = time.perf_counter()
        with stats.subscribe(self._add_pass):
            yield
        self.seconds += time.perf_counter() - start

    def _add_pass(self, pass_stats: PassStats) -> None:
        self.pass_count += pass_stats.job_count
        self.flops += pass_stats.flops
