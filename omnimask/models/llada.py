"""Load a LLaDA checkpoint into `Transformer`, and merge DIFFA-2's LoRA update into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omnimask.checkpoint.weights import (
    build_meta_module,
    list_shard_paths,
    load_module,
    read_config,
    read_torch_file,
    validate_tensors,
)
from omnimask.models.transformer import Transformer, TransformerConfig

REPO_ID = "GSAI-ML/LLaDA-8B-Instruct"
# Maps each field of `TransformerConfig` to its key in LLaDA's `config.json`.
CONFIG_KEYS = {
    "vocab_size": "embedding_size",
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "rms_norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "mask_token_id": "mask_token_id",
    "qkv_bias": "include_qkv_bias",
    "rope_full_precision": "rope_full_precision",
}
# Substring replacements, applied in order, that turn a `Transformer` tensor name into LLaDA's.
NAME_REPLACEMENTS = {
    "model.embed_tokens": "wte",
    "model.norm": "ln_f",
    "lm_head": "ff_out",
    "model.layers": "blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}
# The rank and alpha are hard-coded in the authors' loader; the checkpoint does not store them.
LORA_RANK = 8
LORA_ALPHA = 16
LORA_TARGET_MODULES = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
LORA_PREFIX = "llm_model."
PEFT_PREFIX = "base_model.model."  # optionally follows LORA_PREFIX


def parse_config(config_dict: Mapping[str, Any]) -> TransformerConfig:
    """Build a `TransformerConfig` from LLaDA's `config.json`."""
    return TransformerConfig(**{field: config_dict[key] for field, key in CONFIG_KEYS.items()}, logit_shift=0)


def get_checkpoint_name(name: str) -> str:
    """Return LLaDA's name for the `Transformer` tensor or module `name`."""
    for substring, replacement in NAME_REPLACEMENTS.items():
        name = name.replace(substring, replacement)
    return f"model.transformer.{name}"


def load_transformer(directory: Path, device: torch.device, dtype: torch.dtype) -> Transformer:
    config = read_config(directory, parse_config)
    shard_paths = list_shard_paths(directory)
    return load_module(lambda: Transformer(config), shard_paths, device, dtype, rename=get_checkpoint_name)


def read_lora(path: Path, config: TransformerConfig) -> dict[str, tuple[Tensor, Tensor]]:
    """Read the LoRA factors from DIFFA-2's checkpoint.

    Returns a mapping from each adapted weight's name to its factors A (rank, in_features) and B (out_features, rank).
    """
    tensors = {
        name.replace(PEFT_PREFIX, "", 1): tensor for name, tensor in read_torch_file(path).items() if ".lora_" in name
    }
    expected_shapes: dict[str, tuple[int, ...]] = {}
    factor_names: dict[str, tuple[str, str]] = {}
    for module_name, module in build_meta_module(lambda: Transformer(config)).named_modules():
        if not module_name.endswith(LORA_TARGET_MODULES):
            continue
        prefix = LORA_PREFIX + get_checkpoint_name(module_name)
        a_name = f"{prefix}.lora_A.default.weight"
        b_name = f"{prefix}.lora_B.default.weight"
        out_features, in_features = module.get_parameter("weight").shape
        expected_shapes[a_name] = (LORA_RANK, in_features)
        expected_shapes[b_name] = (out_features, LORA_RANK)
        factor_names[f"{module_name}.weight"] = (a_name, b_name)
    validate_tensors(tensors, expected_shapes, str(path))
    return {name: (tensors[a_name], tensors[b_name]) for name, (a_name, b_name) in factor_names.items()}


def merge_lora(transformer: Transformer, lora_factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Add the LoRA update to the weights in place. It is computed in float32 and rounded once.

    Memory-mapped weights are copy-on-write, so the checkpoint's files are not modified.
    """
    for name, factors in lora_factors.items():
        weight = transformer.get_parameter(name)
        lora_a, lora_b = (factor.to(weight.device, torch.float32) for factor in factors)
        weight.copy_(weight.float().addmm_(lora_b, lora_a, alpha=LORA_ALPHA / LORA_RANK))
