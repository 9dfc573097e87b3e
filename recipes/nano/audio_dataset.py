"""Synthesize nano's training clips, encode them once, and store them in shards."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import torch

from omnimask.media import SAMPLE_RATE
from omnimask.models.whisper import WhisperEncoder
from omnimask.training.atomic_files import save_atomically
from omnimask.training.nano import scenes
from omnimask.training.nano.audio_augmentation import augment_audio, generate_room_noise
from omnimask.training.nano.clips import Clip, sample_clip_text
from omnimask.training.nano.speech_codes import get_speech_codes
from recipes.nano.speech_synthesis import synthesize_training_speech
from recipes.nano.vocoder import build_vocoder

SPEECH_ENCODER = "openai/whisper-tiny"
SHARD_COUNTS = {"clips": 16, "running": 8}  # by file name prefix; "running" shards hold continuous speech
UTTERANCES_PER_SHARD = {"subject": 220, "description": 190, "digits": 130, "question": 45, "words": 80, "silence": 4}
CONTINUOUS_UTTERANCES_PER_SHARD = 600
AUGMENTATIONS_PER_UTTERANCE = 2

type Utterance = tuple[str, str, np.ndarray, scenes.Description | None]  # category, text, samples, description

_get_vocoder = cache(build_vocoder)


def list_shard_paths(directory: Path) -> list[Path]:
    return [directory / f"{prefix}-{index:02}.pt" for prefix, count in SHARD_COUNTS.items() for index in range(count)]


@torch.no_grad()
def write_shard(path: Path) -> None:
    """Write one shard of encoded clips, seeded by its file name. Piper's noise is unseeded, so its clips vary."""
    torch.set_num_threads(1)
    random = Random(path.stem)
    encoder = WhisperEncoder(SPEECH_ENCODER)
    generate_utterances = _generate_continuous_speech if path.stem.startswith("running") else _generate_phrases
    shard = [
        (category, text, encoder.encode_frames(torch.from_numpy(samples)).half(), description and asdict(description))
        for category, text, samples, description in generate_utterances(random)
    ]
    save_atomically(shard, path)


def load_clips(directory: Path) -> dict[str, list[Clip]]:
    """Return all clips by category."""
    clips_by_category = defaultdict(list)
    for path in list_shard_paths(directory):
        for category, text, frames, description in torch.load(path, weights_only=True, mmap=True):
            clips_by_category[category].append(Clip(text, frames, description and scenes.Description(**description)))
    return clips_by_category


def _generate_phrases(random: Random) -> Iterator[Utterance]:
    for category, count in UTTERANCES_PER_SHARD.items():
        for _ in range(count):
            text, description = sample_clip_text(category, random)
            samples = synthesize_training_speech(text, random) if text else generate_room_noise(random)
            for _ in range(AUGMENTATIONS_PER_UTTERANCE):
                yield category, text, augment_audio(samples, random), description


def _generate_continuous_speech(random: Random) -> Iterator[Utterance]:
    for _ in range(CONTINUOUS_UTTERANCES_PER_SHARD):
        text, samples = _synthesize_passage(random)
        yield "continuous", text, augment_audio(samples, random) if random.random() < 0.7 else samples, None


def _synthesize_passage(random: Random) -> tuple[str, np.ndarray]:
    """Synthesize several phrases or repeated digits.

    One third of the passages use nano's vocoder, because users also submit nano's own speech for transcription.
    """
    candidates = [scenes.sample_passage(random), scenes.sample_passage(random), [scenes.sample_repeated_digits(random)]]
    phrases = random.choice(candidates)
    if random.random() < 1 / 3:
        codes = [torch.tensor(get_speech_codes(phrase)) for phrase in phrases]
        segments = [samples.numpy() for samples in _get_vocoder().decode(codes, [])]
    else:
        if len(phrases) == 1 and random.random() < 0.5:
            phrases = phrases[0].split()  # synthesize each word in isolation
        voice_seed = random.getrandbits(32)  # shared, so that all phrases have the same voice
        segments = [synthesize_training_speech(phrase, Random(voice_seed)) for phrase in phrases]
    padded_segments = [
        np.pad(segment, (0, int(SAMPLE_RATE * random.choice([0.05, 0.3, 0.7]) * random.random())))
        for segment in segments
    ]
    return " ".join(phrases), np.concatenate(padded_segments)
