import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from omnimask.bench import targets
from omnimask.bench.baseline import Baseline
from omnimask.bench.model_specs import RELEASED, SMALL, Workload
from omnimask.bench.random_model import RandomModel, denoise
from omnimask.bench.target_result import TargetResult, compute_speedup
from omnimask.engine.request import MaskedPosition
from omnimask.models.transformer import TransformerConfig
from omnimask.tokenizers.glm_voice_decoder.config import CONFIG_KEYS
from tests.support.goldens import BACKBONE_DIRECTORY, CONFORMANCE_DIRECTORY, DEVICE

# The dependencies that a minimal CUDA image lacks.
BLOCKED_MODULES = (
    "av",
    "fastapi",
    "onnxruntime",
    "psutil",
    "pydantic",
    "pydantic_settings",
    "typer",
    "uvicorn",
    "websockets",
)


def measure_cpu_rows(tmp_path, *arguments):
    report_path = tmp_path / "rows.json"
    targets.main(["--small", "--device", "cpu", *arguments, "-o", str(report_path)])
    return json.loads(report_path.read_text())["rows"]


def test_random_model_matches_released_config():
    backbone_config = json.loads((BACKBONE_DIRECTORY / "released.config.json").read_text())
    assert TransformerConfig.from_dict(backbone_config) == RELEASED.backbone

    decoder_config = json.loads((CONFORMANCE_DIRECTORY / "speech_decoder/config.json").read_text())
    for field_name, key_path in CONFIG_KEYS.items():
        expected = decoder_config
        for key in key_path.split("."):
            expected = expected[int(key) if key.isdigit() else key]
        assert getattr(RELEASED.speech_decoder, field_name) == expected

    tokenizer = RandomModel(RELEASED, DEVICE).tokenizer
    assert tokenizer.speech_token_ids == range(151_688, 168_072)
    assert tokenizer.image_token_ids == range(168_072, 176_264)


@pytest.mark.parametrize(
    "workload",
    [
        Workload("draw", prompt_length=9, answer_length=140, step_count=6),  # long enough for the position penalty
        Workload("speak", prompt_length=5, answer_length=20, step_count=10),
    ],
)
def test_engine_matches_baseline(workload):
    model = RandomModel(SMALL, DEVICE, torch.float32)
    transformer = model.build_transformer()
    transformer.lm_head.weight *= 5  # otherwise all positions would have nearly equal confidence
    transformer.model.embed_tokens.weight *= 0.1
    canvas, params = model.build_request(workload, "reference")
    canvas = replace(canvas, answer=[MaskedPosition()] * workload.answer_length)

    expected = Baseline(transformer).denoise(canvas, params)
    with closing(model.build_engine(transformer)) as engine:
        assert denoise(engine, canvas, params) == expected


@pytest.mark.slow
def test_gpu_targets_run_without_server_dependencies(tmp_path):
    report_path = tmp_path / "rows.json"
    code = f"import sys; sys.modules |= dict.fromkeys({BLOCKED_MODULES})\n"
    code += "from omnimask.bench.targets import main; main()"
    command = [sys.executable, "-c", code, "--small", "--table", "gpu", "--repeats", "1", "-o", report_path]
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    report = json.loads(report_path.read_text())
    assert not report["full_size"]
    standard_targets = [6, 8, 26, 5, 3, 3, 1.5, 450, 150, 10, 10, *[None] * 5, 24]
    fast_targets = [3.5, 5, 7, 250, 90, 25, 25, *[None] * 5]
    assert [row["target"] for row in report["rows"]] == standard_targets + fast_targets
    for row in report["rows"]:
        assert row["figure"] > 0
        assert row["case"] in stdout


def test_cpu_targets_report_every_row(tmp_path):
    rows = measure_cpu_rows(tmp_path, "--tasks", "tts", "vqa")
    layer_rows, other_rows = rows[:4], rows[4:]
    assert [row["target"] for row in layer_rows] == [1.25, None] * 2
    assert [row["target"] for row in other_rows] == [10, 10, 1.1, 1.1, 2, 8, 3, 3]

    fast_rows, diffa_rows = other_rows[4:6], other_rows[6:]
    assert [(row["parts"]["steps"], row["parts"]["passes"]) for row in fast_rows] == [(4, 4), (8, 8)]
    assert [(row["parts"]["steps"], row["parts"]["timed_passes"]) for row in diffa_rows] == [(64, 32)] * 2
    assert all(row["met"] is None for row in rows)  # the targets apply only at full size


def test_fast_is_compared_with_fastest_llama_cpp_result_at_equal_depth(tmp_path):
    model_fields = {"model_n_params": 4 * SMALL.backbone.layer_weight_count + 100, "n_prompt": 16}
    results = [model_fields | {"samples_ns": samples} for samples in ([8e9, 8e9, 8e9], [9e9, 6e9, 5e9])]
    llama_bench_path = tmp_path / "llama.json"
    llama_bench_path.write_text(json.dumps(results))

    _, row = measure_cpu_rows(
        tmp_path, "--rows", "forward_pass", "--tasks", "tts", "--llama-bench", str(llama_bench_path)
    )
    assert row["target"] == 2
    assert row["parts"]["baseline_s"] == 3  # the median of 6 s for 4 layers, scaled to 2 layers


@pytest.mark.parametrize(("baseline_seconds", "expected"), [(2.9, False), (3, True)])
def test_lower_bound_is_inclusive(baseline_seconds, expected):
    assert compute_speedup("", baseline_seconds, seconds=1, target=3).meets_target is expected


@pytest.mark.parametrize(("value", "expected_status"), [(6, "met"), (6.1, "MISSED")])
def test_upper_bound_is_inclusive(value, expected_status):
    row = TargetResult("", value, "ms", "at most", target=6).format_row(show_status=True)
    assert row.split()[-1] == expected_status
