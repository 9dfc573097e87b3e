"""Checkpoints must load, and interrupted fine-tuning runs must resume, in the formats that release 1 wrote."""

import json
import re
import shutil
from copy import deepcopy
from dataclasses import fields
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from omnimask import Omni
from omnimask.engine.sampling_params import FIELD_NAMES, SamplingParams
from omnimask.errors import StartupError
from omnimask.loading import NANO_DIRECTORY, stored_config
from omnimask.tasks.config import TaskConfig, TaskName
from omnimask.tokenizers.magvit import ImageCodecConfig
from tests.support.public_interface import INPUT_DIRECTORY, RELEASE_DIRECTORY, run_command

SHARD = "model-00001-of-00001.safetensors"
RUN_OPTIONS = (
    "--model nano --device cpu --no-rehearse --rank 1 --steps 8 --batch-size 2 --save-every 4 --learning-rate 0.01 "
    "--seed 3"
)
RELEASED_FINAL_LOSS = 3.2375  # printed by release 1 when it resumed the same run, in float32


def read_json(path):
    return json.loads(path.read_text())


def get_field_names(dataclass_type):
    return {field.name for field in fields(dataclass_type)}


@pytest.fixture
def checkpoint_directory(tmp_path):
    """Rebuild the stored checkpoint: its JSON files, and nano's weights under its tensor names and shapes."""
    directory = shutil.copytree(RELEASE_DIRECTORY / "checkpoint", tmp_path / "checkpoint")
    base_word_count = len(read_json(NANO_DIRECTORY / "vocab.json"))
    new_word_count = len(read_json(directory / "vocab.json")) - base_word_count
    added_tokens = {
        token: index + new_word_count for token, index in read_json(NANO_DIRECTORY / "added_tokens.json").items()
    }
    (directory / "added_tokens.json").write_text(json.dumps(added_tokens))

    rows = [line.split("\t") for line in (directory / "tensors.tsv").read_text().splitlines()]
    for file_name in {row[0] for row in rows}:
        base_tensors = load_file(NANO_DIRECTORY / file_name)
        if file_name == SHARD:
            for name in ("model.embed_tokens.weight", "lm_head.weight"):
                words, others = base_tensors[name].tensor_split([base_word_count])
                base_tensors[name] = torch.cat([words, torch.zeros_like(words[:new_word_count]), others])
        shapes = {name: shape for tensor_file, name, shape in rows if tensor_file == file_name}
        tensors = {name: base_tensors[name] for name in shapes}
        assert {name: "x".join(map(str, tensor.shape)) for name, tensor in tensors.items()} == shapes
        (directory / file_name).parent.mkdir(exist_ok=True)
        save_file(tensors, directory / file_name)
    return directory


def test_released_checkpoint_loads_and_generates(checkpoint_directory):
    with Omni.from_pretrained(checkpoint_directory) as omni:
        assert omni.transcribe(INPUT_DIRECTORY / "digits.flac") == "four two seven"
        assert omni.ask("what colour is it", image=INPUT_DIRECTORY / "image.png") == "yellow"
        assert omni.draw("a red circle", quality="low", seed=0).size == (64, 64)


def test_every_released_config_key_is_read_and_written():
    stored = read_json(RELEASE_DIRECTORY / "all_config_keys.json")
    tasks = stored_config.serialize_task_config(stored_config.parse_task_config(stored["tasks"]))
    assert {key: tasks[key] for key in stored["tasks"]} == stored["tasks"]
    codec = stored_config.serialize_image_codec_config(stored_config.parse_image_codec_config(stored["image_codec"]))
    assert {key: codec[key] for key in stored["image_codec"]} == stored["image_codec"]


