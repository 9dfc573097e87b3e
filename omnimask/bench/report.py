"""The output of `omnimask bench` and `omnimask.bench.targets`. The JSON keys are a public interface."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omnimask.bench.roofline import Roofline
from omnimask.bench.target_result import TargetResult

if TYPE_CHECKING:  # `grid` imports the web stack, which `omnimask.bench.targets` must run without
    from omnimask.bench.grid import BenchmarkCase, BenchmarkResult

COLUMN_FORMATS = {  # by heading
    "task": "<17",
    "input": "<6",
    "profile": "<10",
    "via": "<10",
    "clients": ">7",
    "median": ">10",
    "p95": ">10",
    "first audio": ">12",
    "per sec": ">9",
    "passes": ">7",
    "outside": ">8",
    "x floor": ">8",
}


def serialize_result(case: "BenchmarkCase", result: "BenchmarkResult") -> dict[str, Any]:
    return {
        "task": case.task,
        "input": case.input_size,
        "profile": case.profile,
        "via": case.interface,
        "clients": case.client_count,
        "requests": result.request_count,
        "median_ms": result.median_ms,
        "p95_ms": result.p95_ms,
        "first_audio_ms": result.first_audio_ms,
        "requests_per_second": result.requests_per_second,
        "passes": result.passes_per_request,
        "stages_ms": result.stages_ms,
        "outside_ms": result.overhead_ms,
        "over_floor": result.roofline_ratio,
    }


def serialize_roofline(roofline: Roofline) -> dict[str, float]:
    return {
        "flops_per_second": roofline.flops_per_second,
        "bytes_per_second": roofline.bytes_per_second,
        "layer_bytes": roofline.layer_bytes,
    }


def serialize_target_result(result: TargetResult) -> dict[str, Any]:
    return {
        "case": result.case,
        "figure": result.value,
        "unit": result.unit,
        "bound": result.bound,
        "target": result.target,
        "parts": result.components,
        "kernels": [
            {"name": kernel.name, "call_count": kernel.call_count, "total_ms": kernel.total_ms}
            for kernel in result.kernels
        ],
    }


def format_table_header(metadata: Mapping[str, Any], roofline: Roofline) -> str:
    """Return two lines: the model and hardware, then the column headings."""
    fields = [f"{name} {value}" for name, value in metadata.items()]
    gigaflops = roofline.flops_per_second / 1e9
    gigabytes = roofline.bytes_per_second / 1e9
    fields.append(f"floor of {gigaflops:,.0f} GFLOP/s and {gigabytes:,.0f} GB/s")
    headings = "".join(format(heading, column_format) for heading, column_format in COLUMN_FORMATS.items())
    return f"{', '.join(fields)}\n{headings}  stages (times are in ms per request)"


def format_table_row(case: "BenchmarkCase", result: "BenchmarkResult") -> str:
    values = {
        "task": case.task,
        "input": case.input_size,
        "profile": case.profile,
        "via": case.interface,
        "clients": case.client_count,
        "median": _format_number(result.median_ms),
        "p95": _format_number(result.p95_ms),
        "first audio": _format_number(result.first_audio_ms),
        "per sec": _format_number(result.requests_per_second, precision=2),
        "passes": _format_number(result.passes_per_request),
        "outside": _format_number(result.overhead_ms),
        "x floor": _format_number(result.roofline_ratio, precision=2),
    }
    columns = "".join(format(values[heading], column_format) for heading, column_format in COLUMN_FORMATS.items())
    stages = ", ".join(f"{stage} {_format_number(duration_ms)}" for stage, duration_ms in result.stages_ms.items())
    return f"{columns}  {stages}"


def _format_number(value: float | None, precision: int = 1) -> str:
    return "-" if value is None else f"{value:,.{precision}f}"
