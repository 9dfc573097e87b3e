"""DIFFA-2 through a real server, with small synthetic weights in the layout of its three repositories."""

import json
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from openai import BadRequestError
from typer.testing import CliRunner
from websockets.exceptions import InvalidStatus

from omnimask import Omni
from omnimask.check import CHECK_AUDIO_PATH
from omnimask.cli import app
from omnimask.engine.request import DenoiseOutput
from omnimask.errors import InputError, StartupError
from omnimask.media import SAMPLE_RATE
from omnimask.tokenizers.text import LladaTokenizer
from scripts.full_size_smoke_test import build_diffa_requests
from tests.support.media import encode_image, encode_wav, get_error_message, render_scene
from tests.support.mock_hub import run_omnimask, serve_mock_hub
from tests.support.server import build_content_part, serve
from tests.support.synthetic_diffa import DIFFA_GOLDENS, REPOSITORIES, get_cli_options

QUESTION = "What can you hear?"
SPEECH_SAMPLES = soundfile.read(CHECK_AUDIO_PATH)[0]
GOLDEN_WAV = (DIFFA_GOLDENS / "a.wav").read_bytes()
# Synthetic weights rarely produce a stop token, so the `standard` profile would retry on longer canvases.
SINGLE_ATTEMPT_OPTIONS = {"profile": "reference", "steps": 4}
SPEECH_UNSUPPORTED_MESSAGE = "cannot synthesize speech"
IMAGES_UNSUPPORTED_MESSAGE = "cannot process or generate images"


def generate_chord_wav(sample_count):
    frequencies_hz = [262, 330, 392]
    phases = np.arange(sample_count)[:, None] * 2 * np.pi / SAMPLE_RATE * frequencies_hz
    return encode_wav(0.2 * np.sin(phases).sum(1), SAMPLE_RATE)


def create_completion(server, *parts, stream=False, **fields):
    messages = [{"role": "user", "content": [build_content_part(part) for part in parts]}]
    return server.openai.chat.completions.create(model="any", messages=messages, stream=stream, extra_body=fields)


def get_source_settings(release_directory):
    """Return the `Omni.from_pretrained` keywords that load each component from `release_directory`."""
    return {name.replace("-", "_"): str(release_directory / name) for name in REPOSITORIES.values()}


@pytest.fixture(scope="module")
def hub(small_diffa, tmp_path_factory):
    with serve_mock_hub(small_diffa, REPOSITORIES, tmp_path_factory.mktemp("cache")) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("logs") / "diffa.log"
    with (
        log_path.open("w") as log_file,
        serve("--model", "zhoujiaming777/DIFFA-2", "--dtype", "float32", log=log_file, **hub.environment) as server,
    ):
        yield server
    assert "Traceback" not in log_path.read_text()
    assert "ERROR" not in log_path.read_text()


@pytest.fixture(scope="module")
def diffa(small_diffa):
    with Omni.from_pretrained(**get_source_settings(small_diffa), dtype="float32") as omni:
        yield omni


def test_server_downloads_three_repositories_and_lists_capabilities(server, hub, nano):
    shards = {f"model-0000{number}-of-00006.safetensors" for number in range(1, 7)}
    files = {"config.json", "pytorch_model.bin", "model.safetensors", "model.safetensors.index.json", "tokenizer.json"}
    assert hub.fetched_files == files | shards
    (model,) = server.openai.models.list()
    assert model.id == "zhoujiaming777/DIFFA-2"
    assert model.modalities == ["speech", "text"]
    assert model.capabilities == ["chat", "audio_input", "transcription", "denoise"]
    assert {*nano.openai.models.list().data[0].capabilities} == {*model.capabilities, "speech", "images", "realtime"}


def test_loaders_supply_model_family(diffa, omni):
    assert diffa.context.family == "diffa"
    assert omni.context.family == "nano"


def test_smoke_test_tasks_produce_output(server):
    for run_task in build_diffa_requests(server).values():
        assert int(run_task().split()[0]) > 0


def test_answer_depends_on_non_speech_audio_and_not_on_batching_or_streaming(server):
    clips = [generate_chord_wav(SAMPLE_RATE), GOLDEN_WAV, encode_wav(np.zeros(SAMPLE_RATE), SAMPLE_RATE)]
    with ThreadPoolExecutor() as pool:
        completions = list(pool.map(lambda clip: create_completion(server, clip, QUESTION, profile="reference"), clips))
    answers = [completion.choices[0].message.content for completion in completions]
    assert len(set(answers)) == 3
    assert completions[0].usage.prompt_tokens_details.audio_tokens == 64 + 12
    chunks = create_completion(server, QUESTION, clips[0], stream=True, profile="reference")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answers[0]


