"""Streaming sample rate conversion with a Hann-windowed sinc, the filter that the released model expects.

Input and output samples align once per second, so a stream is filtered in one-second blocks that share their taps.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omnimask.errors import InputError

MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 384_000  # the memory of the taps is proportional to the rate
ZERO_CROSSINGS = 6  # zero crossings of the sinc on each side of its center
ROLLOFF = 0.99  # the cutoff, as a fraction of the lower Nyquist frequency
TILE_SIZE = 8  # consecutive outputs that share one input window and one matmul
TILES_PER_BATCH = 100  # tiles per call of `_compute_taps`, which bounds the size of its float64 temporaries


def resample(chunks: Iterable[np.ndarray], source_rate: int, target_rate: int) -> Iterator[np.ndarray]:
    """Convert mono float32 chunks of any sizes. n input samples give ceil(n * target_rate / source_rate) outputs."""
    if not MIN_SAMPLE_RATE <= source_rate <= MAX_SAMPLE_RATE:
        raise InputError(
            f"The audio's sample rate is {source_rate:,} Hz. It must be {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz."
        )
    if source_rate == target_rate:
        yield from chunks
        return

    # The filter's `radius`, and the `window_size` that one tile reads, are in input samples.
    radius = math.ceil(ZERO_CROSSINGS * source_rate / (ROLLOFF * min(source_rate, target_rate)))
    window_size = 2 * radius + 2 + (TILE_SIZE - 1) * source_rate // target_rate
    # The taps repeat every `period` tiles. A period of at least 10 keeps each matmul small, so BLAS uses one thread.
    period = math.lcm(target_rate // math.gcd(source_rate, target_rate), 10 * TILE_SIZE) // TILE_SIZE

    window_starts = taps = None
    for block in _split_into_seconds(chunks, source_rate, radius):
        output_count = _ceil_divide((len(block) - 2 * radius) * target_rate, source_rate)
        tile_count = _ceil_divide(output_count, TILE_SIZE)
        # The first block is the longest, so taps are computed only for its length, which keeps short clips cheap.
        if window_starts is None or taps is None:
            window_starts = np.arange(tile_count) * TILE_SIZE * source_rate // target_rate
            output_indices = np.arange(tile_count * TILE_SIZE).reshape(-1, TILE_SIZE)[:period]
            centers = output_indices * source_rate / target_rate - window_starts[:period, None] + radius
            batches = (centers[start : start + TILES_PER_BATCH] for start in range(0, len(centers), TILES_PER_BATCH))
            taps = np.concatenate([_compute_taps(source_rate, target_rate, window_size, batch) for batch in batches])

        windows = sliding_window_view(np.concatenate([block, np.zeros(window_size, np.float32)]), window_size)
        # The tiles are padded to whole periods, and the extra outputs are dropped.
        starts_by_period = np.resize(window_starts[:tile_count], (_ceil_divide(tile_count, len(taps)), len(taps)))
        with np.errstate(invalid="ignore", over="ignore"):  # `AudioReader` rejects non-finite samples
            outputs = windows[starts_by_period.T] @ taps
        yield outputs.swapaxes(0, 1).ravel()[:output_count]


def _split_into_seconds(chunks: Iterable[np.ndarray], sample_rate: int, overlap: int) -> Iterator[np.ndarray]:
    """Yield one-second blocks and then the remainder, each with `overlap` samples of context or zeros on both sides."""
    padding = np.zeros(overlap, np.float32)
    block_size = sample_rate + 2 * overlap
    buffered_chunks = [padding]
    buffered_count = overlap
    for chunk in chunks:
        buffered_chunks.append(chunk)
        buffered_count += len(chunk)
        if buffered_count >= block_size:
            samples = np.concatenate(buffered_chunks)
            while len(samples) >= block_size:
                yield samples[:block_size]
                samples = samples[sample_rate:]
            buffered_chunks = [samples]
            buffered_count = len(samples)
    samples = np.concatenate([*buffered_chunks, padding])
    for start in range(0, buffered_count - overlap, sample_rate):
        yield samples[start : start + block_size]


def _compute_taps(source_rate: int, target_rate: int, window_size: int, centers: np.ndarray) -> np.ndarray:
    """Return (tiles, window_size, TILE_SIZE) weights. `centers` is (tiles, TILE_SIZE): each output's window offset."""
    cutoff = ROLLOFF * min(source_rate, target_rate) / source_rate  # in zero crossings per input sample
    distance = cutoff * (np.arange(window_size)[:, None] - centers[:, None])
    hann_window = np.cos(np.pi / 2 * distance / ZERO_CROSSINGS) ** 2 * (abs(distance) < ZERO_CROSSINGS)
    return (cutoff * np.sinc(distance) * hann_window).astype(np.float32)


def _ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
