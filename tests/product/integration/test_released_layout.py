"""Omni-Diffusion's released file layout and codecs, with a small backbone.

The weights are synthetic, so the tests check shapes, parameters and errors, not the quality of the output.
"""

import asyncio
import json
import os
import shutil
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from omnimask import Omni
from omnimask.engine.request import DenoiseOutput, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams
from omnimask.errors import CutShortError, StartupError
from omnimask.tasks.config import TaskConfig
from omnimask.tasks.context import GenerationOptions
from omnimask.tasks.speech import synthesize_segment
from scripts.full_size_smoke_test import build_omni_diffusion_requests
from tests.support.goldens import BACKBONE_DIRECTORY, CONFORMANCE_DIRECTORY
from tests.support.media import get_error_message
from tests.support.mock_hub import run_omnimask, serve_mock_hub
from tests.support.server import serve
from tests.support.synthetic_omni_diffusion import get_cli_options, write_release

REPOSITORIES = {
    "lijiang/Omni-Diffusion": "model",
    "showlab/magvitv2": "image-codec",
    "zai-org/glm-4-voice-decoder": "speech-decoder",
    "FunAudioLLM/SenseVoiceSmall": "speech-frontend",
}
IMAGE_SAMPLING = {"repeat_penalty": 1.2, "position_penalty": 2}
GUIDED_IMAGE_SAMPLING = IMAGE_SAMPLING | {"repeat_penalty": 1.5, "guidance": 2}
SPEECH_START_INDEX = 25  # of the begin-of-audio token in a spoken answer's initial canvas


class InterceptedRequestError(Exception):
    """Raised by a fake `Engine.submit`. Its `args` are the canvas and the sampling parameters."""


def get_source_settings(release_directory):
    """Return the `Omni.from_pretrained` keywords that load each component from `release_directory`."""
    return {name.replace("-", "_"): str(release_directory / name) for name in REPOSITORIES.values()}


