"""Synthetic weights for DIFFA-2, LLaDA and Whisper, each in its repository's layout, and a matching tokenizer."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from omnimask.tasks.chat_templates import (
    DIFFA_AUDIO_PREFIX,
    DIFFA_AUDIO_SUFFIX,
    DIFFA_SYSTEM_PROMPT,
    DIFFA_TRANSCRIPTION_INSTRUCTION,
)
from omnimask.tokenizers.text import QWEN2_SPLIT_PATTERN
from tests.support.goldens import CONFORMANCE_DIRECTORY
from tests.support.synthetic_omni_diffusion import generate_tensor, read_manifest, write_model

DIFFA_GOLDENS = CONFORMANCE_DIRECTORY / "diffa"
# Maps each hub id to the command-line option that overrides it.
REPOSITORIES = {
    "zhoujiaming777/DIFFA-2": "model",
    "GSAI-ML/LLaDA-8B-Instruct": "backbone",
    "openai/whisper-large-v3": "speech-encoder",
}
CONTROL_TOKENS = ("startoftext", "start_header_id", "end_header_id", "eot_id", "endoftext", "mdm_mask")
# The ids of `CONTROL_TOKENS`, in the same order.
CONTROL_TOKEN_IDS = {"small": range(250, 256), "released": (126080, 126346, 126347, 126348, 126081, 126336)}
PROMPT_TEXTS = (DIFFA_SYSTEM_PROMPT, DIFFA_TRANSCRIPTION_INSTRUCTION, DIFFA_AUDIO_PREFIX, DIFFA_AUDIO_SUFFIX)


def write_tokenizer(path, control_token_ids):
    """Write a byte-level BPE trained on the prompts, with filler tokens up to the first control token."""
    first_control_id = min(control_token_ids)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN2_SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    corpus = [*string.printable, "é", "\n\n", "system", "user", "assistant", *PROMPT_TEXTS]
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=first_control_id, show_progress=False))

    definition = json.loads(tokenizer.to_str())
    filler_ids = range(tokenizer.get_vocab_size(), first_control_id)
    definition["model"]["vocab"] |= {f"Ġw{token_id}": token_id for token_id in filler_ids}
    tokenizer = Tokenizer.from_str(json.dumps(definition))

    control_names = dict(zip(control_token_ids, CONTROL_TOKENS, strict=True))
    special_ids = range(first_control_id, max(control_token_ids) + 1)
    tokenizer.add_special_tokens([f"<|{control_names.get(token_id, token_id)}|>" for token_id in special_ids])
    tokenizer.save(str(path))


def write_diffa(directory, full_size):
    """Write one subdirectory per repository, named after its option. Small weights are float32, like the goldens."""
    size = "released" if full_size else "small"
    config = json.loads((DIFFA_GOLDENS / f"{size}-config.json").read_text())
    model_directory = directory / "model"
    backbone_directory = directory / "backbone"
    whisper_directory = directory / "speech-encoder"

    def generate_weights(component, dtype):
        manifest = read_manifest(DIFFA_GOLDENS / f"{size}-{component}.tsv")
        return {name: generate_tensor(entry, dtype) for name, entry in manifest.items()}

    model_directory.mkdir(parents=True, exist_ok=True)
    (model_directory / "config.json").write_text(json.dumps(config))
    ignored_tensors = {  # examples of the tensors that the released file contains and the loader must ignore
        "whisper_model.encoder.conv1.bias": torch.ones(1),
        "llm_model.base_model.model.model.transformer.blocks.0.q_proj.base_layer.weight": torch.ones(1),
    }
    torch.save(generate_weights("diffa2", torch.float32) | ignored_tensors, model_directory / "pytorch_model.bin")

    whisper_directory.mkdir(parents=True, exist_ok=True)
    (whisper_directory / "config.json").write_text(json.dumps(config["whisper_config"]))
    whisper_tensors = generate_weights("whisper", torch.float16 if full_size else torch.float32)
    whisper_tensors["model.decoder.layer_norm.bias"] = torch.ones(1)  # must also be ignored
    save_file(whisper_tensors, whisper_directory / "model.safetensors")

    llada_config_path = directory / "llada.json"
    llada_config_path.write_text(json.dumps(config["llm_config"]))
    llada_manifest = read_manifest(DIFFA_GOLDENS / f"{size}-llada.tsv")
    llada_dtype = torch.bfloat16 if full_size else torch.float32
    write_model(backbone_directory, llada_config_path, llada_manifest, llada_dtype, shard_count=6)
    llada_config_path.unlink()
    write_tokenizer(backbone_directory / "tokenizer.json", CONTROL_TOKEN_IDS[size])


def get_cli_options(directory):
    """Return the command-line arguments that load the model that `write_diffa` wrote to `directory`."""
    return [argument for name in REPOSITORIES.values() for argument in (f"--{name}", str(directory / name))]
