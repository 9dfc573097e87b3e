"""Load the speech decoder from its released files. No code from them is ever executed."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from omnimask.checkpoint.weights import load_weights, read_torch_file
from omnimask.tokenizers.glm_voice_decoder.config import SpeechDecoderConfig, read_decoder_config
from omnimask.tokenizers.glm_voice_decoder.decoder import SpeechDecoder
from omnimask.tokenizers.glm_voice_decoder.flow import Flow
from omnimask.tokenizers.glm_voice_decoder.vocoder import Vocoder

REPO_ID = "zai-org/glm-4-voice-decoder"
FILES = ("config.yaml", "flow.pt", "hift.pt")


def load_speech_decoder(directory: Path, device: torch.device) -> SpeechDecoder:
    config_path, flow_path, vocoder_path = (directory / filename for filename in FILES)
    config = read_decoder_config(config_path)
    flow = load_weights(lambda: Flow(config), read_torch_file(flow_path), device, source=str(flow_path))
    vocoder = load_weights(
        lambda: build_weight_normed_vocoder(config), read_torch_file(vocoder_path), device, source=str(vocoder_path)
    )
    _remove_weight_norm(vocoder)
    return SpeechDecoder(flow, vocoder)


def build_weight_normed_vocoder(config: SpeechDecoderConfig) -> Vocoder:
    """Build a vocoder with the checkpoint's `weight_g` and `weight_v` parameters, so that load errors name them."""
    vocoder = Vocoder(config)
    for layer in _iterate_weight_normed_layers(vocoder):
        weight = layer.get_parameter("weight")
        del layer.weight
        layer.weight_g = nn.Parameter(weight.new_ones(len(weight), 1, 1))
        layer.weight_v = weight
    return vocoder


def _remove_weight_norm(vocoder: Vocoder) -> None:
    """Replace each layer's `weight_g` and `weight_v` with the `weight` that they define."""
    for layer in _iterate_weight_normed_layers(vocoder):
        gain = layer.get_parameter("weight_g")
        direction = layer.get_parameter("weight_v")
        del layer.weight_g, layer.weight_v
        layer.weight = nn.Parameter(gain * direction / direction.norm(dim=(1, 2), keepdim=True), requires_grad=False)


def _iterate_weight_normed_layers(vocoder: Vocoder) -> Iterator[nn.Module]:
    for name, layer in vocoder.named_modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d) and not name.startswith("source_downs"):
            yield layer