@pytest.mark.parametrize("profile", ["standard", "fast"])
def test_completion_respects_max_tokens(server, profile):
    completion = create_completion(server, GOLDEN_WAV, QUESTION, profile=profile, max_tokens=5)
    assert 0 < completion.usage.completion_tokens <= 5


def test_seed_determines_sampled_answer(server):
    def sample_answer(seed):
        return server.ask(QUESTION, temperature=2, seed=seed, **SINGLE_ATTEMPT_OPTIONS).content

    assert sample_answer(seed=1) == sample_answer(seed=1) != sample_answer(seed=2)


def test_audio_longer_than_encoder_window_is_transcribed_in_segments(server):
    initial_count = server.get_metric("omnimask_stage_seconds_count", stage="speech_encoder")
    audio = encode_wav(np.resize(SPEECH_SAMPLES, 31 * SAMPLE_RATE), SAMPLE_RATE)
    result = server.openai.audio.transcriptions.create(
        model="any", file=audio, response_format="verbose_json", extra_body=SINGLE_ATTEMPT_OPTIONS
    )
    encode_count = server.get_metric("omnimask_stage_seconds_count", stage="speech_encoder") - initial_count
    assert encode_count == len(result.segments) == 2
    assert result.duration == 31
    assert result.segments[0].start < 1
    assert result.segments[-1].end > 30


@pytest.mark.parametrize(
    ("parts", "fields", "expected_message"),
    [
        pytest.param(
            [generate_chord_wav(30 * SAMPLE_RATE + 1), QUESTION], {}, "max_prompt_audio_seconds=30", id="clip duration"
        ),
        pytest.param(
            [generate_chord_wav(16 * SAMPLE_RATE)] * 2, {}, "max_prompt_audio_seconds=30", id="total duration"
        ),
        pytest.param([generate_chord_wav(100)] * 100, {}, "max_tokens=4096", id="clip count"),
        pytest.param(["? !" * 2_000], {}, "max_tokens=4096", id="text length"),
        pytest.param([render_scene(), QUESTION], {}, IMAGES_UNSUPPORTED_MESSAGE, id="image input"),
        pytest.param([QUESTION], {"modalities": ["text", "audio"]}, SPEECH_UNSUPPORTED_MESSAGE, id="audio output"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_chat_request_is_rejected_before_any_stage_runs(server, parts, fields, expected_message, stream):
    initial_count = server.get_metric("omnimask_stage_seconds_count")
    with pytest.raises(BadRequestError, match=expected_message):
        create_completion(server, *parts, stream=stream, **fields)
    assert server.get_metric("omnimask_stage_seconds_count") == initial_count


def test_http_routes_reject_unsupported_capabilities(server):
    speech_response = server.http.post("/v1/audio/speech", json={"input": "Hello."})
    assert SPEECH_UNSUPPORTED_MESSAGE in get_error_message(speech_response)
    image_responses = [
        server.http.post("/v1/images/generations", json={"prompt": "A cat."}),
        server.http.post("/v1/images/from-speech", files={"file": GOLDEN_WAV}),
        server.http.post("/v1/images/edits", files={"image": encode_image(render_scene())}, data={"prompt": "A cat."}),
    ]
    for response in image_responses:
        assert IMAGES_UNSUPPORTED_MESSAGE in get_error_message(response)


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [("/v1/audio/speech/stream", SPEECH_UNSUPPORTED_MESSAGE), ("/v1/realtime", "realtime session")],
)
def test_websocket_routes_reject_unsupported_capabilities(server, path, expected_message):
    with pytest.raises(InvalidStatus) as exc_info, server.open_websocket(path):
        pass
    response = exc_info.value.response
    assert response.status_code == 400
    assert expected_message in json.loads(response.body)["error"]["message"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["speak", "Hello.", "-o", "-"], SPEECH_UNSUPPORTED_MESSAGE),
        (["draw", "A cat.", "-o", "-"], IMAGES_UNSUPPORTED_MESSAGE),
        (["ask", QUESTION, "-o", "answer.wav"], SPEECH_UNSUPPORTED_MESSAGE),
        (["ask", QUESTION, "--image", "-"], IMAGES_UNSUPPORTED_MESSAGE),
    ],
)
def test_cli_rejects_unsupported_capabilities_before_loading(small_diffa, tmp_path, arguments, expected_message):
    shutil.copy(small_diffa / "model/config.json", tmp_path)  # the model directory has no weights
    environment = {"OMNIMASK_BACKBONE": str(small_diffa / "backbone")}
    result = CliRunner().invoke(app, [*arguments, "--model", str(tmp_path)], env=environment)
    assert result.exit_code == 1
    assert expected_message in result.output


