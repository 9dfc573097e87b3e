"""Load the backbone from an Omni-Diffusion checkpoint, whose shards also contain the speech encoder and projector."""

from pathlib import Path

import torch

from omnimask.checkpoint.weights import list_shard_paths, load_module, read_config
from omnimask.models import sensevoice
from omnimask.models.transformer import Transformer, TransformerConfig

PROJECTOR_PREFIX = "model.audio_projection."


def load_transformer(directory: Path, device: torch.device, dtype: torch.dtype) -> Transformer:
    config = read_config(directory, TransformerConfig.from_dict)
    speech_prefixes = (sensevoice.CHECKPOINT_PREFIX, PROJECTOR_PREFIX)
    return load_module(
        lambda: Transformer(config), list_shard_paths(directory), device, dtype, ignored_prefixes=speech_prefixes
    )
