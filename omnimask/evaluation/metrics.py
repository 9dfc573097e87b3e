"""Scoring one model output against its case: word errors, exact match or CLIP-T."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from PIL.Image import Image

from omnimask.errors import OmnimaskError
from omnimask.evaluation.dataset import EvaluationCase
from omnimask.evaluation.reference_models import Clip, Whisper
from omnimask.evaluation.text_normalization import TextNormalizer
from omnimask.media.audio_reader import read_audio
from omnimask.omni import Speech

IMAGE_TASKS = frozenset({"text_to_image", "speech_to_image"})  # scored by CLIP-T
WORD_ERROR_TASKS = frozenset({"asr", "tts"})
WHISPER_TASKS = frozenset({"tts", "speech_to_image"})  # tasks whose audio output or prompt is transcribed for scoring

type ModelOutput = str | Speech | Image | OmnimaskError


@dataclass(frozen=True)
class Score:
    """One case's contribution to its task's metric, which is the sum of numerators over the sum of denominators."""

    expected: str
    actual: str | None  # the output text; for speech, Whisper's transcript
    numerator: float  # the word error count, 1 for a correct answer, or a cosine similarity
    denominator: int  # the expected word count, or 1
    error: str | None


class Scorer:
    """Scores outputs of `tasks`, and loads only the reference models that those tasks require."""

    def __init__(self, tasks: Collection[str], whisper_source: str, clip_source: str, device: torch.device) -> None:
        if not IMAGE_TASKS.issuperset(tasks):
            self._normalizer = TextNormalizer(whisper_source)
        if IMAGE_TASKS.intersection(tasks):
            self._clip = Clip(clip_source, device)
        if WHISPER_TASKS.intersection(tasks):
            self._whisper = Whisper(whisper_source, device)
        self._transcribe_file_cached = cache(self._transcribe_file)

    def score_output(self, case: EvaluationCase, output: ModelOutput) -> Score:
        """Score `output`. An error counts as an empty transcript, a wrong answer, or a similarity of 0."""
        error = str(output) if isinstance(output, OmnimaskError) else None
        if case.task in IMAGE_TASKS:
            image_prompt = case.expected or self._transcribe_file_cached(case.input_files[0].path)
            similarity = self._clip.compute_similarity(output, image_prompt) if isinstance(output, Image) else 0
            return Score(image_prompt, actual=None, numerator=similarity, denominator=1, error=error)

        if isinstance(output, Speech):
            output = self._whisper.transcribe(output.samples, output.sample_rate)
        actual = output if isinstance(output, str) else None
        if case.task in WORD_ERROR_TASKS:
            error_count, word_count = self._normalizer.count_word_errors(case.expected, actual or "")
            return Score(case.expected, actual, numerator=error_count, denominator=word_count, error=error)
        is_correct = bool(actual and self._normalizer.is_matching_answer(case.expected, actual))
        return Score(case.expected, actual, numerator=int(is_correct), denominator=1, error=error)

    def _transcribe_file(self, path: Path) -> str:
        return self._whisper.transcribe(read_audio(path.read_bytes(), max_duration_seconds=float("inf")))


def compute_metric(scores: Collection[Score]) -> float:
    return sum(score.numerator for score in scores) / max(sum(score.denominator for score in scores), 1)
