"""Per-kernel GPU time of a function, from PyTorch's profiler."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import ProfilerActivity, profile

MAX_NAME_LENGTH = 120  # C++ kernel names include their template arguments


@dataclass(frozen=True)
class KernelTime:
    name: str
    call_count: int
    total_ms: float


def profile_kernels(function: Callable[[], object]) -> list[KernelTime]:
    """Return the kernels that `function` runs on any thread, CUDA graph replays included, by descending total time."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()

    # Exporting and parsing the trace is much faster than `profiler.key_averages()`.
    with TemporaryDirectory() as directory:
        trace_path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(trace_path))
        events = json.loads(trace_path.read_bytes())["traceEvents"]

    call_counts: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in events:
        if event.get("cat") == "kernel":
            call_counts[event["name"]] += 1
            microseconds[event["name"]] += event["dur"]
    return [
        KernelTime(name[:MAX_NAME_LENGTH], call_counts[name], total / 1e3) for name, total in microseconds.most_common()
    ]