def test_config_mappings_cover_every_field_and_task():
    assert sorted(stored_config.TASK_CONFIG_KEYS.values()) == sorted(get_field_names(TaskConfig))
    assert sorted(stored_config.IMAGE_CODEC_KEYS.values()) == sorted(get_field_names(ImageCodecConfig))
    assert sorted(FIELD_NAMES.values()) == sorted(get_field_names(SamplingParams))
    assert set(read_json(RELEASE_DIRECTORY / "all_config_keys.json")["tasks"]["sampling"]) == set(get_args(TaskName))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"tasks": {"drawn_grids": 8}}, "Unknown key omnimask.tasks.drawn_grids "),
        ({"tasks": {"sampling": {"paint": {}}}}, "Unknown key omnimask.tasks.sampling.paint "),
        ({"tasks": {"fast": {"draw": {"top_q": 1}}}}, "Unknown key omnimask.tasks.fast.draw.top_q "),
        ({"tasks": {"fast": {"draw": 1}}}, "omnimask.tasks.fast.draw in config.json must be a JSON object"),
        ({"image_codec": {"bit": 12}}, "Unknown key omnimask.image_codec.bit "),
    ],
)
def test_invalid_config_key_is_named(checkpoint_directory, section, message):
    config = read_json(checkpoint_directory / "config.json")
    config["omnimask"] |= section
    (checkpoint_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=re.escape(message)):
        Omni.from_pretrained(checkpoint_directory)


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY / "tuned.training", tmp_path / "tuned.training")


def resume_run(run_directory, *options, exit_code=0):
    arguments = [INPUT_DIRECTORY / "train.jsonl", "--output", run_directory.with_suffix(""), *RUN_OPTIONS.split()]
    return run_command("finetune", *arguments, *options, exit_code=exit_code).output


def test_released_run_resumes_from_saved_state(run_directory):
    saved = torch.load(run_directory / "training.pt")
    snapshots = []

    def record_state(optimizer, *_):
        weights = [weight.detach().clone() for weight in optimizer.param_groups[0]["params"]]
        snapshots.append((weights, deepcopy(optimizer.state_dict()["state"])))

    with register_optimizer_step_pre_hook(record_state):
        output = resume_run(run_directory)

    assert len(snapshots) == 4  # steps 5 to 8
    weights, optimizer_state = snapshots[0]
    torch.testing.assert_close(weights, list(saved["model"].values()), rtol=0, atol=0)
    torch.testing.assert_close(optimizer_state, saved["optimizers"][0]["state"], rtol=0, atol=0)
    final_loss = float(re.search(r"step 8 of 8: loss ([\d.]+)", output)[1])
    assert final_loss == pytest.approx(RELEASED_FINAL_LOSS, rel=0.05)  # some CPUs train in bfloat16

    output_directory = run_directory.with_suffix("")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not load_file(output_directory / SHARD)[name].equal(load_file(NANO_DIRECTORY / SHARD)[name])
    with Omni.from_pretrained(output_directory, modalities="text,image") as omni:
        assert omni.draw("a red circle", quality="low", seed=0).size == (64, 64)


def test_new_run_writes_released_fingerprint(run_directory):
    """A renamed key whose value is null would not prevent a resume, so the written file is compared."""
    expected = read_json(run_directory / "run.json")
    (run_directory / "run.json").write_text("")
    (run_directory / "training.pt").unlink()

    def interrupt_training(*_):
        raise OSError("Interrupted by the test.")

    with register_optimizer_step_pre_hook(interrupt_training):
        resume_run(run_directory, exit_code=1)
    assert expected.items() <= read_json(run_directory / "run.json").items()


@pytest.mark.parametrize("change", ["renamed", "missing", "reordered"])
def test_resume_rejects_mismatched_tensor_names(run_directory, change):
    saved = torch.load(run_directory / "training.pt")
    last_name, last_tensor = saved["model"].popitem()
    if change == "renamed":
        saved["model"][f"old.{last_name}"] = last_tensor
    elif change == "reordered":
        saved["model"] = {last_name: last_tensor} | saved["model"]
    torch.save(saved, run_directory / "training.pt")
    output = resume_run(run_directory, exit_code=1)
    assert "tensor names do not match the trainable weights" in output
    assert last_name in output
    assert not run_directory.with_suffix("").exists()
