"""Run the GPU tests, nano's round trips and the speed targets, and write one Markdown report.

A part that fails or times out is reported, and the other parts still run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

# The checks run concurrently and the benchmark runs alone, so the whole report takes under eight minutes.
CHECK_TIMEOUT_SECONDS = 200
BENCHMARK_TIMEOUT_SECONDS = 270
MAX_TEST_WORKERS = 8
ROUND_TRIP_SETTINGS = [("float32", "standard"), ("bfloat16", "standard"), ("bfloat16", "fast")]
MAX_OUTPUT_LINES = 200


@dataclass(frozen=True)
class PartResult:
    name: str
    status: str
    duration_seconds: float
    output: str


def run_part(name: str, arguments: list[str], timeout_seconds: float, **environment: str) -> PartResult:
    """Run Python with `arguments`. On a timeout, kill its process group so that no worker keeps using the GPU."""
    start = time.monotonic()
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], stdout=log, stderr=log, env=os.environ | environment, process_group=0
        )
        try:
            exit_code = process.wait(timeout_seconds)
            status = "passed" if exit_code == 0 else f"failed with exit code {exit_code}"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        output = "".join(log.readlines()[-MAX_OUTPUT_LINES:])
    result = PartResult(name, status, time.monotonic() - start, output)
    print(f"{name}: {status} after {result.duration_seconds:.0f} s", flush=True)
    return result


def run_checks() -> list[PartResult]:
    worker_count = min(MAX_TEST_WORKERS, os.cpu_count() or 1)
    parts = {"Tests": ["-m", "pytest", "tests/core", "-q", "--tb=short", f"--numprocesses={worker_count}"]}
    for dtype, profile in ROUND_TRIP_SETTINGS:
        parts[f"Nano's round trips, {dtype}, {profile}"] = ["-m", "scripts.gpu.round_trips", dtype, profile]
    with ThreadPoolExecutor(len(parts)) as pool:
        futures = [
            pool.submit(run_part, name, arguments, CHECK_TIMEOUT_SECONDS, OMP_NUM_THREADS="2")
            for name, arguments in parts.items()
        ]
        return [future.result() for future in futures]


def format_report(results: list[PartResult], target_rows: list[dict]) -> str:
    lines = ["# GPU report", "", "| Part | Status | Seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.status} | {result.duration_seconds:.0f} |" for result in results]
    missed_cases = [row["case"] for row in target_rows if row["met"] is False]
    if missed_cases:
        lines += ["", "Missed targets:", "", *(f"- {case}" for case in missed_cases)]
    for result in results:
        lines += ["", f"## {result.name}", "", "```", result.output.strip(), "```"]
    for row in target_rows:
        if row["kernels"]:
            lines += ["", f"## Costliest kernels: {row['case']}", "", "| ms | Calls | Kernel |", "|---|---|---|"]
        for kernel in row["kernels"]:
            lines.append(f"| {kernel['total_ms']:.2f} | {kernel['call_count']:,} | `{kernel['name']}` |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.gpu", description=__doc__)
    parser.add_argument("--output", "-o", type=Path, default=Path("runs/gpu-report.md"), help="default: %(default)s")
    report_path = parser.parse_args().output
    report_path.parent.mkdir(parents=True, exist_ok=True)

    results = run_checks()
    report_path.write_text(format_report(results, []))
    with TemporaryDirectory() as directory:
        targets_path = Path(directory, "targets.json")
        arguments = ["-m", "omnimask.bench.targets", "--device", "cuda", "--output", str(targets_path)]
        results.append(run_part("Speed targets", arguments, BENCHMARK_TIMEOUT_SECONDS))
        target_rows = json.loads(targets_path.read_bytes())["rows"] if targets_path.exists() else []
    report_path.write_text(format_report(results, target_rows))

    print(f"The report is in {report_path}.")
    sys.exit(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    main()
