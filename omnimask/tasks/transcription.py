"""Speech-to-text. Long audio is split on silence, and its segments are transcribed concurrently."""

import asyncio
import unicodedata
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from omnimask.media import SAMPLE_RATE
from omnimask.media.silence import find_speech_bounds, split_on_silence
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tasks.generation import (
    GenerationResult,
    build_answer_canvas,
    build_text_constraints,
    generate_with_retry,
    parse_output,
)
from omnimask.tasks.pipeline import iterate_in_thread, map_ordered

MIN_PEAK_TO_PEAK_AMPLITUDE = 1e-4  # three quantization steps of 16-bit audio; a weaker signal is treated as silence
MIN_SPEECH_PROBABILITY = 0.4  # threshold on a clip's maximum; noise stays below it, and words in noise exceed 0.7
RETRY_DURATION_FRACTION = 0.6  # a truncated clip is retried in parts of at most this fraction of its duration


@dataclass(frozen=True)
class Segment:
    """The transcript of one audio segment. Times are in seconds. `start`, `end` and `text` are public API."""

    start: float  # excluding leading silence
    end: float  # excluding trailing silence
    end_with_silence: float  # including trailing silence, so it is the offset of the next segment
    speech_probability: float  # the voice activity detector's maximum probability
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # one per token, if requested
    truncated: bool = False  # whether the text was truncated at the maximum canvas length


@dataclass(frozen=True)
class Transcript:
    """The transcript of an audio file. `segments` and `text` are public API."""

    segments: list[Segment]  # only those with text
    duration_seconds: float
    truncated: bool  # whether any segment was truncated

    @classmethod
    def from_segments(cls, segments: list[Segment]) -> Self:
        """Build a transcript from all of a file's segments, including the silent ones."""
        return cls(
            segments=[segment for segment in segments if segment.text],
            duration_seconds=segments[-1].end_with_silence,
            truncated=any(segment.truncated for segment in segments),
        )

    @property
    def text(self) -> str:
        texts = [segment.text for segment in self.segments]
        return "".join(map(format_continuation, ["", *texts], texts))


class _AudioClip(NamedTuple):
    offset_seconds: float  # from the start of the file
    samples: np.ndarray


def format_continuation(previous_text: str, text: str) -> str:
    """Return `text` with the separator that it needs after `previous_text`: a space, or none between CJK characters."""
    if not previous_text or not text:
        return text
    is_cjk = all(unicodedata.east_asian_width(character) in "WF" for character in (previous_text[-1], text[0]))
    return text if is_cjk else f" {text}"


async def compute_speech_probability(context: TaskContext, samples: np.ndarray) -> float:
    """Return the maximum speech probability over the frames of `samples`, or 0 for digital silence."""
    vad = context.require_speech_encoder().vad

    def run_vad() -> float:
        has_signal = np.ptp(samples) >= MIN_PEAK_TO_PEAK_AMPLITUDE
        return vad.compute_max_speech_probability(samples) if has_signal else 0.0

    return await asyncio.to_thread(run_vad)


async def transcribe_audio(
    context: TaskContext, chunks: Iterable[np.ndarray], options: GenerationOptions, return_logprobs: bool = False
) -> Transcript:
    """Transcribe the concatenation of `chunks`, which hold 16 kHz samples."""
    async with aclosing(stream_segments(context, chunks, options, return_logprobs)) as segments:
        return Transcript.from_segments([segment async for segment in segments])


def stream_segments(
    context: TaskContext, chunks: Iterable[np.ndarray], options: GenerationOptions, return_logprobs: bool = False
) -> AsyncGenerator[Segment, None]:
    """Return a generator of all segments in order, including the silent ones.

    `chunks` is iterated in a worker thread, with a read-ahead that `map_ordered` bounds.
    """
    context.require_capability("transcription")

    async def transcribe_with_retry(clip: _AudioClip) -> AsyncGenerator[Segment, None]:
        segment = await _transcribe_clip(context, clip, options, return_logprobs)
        if not segment.truncated or options.is_reference:
            yield segment
            return
        max_part_seconds = RETRY_DURATION_FRACTION * len(clip.samples) / SAMPLE_RATE
        for part in _split_into_clips([clip.samples], max_part_seconds, clip.offset_seconds):
            if len(part.samples) == len(clip.samples):  # too short to split
                yield segment
            else:
                yield await _transcribe_clip(context, part, options, return_logprobs)

    clips = _split_into_clips(chunks, context.config.max_segment_seconds, offset_seconds=0)
    return map_ordered(transcribe_with_retry, iterate_in_thread(clips))


def _split_into_clips(
    chunks: Iterable[np.ndarray], max_duration_seconds: float, offset_seconds: float
) -> Iterator[_AudioClip]:
    sample_count = 0
    for samples in split_on_silence(chunks, max_duration_seconds):
        yield _AudioClip(offset_seconds + sample_count / SAMPLE_RATE, samples)
        sample_count += len(samples)


async def _transcribe_clip(
    context: TaskContext, clip: _AudioClip, options: GenerationOptions, return_logprobs: bool
) -> Segment:
    speech_start, speech_end = find_speech_bounds(clip.samples)
    speech_probability = await compute_speech_probability(context, clip.samples)
    segment = Segment(
        start=clip.offset_seconds + speech_start,
        end=clip.offset_seconds + speech_end,
        end_with_silence=clip.offset_seconds + len(clip.samples) / SAMPLE_RATE,
        speech_probability=speech_probability,
    )
    if speech_probability < MIN_SPEECH_PROBABILITY:
        return segment

    tokenizer = context.tokenizer
    config = context.config
    audio = await context.require_speech_encoder().encode_audio(clip.samples)
    prompt = context.chat_template.build_transcription_prompt(audio)
    text_position, stop_condition = build_text_constraints(tokenizer, config, options.is_reference)
    logprobs: list[float] = []  # set by the most recent call of `generate`

    async def generate(length: int) -> GenerationResult:
        nonlocal logprobs
        answer = build_answer_canvas(None, text_position, length)
        steps = int(length * config.transcript_steps_per_token)
        output = await context.denoise(
            "transcribe", prompt, answer, steps, options, stop_condition=stop_condition, return_logprobs=return_logprobs
        )
        logprobs = output.logprobs or []
        return parse_output(tokenizer, output.tokens, stop_condition)

    if options.is_reference:
        result = await generate(config.reference_transcript_length)
    else:
        initial_length = config.estimate_transcript_length(len(prompt.token_ids))
        max_length = context.settings.max_tokens - len(prompt.token_ids)
        result = await generate_with_retry(generate, initial_length, max_length)

    text_indices = [index for index, token in enumerate(result.tokens) if token in tokenizer.text_token_ids]
    return replace(
        segment,
        text=tokenizer.decode(result.tokens).strip(),
        tokens=[result.tokens[index] for index in text_indices],
        logprobs=[logprobs[index] for index in text_indices] if return_logprobs else [],
        truncated=not result.is_complete,
    )
