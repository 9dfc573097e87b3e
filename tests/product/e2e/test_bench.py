import json
from itertools import product
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

from omnimask.bench import gpu_targets
from omnimask.bench.grid import BenchmarkCase, build_cases
from omnimask.bench.timing import StageSpan, Trace
from omnimask.cli import app
from omnimask.settings import Settings


def run_bench(options):
    return CliRunner().invoke(app, ["bench", *options.split()], catch_exceptions=False)


def collect_results(options):
    """Run `omnimask bench`, and return its JSON results by case."""
    result = run_bench(f"{options} -o -")
    assert result.exit_code == 0, result.stderr
    return {
        BenchmarkCase(row["task"], row["input"], row["profile"], row["via"], row["clients"]): row
        for row in json.loads(result.stdout)["results"]
    }


def test_speech_on_nano_through_every_interface(monkeypatch):
    monkeypatch.setenv("OMNIMASK_API_KEY", "secret")
    rows = collect_results("--model nano --tasks speak --inputs short --profiles standard --clients 1,2 --requests 1")
    expected_cases = list(product(("engine", "http", "websocket"), (1, 2)))
    assert [(case.interface, case.client_count) for case in rows] == expected_cases

    for case, row in rows.items():
        assert row["requests"] == case.client_count
        assert row["passes"] > 1
        assert row["over_floor"] > 0
        if case.interface == "engine":
            assert set(row["stages_ms"]) == {"backbone"}
            assert row["first_audio_ms"] is None
        else:
            assert set(row["stages_ms"]) == {"backbone", "speech_decoder"}
            assert 0 < row["first_audio_ms"] <= row["median_ms"]
        if case.client_count == 1:
            # Stage times plus overhead may exceed the latency, because the last step can end after the response.
            accounted_ms = row["outside_ms"] + sum(row["stages_ms"].values())
            assert 0 < row["outside_ms"] < row["median_ms"] <= accounted_ms + 1e-3


@pytest.mark.slow
def test_random_model_runs_every_task_on_fixed_canvases():
    options = "--inputs short --profiles reference,fast --via http --clients 1 --requests 1"
    rows = collect_results(f"--model random-small {options}")
    assert len(rows) == 12
    assert [rows[task, "short", "reference", "http", 1]["passes"] for task in ("transcribe", "speak")] == [25, 25]
    assert [rows[task, "short", "fast", "http", 1]["passes"] for task in ("draw", "ask")] == [5, 8]
    # Each request has a new image; a cached one would skip the encoder.
    assert all("image_encoder" in row["stages_ms"] for case, row in rows.items() if case.task == "ask")


def test_diffa_runs_only_supported_tasks():
    rows = collect_results("--model random-diffa-small --profiles fast --via http --clients 1 --requests 1")
    expected_cases = list(product(("transcribe", "ask-about-audio"), ("short", "long")))
    assert [(case.task, case.input_size) for case in rows] == expected_cases
    assert rows["ask-about-audio", "long", "fast", "http", 1]["passes"] == 8
    assert all("speech_encoder" in row["stages_ms"] for row in rows.values())


def test_long_inputs_use_lowest_client_count():
    cases = build_cases(["speak", "draw"], ["long"], ["fast"], ["http", "websocket"], client_counts={32, 8})
    assert cases == [BenchmarkCase("speak", "long", "fast", interface, 8) for interface in ("http", "websocket")]


@pytest.mark.parametrize("seed", range(20))
def test_idle_time_counts_overlapping_stages_once(seed):
    rng = Random(seed)
    spans = [StageSpan("backbone", start, start + rng.randint(0, 15)) for start in rng.choices(range(85), k=8)]
    is_busy = np.zeros(100, bool)
    for span in spans:
        is_busy[span.start : span.end] = True
    start, end = sorted(rng.choices(range(100), k=2))
    assert Trace(spans).compute_idle_seconds(start, end) == (~is_busy[start:end]).sum()


def test_gpu_targets_use_default_token_budget():
    assert Settings.model_fields["token_budget"].default == gpu_targets.TOKEN_BUDGET


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--tasks sing", "--tasks must be a subset of transcribe,"),
        ("--clients 1,0", "--clients must be a list of positive integers"),
        ("--tasks draw --via websocket", "No case matches these options"),
        ("--model random-diffa-small --tasks transcribe,speak", "This model cannot synthesize speech"),
        ("--model nano --layers 2", "--layers requires --model random"),
        ("--model random-small --dtype int4", "The setting dtype is not valid"),
        ("-o results.txt", "the suffix must be one of: .json"),
    ],
)
def test_invalid_options_are_reported(options, expected_message):
    result = run_bench(options)
    assert result.exit_code == 1
    assert expected_message in result.stderr
