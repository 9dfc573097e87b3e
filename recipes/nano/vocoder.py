"""Build nano's concatenative vocoder from one synthesized recording of each word."""

import numpy as np
import torch

from omnimask.tokenizers.concatenative_vocoder import CROSSFADE_SAMPLES, SAMPLES_PER_CODE, ConcatenativeVocoder
from omnimask.training.nano.speech_codes import CODEBOOK_SIZE, CODES_BY_WORD
from recipes.nano.speech_synthesis import synthesize_speech, trim_silence

VOICE = "flite:rms"
MIN_PAUSE_SAMPLES = 320
VOWEL_SAMPLES = 2_144
FADE_SAMPLES = 160


def build_vocoder() -> ConcatenativeVocoder:
    vocoder = ConcatenativeVocoder(CODEBOOK_SIZE)
    for word, codes in CODES_BY_WORD.items():
        sample_count = len(codes) * SAMPLES_PER_CODE
        speech = _synthesize_word(word, sample_count)
        padded = np.zeros(sample_count + CROSSFADE_SAMPLES, np.float32)
        padded[CROSSFADE_SAMPLES : CROSSFADE_SAMPLES + len(speech)] = speech
        snippets = torch.from_numpy(padded).unfold(0, SAMPLES_PER_CODE + CROSSFADE_SAMPLES, SAMPLES_PER_CODE)
        vocoder.snippets[codes.start : codes.stop] = snippets
    return vocoder


def _synthesize_word(word: str, max_samples: int) -> np.ndarray:
    """Synthesize `word`, increasing the speed from 1.0 until it and `MIN_PAUSE_SAMPLES` fit in `max_samples`."""
    if word == "a":  # an isolated "a" is pronounced as the letter and transcribed as "eight", so use the vowel of "up"
        vowel = trim_silence(synthesize_speech("up", VOICE))[:VOWEL_SAMPLES]
        indices = np.arange(VOWEL_SAMPLES)
        return vowel * np.minimum(1, np.minimum(indices, indices[::-1]) / FADE_SAMPLES)
    speed = 1.0
    while True:
        speech = trim_silence(synthesize_speech(word, VOICE, speed))
        if len(speech) <= max_samples - MIN_PAUSE_SAMPLES:
            return speech
        speed += 0.05
