"""End-to-end tests of `omnimask finetune`: train on a dataset, then serve the resulting checkpoint."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from openai import BadRequestError
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from omnimask.cli import app
from omnimask.loading import NANO_DIRECTORY
from omnimask.media.audio_writer import write_audio
from omnimask.models.omni_diffusion import load_transformer
from omnimask.tokenizers import glm_voice_tokenizer
from scripts.finetune_nano import write_records
from tests.support import synthetic_omni_diffusion
from tests.support.goldens import BACKBONE_DIRECTORY, CONFORMANCE_DIRECTORY
from tests.support.media import DESCRIPTION, SCENE, render_scene
from tests.support.scoring import classify_scene
from tests.support.server import serve
from tests.support.synthetic_diffa import REPOSITORIES, write_diffa

SHARD = "model-00001-of-00001.safetensors"
SHORT_RUN_OPTIONS = (
    "--model",
    "nano",
    "--device",
    "cpu",
    "--no-rehearse",
    "--steps",
    12,
    "--batch-size",
    3,
    "--save-every",
    2,
)


def run_finetune(data_path, output, *options, expected_exit_code=0):
    result = CliRunner().invoke(
        app, ["finetune", *map(str, (data_path, "-o", output, *options))], catch_exceptions=False
    )
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def format_record(question, answer, **media):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages, **media}) + "\n"


def list_files(directory):
    return {file.relative_to(directory).as_posix(): file for file in directory.rglob("*") if file.is_file()}


def read_json(directory, name):
    return json.loads((directory / name).read_text())


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data"), 20)


@pytest.fixture(scope="module")
def uninterrupted_output(data_path, tmp_path_factory):
    output = tmp_path_factory.mktemp("uninterrupted")
    run_finetune(data_path, output, *SHORT_RUN_OPTIONS)
    return output


def test_nano_learns_new_words_and_keeps_old_tasks(tmp_path):
    render_scene().save(tmp_path / "one.png")
    (tmp_path / "data.jsonl").write_text(format_record("<|image|>\nWho drew it?", "Nobody!", images=["one.png"]) * 20)
    output_text = run_finetune(
        tmp_path / "data.jsonl", tmp_path / "tuned", "--model", "nano", "--steps", 30, "--batch-size", 4
    )
    assert "cannot speak: drew, nobody, who." in output_text and "validation loss" in output_text
    with serve("--model", tmp_path / "tuned") as server:
        assert server.ask("who drew it", render_scene()).content == "nobody"
        assert server.ask("describe the picture", render_scene()).content == str(DESCRIPTION)
        assert server.transcribe(server.speak(str(DESCRIPTION))) == str(DESCRIPTION)
        assert classify_scene(server.draw(str(DESCRIPTION), seed=0)) == SCENE
        with pytest.raises(BadRequestError, match="cannot synthesize it"):
            server.speak("nobody")


def test_finetuned_nano_checkpoint_layout_is_stable(uninterrupted_output):
    """Users keep fine-tuned checkpoints, so every later release must write and read this file layout."""
    assert set(list_files(uninterrupted_output)) == {
        "config.json",
        "vocab.json",
        "added_tokens.json",
        "model.safetensors.index.json",
        SHARD,
        "image_codec/pytorch_model.safetensors",
        "speech_decoder/voice.safetensors",
    }
    assert not uninterrupted_output.with_name(f"{uninterrupted_output.name}.training").exists()
    assert len({file.stat().st_mode for file in list_files(uninterrupted_output).values()}) == 1
    assert read_json(uninterrupted_output, "config.json") == read_json(NANO_DIRECTORY, "config.json") | {
        "vocab_size": 4369,
        "mask_token_id": 53,
    }
    assert read_json(uninterrupted_output, "vocab.json") == read_json(NANO_DIRECTORY, "vocab.json") | {
        "digit": 48,
        "next": 49,
    }
    assert read_json(uninterrupted_output, "added_tokens.json")["<|mask|>"] == 53
    base_weights = load_file(NANO_DIRECTORY / SHARD)
    tuned_weights = load_file(uninterrupted_output / SHARD)
    assert set(tuned_weights) == set(base_weights) and {tensor.dtype for tensor in tuned_weights.values()} == {
        torch.float16
    }
    # Rows 48 and 49 are the added tokens; all other rows are unchanged.
    for tensor_name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.cat([tuned_weights[tensor_name][:48], tuned_weights[tensor_name][50:]]).equal(
            base_weights[tensor_name]
        )


def test_killed_run_resumes_bit_exactly_and_rejects_changed_inputs(data_path, uninterrupted_output, tmp_path):
    directory = shutil.copytree(data_path.parent, tmp_path / "data")
    output = tmp_path / "tuned"
    data_path = directory / data_path.name
    command = [sys.executable, "-m", "omnimask", "finetune", *map(str, (data_path, "-o", output, *SHORT_RUN_OPTIONS))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 2 of") for line in process.stderr)
        process.kill()
    assert not output.exists()
    assert "changed: --seed." in run_finetune(data_path, output, *SHORT_RUN_OPTIONS, "--seed", 1, expected_exit_code=1)
    for file, name in ((data_path, "the records"), (directory / "3.png", "the audio or image files")):
        original_bytes = file.read_bytes()
        file.write_bytes(original_bytes + b"\n")
        assert f"changed: {name}." in run_finetune(data_path, output, *SHORT_RUN_OPTIONS, expected_exit_code=1)
        file.write_bytes(original_bytes)
    assert "resuming" in run_finetune(data_path, output, *SHORT_RUN_OPTIONS)
    assert (output / SHARD).read_bytes() == (uninterrupted_output / SHARD).read_bytes()


@pytest.mark.slow
def test_two_processes_match_one_process(data_path, tmp_path, monkeypatch):
    """Train in float32, because the rounding of bfloat16 matmuls depends on their shapes."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    run_finetune(data_path, tmp_path / "one", *SHORT_RUN_OPTIONS)
    script = tmp_path / "float32.py"
    script.write_text(
        "import torch, omnimask.cli\ntorch.cpu._is_avx512_bf16_supported = lambda: False\nomnimask.cli.app()"
    )
    launcher = ["torch.distributed.run", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        "--",
        script,
        "finetune",
        data_path,
        "-o",
        tmp_path / "two",
        *SHORT_RUN_OPTIONS,
    ]
    subprocess.run(list(map(str, command)), check=True)
    name = "model.layers.2.mlp.up_proj.weight"
    base_weights, single_process, two_processes = (
        load_file(directory / SHARD)[name].float() for directory in (NANO_DIRECTORY, tmp_path / "one", tmp_path / "two")
    )
    assert (two_processes - single_process).norm() < 0.005 * (single_process - base_weights).norm()


