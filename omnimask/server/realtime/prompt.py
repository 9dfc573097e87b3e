"""Convert the newest conversation items that fit in a prompt to chat messages. Each part is encoded once."""

import asyncio
from collections.abc import Sequence
from itertools import groupby

from omnimask.server.realtime.config import SessionConfig
from omnimask.server.realtime.items import Content, ConversationItem, ImageContent, TextContent
from omnimask.tasks.chat import Message, encode_part
from omnimask.tasks.chat_templates import AUDIO_IMAGE_CHAT_SYSTEM_PROMPT, PromptPart, Turn
from omnimask.tasks.context import TaskContext
from omnimask.tasks.generation import MAX_RETRIES
from omnimask.tasks.transcription import MIN_SPEECH_PROBABILITY, compute_speech_probability
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens

TURN_OVERHEAD_TOKENS = 5  # tokens that the chat template adds to each turn
PART_OVERHEAD_TOKENS = 3  # the maximum added to each part: a newline, a begin token and an end token


async def build_messages(
    context: TaskContext, items: Sequence[ConversationItem], config: SessionConfig
) -> list[Message] | None:
    """Convert `items` to chat messages.

    Return None if the last user turn is audio without speech, because any answer would be a hallucination.
    """
    if all(item.role != "user" for item in items):  # the assistant speaks first, prompted by the instructions
        system_parts = [part for item in items if item.role == "system" for part in item.parts]
        system_texts = [part.text for part in system_parts if isinstance(part, TextContent)]
        return [Message("user", [config.instructions, *system_texts])]

    parts_by_item = await _encode_newest_items(context, items, config)
    messages = [Message("system", [config.instructions])] if config.instructions else []
    is_question_dropped = False
    is_silent = False
    for role, group in groupby(items, lambda item: item.role):
        turn_items = list(group)
        parts = [part for item in turn_items for part in parts_by_item.get(item, ())]
        if role == "user":
            is_question_dropped = not parts  # the assistant turn that follows is then also dropped
            has_audio = any(item.audio_parts for item in turn_items)
            is_silent = has_audio and all(isinstance(part, ImageTokens) for part in parts)
        if parts and not (role == "assistant" and is_question_dropped):
            messages.append(Message(role, parts))
    return None if is_silent else messages


async def _encode_newest_items(
    context: TaskContext, items: Sequence[ConversationItem], config: SessionConfig
) -> dict[ConversationItem, list[PromptPart]]:
    """Encode `items`, newest first, until they exceed the token budget.

    The last user item is always included, so that an oversized item raises an error instead of being ignored.
    """
    parts_by_item: dict[ConversationItem, list[PromptPart]] = {}
    remaining_tokens = await asyncio.to_thread(_compute_token_budget, context, config)
    has_user_item = False
    for item in reversed(items):
        encoded_parts = [await _encode_content(context, part, item.role) for part in item.parts]
        parts = [part for part in encoded_parts if part]
        remaining_tokens -= await asyncio.to_thread(_count_turn_tokens, context, parts)
        if remaining_tokens < 0 and has_user_item and config.truncation == "auto":
            break
        parts_by_item[item] = parts
        has_user_item = has_user_item or item.role == "user"
    return parts_by_item


def _compute_token_budget(context: TaskContext, config: SessionConfig) -> int:
    """Return `max_tokens` minus the system turn and the answer, whose canvas may grow to a quarter of `max_tokens`."""
    max_tokens = context.settings.max_tokens
    task_config = context.config
    canvas_length = task_config.spoken_answer_length if config.has_audio_output else task_config.text_answer_length
    answer_tokens = max(canvas_length, min(canvas_length * 2**MAX_RETRIES, max_tokens // 4))
    system_turn = Turn("system", [config.instructions or AUDIO_IMAGE_CHAT_SYSTEM_PROMPT])
    return max_tokens - answer_tokens - len(context.chat_template.apply_chat_template([system_turn]).token_ids)


def _count_turn_tokens(context: TaskContext, parts: list[PromptPart]) -> int:
    if not parts:
        return 0
    return TURN_OVERHEAD_TOKENS + sum(PART_OVERHEAD_TOKENS + _count_part_tokens(context, part) for part in parts)


def _count_part_tokens(context: TaskContext, part: PromptPart) -> int:
    if isinstance(part, str):
        return len(context.tokenizer.encode(part))
    return len(part.embeddings if isinstance(part, AudioEmbeddings) else part.codes)


async def _encode_content(context: TaskContext, content: Content, role: str) -> PromptPart | None:
    if isinstance(content, ImageContent):
        content.encoded = content.encoded or await encode_part(context, content.image)
        return content.encoded
    if isinstance(content, TextContent) or role == "assistant":
        return content.text
    if not content.data:
        if content.transcription_task:
            await asyncio.wait([content.transcription_task])  # unlike a plain await, this does not propagate a cancel
        return content.text
    if content.encoded is None:
        samples = await asyncio.to_thread(content.wire_format.decode_samples, content.data)
        has_speech = await compute_speech_probability(context, samples) >= MIN_SPEECH_PROBABILITY
        content.encoded = await encode_part(context, samples) if has_speech else ""
    return content.encoded
