"""Text-to-speech over a websocket: the client streams text, and receives audio for each completed sentence."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from omnimask.errors import InputError
from omnimask.media.audio_writer import OUTPUT_SAMPLE_RATE, AudioWriter
from omnimask.server.dependencies import ContextDependency
from omnimask.server.errors import format_validation_errors
from omnimask.server.middleware.request_context import report_stream_error
from omnimask.server.provenance import build_provenance_fields
from omnimask.server.routes.speech import FORMATS_WITH_LENGTH_HEADER, encode_audio_stream
from omnimask.server.schemas.speech import CLIENT_MESSAGE_ADAPTER, ClientMessage, ConfigMessage, TextMessage
from omnimask.server.sse import Event
from omnimask.server.websocket_reader import receive_messages, validate_json_size
from omnimask.tasks.context import TaskContext
from omnimask.tasks.pipeline import map_ordered, prioritize_first
from omnimask.tasks.speech import shorten_first_segment, split_sentence, synthesize_segment, validate_speech_length
from omnimask.tasks.text_segmentation import split_sentences

MAX_FRAME_BYTES = OUTPUT_SAMPLE_RATE  # half a second of 16-bit PCM

router = APIRouter()


@router.websocket("/v1/audio/speech/stream")
async def stream_speech(websocket: WebSocket, context: ContextDependency) -> None:
    await websocket.accept()
    with suppress(WebSocketDisconnect):
        await SpeechSession(websocket, context).run()


@dataclass(frozen=True)
class QueuedSegment:
    """A sentence, or part of a long one, that is waiting for synthesis."""

    text: str
    config: ConfigMessage
    is_first: bool  # the first segment since the last flush, which determines the time to first audio
    first_audio_ready: asyncio.Event  # set when the first segment since the last flush has produced audio
    enqueue_time: float = field(default_factory=time.perf_counter)


# An event is sent after the audio of all earlier segments. None closes the websocket.
QueueItem = QueuedSegment | Event | None


class SpeechSession:
    """One connection. `run` receives messages and queues segments; a second task synthesizes and sends them."""

    def __init__(self, websocket: WebSocket, context: TaskContext) -> None:
        self._websocket = websocket
        self._context = context
        self._config = ConfigMessage()
        self._send_lock = asyncio.Lock()  # prevents `input.cancel` from canceling a send in progress
        self._sent_segment_count = 0  # segments sent since the last `session.done`
        self._sent_byte_count: int | None = None  # bytes sent of the current segment; None between segments
        self._start_synthesis_task()

    async def run(self) -> None:
        """Handle messages until the connection closes. An invalid message produces an error event."""
        messages = receive_messages(
            self._websocket,
            is_busy=lambda: self._queued_character_count > 0,
            has_pending_input=lambda: bool(self._pending_text.strip()),
        )
        try:
            async for message in messages:
                try:
                    validate_json_size(message, self._context.settings)
                    await self._handle_message(CLIENT_MESSAGE_ADAPTER.validate_json(message))
                except ValidationError as error:
                    error_message, _ = format_validation_errors(error.errors())
                    await self._send_output(_build_error_event(error_message))
                except InputError as error:
                    await self._send_output(_build_error_event(str(error)))
        finally:
            self._synthesis_task.cancel()

    def _start_synthesis_task(self) -> None:
        """Discard all pending and queued text, and start a task that processes a new queue."""
        self._reset_input()
        self._queued_character_count = 0  # characters that are queued or being synthesized
        self._queue: asyncio.Queue[QueueItem] = asyncio.Queue()
        self._synthesis_task = asyncio.create_task(self._process_queue(self._queue))

    def _reset_input(self) -> None:
        self._pending_text = ""  # the text after the last complete sentence
        self._is_first_segment = True
        self._first_audio_ready = asyncio.Event()

    async def _handle_message(self, message: ClientMessage) -> None:
        if isinstance(message, ConfigMessage):
            self._config = message
        elif isinstance(message, TextMessage):
            await self._append_text(message.text)
        elif message.type == "input.cancel":
            await self._cancel_synthesis()
        elif message.type == "input.done":
            await self._flush_text()
            self._queue.put_nowait({"type": "session.done"})
        else:  # session.close
            await self._flush_text()
            self._queue.put_nowait(None)

    async def _append_text(self, text: str) -> None:
        self._context.require_speech_codec()
        validate_speech_length(self._context, self._queued_character_count + len(self._pending_text) + len(text))
        sentences, self._pending_text = split_sentences(self._pending_text + text)
        for sentence in sentences:
            await self._enqueue_sentence(sentence)

    async def _flush_text(self) -> None:
        """Queue the pending text, although it does not end a sentence."""
        max_queue_size = self._context.settings.max_speech_characters  # also bounds flushes that contain no text
        if self._queue.qsize() > max_queue_size:
            raise InputError(f"The number of queued flushes exceeds max_speech_characters={max_queue_size}.")
        await self._enqueue_sentence(self._pending_text)
        self._reset_input()

    async def _cancel_synthesis(self) -> None:
        async with self._send_lock:
            self._synthesis_task.cancel()
        self._start_synthesis_task()
        if self._sent_byte_count is not None:
            await self._send_output({"type": "audio.done", "error": False})
        await self._send_output({"type": "session.done"})

    async def _enqueue_sentence(self, sentence: str) -> None:
        """Split `sentence` into segments and queue them. An invalid sentence is reported and skipped."""
        try:
            segments = await asyncio.to_thread(split_sentence, self._context, sentence)
        except InputError as error:
            await self._send_output(_build_error_event(str(error)))
            return
        if self._is_first_segment:
            segments = shorten_first_segment(self._context, segments, self._config.build_options(self._context))
        for text in segments:
            self._queue.put_nowait(QueuedSegment(text, self._config, self._is_first_segment, self._first_audio_ready))
            self._queued_character_count += len(text)
            self._is_first_segment = False

    async def _process_queue(self, queue: asyncio.Queue[QueueItem]) -> None:
        """Synthesize the segments in `queue` concurrently, and send their outputs in order."""

        async def iterate_queue() -> AsyncIterator[QueuedSegment | Event]:
            while item := await queue.get():
                yield item

        with suppress(WebSocketDisconnect):
            async with aclosing(map_ordered(self._generate_outputs, iterate_queue())) as outputs:
                async for output in outputs:
                    await self._send_output(output)
            await self._websocket.close()

    async def _generate_outputs(self, item: QueuedSegment | Event) -> AsyncGenerator[Event | bytes]:
        """Yield the events and audio frames of a segment. An event is yielded unchanged."""
        if not isinstance(item, QueuedSegment):
            yield item
            return
        context = self._context
        options = item.config.build_options(context)
        file_format = item.config.response_format
        streaming = item.is_first and file_format not in FORMATS_WITH_LENGTH_HEADER
        start_time = item.enqueue_time if item.is_first else None
        has_started = False
        error_message = None
        try:
            writer = AudioWriter(file_format, context.output_sample_rate, item.config.speed, streaming)
            audio = synthesize_segment(context, item.text, options, streaming)
            audio = prioritize_first(audio, item.is_first, item.first_audio_ready)
            async with aclosing(encode_audio_stream(audio, writer, start_time)) as chunks:
                async for chunk in chunks:
                    if not has_started:
                        has_started = True
                        yield {
                            "type": "audio.start",
                            "sentence_text": item.text,
                            "format": file_format,
                            "sample_rate": OUTPUT_SAMPLE_RATE,
                            **build_provenance_fields(context, options.seed),
                        }
                    for offset in range(0, len(chunk), MAX_FRAME_BYTES):
                        yield chunk[offset : offset + MAX_FRAME_BYTES]
        except Exception as error:
            error_message = report_stream_error(error)
        self._queued_character_count -= len(item.text)
        if error_message:
            yield _build_error_event(error_message)
        if has_started:
            yield {"type": "audio.done", "error": bool(error_message)}

    async def _send_output(self, output: Event | bytes) -> None:
        """Send an audio frame or an event, adding the indices and totals that are known only at send time."""
        async with self._send_lock:
            if isinstance(output, bytes):
                self._sent_byte_count = (self._sent_byte_count or 0) + len(output)
                await self._websocket.send_bytes(output)
                return
            match output["type"]:
                case "audio.start":
                    output["sentence_index"] = self._sent_segment_count
                    self._sent_byte_count = 0
                case "audio.done":
                    output["sentence_index"] = self._sent_segment_count
                    output["total_bytes"] = self._sent_byte_count
                    self._sent_segment_count += 1
                    self._sent_byte_count = None
                case "session.done":
                    output["total_sentences"] = self._sent_segment_count
                    self._sent_segment_count = 0
            await self._websocket.send_json(output)


def _build_error_event(message: str) -> Event:
    return {"type": "error", "message": message}
