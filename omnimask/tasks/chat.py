"""Chat completion. The input is any mix of text, audio and images; the output is text, optionally with speech."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
from PIL.Image import Image

from omnimask.engine.request import MaskedPosition
from omnimask.errors import CutShortError, InputError
from omnimask.tasks.chat_templates import Prompt, PromptPart, Turn
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tasks.generation import (
    GenerationResult,
    StreamingPrefix,
    build_answer_canvas,
    build_speech_position,
    build_stop_condition,
    build_text_constraints,
    extract_codes,
    generate_with_retry,
    parse_output,
)
from omnimask.tasks.speech import NO_SPEECH_MESSAGE, generate_speech_codes, split_sentence
from omnimask.tasks.text_segmentation import TERMINAL_PUNCTUATION_PATTERN
from omnimask.workers.outputs import ImageTokens

MessagePart = PromptPart | np.ndarray | Image  # an array holds 16 kHz audio samples
TEXT_SPECIAL_TOKEN_COUNT = 3  # end-of-turn, newline and one pad token


@dataclass(frozen=True)
class Message:
    role: str  # "system", "user" or "assistant"
    parts: Sequence[MessagePart]


@dataclass(frozen=True)
class TokenUsage:
    prompt_tokens: int  # includes `prompt_audio_tokens` and `prompt_image_tokens`
    prompt_audio_tokens: int
    prompt_image_tokens: int
    output_text_tokens: int
    output_audio_tokens: int


@dataclass(frozen=True)
class ChatOutput:
    text: str
    truncated: bool
    usage: TokenUsage
    audio: np.ndarray | None = None  # at the output sample rate; None if it was streamed or not requested


async def generate_chat(
    context: TaskContext,
    messages: Sequence[Message],
    options: GenerationOptions,
    audio_output: bool = False,
    max_tokens: int | None = None,
) -> ChatOutput:
    """Generate the assistant's next message. `max_tokens` limits its text tokens."""
    prompt = await _build_prompt(context, messages, audio_output)
    generate_answer = _generate_spoken_answer if audio_output else _generate_text_answer
    result = await generate_answer(context, prompt, options, max_tokens, prefix=None)
    output, speech_codes = await _build_output(context, prompt, result, options, audio_output, max_tokens)
    if not audio_output:
        return output
    audio = await context.require_speech_codec().decode_speech(speech_codes, options.seed)
    return replace(output, audio=audio)


async def stream_chat(
    context: TaskContext,
    messages: Sequence[Message],
    options: GenerationOptions,
    audio_output: bool = False,
    max_tokens: int | None = None,
) -> AsyncGenerator[str | np.ndarray | ChatOutput, None]:
    """Yield the text deltas of the assistant's next message, then its audio chunks, and finally the `ChatOutput`."""
    tokenizer = context.tokenizer
    prompt = await _build_prompt(context, messages, audio_output)
    prefix = StreamingPrefix(tokenizer, tokenizer.text_token_ids, tokenizer.begin_audio_token_id)
    generate_answer = _generate_spoken_answer if audio_output else _generate_text_answer
    generation = generate_answer(context, prompt, options, max_tokens, prefix)

    streamed_text = ""
    async with aclosing(prefix.stream_tokens(generation)) as prefix_updates:
        async for tokens in prefix_updates:
            # Withhold an incomplete UTF-8 sequence, and whitespace that may turn out to be trailing.
            decoded_text = tokenizer.decode(tokens[:max_tokens])
            text = decoded_text.rstrip("\N{REPLACEMENT CHARACTER}").strip()
            if delta := text[len(streamed_text) :]:
                yield delta
                streamed_text = text

    output, speech_codes = await _build_output(context, prompt, prefix.result, options, audio_output, max_tokens)
    if delta := output.text[len(streamed_text) :]:
        yield delta
    if audio_output:
        speech_worker = context.require_speech_codec()
        stream = speech_worker.vocoder.create_stream(options.seed, run_flow_per_chunk=options.profile == "fast")
        async for samples in speech_worker.stream_speech(stream, speech_codes, is_last=True):
            yield samples
    yield output


