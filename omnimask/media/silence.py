"""Energy-based silence detection on mono float32 audio at `SAMPLE_RATE`."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from omnimask.media import SAMPLE_RATE

FRAME_SAMPLES = SAMPLE_RATE // 50  # 20 ms
SHORT_PAUSE_FRAMES = 10  # longer than the closure of a stop consonant, which is silence inside a word
LONG_PAUSE_FRAMES = 18  # a pause between phrases
SILENCE_RATIO = 10 ** (-35 / 20)  # a frame is silent at 35 dB below the peak level
MAX_CLICK_FRAMES = 3  # this many of the loudest frames are ignored, so that a click does not set the peak level


def split_on_silence(chunks: Iterable[np.ndarray], max_duration_seconds: float) -> Iterator[np.ndarray]:
    """Lazily regroup `chunks` into segments of at most `max_duration_seconds`, split at pauses. No sample is lost."""
    max_length = max(int(max_duration_seconds * SAMPLE_RATE), 4 * LONG_PAUSE_FRAMES * FRAME_SAMPLES)
    min_length = max_length // 4
    min_remainder = max_length // 8
    samples = np.zeros(0, np.float32)
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            samples = np.concatenate([samples, chunk])
        lookahead = 0 if chunk is None else min_remainder
        while len(samples) > max_length + lookahead:
            search_stop = min(max_length, len(samples) - min_remainder)
            split_index = min_length + _find_pause(samples[min_length:search_stop])
            yield samples[:split_index]
            samples = samples[split_index:]
    yield samples


def find_speech_bounds(samples: np.ndarray) -> tuple[float, float]:
    """Return the end of the leading silence and the start of the trailing silence, in seconds."""
    levels = _compute_frame_levels(np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)))
    speech_frames = np.flatnonzero(levels >= _compute_silence_threshold(levels))
    start = int(speech_frames[0]) * FRAME_SAMPLES
    stop = min(int(speech_frames[-1] + 1) * FRAME_SAMPLES, len(samples))
    return start / SAMPLE_RATE, stop / SAMPLE_RATE


def _find_pause(samples: np.ndarray) -> int:
    """Return the sample index of the middle of the first long pause, or else of the lowest smoothed level."""
    levels = _compute_frame_levels(samples)
    is_silent = levels <= _compute_silence_threshold(levels)
    transitions = np.flatnonzero(np.diff(is_silent, prepend=False, append=False))
    starts = transitions[0::2]
    stops = transitions[1::2]
    long_pauses = np.flatnonzero(stops - starts >= LONG_PAUSE_FRAMES)
    if len(long_pauses):
        return int(starts[long_pauses[0]] + stops[long_pauses[0]]) * FRAME_SAMPLES // 2
    smoothed = np.convolve(levels, np.hanning(SHORT_PAUSE_FRAMES + 1), "valid")
    center_frame = int(smoothed.argmin()) + SHORT_PAUSE_FRAMES // 2
    return center_frame * FRAME_SAMPLES + FRAME_SAMPLES // 2


def _compute_silence_threshold(levels: np.ndarray) -> float:
    """Return a fraction of the peak level, ignoring the `MAX_CLICK_FRAMES` highest levels."""
    highest_levels = np.sort(levels)[-MAX_CLICK_FRAMES - 1 :]
    return SILENCE_RATIO * highest_levels.min()


def _compute_frame_levels(samples: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each complete frame."""
    frame_count = len(samples) // FRAME_SAMPLES
    return samples[: frame_count * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).std(1)
