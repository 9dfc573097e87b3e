"""Synthetic weights for the speech decoder, in the released file layout."""

import csv
import json
import math
from pathlib import Path

import torch

from omnimask.tokenizers.glm_voice_decoder.config import read_decoder_config
from omnimask.tokenizers.glm_voice_decoder.flow import Flow
from omnimask.tokenizers.glm_voice_decoder.loading import build_weight_normed_vocoder
from tests.support.goldens import CONFORMANCE_DIRECTORY, build_synthetic_tensor, build_synthetic_weights

SPEECH_DECODER_GOLDENS = CONFORMANCE_DIRECTORY / "speech_decoder"
# Maps the keys that are written as `!ref <name>` to the top-level name.
YAML_REFERENCES = {"flow.spk_embed_dim": "spk_embed_dim", "hift.sampling_rate": "sample_rate"}
YAML_PREAMBLE = """\
__set_seed1: !apply:random.seed [1986]
__set_seed2: !apply:numpy.random.seed [1986]
__set_seed3: !apply:torch.manual_seed [1986]
__set_seed4: !apply:torch.cuda.manual_seed_all [1986]
llm: !new:absent.llm
    spk_embed_dim: !ref <spk_embed_dim>
"""
SMALL_CONFIG_OVERRIDES = {
    "flow.input_size": 16,
    "flow.encoder.input_size": 16,
    "flow.encoder.output_size": 32,
    "flow.encoder.attention_heads": 2,
    "flow.encoder.linear_units": 64,
    "flow.encoder.num_blocks": 2,
    "flow.decoder.estimator.channels": [32, 32],
    "flow.decoder.estimator.num_heads": 2,
    "flow.decoder.estimator.attention_head_dim": 16,
    "flow.decoder.estimator.n_blocks": 1,
    "flow.decoder.estimator.num_mid_blocks": 1,
    "hift.base_channels": 32,
    "hift.f0_predictor.cond_channels": 32,
}


def write_speech_decoder(directory: Path, small: bool = False) -> None:
    """Write the weights of the goldens (527 MB) or, if `small`, a fast decoder with fewer layers and channels."""
    directory.mkdir(parents=True, exist_ok=True)
    config_dict = json.loads((SPEECH_DECODER_GOLDENS / "config.json").read_text())
    config_path = directory / "config.yaml"
    overrides = SMALL_CONFIG_OVERRIDES if small else {}
    config_path.write_text(YAML_PREAMBLE + "".join(_generate_yaml_lines(config_dict, overrides)))
    for component, build_module in (("flow", Flow), ("hift", build_weight_normed_vocoder)):
        manifest_path = SPEECH_DECODER_GOLDENS / f"{component}.tsv"
        if small:
            tensors = _generate_small_weights(manifest_path, build_module, read_decoder_config(config_path))
        else:
            tensors = build_synthetic_weights(manifest_path)
        torch.save(tensors, directory / f"{component}.pt")


def _generate_yaml_lines(config_dict, overrides, parent_keys=()):
    """Yield YAML lines with the same kinds of tag as the released file. The tags name a nonexistent package."""
    for key, value in config_dict.items():
        line_start = f"{'    ' * len(parent_keys)}{key}:"
        dotted_key = ".".join((*parent_keys, key))
        if isinstance(value, dict):
            tag = "" if key in ("content", "istft_params") else f" !new:absent.{dotted_key}"
            yield f"{line_start}{tag}\n"
            yield from _generate_yaml_lines(value, overrides, (*parent_keys, key))
        elif dotted_key in YAML_REFERENCES:
            yield f"{line_start} !ref <{YAML_REFERENCES[dotted_key]}>\n"
        else:
            yield f"{line_start} {json.dumps(overrides.get(dotted_key, value))}\n"


def _generate_small_weights(manifest_path, build_module, config):
    """Generate weights for `config`, with each standard deviation scaled so that its layer keeps its gain."""
    entries = {entry["name"]: entry for entry in csv.DictReader(manifest_path.read_text().splitlines(), delimiter="\t")}
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in build_module(config).state_dict().items()}
    tensors = {}
    for name, shape in shapes.items():
        entry = entries[name]
        fan_in_ratio = math.prod(map(int, entry["shape"].split(",")[1:])) / math.prod(shape[1:])
        std = float(entry["std"]) * fan_in_ratio**0.5
        tensors[name] = build_synthetic_tensor(name, shape, float(entry["mean"]), std)
    return tensors