def test_python_api_rejects_long_audio_and_unsupported_capabilities(diffa):
    with pytest.raises(InputError, match="max_prompt_audio_seconds=30"):
        diffa.ask(QUESTION, audio=generate_chord_wav(31 * SAMPLE_RATE))
    with pytest.raises(InputError, match=SPEECH_UNSUPPORTED_MESSAGE):
        diffa.speak("Hello.")
    with pytest.raises(InputError, match=IMAGES_UNSUPPORTED_MESSAGE):
        diffa.draw("A cat.")


@pytest.mark.parametrize(("profile", "expected_text"), [("standard", "Rain."), ("reference", "Rain. More")])
@pytest.mark.parametrize(("method_name", "block_size"), [("ask", 32), ("transcribe", 128)])
def test_tasks_use_published_sampling_params_and_stop_tokens(
    diffa, small_diffa, monkeypatch, method_name, block_size, profile, expected_text
):
    tokenizer = LladaTokenizer.load(small_diffa / "backbone")
    submitted_requests = []

    def fake_submit(canvas, sampling_params):
        submitted_requests.append((canvas, sampling_params))
        tokens = [
            *tokenizer.encode(" Rain."),
            tokenizer.end_turn_token_id,
            *tokenizer.encode(" More"),
            tokenizer.pad_token_id,
        ]
        tokens += [tokenizer.mask_token_id] * (128 - len(tokens))
        future = Future()
        future.set_result(DenoiseOutput(tokens, filled_at=[], pass_count=1))
        return future

    monkeypatch.setattr(diffa.context.engine, "submit", fake_submit)
    assert getattr(diffa, method_name)(audio=CHECK_AUDIO_PATH, profile=profile) == expected_text

    ((canvas, sampling_params),) = submitted_requests
    assert len(canvas.answer) == 128
    assert sampling_params.block_size == block_size
    assert sampling_params.steps == 128
    assert sampling_params.order == "probability"
    assert sampling_params.factor == 1
    assert sampling_params.temperature == 0
    expected_stop_tokens = {tokenizer.pad_token_id}
    if profile == "standard":
        expected_stop_tokens.add(tokenizer.end_turn_token_id)
    assert canvas.stop_condition.token_ids == expected_stop_tokens


@pytest.mark.parametrize(
    "relative_path", ["model/pytorch_model.bin", "backbone/tokenizer.json", "speech-encoder/model.safetensors"]
)
def test_missing_or_truncated_file_error_includes_filename(small_diffa, tmp_path, relative_path):
    release_directory = shutil.copytree(small_diffa, tmp_path / "copy", copy_function=os.symlink)
    filename = Path(relative_path).name
    (release_directory / relative_path).unlink()
    with pytest.raises(StartupError, match=f"lacks the file {filename}"):
        Omni.from_pretrained(**get_source_settings(release_directory))
    (release_directory / relative_path).write_bytes((small_diffa / relative_path).read_bytes()[:1_000])
    with pytest.raises(StartupError, match=f"Cannot read .*{filename}"):
        Omni.from_pretrained(**get_source_settings(release_directory))


@pytest.mark.parametrize(
    "tensor_name", ["acoustic_connector.layer_prompts.7", "blocks.2.up_proj.lora_B.default.weight"]
)
def test_missing_tensor_error_includes_tensor_name(small_diffa, tmp_path, tensor_name):
    shutil.copy(small_diffa / "model/config.json", tmp_path)
    state_dict = torch.load(small_diffa / "model/pytorch_model.bin")
    incomplete_state_dict = {name: tensor for name, tensor in state_dict.items() if not name.endswith(tensor_name)}
    torch.save(incomplete_state_dict, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match=f"lacks the tensor .*{tensor_name}"):
        Omni.from_pretrained(**get_source_settings(small_diffa) | {"model": tmp_path})


def test_check_command_runs_audio_checks_and_fails_on_synthetic_weights(small_diffa, tmp_path):
    options = [*get_cli_options(small_diffa), "--profile", "reference", "--kernels", "torch"]
    result = run_omnimask("check", *options, "-o", tmp_path)
    assert result.returncode == 1
    assert "FAILED  transcript" in result.stdout
    assert "FAILED  question" in result.stdout
    assert "pytorch_model.bin" in result.stdout
