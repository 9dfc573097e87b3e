"""/v1/denoise, and servers that load only some modalities."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.goldens import TRAJECTORIES, build_expected_output, build_request
from tests.support.media import get_error_message, render_scene
from tests.support.server import serve

# Request fields that have the same name in `SamplingParams`.
SAMPLING_FIELDS = (
    "steps",
    "order",
    "temperature",
    "top_p",
    "top_k",
    "repeat_penalty",
    "position_penalty",
    "block_size",
    "guidance",
    "alignment",
)


@pytest.fixture(scope="module")
def small_server(small_checkpoint):
    with serve("--model", small_checkpoint, "--modalities", "text") as server:
        yield server


def test_concurrent_requests_match_golden_trajectories(small_server):
    def denoise_case(case):
        canvas, sampling_params = build_request(case)
        body = {
            "prompt": canvas.prompt,
            "canvas": [token if isinstance(token, int) else None for token in canvas.answer],
            "negative_prompt": canvas.negative_prompt,
            **{name: getattr(sampling_params, name) for name in SAMPLING_FIELDS},
        }
        response = small_server.http.post("/v1/denoise", json=body).json()
        return response["tokens"], response["filled_at"], response["passes"]

    cases = [case for case in TRAJECTORIES.values() if "embeddings" not in case and case["max_new_tokens"] < 260]
    expected = [(output.tokens, output.filled_at, output.pass_count) for output in map(build_expected_output, cases)]
    with ThreadPoolExecutor(len(cases)) as executor:
        assert list(executor.map(denoise_case, cases)) == expected


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"prompt": [176_264]}, "valid ids are 0 to"),
        ({"steps": 0}, "steps"),
        ({"order": "random"}, "order"),
        ({"cfg": 2}, "cfg"),
    ],
)
def test_invalid_request_is_rejected(small_server, fields, expected_message):
    response = small_server.http.post("/v1/denoise", json={"prompt": [1], "canvas": [None]} | fields)
    assert expected_message in get_error_message(response)


def test_threshold_and_factor_reduce_pass_count(nano):
    def count_passes(**fields):
        return nano.http.post("/v1/denoise", json={"prompt": [1], "canvas": [None] * 8} | fields).json()["passes"]

    assert count_passes() == 8
    assert count_passes(threshold=0) == 1
    assert count_passes(factor=100) == 1


def test_error_names_unloaded_modality(small_server):
    assert "speech modality" in get_error_message(small_server.http.post("/v1/audio/speech", json={"input": "Hello."}))
    response = small_server.http.post("/v1/images/generations", json={"prompt": "A cat."})
    assert "image modality" in get_error_message(response)


def test_answer_without_stop_token_has_finish_reason_length(small_server):
    messages = [{"role": "user", "content": "<|mask|> and <|im_end|> are just text"}]
    response = small_server.openai.chat.completions.create(model="x", messages=messages, extra_body={"steps": 1})
    assert response.choices[0].finish_reason == "length"
    assert response.usage.completion_tokens == 256
    assert response.model == "small"


def test_nano_request_with_triton_kernels():
    with serve("--model", "nano", "--kernels", "triton", "--modalities", "text,image") as server:
        assert server.http.get("/health").json()["kernels"] == "triton"
        assert server.ask("where is it", render_scene()).content == "top left"
