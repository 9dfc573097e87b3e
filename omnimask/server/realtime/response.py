"""One response, from `response.created` to `response.done`."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing

from omnimask.server.ids import generate_id
from omnimask.server.media_io import encode_base64
from omnimask.server.middleware.request_context import record_first_audio
from omnimask.server.provenance import build_provenance_fields
from omnimask.server.realtime.audio_formats import WireEncoder
from omnimask.server.realtime.config import SessionConfig
from omnimask.server.realtime.conversation import Conversation
from omnimask.server.realtime.errors import serialize_error
from omnimask.server.realtime.event_queue import EventQueue
from omnimask.server.realtime.items import AudioContent, ConversationItem, TextContent
from omnimask.server.realtime.prompt import build_messages
from omnimask.server.sse import Event
from omnimask.tasks.chat import ChatOutput, Message, TokenUsage, stream_chat
from omnimask.tasks.context import TaskContext

MAX_AUDIO_DELTA_MS = 500
ZERO_USAGE = TokenUsage(0, 0, 0, 0, 0)


class RealtimeResponse:
    def __init__(
        self,
        context: TaskContext,
        events: EventQueue,
        config: SessionConfig,
        conversation: Conversation | None,
        metadata: dict[str, str] | None,
    ) -> None:
        """Create a response that writes to `conversation`, or an out-of-band response if `conversation` is None."""
        self.id = generate_id("resp_")
        self.conversation = conversation
        self.item = ConversationItem("assistant", [])
        self._context = context
        self._events = events
        self._config = config
        self._metadata = metadata
        self._options = config.build_options(context)
        self._start_time = time.perf_counter()
        self._content: AudioContent | TextContent = TextContent()
        if config.has_audio_output:
            self._content = AudioContent(config.audio.output.format.wire_format, text="")

    def start(
        self,
        input_items: Sequence[ConversationItem],
        task_group: asyncio.TaskGroup,
        on_done: Callable[[RealtimeResponse], None],
    ) -> None:
        """Start generating. The output item is added first, so that it precedes any user input that arrives later."""
        self._on_done = on_done
        self.item.status = "in_progress"
        self._events.put("response.created", response=self._serialize_response("in_progress"))
        self._emit_item_event("added")
        if self.conversation:
            self.conversation.add_item(self.item)
        self.item.parts.append(self._content)
        self._emit_content_event("content_part.added", part=self._serialize_content())
        self._task = task_group.create_task(self._generate_response(input_items))

    def cancel(self, reason: str) -> None:
        self._task.cancel()
        self._finish_response("cancelled", ZERO_USAGE, reason=reason)

    async def _generate_response(self, input_items: Sequence[ConversationItem]) -> None:
        try:
            messages = await build_messages(self._context, input_items, self._config)
            if messages is None:
                output = ChatOutput("", truncated=False, usage=ZERO_USAGE)
            else:
                output = await self._stream_output(messages)
        except Exception as error:
            error_fields = serialize_error(error)
            del error_fields["param"]
            self._finish_response("failed", ZERO_USAGE, error=error_fields)
        else:
            if output.truncated:
                self._finish_response("incomplete", output.usage, reason="max_output_tokens")
            else:
                self._finish_response("completed", output.usage)

    async def _stream_output(self, messages: list[Message]) -> ChatOutput:
        config = self._config
        content = self._content
        max_tokens = None if config.max_output_tokens == "inf" else config.max_output_tokens
        encoder = None
        if isinstance(content, AudioContent):
            sample_rate = self._context.output_sample_rate
            encoder = await asyncio.to_thread(WireEncoder, content.wire_format, sample_rate, config.audio.output.speed)

        chunks = stream_chat(self._context, messages, self._options, config.has_audio_output, max_tokens)
        async with aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, ChatOutput):
                    output = chunk
                elif isinstance(chunk, str):
                    content.text = (content.text or "") + chunk
                    event_type = "output_audio_transcript.delta" if encoder else "output_text.delta"
                    self._emit_content_event(event_type, delta=chunk)
                elif encoder:
                    self._emit_audio(await asyncio.to_thread(encoder.write, chunk))
                await self._events.wait_for_capacity()
        if encoder:
            self._emit_audio(await asyncio.to_thread(encoder.close))
        return output

    def _finish_response(self, status: str, usage: TokenUsage, **status_details: object) -> None:
        if self._config.has_audio_output:
            self._emit_content_event("output_audio.done")
            self._emit_content_event("output_audio_transcript.done", transcript=self._content.text)
        else:
            self._emit_content_event("output_text.done", text=self._content.text)
        self._emit_content_event("content_part.done", part=self._serialize_content())
        if self._config.has_audio_output and status in ("cancelled", "failed"):
            self._content.text = ""  # the transcript is ahead of the audio, so it includes words that were never sent

        self.item.status = "completed" if status == "completed" else "incomplete"
        self._emit_item_event("done")
        if self.conversation:
            self.conversation.emit_item_event("done", self.item)
        response = self._serialize_response(status) | {
            "status_details": {"type": status, **status_details} if status_details else None,
            "usage": _serialize_usage(usage),
            "output": [self.item.serialize()],
        }
        self._events.put("response.done", response=response)
        self._on_done(self)

    def _emit_audio(self, data: bytes) -> None:
        audio = self.item.audio_parts[0]
        if data and not audio.byte_count:
            record_first_audio(self._start_time)
        audio.data += data
        audio.byte_count += len(data)
        delta_bytes = MAX_AUDIO_DELTA_MS * audio.wire_format.bytes_per_ms
        for start in range(0, len(data), delta_bytes):
            self._emit_content_event("output_audio.delta", delta=encode_base64(data[start : start + delta_bytes]))

    def _emit_content_event(self, event_type: str, **fields: object) -> None:
        content_ids = {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}
        self._events.put(f"response.{event_type}", **content_ids, **fields)

    def _emit_item_event(self, event_suffix: str) -> None:
        item = self.item.serialize()
        self._events.put(f"response.output_item.{event_suffix}", response_id=self.id, output_index=0, item=item)

    def _serialize_content(self) -> Event:
        if self._config.has_audio_output:
            return {"type": "audio", "transcript": self._content.text}
        return {"type": "text", "text": self._content.text}

    def _serialize_response(self, status: str) -> Event:
        config = self._config
        return build_provenance_fields(self._context, self._options.seed) | {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [],
            "conversation_id": self.conversation.id if self.conversation else None,
            "output_modalities": ["audio" if config.has_audio_output else "text"],
            "max_output_tokens": config.max_output_tokens,
            "audio": {"output": config.audio.output.model_dump(exclude={"speed"}, exclude_none=True)},
            "metadata": self._metadata,
            "usage": None,
        }


def _serialize_usage(usage: TokenUsage) -> Event:
    output_tokens = usage.output_text_tokens + usage.output_audio_tokens
    return {
        "total_tokens": usage.prompt_tokens + output_tokens,
        "input_tokens": usage.prompt_tokens,
        "output_tokens": output_tokens,
        "input_token_details": {
            "text_tokens": usage.prompt_tokens - usage.prompt_audio_tokens - usage.prompt_image_tokens,
            "audio_tokens": usage.prompt_audio_tokens,
            "image_tokens": usage.prompt_image_tokens,
            "cached_tokens": 0,
            "cached_tokens_details": {"text_tokens": 0, "audio_tokens": 0, "image_tokens": 0},
        },
        "output_token_details": {"text_tokens": usage.output_text_tokens, "audio_tokens": usage.output_audio_tokens},
    }