def test_diffa_is_rejected(data_path, tmp_path, monkeypatch):
    write_diffa(tmp_path, full_size=False)
    model, backbone, _ = (tmp_path / name for name in REPOSITORIES.values())
    monkeypatch.setenv("OMNIMASK_BACKBONE", str(backbone))
    assert "DIFFA-2 cannot be fine-tuned" in run_finetune(
        data_path, tmp_path / "tuned", "--model", model, expected_exit_code=1
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{\n", "Invalid JSON"),
        (format_record("<|image|>", "red", images=["absent.png"]), "absent.png is not a file"),
        (format_record("<|image|>", "red", images=["text"]), "text: The image is not in a known format"),
        (format_record("<|audio|>", "red", audios=["text"]), "text: The audio cannot be decoded"),
        (format_record("red", "<|audio|>", audios=["text"]), "Nano cannot learn speech in an assistant's turn"),
        (format_record("red", "+"), "'+' has none"),
        (format_record("red " * 9_000, "red"), "max_tokens=8192"),
    ],
    ids=range(7),
)
def test_invalid_record_is_reported_with_line_number_before_training(line, message, tmp_path):
    (tmp_path / "text").write_text("neither image nor audio")
    (tmp_path / "data.jsonl").write_text(format_record("red", "green") + "\n" + line)
    output_text = run_finetune(tmp_path / "data.jsonl", tmp_path / "tuned", *SHORT_RUN_OPTIONS, expected_exit_code=1)
    assert "data.jsonl, line 3: " in output_text and message in output_text and "step 0" not in output_text
    (tmp_path / "data.jsonl").write_text(format_record("red", "green"))
    run_finetune(tmp_path / "data.jsonl", tmp_path / "tuned", *SHORT_RUN_OPTIONS, "--steps", 1)


