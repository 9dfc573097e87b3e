"""GLM-4-Voice's speech tokenizer, which encodes audio as the released model's speech codes, one per 80 ms.

It is the first half of a Whisper encoder with block-causal attention, followed by average pooling and a
nearest-neighbor search in the codebook. Attribute names match its checkpoint.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from omnimask.checkpoint.weights import CONFIG_FILE, load_module, read_json
from omnimask.media import SAMPLE_RATE

REPO_ID = "zai-org/glm-4-voice-tokenizer"
WEIGHTS_FILE = "model.safetensors"
FILES = (CONFIG_FILE, WEIGHTS_FILE)
IGNORED_PREFIXES = ("ema_count", "ema_weight", "embed_positions2.")
MAX_SEGMENT_SAMPLES = 30 * SAMPLE_RATE  # longer audio is encoded in independent segments
SAMPLES_PER_POSITION = 320


class SpeechTokenizer(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        hidden_size = config.d_model
        self.block_size = config.quantize_causal_block_size  # positions per attention block
        self.pool_size = config.pooling_kernel_size  # positions per code
        self.feature_extractor = WhisperFeatureExtractor(config.num_mel_bins)
        self.conv1 = nn.Conv1d(config.num_mel_bins, hidden_size, kernel_size=3)
        self.conv2 = nn.Conv1d(hidden_size, hidden_size, kernel_size=3, stride=2)
        self.embed_positions = nn.Embedding(config.max_source_positions, hidden_size)
        self.layers = nn.ModuleList(WhisperEncoderLayer(config) for _ in range(config.quantize_position))
        self.codebook = nn.Embedding(config.quantize_vocab_size, hidden_size)

    def forward(self, samples: np.ndarray) -> list[int]:
        """Return the codes of `samples`: mono float32 audio at 16 kHz, of any length."""
        segments = np.split(samples, range(MAX_SEGMENT_SAMPLES, len(samples), MAX_SEGMENT_SAMPLES))
        pooled = torch.cat([self.encode_features(self.extract_features(segment), len(segment)) for segment in segments])
        return torch.cdist(pooled, self.codebook.weight).argmin(1).tolist()

    def extract_features(self, segment: np.ndarray) -> Tensor:
        """Return the (mel_bins, frames) log-mel spectrogram, padded to a whole number of codes, not to 30 seconds."""
        padded = np.pad(segment, (0, -len(segment) % (self.pool_size * SAMPLES_PER_POSITION)))
        batch = self.feature_extractor(padded, sampling_rate=SAMPLE_RATE, padding="longest", return_tensors="pt")
        return batch.input_features[0].to(self.codebook.weight.device)

    def encode_features(self, features: Tensor, sample_count: int) -> Tensor:
        """Map (mel_bins, frames) to the pooled (codes, hidden_size) hidden states.

        Positions after the first `sample_count` samples are masked as keys, but are included in the last average.
        """
        for convolution in (self.conv1, self.conv2):
            features = F.gelu(convolution(F.pad(features, (2, 0))))  # causal padding
        positions = torch.arange(features.shape[1], device=features.device)
        hidden_states = (features.T + self.embed_positions(positions))[None]
        block_indices = positions // self.block_size
        attention_mask = (block_indices <= block_indices[:, None]) & (positions * SAMPLES_PER_POSITION < sample_count)
        for layer in self.layers:
            hidden_states = layer(hidden_states, attention_mask[None, None])
        return hidden_states[0].unflatten(0, (-1, self.pool_size)).mean(1)


def read_whisper_config(directory: Path) -> WhisperConfig:
    return WhisperConfig(**read_json(directory / CONFIG_FILE), attn_implementation="sdpa")


def load_speech_tokenizer(directory: Path, device: torch.device) -> SpeechTokenizer:
    """Load the tokenizer in float32, the dtype that the authors use."""
    return load_module(
        lambda: SpeechTokenizer(read_whisper_config(directory)),
        [directory / WEIGHTS_FILE],
        device,
        ignored_prefixes=IGNORED_PREFIXES,
    )
