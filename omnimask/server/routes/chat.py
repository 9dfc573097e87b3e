"""Chat completions, with text, image and audio input, and text and audio output."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from omnimask.media.audio_writer import AudioWriter, write_audio
from omnimask.server.dependencies import ContextDependency, MediaStoreDependency
from omnimask.server.errors import set_error_param
from omnimask.server.ids import generate_id
from omnimask.server.media_io import encode_base64
from omnimask.server.media_store import MediaStore
from omnimask.server.middleware.request_context import record_first_audio
from omnimask.server.provenance import build_provenance_fields, build_provenance_headers
from omnimask.server.routes.chat_messages import AUDIO_ID_PREFIX, load_messages
from omnimask.server.schemas.chat import ChatRequest
from omnimask.server.schemas.openapi import CHAT_RESPONSES
from omnimask.server.schemas.responses import (
    AssistantAudio,
    AssistantMessage,
    ChatChoice,
    ChatCompletionResponse,
    ChatUsage,
)
from omnimask.server.sse import Event, create_sse_response
from omnimask.tasks.chat import ChatOutput, Message, TokenUsage, generate_chat, stream_chat
from omnimask.tasks.context import GenerationOptions, TaskContext

router = APIRouter()


@router.post("/v1/chat/completions", name="completions", responses=CHAT_RESPONSES)
async def create_chat_completion(
    request: ChatRequest, context: ContextDependency, media_store: MediaStoreDependency
) -> Response:
    """Generate the assistant's next message."""
    request.reject_unsupported_options()
    options = replace(request.build_options(context), top_p=request.top_p)
    handler = ChatCompletionHandler(request, options, context, media_store)
    with set_error_param("messages"):
        messages = await load_messages(request.messages, context, media_store)
        if request.stream:
            headers = build_provenance_headers(context, options.seed)
            return await create_sse_response(handler.stream_chunks(messages), headers)
        output = await generate_chat(context, messages, options, request.audio_output, request.max_output_tokens)
    response = await handler.build_response(output)
    return JSONResponse(response.model_dump(exclude_unset=True))


@dataclass
class ChatCompletionHandler:
    """Formats the output for one request, as a complete response or as a stream of chunks."""

    request: ChatRequest
    options: GenerationOptions
    context: TaskContext
    media_store: MediaStore
    completion_id: str = field(default_factory=lambda: generate_id("chatcmpl-"))
    audio_id: str = field(default_factory=lambda: generate_id(AUDIO_ID_PREFIX))
    created_at: int = field(default_factory=lambda: int(time.time()))

    async def build_response(self, output: ChatOutput) -> ChatCompletionResponse:
        message = AssistantMessage(role="assistant", content=output.text)
        if output.audio is not None:
            sample_rate = self.context.output_sample_rate
            audio_file = await asyncio.to_thread(write_audio, output.audio, sample_rate, self.request.audio_format)
            expires_at = await self._store_transcript(output)
            message.audio = AssistantAudio(
                id=self.audio_id, data=encode_base64(audio_file), transcript=output.text, expires_at=expires_at
            )
        return ChatCompletionResponse(
            model=self.context.model_name,
            seed=self.options.seed,
            id=self.completion_id,
            object="chat.completion",
            created=self.created_at,
            choices=[ChatChoice(index=0, message=message, finish_reason=_get_finish_reason(output))],
            usage=_build_usage(output.usage),
        )

    async def stream_chunks(self, messages: list[Message]) -> AsyncGenerator[Event]:
        """Generate a reply to `messages`, and yield it as `chat.completion.chunk` events."""
        request = self.request
        writer = AudioWriter(request.audio_format, self.context.output_sample_rate) if request.audio_output else None
        role_delta = {"role": "assistant"}  # sent only once, because clients concatenate the strings of all deltas
        is_first_audio = True
        outputs = stream_chat(self.context, messages, self.options, request.audio_output, request.max_output_tokens)
        async with aclosing(outputs):
            async for output in outputs:  # text deltas and audio samples, then one ChatOutput
                if isinstance(output, str):
                    audio_delta = self._build_audio_delta(transcript=output) if writer else {}
                    yield self._build_chunk(role_delta | {"content": output} | audio_delta)
                elif isinstance(output, ChatOutput):
                    if writer:
                        data = encode_base64(writer.close())
                        expires_at = await self._store_transcript(output)
                        yield self._build_chunk(self._build_audio_delta(data=data, expires_at=expires_at))
                    yield self._build_chunk(role_delta, _get_finish_reason(output))
                    if request.stream_options and request.stream_options.include_usage:
                        yield self._build_chunk({}) | {"choices": [], "usage": _build_usage(output.usage).model_dump()}
                elif writer:
                    data = encode_base64(await asyncio.to_thread(writer.write, output))
                    if is_first_audio:
                        record_first_audio()
                        is_first_audio = False
                    yield self._build_chunk(role_delta | self._build_audio_delta(data=data))
                role_delta = {}

    def _build_chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> Event:
        return {
            "id": self.completion_id,
            "created": self.created_at,
            **build_provenance_fields(self.context, self.options.seed),
            "object": "chat.completion.chunk",
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
        }

    def _build_audio_delta(self, **fields: object) -> dict[str, Any]:
        return {"audio": {"id": self.audio_id, **fields}}

    async def _store_transcript(self, output: ChatOutput) -> int:
        """Store the text under `audio_id` for later turns to refer to, and return its expiration as a Unix time."""
        return await self.media_store.put(self.audio_id, output.text.encode())


def _get_finish_reason(output: ChatOutput) -> Literal["stop", "length"]:
    return "length" if output.truncated else "stop"


def _build_usage(usage: TokenUsage) -> ChatUsage:
    completion_tokens = usage.output_text_tokens + usage.output_audio_tokens
    return ChatUsage(
        total_tokens=usage.prompt_tokens + completion_tokens,
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=completion_tokens,
        prompt_tokens_details={"audio_tokens": usage.prompt_audio_tokens, "cached_tokens": 0},
        completion_tokens_details={"audio_tokens": usage.output_audio_tokens},
    )
