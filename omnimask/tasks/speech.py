"""Text-to-speech. The text is split into segments, each of which is synthesized on its own canvas."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np

from omnimask.engine.request import MaskedPosition
from omnimask.errors import CutShortError, InputError
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tasks.generation import (
    GenerationResult,
    StreamingPrefix,
    build_answer_canvas,
    build_speech_position,
    build_stop_condition,
    extract_codes,
    generate_with_retry,
    parse_output,
)
from omnimask.tasks.pipeline import map_ordered, prioritize_first
from omnimask.tasks.text_segmentation import split_first_clause, split_sentences, split_to_max_size

INCOMPLETE_SPEECH_MESSAGE = "Speech generation for a sentence did not finish within the maximum canvas length."
NO_SPEECH_MESSAGE = "The model's output contains no speech tokens."


def segment_text(context: TaskContext, text: str, options: GenerationOptions) -> list[str]:
    """Split `text` into segments for `synthesize_speech`. Invalid text raises InputError here, before any audio."""
    context.require_capability("speech")
    validate_speech_length(context, len(text))
    sentences, remainder = split_sentences(text)
    segments = [segment for sentence in (*sentences, remainder) for segment in split_sentence(context, sentence)]
    if not segments:
        raise InputError("The text contains no words to synthesize.")
    return shorten_first_segment(context, segments, options)


def validate_speech_length(context: TaskContext, character_count: int) -> None:
    max_characters = context.settings.max_speech_characters
    if character_count > max_characters:
        raise InputError(f"The text length exceeds max_speech_characters={max_characters}.")


def count_tokens(context: TaskContext, text: str) -> int:
    tokenizer = context.tokenizer
    return len(tokenizer.encode(tokenizer.normalize_text(text.strip())))


def split_sentence(context: TaskContext, sentence: str, max_tokens: int | None = None) -> list[str]:
    """Split `sentence` into segments of at most `max_tokens` tokens, and drop those with no letter or digit."""
    context.tokenizer.validate_speakable(sentence)
    max_tokens = max_tokens or context.config.max_sentence_tokens
    segments = split_to_max_size(sentence, lambda text: count_tokens(context, text), max_tokens)
    return [segment.strip() for segment in segments if any(map(str.isalnum, segment))]


def shorten_first_segment(context: TaskContext, segments: list[str], options: GenerationOptions) -> list[str]:
    """Split a long first segment after its first clause, which reduces the time to first audio."""
    if options.is_reference or not segments:
        return segments
    if count_tokens(context, segments[0]) <= context.config.max_first_segment_tokens:
        return segments
    first_clause, remainder = split_first_clause(segments[0])
    return [*split_sentence(context, first_clause), *split_sentence(context, remainder), *segments[1:]]


async def synthesize_speech(
    context: TaskContext, segments: list[str], options: GenerationOptions, streaming: bool
) -> AsyncGenerator[np.ndarray, None]:
    """Synthesize `segments` concurrently, and yield their audio in order, at the output sample rate.

    If `streaming`, the first segment is decoded in chunks, and the others start once it has produced audio.
    """
    first_audio_ready = asyncio.Event()
    completed_count = 0

    async def synthesize_segment_at(index: int) -> AsyncGenerator[np.ndarray, None]:
        nonlocal completed_count
        is_first = index == 0
        chunks = synthesize_segment(context, segments[index], options, streaming=streaming and is_first)
        if streaming:
            chunks = prioritize_first(chunks, is_first, first_audio_ready)
        async with aclosing(chunks):
            async for samples in chunks:
                yield samples
        completed_count += 1
        options.report_progress(completed_count / len(segments))

    async with aclosing(map_ordered(synthesize_segment_at, range(len(segments)))) as chunks:
        async for samples in chunks:
            yield samples


async def synthesize_segment(
    context: TaskContext, text: str, options: GenerationOptions, streaming: bool
) -> AsyncGenerator[np.ndarray, None]:
    """Yield the audio of one segment: in chunks if `streaming`, otherwise as one array that is decoded in a batch.

    When streaming in the `fast` profile, decoding starts while the canvas is still being denoised.
    """
    speech_worker = context.require_speech_codec()
    if not streaming:
        codes = await generate_speech_codes(context, text, options)
        yield await speech_worker.decode_speech(codes, options.seed)
        return

    is_fast = options.profile == "fast"
    stream = speech_worker.vocoder.create_stream(options.seed, run_flow_per_chunk=is_fast)
    streamed_count = 0
    if is_fast:
        speech_token_ids = context.tokenizer.speech_token_ids
        prefix = StreamingPrefix(context.tokenizer, speech_token_ids)
        generation = _generate_speech_tokens(context, text, options, prefix)
        async with aclosing(prefix.stream_tokens(generation)) as prefix_updates:
            async for tokens in prefix_updates:
                new_codes = extract_codes(tokens[streamed_count:], speech_token_ids)
                async for samples in speech_worker.stream_speech(stream, new_codes, is_last=False):
                    yield samples
                streamed_count = len(tokens)
        codes = _extract_codes_if_complete(context, prefix.result)
        if not codes:
            raise CutShortError(INCOMPLETE_SPEECH_MESSAGE)
    else:
        codes = await generate_speech_codes(context, text, options)
    async for samples in speech_worker.stream_speech(stream, codes[streamed_count:], is_last=True):
        yield samples


async def generate_speech_codes(context: TaskContext, text: str, options: GenerationOptions) -> list[int]:
    """Generate all speech codes for `text`. If they overflow the maximum canvas length, retry with `text` halved."""
    codes = _extract_codes_if_complete(context, await _generate_speech_tokens(context, text, options))
    if codes:
        return codes
    if options.is_reference:
        raise CutShortError(NO_SPEECH_MESSAGE)
    halves = split_sentence(context, text, max_tokens=(count_tokens(context, text) + 1) // 2)
    if len(halves) == 1:
        raise CutShortError(INCOMPLETE_SPEECH_MESSAGE)
    for half in halves:
        half_codes = _extract_codes_if_complete(context, await _generate_speech_tokens(context, half, options))
        if not half_codes:
            raise CutShortError(INCOMPLETE_SPEECH_MESSAGE)
        codes += half_codes
    return codes


def _extract_codes_if_complete(context: TaskContext, result: GenerationResult) -> list[int]:
    return extract_codes(result.tokens, context.tokenizer.speech_token_ids) if result.is_complete else []


async def _generate_speech_tokens(
    context: TaskContext, text: str, options: GenerationOptions, prefix: StreamingPrefix | None = None
) -> GenerationResult:
    tokenizer = context.tokenizer
    text = tokenizer.normalize_text(text)
    prompt = context.chat_template.build_speech_prompt(text)

    if options.is_reference:
        # As in the authors' demo: a fixed canvas length, no repeat penalty, and no check for completeness.
        length = context.config.reference_speech_length
        output = await context.denoise("demo_speak", prompt, [MaskedPosition()] * length, length // 2, options)
        return GenerationResult(parse_output(tokenizer, output.tokens).tokens, is_complete=True)

    speech_position = build_speech_position(tokenizer)
    stop_condition = build_stop_condition(tokenizer)
    on_step = prefix.on_step if prefix else None

    async def generate(length: int) -> GenerationResult:
        answer = [tokenizer.begin_audio_token_id, *build_answer_canvas(prefix, speech_position, length - 1)]
        output = await context.denoise(
            "speak", prompt, answer, length // 2, options, stop_condition=stop_condition, on_step=on_step
        )
        return parse_output(tokenizer, output.tokens)

    initial_length = context.config.estimate_speech_length(text, count_tokens(context, text))
    max_length = context.settings.max_tokens - len(prompt.token_ids)
    return await generate_with_retry(generate, initial_length, max_length)