async def encode_part(context: TaskContext, part: MessagePart) -> PromptPart:
    """Normalize text, or encode audio or an image. A part that is already encoded is returned unchanged."""
    if isinstance(part, str):
        return await context.normalize_text(part)
    if isinstance(part, np.ndarray):
        return await context.require_speech_encoder().encode_audio(part)
    if isinstance(part, Image):
        return await context.require_image_codec().encode_image(part)
    return part


async def _build_prompt(context: TaskContext, messages: Sequence[Message], audio_output: bool) -> Prompt:
    if audio_output:
        context.require_capability("speech")
    if context.config.single_turn:
        messages = [_reduce_to_single_turn(messages)]

    # Validate the sizes first, because encoding the parts is expensive.
    parts = [part for message in messages for part in message.parts]
    context.validate_media_counts(
        image_count=sum(map(_is_image, parts)),
        turn_count=len(messages),
        audio_count=sum(isinstance(part, np.ndarray) for part in parts),
    )
    context.validate_character_count(sum(len(part) + 1 for part in parts if isinstance(part, str)))

    turns = [Turn(message.role, [await encode_part(context, part) for part in message.parts]) for message in messages]
    if not any(part for turn in turns if turn.role == "user" for part in turn.parts):
        raise InputError("The conversation requires a user message with text, audio or an image.")
    return await asyncio.to_thread(context.chat_template.build_chat_prompt, turns)


def _is_image(part: MessagePart) -> bool:
    return isinstance(part, Image | ImageTokens)


def _reduce_to_single_turn(messages: Sequence[Message]) -> Message:
    """Combine the user's most recent text or audio with the user's most recent image."""
    question_parts: list[MessagePart] = []
    images: list[MessagePart] = []
    for message in messages:
        if message.role == "user":
            question_parts = [part for part in message.parts if not _is_image(part)] or question_parts
            images += filter(_is_image, message.parts)
    return Message("user", [*question_parts, *images[-1:]])


async def _build_output(
    context: TaskContext,
    prompt: Prompt,
    result: GenerationResult,
    options: GenerationOptions,
    audio_output: bool,
    max_tokens: int | None,
) -> tuple[ChatOutput, list[int]]:
    """Apply `max_tokens` to `result`. Return the output without audio, and the speech codes to decode."""
    tokenizer = context.tokenizer
    text_tokens = [token for token in result.tokens if token in tokenizer.text_token_ids]
    speech_codes = extract_codes(result.tokens, tokenizer.speech_token_ids) if audio_output else []
    if audio_output and not speech_codes:
        raise CutShortError(NO_SPEECH_MESSAGE)

    output_tokens = text_tokens[:max_tokens]
    text = tokenizer.decode(output_tokens).strip()
    exceeds_max_tokens = text != tokenizer.decode(text_tokens).strip()
    if audio_output:
        tokenizer.validate_speakable(text)
        if exceeds_max_tokens:
            # The speech codes have no word alignment, so the truncated text is synthesized again.
            speech_codes = []
            for segment in split_sentence(context, text):
                speech_codes += await generate_speech_codes(context, segment, options)

    usage = TokenUsage(
        prompt_tokens=len(prompt.token_ids),
        prompt_audio_tokens=sum(map(len, prompt.audio_embeddings)),
        prompt_image_tokens=len(extract_codes(prompt.token_ids, tokenizer.image_token_ids)),
        output_text_tokens=len(output_tokens),
        output_audio_tokens=len(speech_codes),
    )
    return ChatOutput(text, truncated=not result.is_complete or exceeds_max_tokens, usage=usage), speech_codes


