"""Generating answers of unknown length: token constraints, stop conditions, retries on longer canvases, streaming."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from omnimask.engine.request import MaskedPosition, StopCondition
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.text import MISSING_TOKEN_ID, TextTokenizer

MAX_RETRIES = 2  # each retry doubles the canvas length


class GenerationResult(NamedTuple):
    tokens: list[int]  # the tokens before the stop token
    is_complete: bool  # False if the canvas was too short for the answer


def build_text_constraints(
    tokenizer: TextTokenizer, config: TaskConfig, is_reference: bool, *extra_stop_tokens: int
) -> tuple[MaskedPosition, StopCondition | None]:
    """Return the masked position and the stop condition for a text answer."""
    if is_reference:
        stop_condition = StopCondition(frozenset({tokenizer.pad_token_id})) if config.reference_stops_at_pad else None
        return MaskedPosition(), stop_condition
    candidates = (tokenizer.end_turn_token_id, tokenizer.pad_token_id, *extra_stop_tokens)
    stop_tokens = tuple(token for token in candidates if token != MISSING_TOKEN_ID)
    return MaskedPosition(tokenizer.text_token_ids, stop_tokens), StopCondition(frozenset(stop_tokens))


def build_speech_position(tokenizer: TextTokenizer) -> MaskedPosition:
    """Return a masked position that allows speech tokens and the tokens that terminate a spoken answer."""
    terminators = (
        tokenizer.end_audio_token_id,
        tokenizer.end_turn_token_id,
        tokenizer.newline_token_id,
        tokenizer.pad_token_id,
    )
    return MaskedPosition(tokenizer.speech_token_ids, terminators)


def build_stop_condition(tokenizer: TextTokenizer, start: int = 0) -> StopCondition:
    """Return a condition that stops at the first end-of-turn or pad token at or after index `start`."""
    return StopCondition(frozenset({tokenizer.end_turn_token_id, tokenizer.pad_token_id}), start)


def parse_output(
    tokenizer: TextTokenizer, tokens: Sequence[int], stop_condition: StopCondition | None = None
) -> GenerationResult:
    """Truncate `tokens` at the stop token, and determine whether the answer is complete.

    The model shortens an answer to fit its canvas, so a stop token alone does not prove completeness. The answer is
    complete only if a position is unused: a pad token, or a position that is still masked after the final newline.
    """
    stop_index = (stop_condition or build_stop_condition(tokenizer)).find_stop_index(tokens)
    if stop_index is None:
        return GenerationResult(list(tokens), is_complete=False)
    has_padding = tokenizer.pad_token_id in tokens[stop_index:]
    has_trailing_mask = tokenizer.mask_token_id in tokens[stop_index + 2 :]  # after the stop token and the newline
    return GenerationResult(list(tokens[:stop_index]), is_complete=has_padding or has_trailing_mask)


def extract_codes(tokens: Sequence[int], token_range: range) -> list[int]:
    """Return the codebook indices of the `tokens` that are in `token_range`."""
    return [token - token_range.start for token in tokens if token in token_range]


async def generate_with_retry(
    generate: Callable[[int], Awaitable[GenerationResult]], initial_length: int, max_length: int
) -> GenerationResult:
    """Call `generate(canvas_length)`, doubling the length up to `max_length` while the result is incomplete.

    The returned result may still be incomplete.
    """
    length = initial_length
    for _ in range(MAX_RETRIES):
        result = await generate(length)
        if result.is_complete or length >= max_length:
            return result
        length = min(2 * length, max_length)
    return await generate(length)


class StreamingPrefix:
    """Tracks the prefix of an answer that contains no masked position, and can therefore be streamed.

    The client may already have received the prefix, so a retry on a longer canvas must start with it.
    """

    def __init__(self, tokenizer: TextTokenizer, token_range: range, *extra_stop_tokens: int) -> None:
        self.tokens: list[int] = []  # the prefix's tokens that are in `token_range`
        self.result = GenerationResult([], is_complete=False)  # set when `stream_tokens` finishes
        self._token_range = token_range
        self._stop_tokens = build_stop_condition(tokenizer).token_ids | {tokenizer.mask_token_id, *extra_stop_tokens}
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def on_step(self, answer: list[int]) -> None:
        """Update the prefix from the current `answer`. The engine thread calls this after each denoising step."""
        prefix = takewhile(lambda token: token not in self._stop_tokens, answer)
        tokens = [token for token in prefix if token in self._token_range]
        if len(tokens) > len(self.tokens):
            self.tokens = tokens
            self._loop.call_soon_threadsafe(self._changed.set)

    async def stream_tokens(self, generation: Coroutine[Any, Any, GenerationResult]) -> AsyncGenerator[list[int], None]:
        """Run `generation`, and yield the entire prefix each time it grows. Closing the generator cancels the task."""
        task = asyncio.create_task(generation)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while await self._changed.wait() and not task.done():
                self._changed.clear()
                yield self.tokens
            self.result = task.result()
        finally:
            task.cancel()


def build_answer_canvas(
    prefix: StreamingPrefix | None, masked_position: MaskedPosition, length: int
) -> list[int | MaskedPosition]:
    """Return `length` answer positions: the tokens streamed by earlier attempts, followed by masked positions."""
    streamed_tokens = prefix.tokens if prefix else []
    return [*streamed_tokens, *[masked_position] * (length - len(streamed_tokens))]
