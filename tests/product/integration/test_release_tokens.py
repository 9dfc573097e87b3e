"""Nano must generate the tokens that release 1 did, for the same seeded requests in float32."""

import json

import pytest
import torch

from tests.support.public_interface import INPUT_DIRECTORY, RELEASE_DIRECTORY

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the expected tokens are for the CPU backend")


def read_cases(file_name):
    return [json.loads(line) for line in (RELEASE_DIRECTORY / file_name).read_text().splitlines()]


def format_task_id(case):
    return f"{case['method']}-{case['arguments']['profile']}"


@pytest.mark.parametrize("case", read_cases("task_tokens.jsonl"), ids=format_task_id)
def test_task_generates_released_tokens(omni, case, monkeypatch):
    submit = omni.context.engine.submit
    futures = []

    def record_submission(*arguments):
        futures.append(submit(*arguments))
        return futures[-1]

    monkeypatch.setattr(omni.context.engine, "submit", record_submission)
    arguments = {
        name: INPUT_DIRECTORY / value if name in ("audio", "image") else value
        for name, value in case["arguments"].items()
    }
    getattr(omni, case["method"])(**arguments)
    assert [future.result().tokens for future in futures] == case["tokens"]


@pytest.mark.parametrize("case", read_cases("denoise_tokens.jsonl"))
def test_denoise_generates_released_tokens(nano, case):
    response = nano.http.post("/v1/denoise", json=case["request"]).raise_for_status().json()
    assert {key: response[key] for key in case["response"]} == case["response"]
