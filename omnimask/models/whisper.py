"""Nano's speech encoder: Whisper's frozen encoder, run on the clip's own length instead of a padded 30 seconds.

Attribute names match the checkpoint. Transformers implements the same modules, but importing it would double a
command's start-up time.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.checkpoint.resolver import FileResolver
from omnimask.checkpoint.weights import CONFIG_FILE, load_module, read_json
from omnimask.layers.linear import Linear
from omnimask.media import SAMPLE_RATE
from omnimask.media.silence import FRAME_SAMPLES, MAX_CLICK_FRAMES, SILENCE_RATIO

WEIGHTS_FILE = "model.safetensors"
FILES = (CONFIG_FILE, WEIGHTS_FILE)
WINDOW_LENGTH = 400  # samples: 25 ms
HOP_LENGTH = 160  # samples: 10 ms
FRAMES_PER_EMBEDDING = 4  # encoder frames of 20 ms that are concatenated into one output vector
SILENCE_PADDING_SAMPLES = 1_920  # added on each side of a clip: 120 ms
PAUSE_MARGIN_FRAMES = 8  # silent frames of 20 ms that are kept on each side of a sound
# Mel frame counts are padded to a multiple of this. On a CPU, the kernels for each new length cost 5 ms and 2 MB.
LENGTH_BUCKET_SIZE = 24


class Attention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.k_proj = Linear(hidden_size, hidden_size, bias=False)
        self.q_proj = Linear(hidden_size, hidden_size)
        self.v_proj = Linear(hidden_size, hidden_size)
        self.out_proj = Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor, valid_length: int) -> Tensor:
        """Attend to the first `valid_length` frames; the remaining frames are padding."""
        q, k, v = (
            projection(x).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        attention_output = F.scaled_dot_product_attention(q, k[:, :, :valid_length], v[:, :, :valid_length])
        return self.out_proj(attention_output.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int, intermediate_size: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(hidden_size)
        self.self_attn = Attention(hidden_size, num_heads)
        self.final_layer_norm = nn.LayerNorm(hidden_size)
        self.fc1 = Linear(hidden_size, intermediate_size)
        self.fc2 = Linear(intermediate_size, hidden_size)

    def forward(self, x: Tensor, valid_length: int) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), valid_length)
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    def __init__(self, config: dict[str, int]) -> None:
        super().__init__()
        hidden_size = config["d_model"]
        self.conv1 = nn.Conv1d(config["num_mel_bins"], hidden_size, kernel_size=3, padding=1)
        self.conv2 = nn.Conv1d(hidden_size, hidden_size, kernel_size=3, stride=2, padding=1)
        self.embed_positions = nn.Embedding.from_pretrained(torch.empty(config["max_source_positions"], hidden_size))
        self.layers = nn.ModuleList(
            EncoderLayer(hidden_size, config["encoder_attention_heads"], config["encoder_ffn_dim"])
            for _ in range(config["encoder_layers"])
        )
        self.layer_norm = nn.LayerNorm(hidden_size)

    def forward(self, mel: Tensor) -> Tensor:
        """Map (mel_bins, frames of 10 ms) to (frames of 20 ms, hidden_size)."""
        mel_length = mel.shape[1]
        valid_length = (mel_length + 1) // 2
        x = F.gelu(self.conv1(F.pad(mel, (0, -mel_length % LENGTH_BUCKET_SIZE))[None]))
        x[..., mel_length:] = 0
        x = F.gelu(self.conv2(x)).mT.contiguous()
        x[:, :valid_length] += self.embed_positions.weight[:valid_length]
        for layer in self.layers:
            x = layer(x, valid_length)
        return self.layer_norm(x[0, :valid_length])


class WhisperEncoder(nn.Module):
    def __init__(self, source: str) -> None:
        """Load the encoder on the CPU from `source`, a directory or a hub id."""
        super().__init__()
        directory = FileResolver().resolve_directory(source, FILES)
        config = read_json(directory / CONFIG_FILE)
        self.encoder = load_module(
            lambda: Encoder(config), [directory / WEIGHTS_FILE], torch.device("cpu"), prefix="model.encoder."
        )
        self.output_size: int = config["d_model"] * FRAMES_PER_EMBEDDING
        self.mel_filters = nn.Buffer(build_mel_filters(config["num_mel_bins"]), persistent=False)

    def forward(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Map each (samples,) clip at 16 kHz to (length, output_size), with one position per 80 ms."""
        return [stack_frames(self.encode_frames(clip.to(self.mel_filters.device))) for clip in clips]

    def encode_frames(self, samples: Tensor) -> Tensor:
        """Map (samples,) at 16 kHz to (frames, hidden_size), with one frame per 20 ms of the preprocessed audio."""
        mel = self._compute_log_mel(preprocess_waveform(samples))
        max_mel_length = 2 * self.encoder.embed_positions.num_embeddings  # the position embeddings cover 30 s
        return torch.cat([self.encoder(chunk) for chunk in mel.split(max_mel_length, dim=1)])

    def _compute_log_mel(self, samples: Tensor) -> Tensor:
        window = torch.hann_window(WINDOW_LENGTH, device=samples.device)
        spectrum = torch.stft(samples, WINDOW_LENGTH, HOP_LENGTH, window=window, return_complex=True)
        power = spectrum[:, :-1].abs().square()
        mel = (self.mel_filters @ power).clamp(min=1e-10).log10()
        return (mel.maximum(mel.max() - 8) + 4) / 4  # Whisper's 80 dB dynamic range and scaling


