"""SenseVoice's frontend: Kaldi's log-mel filterbank, frame stacking, and mean and variance normalization.

It runs on the CPU in float32. That takes milliseconds, and a seed then gives the same dither on every device.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omnimask.errors import StartupError
from omnimask.media import SAMPLE_RATE

WINDOW_LENGTH = 400  # samples: 25 ms
HOP_LENGTH = 160  # samples: 10 ms
FFT_SIZE = 512
NUM_MEL_BINS = 80
MIN_FREQUENCY_HZ = 20
STACK_SIZE = 7  # frames concatenated into one feature vector
STACK_STRIDE = 6  # frames between consecutive feature vectors
FEATURE_SIZE = STACK_SIZE * NUM_MEL_BINS
PCM_SCALE = 32_768  # Kaldi expects samples in the range of 16-bit PCM
PRE_EMPHASIS = 0.97
MAX_AMPLITUDE = 1e6  # relative to full scale: a float audio file can contain samples whose power would overflow


def _build_mel_filters() -> Tensor:
    """Return (fft_bins, NUM_MEL_BINS) triangular filters of height 1, linear and evenly spaced on the mel scale."""
    bin_mels = np.log1p(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE) / 700)  # the scale's factor of 1127 cancels
    edges, spacing = np.linspace(np.log1p(MIN_FREQUENCY_HZ / 700), bin_mels[-1], NUM_MEL_BINS + 2, retstep=True)
    return torch.from_numpy(1 - abs(bin_mels[:, None] - edges[1:-1]) / spacing).clamp(min=0).float()


MEL_FILTERS = _build_mel_filters()
HAMMING_WINDOW = torch.from_numpy(np.hamming(WINDOW_LENGTH)).float()


def split_frames(samples: Tensor) -> Tensor:
    """Map (samples,) in [-1, 1] to (frames, WINDOW_LENGTH) at PCM scale. A short clip is zero-padded to one frame."""
    scaled = samples.to("cpu", torch.float32).clamp(-MAX_AMPLITUDE, MAX_AMPLITUDE) * PCM_SCALE
    padded = F.pad(scaled, (0, max(WINDOW_LENGTH - len(scaled), 0)))
    return padded.unfold(0, WINDOW_LENGTH, HOP_LENGTH)


def add_dither(frames: Tensor, seed: int) -> Tensor:
    """Add the noise that the model was trained with. Without it, digital silence is far out of distribution."""
    return frames + torch.randn(frames.shape, generator=torch.Generator().manual_seed(seed))


def compute_log_mel(frames: Tensor) -> Tensor:
    """Map (frames, WINDOW_LENGTH) to (frames, NUM_MEL_BINS)."""
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - PRE_EMPHASIS * F.pad(frames, (1, -1), mode="replicate")
    power = torch.fft.rfft(frames * HAMMING_WINDOW, FFT_SIZE).abs().square()
    return (power @ MEL_FILTERS).clamp(min=torch.finfo(torch.float32).eps).log()


def stack_frames(mel: Tensor) -> Tensor:
    """Map (frames, NUM_MEL_BINS) to (length, FEATURE_SIZE).

    Every `STACK_STRIDE`-th frame is concatenated with its neighbors. The first and last frames are repeated as padding.
    """
    frame_indices = torch.arange(0, len(mel), STACK_STRIDE)[:, None] + torch.arange(STACK_SIZE) - STACK_SIZE // 2
    return mel[frame_indices.clamp(0, len(mel) - 1)].flatten(1)


@dataclass(frozen=True)
class FilterbankFrontend:
    shift: Tensor  # (FEATURE_SIZE,): the negated mean
    scale: Tensor  # (FEATURE_SIZE,): the reciprocal of the standard deviation

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read normalization statistics in Kaldi's text format, such as SenseVoiceSmall's `am.mvn`."""
        try:
            text = path.read_text(encoding="utf-8")
            return cls(shift=_parse_vector("<AddShift>", text), scale=_parse_vector("<Rescale>", text))
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read the speech statistics in {path}: {error}") from None

    def __call__(self, samples: Tensor, seed: int | None = 0) -> Tensor:
        """Map (samples,) at 16 kHz to (length, FEATURE_SIZE), one vector per 60 ms. `seed=None` disables dither."""
        frames = split_frames(samples)
        if seed is not None:
            frames = add_dither(frames, seed)
        features = stack_frames(compute_log_mel(frames))
        return (features + self.shift) * self.scale


def _parse_vector(tag: str, text: str) -> Tensor:
    """Return the first bracketed list of numbers after `tag` in `text`."""
    match = re.search(rf"{tag}[^\[]*\[([^\]]*)\]", text)
    fields = match[1].split() if match else []
    vector = torch.tensor([float(field) for field in fields], device="cpu")
    if len(vector) != FEATURE_SIZE or not vector.isfinite().all():
        raise ValueError(f"expected a list of {FEATURE_SIZE} finite numbers after {tag}")
    return vector
