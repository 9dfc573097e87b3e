"""DIFFA-2's audio encoder: Whisper's encoder, and two adapters that map its hidden states to backbone embeddings.

Attribute names match the released checkpoint.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from omnimask.checkpoint.weights import load_module, load_weights, read_torch_file
from omnimask.errors import InputError
from omnimask.media import SAMPLE_RATE

MAX_AUDIO_SECONDS = 30  # Whisper's input window
FRAME_SAMPLES = 320  # samples per Whisper hidden state
FRAMES_PER_EMBEDDING = 4  # the semantic adapter's downsampling factor
# The acoustic adapter reads the intermediate hidden states after 3, 7, 11, ... layers.
FIRST_INTERMEDIATE_LAYER = 3
INTERMEDIATE_LAYER_STRIDE = 4
NUM_QUERIES = 64  # the acoustic adapter outputs one embedding per query
QFORMER_NUM_LAYERS = 2
QFORMER_INTERMEDIATE_SIZE = 3_072
QFORMER_LAYER_NORM_EPS = 1e-12
# Tensors in the checkpoint that do not belong to the adapters.
IGNORED_PREFIXES = (
    "whisper_model.",  # a frozen copy of Whisper
    "llm_model.",  # a frozen copy of LLaDA, and the LoRA factors
    "trainable_prompts.",  # embeddings used instead of the acoustic adapter's in the first training stage
)


class SemanticAdapter(nn.Module):
    def __init__(self, hidden_size: int, output_size: int) -> None:
        super().__init__()
        downsampled_size = FRAMES_PER_EMBEDDING * hidden_size
        self.conv = nn.Sequential(
            nn.Conv1d(hidden_size, hidden_size, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv1d(hidden_size, downsampled_size, kernel_size=3, stride=FRAMES_PER_EMBEDDING, padding=1),
        )
        self.linear_connector = nn.Sequential(
            nn.Linear(downsampled_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size), nn.ReLU()
        )
        self.layernorm = nn.LayerNorm(output_size)

    def forward(self, hidden_states: Tensor, sample_count: int) -> Tensor:
        """Map (frames, hidden_size) to (embeddings, output_size): one embedding per 80 ms, and at least one."""
        frame_count = math.ceil(sample_count / FRAME_SAMPLES)
        embedding_count = max(frame_count // FRAMES_PER_EMBEDDING, 1)
        downsampled = self.conv(hidden_states[: FRAMES_PER_EMBEDDING * embedding_count].T).T
        return self.layernorm(self.linear_connector(downsampled))


class QFormerOutput(nn.Module):
    """An output projection, followed by a residual connection and layer normalization."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_size, hidden_size)
        self.LayerNorm = nn.LayerNorm(hidden_size, QFORMER_LAYER_NORM_EPS)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(residual + self.dense(hidden_states))


class QFormerAttention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.self = nn.ModuleDict({name: nn.Linear(hidden_size, hidden_size) for name in ("query", "key", "value")})
        self.output = QFormerOutput(hidden_size, hidden_size)

    def forward(self, queries: Tensor, key_value_states: Tensor) -> Tensor:
        q = self._split_heads(self.self["query"](queries))
        k = self._split_heads(self.self["key"](key_value_states))
        v = self._split_heads(self.self["value"](key_value_states))
        attention_output = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.output(attention_output, queries)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)


class QFormerLayer(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.attention = QFormerAttention(hidden_size, num_heads)
        self.crossattention = QFormerAttention(hidden_size, num_heads)
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(hidden_size, QFORMER_INTERMEDIATE_SIZE)})
        self.output = QFormerOutput(QFORMER_INTERMEDIATE_SIZE, hidden_size)

    def forward(self, queries: Tensor, encoder_states: Tensor) -> Tensor:
        queries = self.attention(queries, queries)
        queries = self.crossattention(queries, encoder_states)
        return self.output(F.gelu(self.intermediate["dense"](queries)), queries)