@pytest.fixture(scope="module")
def release_directory(test_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    write_release(directory, test_data_directory, full_size=False)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def hub(release_directory, tmp_path):
    with serve_mock_hub(release_directory, REPOSITORIES, tmp_path) as hub:
        yield hub


@pytest.fixture(scope="module")
def omni_diffusion(release_directory):
    with Omni.from_pretrained(**get_source_settings(release_directory)) as omni:
        yield omni


@pytest.mark.slow
def test_default_server_downloads_model_serves_every_task_and_restarts_offline(hub, test_data_directory):
    with serve(**hub.environment) as server:
        smoke_tasks = build_omni_diffusion_requests(server, test_data_directory / "samples/authors")
        results = {name: run_task() for name, run_task in smoke_tasks.items()}
        assert results["Text to image"] == results["Speech to image"] == "256 x 256 pixels"
        assert results["TTS"] == results["TTS, websocket"] != "0.00 s of speech"
        assert all(float(results[name].split()[0]) > 0 for name in ("ASR", "VQA", "Spoken VQA"))
        incomplete_response = server.http.post("/v1/audio/speech", json={"input": "Hello.", "steps": 1})
        assert "did not finish" in get_error_message(incomplete_response, 422)
    assert {"flow.pt", "am.mvn", "pytorch_model.safetensors", "model-00004-of-00004.safetensors"} < hub.fetched_files
    assert "tokenizer_config.json" not in hub.fetched_files

    hub.shutdown()
    hub.server_close()
    with serve(**hub.environment) as server:
        assert [model.id for model in server.openai.models.list()] == ["lijiang/Omni-Diffusion"]


@pytest.mark.slow
def test_unreachable_hub_error_includes_repository(hub):
    hub.shutdown()
    hub.server_close()
    result = run_omnimask("serve", **hub.environment)
    assert result.returncode == 1
    message = result.stderr.splitlines()[-1]
    assert "lijiang/Omni-Diffusion is not a directory, and its config.json cannot be fetched" in message
    assert "Traceback" not in result.stderr


def test_insufficient_memory_fails_before_downloading_weights(release_directory, tmp_path):
    model_directory = tmp_path / "oversized/model"
    model_directory.mkdir(parents=True)
    config = json.loads((BACKBONE_DIRECTORY / "released.config.json").read_text()) | {"intermediate_size": 10**8}
    (model_directory / "config.json").write_text(json.dumps(config))
    shutil.copy(release_directory / "model/model.safetensors.index.json", model_directory)
    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()

    with serve_mock_hub(model_directory.parent, REPOSITORIES, cache_directory) as hub:
        message = run_omnimask("serve", **hub.environment).stderr.splitlines()[-1]
    assert "GB of memory" in message
    assert "--model nano" in message
    assert hub.fetched_files == {"config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize(
    "relative_path",
    [
        "model/merges.txt",
        "model/model-00003-of-00004.safetensors",
        "speech-frontend/am.mvn",
        "speech-decoder/hift.pt",
        "image-codec/pytorch_model.safetensors",
    ],
)
def test_missing_file_error_includes_filename(release_directory, tmp_path, relative_path):
    incomplete_directory = shutil.copytree(release_directory, tmp_path / "copy", copy_function=os.symlink)
    (incomplete_directory / relative_path).unlink()
    with pytest.raises(StartupError, match=f"lacks the file {Path(relative_path).name}"):
        Omni.from_pretrained(**get_source_settings(incomplete_directory))


@pytest.mark.parametrize(
    ("task", "profile", "canvas_length", "prefilled_indices", "steps", "sampling_overrides"),
    [
        ("asr", "reference", 50, [], 25, {}),
        ("asr", "standard", 61, [], 30, {}),  # one fifth of the prompt length
        ("tts", "reference", 50, [], 25, {"repeat_penalty": 1}),
        ("tts", "standard", 56, [0], 28, {"repeat_penalty": 1.2}),
        ("text to image", "reference", 260, [], 260, IMAGE_SAMPLING),
        ("text to image", "standard", 260, [0, 257, 258, 259], 50, IMAGE_SAMPLING),
        ("speech to image", "reference", 260, [], 260, GUIDED_IMAGE_SAMPLING),
        ("speech to image", "standard", 260, [0, 257, 258, 259], 50, GUIDED_IMAGE_SAMPLING),
        ("text chat", "reference", 64, [], 64, {}),
        ("text chat", "standard", 64, [], 64, {}),
        ("spoken chat", "reference", 128, [SPEECH_START_INDEX], 128, {"repeat_penalty": 1.2}),
        ("spoken chat", "standard", 128, [SPEECH_START_INDEX], 128, {"repeat_penalty": 1.2}),
    ],
)
def test_tasks_use_published_canvases_and_sampling_params(
    omni_diffusion,
    test_data_directory,
    monkeypatch,
    task,
    profile,
    canvas_length,
    prefilled_indices,
    steps,
    sampling_overrides,
):
    def intercept_submit(canvas, sampling_params):
        raise InterceptedRequestError(canvas, sampling_params)

    audio_path = CONFORMANCE_DIRECTORY / "speech_encoder/clip_a.flac"
    task_functions = {
        "asr": partial(omni_diffusion.transcribe, test_data_directory / "samples/authors/asr_0.wav"),
        "tts": partial(omni_diffusion.speak, "The kettle is on, so tea will be ready in 5 minutes."),
        "text to image": partial(omni_diffusion.draw, "A lighthouse."),
        "speech to image": partial(omni_diffusion.draw, audio=audio_path),
        "text chat": partial(omni_diffusion.ask, "Why?"),
        "spoken chat": partial(omni_diffusion.ask_aloud, audio=audio_path),
    }
    config = TaskConfig(max_first_segment_tokens=48)  # keeps the TTS sentence in one segment
    monkeypatch.setattr(omni_diffusion.context.engine, "submit", intercept_submit)
    monkeypatch.setattr(omni_diffusion, "context", replace(omni_diffusion.context, config=config))
    with pytest.raises(InterceptedRequestError) as exc_info:
        task_functions[task](profile=profile, seed=0)

    canvas, sampling_params = exc_info.value.args
    assert sampling_params == SamplingParams(
        steps, order="entropy", temperature=0, top_p=0.9, top_k=50, alignment="released", **sampling_overrides
    )
    assert [index for index, position in enumerate(canvas.answer) if isinstance(position, int)] == prefilled_indices
    assert len(canvas.answer) == canvas_length
    has_unconstrained_position = MaskedPosition() in canvas.answer
    assert has_unconstrained_position == (profile == "reference" or task == "spoken chat")


@pytest.mark.parametrize("audio_output", [False, True])
def test_answer_in_training_format_is_accepted_without_retry(omni_diffusion, monkeypatch, audio_output):
    """The training format is text, a newline and then speech, with no padding between them."""
    tokenizer = omni_diffusion.context.tokenizer
    text = "It is" + " very" * 21 + " red."
    tokens = [
        *tokenizer.encode(f"{text}\n"),
        tokenizer.begin_audio_token_id,
        *tokenizer.speech_token_ids[:2],
        tokenizer.end_audio_token_id,
        tokenizer.end_turn_token_id,
        tokenizer.newline_token_id,
        *[tokenizer.pad_token_id] * 128,
    ]
    assert tokens[SPEECH_START_INDEX] == tokenizer.begin_audio_token_id
    submitted_canvases = []

    def fake_submit(canvas, _sampling_params):
        submitted_canvases.append(canvas)
        future = Future()
        future.set_result(DenoiseOutput(tokens[: len(canvas.answer)], filled_at=[], pass_count=1))
        return future

    monkeypatch.setattr(omni_diffusion.context.engine, "submit", fake_submit)
    answer = omni_diffusion.ask_aloud("Well?").text if audio_output else omni_diffusion.ask("Well?")
    assert answer == text
    assert len(submitted_canvases) == 1
    if not audio_output:
        assert tokenizer.begin_audio_token_id in submitted_canvases[0].answer[SPEECH_START_INDEX].extra_token_ids


def test_fast_profile_streams_audio_during_denoising_and_raises_if_incomplete(omni_diffusion):
    options = GenerationOptions(profile="fast", seed=0, steps=3)
    chunks = []

    async def collect_chunks():
        async for samples in synthesize_segment(omni_diffusion.context, "Hello.", options, streaming=True):
            chunks.append(samples)

    with pytest.raises(CutShortError):  # synthetic weights never produce a stop token
        asyncio.run(collect_chunks())
    assert len(chunks) > 1
    assert np.isfinite(np.concatenate(chunks)).all()


@pytest.mark.slow
def test_check_command_fails_on_synthetic_weights(release_directory, tmp_path):
    options = [*get_cli_options(release_directory), "--modalities", "text,speech", "--profile", "reference"]
    result = run_omnimask("check", *options, "-o", tmp_path)
    assert result.returncode == 1
    assert "ok      kernels" in result.stdout
    assert "FAILED  speech" in (tmp_path / "report.txt").read_text()
