"""Run the soak test, print each target with its measured value, and exit with status 1 if any is missed."""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from omnimask.settings import Limits
from scripts.soak import clients
from tests.support.server import Server, serve

CLIENT_COUNT = 32
BURST_FACTOR = 10  # the burst's size as a multiple of `max_requests`
CATEGORY_WEIGHTS = {"task": 8, "disconnect": 1, "invalid file": 1}
MEMORY_INTERVAL_COUNT = 10  # the run is split into equal intervals, and each reports its median RSS
WARM_UP_INTERVAL_COUNT = 2
LEAK_METRICS = ("omnimask_open_requests", "omnimask_queue_jobs", "omnimask_loop_tasks")
LOG_PATH = Path("runs/soak.log")

type Outcomes = Counter[tuple[str, str]]  # by category and outcome


class TargetResult(NamedTuple):
    target: str
    value: str
    is_met: bool


def build_cases(server: Server, scene_count: int) -> dict[str, list[clients.Case]]:
    """Return cases by category. Task cases that fail on an idle server are model errors, so they are excluded."""
    random = Random(0)
    task_cases = [case for _ in range(scene_count) for case in clients.generate_task_cases(server, random)]
    passing_cases = [case for case in task_cases if case()]
    print(f"Without load, {len(passing_cases)} of {len(task_cases)} tasks pass. The clients send those.", flush=True)
    return {
        "task": passing_cases,
        "disconnect": list(clients.generate_disconnect_cases(server, random)),
        "invalid file": list(clients.generate_invalid_file_cases(server, random)),
    }


def run_load(server: Server, cases: dict[str, list[clients.Case]], duration_seconds: float) -> Outcomes:
    """Run all clients for `duration_seconds`, with one burst at the midpoint."""
    deadline = time.monotonic() + duration_seconds

    def run_client(seed: int) -> Outcomes:
        random = Random(seed)
        outcomes: Outcomes = Counter()
        while time.monotonic() < deadline:
            (category,) = random.choices(list(CATEGORY_WEIGHTS), list(CATEGORY_WEIGHTS.values()))
            outcome = clients.run_case(random.choice(cases[category]))
            outcomes[category, outcome] += 1
            if outcome == "429":
                time.sleep(1)  # the value of `Retry-After`
        return outcomes

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        client_outcomes = pool.map(run_client, range(CLIENT_COUNT))
        time.sleep(duration_seconds / 2)
        burst_outcomes = asyncio.run(clients.send_burst(server, BURST_FACTOR * Limits().max_requests))
        return sum(client_outcomes, Counter(("burst", outcome) for outcome in burst_outcomes))


def count_leaks(server: Server, idle_values: list[float]) -> list[int]:
    """Return each of `LEAK_METRICS` minus its idle value, allowing ten seconds to detect the last disconnects."""
    for _ in range(20):
        leaks = [int(server.get_metric(name) - idle) for name, idle in zip(LEAK_METRICS, idle_values, strict=True)]
        if not any(leaks):
            break
        time.sleep(0.5)
    return leaks


def evaluate_outcomes(outcomes: Outcomes) -> list[TargetResult]:
    accepted_counts: Counter[str] = Counter()
    for (category, outcome), count in outcomes.items():
        if outcome != "429":
            accepted_counts[category] += count

    log_lines = LOG_PATH.read_text().splitlines()
    logged_count = sum(line.startswith("{") and '"level": "error"' in line for line in log_lines)
    failed_count = sum(count for (_, outcome), count in outcomes.items() if outcome.startswith("5"))
    has_errors = bool(failed_count or logged_count)
    results = [TargetResult("No 5xx", f"{failed_count} received, {logged_count} errors logged", not has_errors)]

    expectations = {"task": "answered correctly", "invalid file": "rejected with 400", "disconnect": "completed"}
    for category, expectation in expectations.items():
        correct_count = outcomes[category, "correct"]
        value = f"{correct_count:,} of {accepted_counts[category]:,}"
        is_met = 0 < correct_count == accepted_counts[category]
        results.append(TargetResult(f"Every accepted {category} {expectation}", value, is_met))

    rejected_count = outcomes["burst", "429"]
    correct_count = outcomes["burst", "correct"]
    value = f"{rejected_count:,} got 429; of the other {accepted_counts['burst']:,}, {correct_count:,} were correct"
    is_met = rejected_count > 0 and 0 < correct_count == accepted_counts["burst"]
    return [*results, TargetResult(f"A burst at {BURST_FACTOR} times capacity gets 429", value, is_met)]


def evaluate_probes(probes: np.ndarray) -> list[TargetResult]:
    elapsed_fractions, status_codes, latencies, resident_bytes = probes.T
    median_ms, p99_ms, max_ms = np.percentile(1_000 * latencies, [50, 99, 100])
    health_value = f"{p99_ms:.1f} ms (median {median_ms:.1f}, maximum {max_ms:.0f}; {len(probes):,} probes)"

    intervals = (MEMORY_INTERVAL_COUNT * elapsed_fractions).astype(int)
    megabytes = np.array(
        [np.median(resident_bytes[intervals == index]) / 1e6 for index in range(MEMORY_INTERVAL_COUNT)]
    )
    drift = np.abs(megabytes[WARM_UP_INTERVAL_COUNT:] / megabytes[WARM_UP_INTERVAL_COUNT] - 1).max()
    memory_value = f"{drift:.1%} (MB in each tenth: {' '.join(f'{size:.0f}' for size in megabytes)})"
    return [
        TargetResult("/health p99 under 50 ms", health_value, p99_ms < 50 and (status_codes == 200).all()),
        TargetResult("Memory flat within 5% after warm-up", memory_value, drift <= 0.05),
    ]


def run_soak_test(minutes: float) -> bool:
    """Return whether every target is met."""
    torch.set_num_threads(1)  # image scoring must not compete with the server for CPU cores
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(16_384, max_open_files), max_open_files))  # for the burst
    LOG_PATH.parent.mkdir(exist_ok=True)
    with LOG_PATH.open("w") as log, serve("--model", "nano", log=log) as server:
        idle_values = [server.get_metric(name) for name in LEAK_METRICS]
        cases = build_cases(server, scene_count=2 + int(minutes))
        command = [sys.executable, "-m", "scripts.soak.prober", server.address[1], server.pid, 60 * minutes]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as prober:
            outcomes = run_load(server, cases, 60 * minutes)
            probes = np.array(json.loads(prober.communicate()[0]))
        leaks = count_leaks(server, idle_values)

    results = evaluate_outcomes(outcomes) + evaluate_probes(probes)
    results.append(TargetResult("No leaks", "{} requests, {} jobs, {} tasks".format(*leaks), not any(leaks)))
    counts = (f"{category} {outcome} {count:,}" for (category, outcome), count in sorted(outcomes.items()))
    print("Outcomes:", "; ".join(counts))
    for result in results:
        print(f"{'met   ' if result.is_met else 'MISSED'} {result.target:48} {result.value}")
    print(f"The server's log is {LOG_PATH}.")
    return all(result.is_met for result in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    sys.exit(not run_soak_test(parser.parse_args().minutes))