def build_mel_filters(num_mel_bins: int) -> Tensor:
    """Return (num_mel_bins, fft_bins) triangular filters of area 1, evenly spaced on Slaney's mel scale.

    That scale is linear up to 1 kHz and logarithmic above it.
    """
    mel_at_1khz = 15
    log_step = np.log(6.4) / 27  # the log of the frequency ratio per mel, above 1 kHz
    max_mel = mel_at_1khz + np.log(SAMPLE_RATE / 2 / 1_000) / log_step
    mels = np.linspace(0, max_mel, num_mel_bins + 2)
    edges = 1_000 * np.where(mels < mel_at_1khz, mels / mel_at_1khz, np.exp((mels - mel_at_1khz) * log_step))
    frequencies = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(frequencies, vertices, [0, 2 / np.ptp(vertices), 0]) for vertices in triangles]
    return torch.from_numpy(np.stack(filters)).float()


def stack_frames(frames: Tensor) -> Tensor:
    """Concatenate every `FRAMES_PER_EMBEDDING` frames. The remainder, which is in the trailing silence, is dropped."""
    length = len(frames) // FRAMES_PER_EMBEDDING
    return frames[: length * FRAMES_PER_EMBEDDING].reshape(length, -1)


def preprocess_waveform(samples: Tensor) -> Tensor:
    """Clamp clicks, shorten pauses, normalize the peak amplitude to 0.5, and pad both ends with silence.

    Nano was trained on audio preprocessed in this way. Only the thresholds are shared with `media.silence`: it uses
    a different standard deviation estimator and reference level, so it would select different frames.
    """
    samples = _shorten_pauses(_clamp_clicks(samples))
    normalized = 0.5 * samples / samples.abs().max().clamp(min=1e-4)
    return F.pad(normalized, (SILENCE_PADDING_SAMPLES, SILENCE_PADDING_SAMPLES))


def _split_frames(samples: Tensor) -> Tensor:
    return F.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).view(-1, FRAME_SAMPLES)


def _clamp_clicks(samples: Tensor) -> Tensor:
    """Clamp short peaks. Otherwise one click would set the reference level, and quiet speech would count as silence."""
    frame_peaks = _split_frames(samples).abs().amax(1)
    max_amplitude = 2 * frame_peaks.topk(min(MAX_CLICK_FRAMES + 1, len(frame_peaks))).values[-1]
    return samples.clamp(-max_amplitude, max_amplitude)


def _shorten_pauses(samples: Tensor) -> Tensor:
    """Remove the silent frames that are more than `PAUSE_MARGIN_FRAMES` away from any sound."""
    frames = _split_frames(samples)
    levels = frames.std(dim=1)
    local_max_levels = F.max_pool1d(levels[None], 2 * PAUSE_MARGIN_FRAMES + 1, stride=1, padding=PAUSE_MARGIN_FRAMES)[0]
    return frames[local_max_levels >= SILENCE_RATIO * levels.max()].flatten()