@pytest.mark.parametrize("existing_name", ["tuned", "tuned.training"])
def test_unrelated_existing_directory_is_not_modified(data_path, existing_name, tmp_path):
    (tmp_path / existing_name).mkdir()
    (tmp_path / existing_name / "notes").write_text("mine")
    assert str(tmp_path / existing_name) in run_finetune(
        data_path, tmp_path / "tuned", *SHORT_RUN_OPTIONS, expected_exit_code=1
    )
    assert list(list_files(tmp_path)) == [f"{existing_name}/notes"]


@pytest.fixture(scope="module")
def omni_diffusion_directory(test_data_directory, tmp_path_factory):
    """The small backbone with the released speech encoder, a narrow speech tokenizer, and records for both."""
    directory = tmp_path_factory.mktemp("omni_diffusion")
    tokenizer_files = test_data_directory / "conformance/backbone/tokenizer"
    manifest = synthetic_omni_diffusion.read_manifest(
        BACKBONE_DIRECTORY / "small.tsv", CONFORMANCE_DIRECTORY / "speech_encoder/small.tsv"
    )
    synthetic_omni_diffusion.write_model(
        directory / "model", BACKBONE_DIRECTORY / "small.config.json", manifest, torch.bfloat16, shard_count=4
    )
    for file in [*tokenizer_files.glob("*.json"), tokenizer_files / "merges.txt"]:
        shutil.copyfile(file, directory / "model" / file.name)
    shutil.copyfile(CONFORMANCE_DIRECTORY / "speech_encoder/synthetic.mvn", directory / "am.mvn")
    small_config = read_json(CONFORMANCE_DIRECTORY, "speech_tokenizer/config.json") | {
        "d_model": 40,
        "quantize_position": 1,
    }
    (directory / "config.json").write_text(json.dumps(small_config))
    tokenizer = glm_voice_tokenizer.SpeechTokenizer(glm_voice_tokenizer.read_whisper_config(directory))
    save_file(tokenizer.state_dict() | {"ema_count": torch.ones(1)}, directory / "model.safetensors")
    (directory / "tone.wav").write_bytes(write_audio(np.sin(np.arange(8_000, dtype=np.float32)) / 2, 16_000, "wav"))
    (directory / "data.jsonl").write_text(format_record("<|audio|>", "Hello.\n<|audio|>", audios=["tone.wav"] * 2))
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize("full", [False, True])
def test_finetuned_omni_diffusion_keeps_checkpoint_layout(omni_diffusion_directory, full):
    base = omni_diffusion_directory / "model"
    output = omni_diffusion_directory / f"tuned-{full}"
    options = [
        "--model",
        base,
        "--speech-frontend",
        omni_diffusion_directory,
        "--speech-tokenizer",
        omni_diffusion_directory,
        "--learning-rate",
        0.01,
    ]
    options += ["--steps", 2, "--batch-size", 1, "--dtype", "bfloat16", *["--full"] * full]
    run_finetune(omni_diffusion_directory / "data.jsonl", output, *options)
    assert set(list_files(output)) == set(list_files(base))
    changed_keys = set()
    for name, file in list_files(base).items():
        if file.suffix != ".safetensors":
            assert (output / name).read_bytes() == file.read_bytes()
            continue
        base_weights = load_file(file)
        tuned_weights = load_file(output / name)
        assert {key: (tensor.shape, tensor.dtype) for key, tensor in tuned_weights.items()} == {
            key: (tensor.shape, tensor.dtype) for key, tensor in base_weights.items()
        }
        changed_keys |= {key for key in base_weights if not base_weights[key].equal(tuned_weights[key])}
    assert {"model.layers.0.self_attn.q_proj.weight", "model.audio_projection.mlp.0.weight"} < changed_keys
    assert ("lm_head.weight" in changed_keys) == full and not any("audio_model" in key for key in changed_keys)
    load_transformer(output, torch.device("cpu"), torch.bfloat16)