class QFormer(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.layer = nn.ModuleList(QFormerLayer(hidden_size, num_heads) for _ in range(QFORMER_NUM_LAYERS))


class AcousticAdapter(nn.Module):
    """Run a Q-Former over several of Whisper's layers, and take a learned weighted sum of the results."""

    def __init__(self, hidden_size: int, num_heads: int, num_input_layers: int, output_size: int) -> None:
        super().__init__()
        self.layer_prompts = nn.ParameterList(torch.zeros(1, NUM_QUERIES, hidden_size) for _ in range(num_input_layers))
        self.layer_weights = nn.Parameter(torch.zeros(NUM_QUERIES, num_input_layers))
        self.qformer = QFormer(hidden_size, num_heads)
        self.proj = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, output_size))

    def forward(self, intermediate_states: Tensor) -> Tensor:
        """Map (input_layers, frames, hidden_size), padding frames included, to (NUM_QUERIES, output_size)."""
        queries = torch.cat(list(self.layer_prompts))
        for layer in self.qformer.layer:
            queries = layer(queries, intermediate_states)
        return self.proj(torch.einsum("qt,tqw->qw", self.layer_weights.softmax(1), queries))


class Adapters(nn.Module):
    def __init__(self, config: WhisperConfig, output_size: int) -> None:
        super().__init__()
        num_input_layers = len(range(FIRST_INTERMEDIATE_LAYER, config.encoder_layers, INTERMEDIATE_LAYER_STRIDE))
        self.semantic_connector = SemanticAdapter(config.d_model, output_size)
        self.acoustic_connector = AcousticAdapter(
            config.d_model, config.encoder_attention_heads, num_input_layers, output_size
        )


class AudioEncoder(nn.Module):
    """Whisper and the adapters. As in the authors' code, they run in float32 regardless of the backbone's dtype."""

    def __init__(self, whisper: WhisperEncoder, adapters: Adapters) -> None:
        super().__init__()
        self.whisper = whisper
        self.adapters = adapters
        self._feature_extractor = WhisperFeatureExtractor(whisper.config.num_mel_bins)

    def forward(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Map each (samples,) clip to its acoustic embeddings followed by its semantic embeddings.

        Clips are not batched, because one clip padded to 30 seconds already saturates a device.
        """
        return [self._embed_clip(clip) for clip in clips]

    def compute_log_mel(self, clip: Tensor) -> Tensor:
        """Return the (1, mel_bins, 3000) log-mel spectrogram of `clip`, padded to Whisper's input window."""
        if len(clip) > MAX_AUDIO_SECONDS * SAMPLE_RATE:  # the feature extractor would truncate it silently
            raise InputError(f"Audio duration exceeds Whisper's input window of {MAX_AUDIO_SECONDS} seconds.")
        features = self._feature_extractor(clip.cpu().numpy(), sampling_rate=SAMPLE_RATE)["input_features"]
        return torch.as_tensor(features, device=self.whisper.device)

    def compute_hidden_states(self, clip: Tensor) -> tuple[Tensor, Tensor]:
        """Return Whisper's intermediate (layers, frames, hidden_size) and final (frames, hidden_size) states."""
        output = self.whisper(self.compute_log_mel(clip), output_hidden_states=True)
        intermediate_states = torch.cat(output.hidden_states[FIRST_INTERMEDIATE_LAYER:-1:INTERMEDIATE_LAYER_STRIDE])
        return intermediate_states, output.last_hidden_state[0]

    def _embed_clip(self, clip: Tensor) -> Tensor:
        intermediate_states, final_states = self.compute_hidden_states(clip)
        acoustic_embeddings = self.adapters.acoustic_connector(intermediate_states)
        semantic_embeddings = self.adapters.semantic_connector(final_states, len(clip))
        return torch.cat([acoustic_embeddings, semantic_embeddings])


def parse_whisper_config(config_dict: Mapping[str, Any]) -> WhisperConfig:
    return WhisperConfig.from_dict(dict(config_dict), attn_implementation="sdpa")


def load_whisper(config: WhisperConfig, path: Path, device: torch.device) -> WhisperEncoder:
    """Load Whisper's encoder. The decoder's tensors, more than half of the file, are never read."""
    return load_module(lambda: WhisperEncoder(config), [path], device, prefix="model.encoder.")


def load_adapters(path: Path, config: WhisperConfig, output_size: int, device: torch.device) -> Adapters:
    """Load the adapters from DIFFA-2's checkpoint. `output_size` is the backbone's hidden size."""
    tensors = {name: tensor for name, tensor in read_torch_file(path).items() if not name.startswith(IGNORED_PREFIXES)}
    return load_weights(lambda: Adapters(config, output_size), tensors, device, source=str(path))
