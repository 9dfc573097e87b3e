"""The HiFT vocoder, which maps a log-mel spectrogram to samples by filtering a harmonic-plus-noise source.

Attribute names match `hift.pt`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.layers.cuda_graph import BucketedGraphRunner
from omnimask.tokenizers.glm_voice_decoder.config import (
    DILATIONS,
    FFT_HOP_LENGTH,
    FFT_SIZE,
    HOP_LENGTH,
    LEAKY_RELU_SLOPE,
    MAX_AMPLITUDE,
    NUM_HARMONICS,
    NUM_MEL_BINS,
    OUTPUT_SAMPLE_RATE,
    SINE_AMPLITUDE,
    UPSAMPLE_FACTOR,
    VOICED_NOISE_STD,
    VOICED_THRESHOLD_HZ,
    SpeechDecoderConfig,
)
from omnimask.tokenizers.glm_voice_decoder.layers import (
    PaddingMask,
    build_conv,
    build_sequential,
    pad_batch,
    unpad_batch,
)

SPECTRUM_CHANNELS = FFT_SIZE + 2  # two values for each bin of a real FFT
RESIDUAL_KERNEL_SIZES = (3, 7, 11)
MAX_SPECTRUM_MAGNITUDE = 100
# Receptive fields, in frames on each side.
F0_CONTEXT_FRAMES = 5  # mel frames that affect one frame's F0
FILTER_CONTEXT_FRAMES = 14  # mel and source frames that affect one frame's samples
GRAPH_FRAME_BUCKETS = (48, 96, 160, 288, 544)  # a stream's chunk sizes, with FILTER_CONTEXT_FRAMES on each side
GRAPH_MAX_FRAMES = 640


class F0Predictor(nn.Module):
    """Predict the fundamental frequency (F0) of each mel frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index in range(F0_CONTEXT_FRAMES):  # each convolution extends the receptive field by one frame
            in_channels = NUM_MEL_BINS if index == 0 else channels
            layers += [build_conv(in_channels, channels, kernel_size=3), nn.ELU()]
        self.condnet = nn.Sequential(*layers)
        self.classifier = nn.Linear(channels, 1)

    def forward(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Map each (NUM_MEL_BINS, frames) to (frames,) in Hz."""
        frame_counts = [mel.shape[1] for mel in mels]
        padding = PaddingMask.from_lengths(frame_counts, mels[0].device)
        x = padding.apply_layers(self.condnet, pad_batch(mels).to(self.classifier.weight.dtype))
        return unpad_batch(self.classifier(x.mT)[..., 0].abs(), frame_counts)


class Snake(nn.Module):
    """The activation `x + sin(alpha * x) ** 2 / alpha`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        alpha = self.alpha[:, None]
        return x.addcdiv((alpha * x).sin().square(), alpha + 1e-9)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.activations1 = nn.ModuleList(Snake(channels) for _ in DILATIONS)
        self.activations2 = nn.ModuleList(Snake(channels) for _ in DILATIONS)
        self.convs1 = nn.ModuleList(build_conv(channels, channels, kernel_size, dilation) for dilation in DILATIONS)
        self.convs2 = nn.ModuleList(build_conv(channels, channels, kernel_size) for _ in DILATIONS)

    def forward(self, x: Tensor, padding: PaddingMask) -> Tensor:
        for layers in zip(self.activations1, self.convs1, self.activations2, self.convs2, strict=True):
            x = x + padding.apply_layers(layers, x)
        return x


class Vocoder(nn.Module):
    def __init__(self, config: SpeechDecoderConfig) -> None:
        super().__init__()
        base_channels = config.vocoder_channels
        level0_channels = base_channels // 2
        level1_channels = base_channels // 4
        # The strided convolutions change the length by exactly UPSAMPLE_FACTOR.
        kernel_size = 2 * UPSAMPLE_FACTOR
        padding = UPSAMPLE_FACTOR // 2

        self.f0_predictor = F0Predictor(config.f0_predictor_channels)
        self.m_source = build_sequential(l_linear=nn.Linear(NUM_HARMONICS, 1), activation=nn.Tanh())
        self.conv_pre = build_conv(NUM_MEL_BINS, base_channels, kernel_size=7)
        self.conv_post = build_conv(level1_channels, SPECTRUM_CHANNELS, kernel_size=7)
        self.ups = nn.ModuleList(
            nn.ConvTranspose1d(in_channels, in_channels // 2, kernel_size, stride=UPSAMPLE_FACTOR, padding=padding)
            for in_channels in (base_channels, level0_channels)
        )
        self.source_downs = nn.ModuleList(
            [
                nn.Conv1d(SPECTRUM_CHANNELS, level0_channels, kernel_size, stride=UPSAMPLE_FACTOR, padding=padding),
                build_conv(SPECTRUM_CHANNELS, level1_channels, kernel_size=1),
            ]
        )
        self.source_resblocks = nn.ModuleList(
            [ResidualBlock(level0_channels, kernel_size=7), ResidualBlock(level1_channels, kernel_size=11)]
        )
        self.resblocks = nn.ModuleList(
            ResidualBlock(channels, residual_kernel_size)
            for channels in (level0_channels, level1_channels)
            for residual_kernel_size in RESIDUAL_KERNEL_SIZES
        )
        self.filter_runner = BucketedGraphRunner(
            self._filter_source, self._build_dummy_inputs, GRAPH_FRAME_BUCKETS, GRAPH_MAX_FRAMES
        )

    def generate_source(self, f0: Tensor, phases: Tensor, noise: Tensor, phase_cycles: Tensor | float = 0.0) -> Tensor:
        """Return the (samples,) source signal for `f0`, which is (frames,) in Hz.

        `phases` is (NUM_HARMONICS,) in radians, and `noise` is (samples, NUM_HARMONICS). `phase_cycles` is the number
        of cycles that the fundamental completed before these frames.
        """
        sample_f0 = f0.double().repeat_interleave(HOP_LENGTH)
        harmonic_numbers = torch.arange(1, NUM_HARMONICS + 1, device=f0.device)
        fundamental_cycles = phase_cycles + sample_f0.cumsum(0) / OUTPUT_SAMPLE_RATE
        harmonic_cycles = (fundamental_cycles[:, None] * harmonic_numbers).frac().float()
        voiced = SINE_AMPLITUDE * (2 * torch.pi * harmonic_cycles + phases).sin() + VOICED_NOISE_STD * noise
        unvoiced = SINE_AMPLITUDE / 3 * noise
        return self.m_source(torch.where(sample_f0[:, None] > VOICED_THRESHOLD_HZ, voiced, unvoiced))[:, 0]

    def forward(self, mels: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        """Map each (NUM_MEL_BINS, frames) mel spectrogram and its source signal to (HOP_LENGTH * frames,) samples."""
        frame_counts = [mel.shape[1] for mel in mels]
        window = torch.hann_window(FFT_SIZE, device=mels[0].device)
        spectra = [
            torch.stft(source, FFT_SIZE, FFT_HOP_LENGTH, window=window, return_complex=True) for source in sources
        ]
        padded_length = self.filter_runner.get_padded_length(frame_counts)
        source_spectrum = pad_batch(
            [torch.cat([spectrum.real, spectrum.imag]) for spectrum in spectra], _count_stft_frames(padded_length)
        )
        filtered = self.filter_runner(frame_counts, pad_batch(mels, padded_length), source_spectrum)
        stft_frame_counts = [_count_stft_frames(frame_count) for frame_count in frame_counts]
        return [synthesize_waveform(clip, window) for clip in unpad_batch(filtered, stft_frame_counts)]

    def _filter_source(self, valid_mask: Tensor | None, mel: Tensor, source_spectrum: Tensor) -> Tensor:
        x = self.conv_pre(mel)
        padding = PaddingMask(valid_mask)
        blocks_per_level = len(RESIDUAL_KERNEL_SIZES)
        for level, upsample in enumerate(self.ups):
            x = upsample(padding.zero_padding(F.leaky_relu(x, LEAKY_RELU_SLOPE)))
            padding = padding.transform_mask(lambda mask: mask.repeat_interleave(UPSAMPLE_FACTOR, 1))
            if level > 0:  # the centered STFT of the source has one more frame
                x = F.pad(x, (1, 0), "reflect")
                padding = padding.transform_mask(lambda mask: F.pad(mask, (1, 0), value=True))
            x = x + self.source_resblocks[level](self.source_downs[level](source_spectrum), padding)
            block_indices = range(level * blocks_per_level, (level + 1) * blocks_per_level)
            x = sum(self.resblocks[index](x, padding) for index in block_indices) / blocks_per_level
        return self.conv_post(padding.zero_padding(F.leaky_relu(x, 0.01)))

    def _build_dummy_inputs(self, batch_size: int, frame_count: int) -> list[Tensor]:
        mel = self.conv_pre.weight.new_zeros(batch_size, NUM_MEL_BINS, frame_count)
        source_spectrum = self.conv_pre.weight.new_zeros(batch_size, SPECTRUM_CHANNELS, _count_stft_frames(frame_count))
        return [mel, source_spectrum]


def _count_stft_frames(mel_frame_count: int) -> int:
    return mel_frame_count * HOP_LENGTH // FFT_HOP_LENGTH + 1


def synthesize_waveform(filter_output: Tensor, window: Tensor) -> Tensor:
    """Map the filter's (SPECTRUM_CHANNELS, stft_frames) output to samples with an inverse STFT.

    The first half of the channels are log magnitudes. The sines of the second half are phase angles.
    """
    log_magnitudes, phase_inputs = filter_output.chunk(2)
    spectrum = torch.polar(log_magnitudes.exp().clamp(max=MAX_SPECTRUM_MAGNITUDE), phase_inputs.sin())
    # The DC and Nyquist bins must be real, and cuFFT does not guarantee that it ignores their imaginary parts.
    spectrum.imag[:: FFT_SIZE // 2] = 0
    return torch.istft(spectrum, FFT_SIZE, FFT_HOP_LENGTH, window=window).clamp(-MAX_AMPLITUDE, MAX_AMPLITUDE)
