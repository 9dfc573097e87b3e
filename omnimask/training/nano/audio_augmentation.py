"""Simulate real recording conditions on synthetic speech."""

from random import Random

import numpy as np

from omnimask.media import SAMPLE_RATE

EQUALIZER_BAND_COUNT = 10
# Hz; repeated values are sampled more often.
LOW_PASS_CUTOFFS = [3_400, 3_800, 4_000, 4_000, 6_000, 8_000, 8_000, 8_000]
GAINS = [1, 1, 1, 1, 1.5, 2.5]  # a gain above 1 causes clipping


def augment_audio(samples: np.ndarray, random: Random) -> np.ndarray:
    """Apply random speed perturbation, padding, equalization, reverberation, noise, low-pass filtering and clipping."""
    generator = np.random.default_rng(random.getrandbits(32))
    samples = resample_by_fft(samples, random.uniform(0.84, 1.16))
    level = samples.std()
    padding = [int(SAMPLE_RATE * random.choice([0, 0.05, 0.2, 0.6]) * random.random()) for _ in range(2)]
    samples = np.pad(samples, padding)
    fft_size = _compute_fft_size(len(samples) + SAMPLE_RATE // 2)
    frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)

    def sample_equalizer(std_decibels: float) -> np.ndarray:
        bands = np.linspace(0, np.sqrt(SAMPLE_RATE / 2), EQUALIZER_BAND_COUNT)
        return 10 ** (np.interp(np.sqrt(frequencies), bands, generator.normal(0, std_decibels, len(bands))) / 20)

    spectrum = np.fft.rfft(samples / level, fft_size) * sample_equalizer(random.uniform(0, 7))
    if random.random() < 0.4:
        times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
        impulse_response = generator.normal(size=len(times)) * np.exp(-7 * times / random.uniform(0.08, 0.55))
        impulse_response /= np.linalg.norm(impulse_response)
        spectrum *= 1 + random.uniform(0.1, 0.9) * np.fft.rfft(impulse_response, fft_size)
    if random.random() < 0.8:
        noise = np.fft.rfft(generator.normal(size=fft_size)) * sample_equalizer(5)
        noise /= (frequencies + 50) ** random.uniform(0, 1)
        snr_decibels = random.uniform(8, 45)
        spectrum += noise * np.sqrt(fft_size) / np.sqrt(np.mean(np.abs(noise) ** 2)) * 10 ** (-snr_decibels / 20)
    spectrum *= frequencies < random.choice(LOW_PASS_CUTOFFS)

    samples = np.fft.irfft(spectrum)[: len(samples)]
    return np.clip(samples / np.abs(samples).max() * random.choice(GAINS), -1, 1).astype(np.float32)


def generate_room_noise(random: Random) -> np.ndarray:
    """Generate a recording that contains no speech."""
    generator = np.random.default_rng(random.getrandbits(32))
    noise = generator.normal(size=int(SAMPLE_RATE * random.uniform(0.3, 4)))
    return augment_audio(np.convolve(noise, random.random() ** np.arange(64)), random)


def resample_by_fft(samples: np.ndarray, ratio: float) -> np.ndarray:
    """Change the number of samples by approximately `ratio`."""
    if ratio == 1:
        return samples
    input_size = _compute_fft_size(len(samples))
    output_size = round(input_size * ratio / 64) * 64  # the nearest size that has a fast FFT
    resampled = np.fft.irfft(np.fft.rfft(samples, input_size), output_size) * output_size / input_size
    return resampled[: len(samples) * output_size // input_size].astype(np.float32)


def _compute_fft_size(length: int) -> int:
    return 1 << length.bit_length()