def _build_step_callback(prefix: StreamingPrefix | None, text_length: int) -> Callable[[list[int]], None] | None:
    """Return an `on_step` callback that streams only the first half of the `text_length` text positions.

    If the canvas is too short, `generate_with_retry` regenerates the end of the answer, so the second half is streamed
    only when the result is final.
    """
    if prefix is None:
        return None
    return lambda tokens: prefix.on_step(tokens[: text_length // 2])


async def _generate_text_answer(
    context: TaskContext,
    prompt: Prompt,
    options: GenerationOptions,
    max_tokens: int | None,
    prefix: StreamingPrefix | None,
) -> GenerationResult:
    """Generate a text-only answer.

    The model was trained to continue with speech after answering a spoken question, so the begin-of-audio token is
    also a stop token.
    """
    tokenizer = context.tokenizer
    begin_audio_token_id = tokenizer.begin_audio_token_id
    masked_text_position, stop_condition = build_text_constraints(
        tokenizer, context.config, options.is_reference, begin_audio_token_id
    )

    async def generate(length: int) -> GenerationResult:
        answer = build_answer_canvas(prefix, masked_text_position, length)
        on_step = _build_step_callback(prefix, length)
        output = await context.denoise(
            "text_answer", prompt, answer, length, options, stop_condition=stop_condition, on_step=on_step
        )
        result = parse_output(tokenizer, output.tokens, stop_condition if options.is_reference else None)
        if begin_audio_token_id not in result.tokens:
            return result
        return GenerationResult(result.tokens[: result.tokens.index(begin_audio_token_id)], is_complete=True)

    if options.is_reference:
        return await generate(context.config.text_answer_length)
    max_length = context.settings.max_tokens - len(prompt.token_ids)
    if max_tokens:
        max_length = min(max_length, max_tokens + TEXT_SPECIAL_TOKEN_COUNT)
    return await generate_with_retry(generate, context.config.text_answer_length, max_length)


async def _generate_spoken_answer(
    context: TaskContext,
    prompt: Prompt,
    options: GenerationOptions,
    max_tokens: int | None,
    prefix: StreamingPrefix | None,
) -> GenerationResult:
    """Generate text followed by speech, on the canvas [text positions, begin-of-audio token, speech positions]."""
    tokenizer = context.tokenizer
    config = context.config
    masked_speech_position = MaskedPosition() if options.is_reference else build_speech_position(tokenizer)

    async def generate(length: int) -> GenerationResult:
        speech_start = config.get_speech_start_index(length)
        answer = [
            *build_answer_canvas(prefix, MaskedPosition(), speech_start),
            tokenizer.begin_audio_token_id,
            *[masked_speech_position] * (length - speech_start - 1),
        ]
        stop_condition = None if options.is_reference else build_stop_condition(tokenizer, speech_start)
        on_step = _build_step_callback(prefix, speech_start)
        output = await context.denoise(
            "spoken_answer", prompt, answer, length, options, stop_condition=stop_condition, on_step=on_step
        )
        text_result = parse_output(tokenizer, output.tokens[:speech_start])
        speech_result = parse_output(tokenizer, output.tokens[speech_start:])
        # The text is complete if it leaves its last two positions free: one for the newline, and one unused.
        has_unused_position = not tokenizer.decode(text_result.tokens[speech_start - 2 :]).strip()
        # The released model was not trained to pad before speech, so text that ends a sentence is also complete.
        ends_sentence = bool(TERMINAL_PUNCTUATION_PATTERN.search(tokenizer.decode(text_result.tokens)))
        is_complete = speech_result.is_complete and (has_unused_position or ends_sentence)
        return GenerationResult(text_result.tokens + speech_result.tokens, is_complete)

    if options.is_reference:
        return await generate(config.spoken_answer_length)
    max_length = context.settings.max_tokens - len(prompt.token_ids)
    if max_tokens:
        max_length = min(max_length, int(max_tokens / config.speech_start_fraction))
    return await generate_with_retry(generate, config.spoken_answer_length, max_length)
