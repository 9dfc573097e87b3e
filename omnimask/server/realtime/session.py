"""A realtime session. Client events are handled in order, while responses and transcription run as separate tasks."""

import asyncio
from functools import cached_property

from omnimask.errors import InputError
from omnimask.server.errors import set_error_param
from omnimask.server.ids import generate_id
from omnimask.server.media_io import decode_base64
from omnimask.server.realtime import client_events
from omnimask.server.realtime.client_events import ItemReference, MessageItem
from omnimask.server.realtime.config import SessionConfig
from omnimask.server.realtime.conversation import Conversation, validate_truncation
from omnimask.server.realtime.errors import RealtimeError, serialize_error
from omnimask.server.realtime.event_queue import EventQueue
from omnimask.server.realtime.input_audio_buffer import CommittedAudio, InputAudioBuffer, SpeechStarted
from omnimask.server.realtime.items import AudioContent, ConversationItem, parse_item, validate_media_limits
from omnimask.server.realtime.response import RealtimeResponse
from omnimask.server.realtime.transcriber import InputTranscriber
from omnimask.server.websocket_reader import validate_json_size
from omnimask.tasks.context import TaskContext

MAX_OUT_OF_BAND_RESPONSES = 8  # concurrent responses with `conversation="none"`


class RealtimeSession:
    def __init__(self, context: TaskContext, config: SessionConfig, task_group: asyncio.TaskGroup) -> None:
        self.id = generate_id("sess_")
        self.events = EventQueue()
        self._context = context
        self._config = config
        self._task_group = task_group
        self._conversation = Conversation(self.events, context.settings.max_prompt_audio_seconds)
        self._transcriber = InputTranscriber(context, self.events, task_group)
        self._active_responses: list[RealtimeResponse] = []
        self._is_response_pending = False  # whether a turn ended while the previous turn's response was in progress
        self._emit_session_event("session.created")

    @cached_property
    def _input_buffer(self) -> InputAudioBuffer:
        detector = self._context.require_speech_codec().vad
        return InputAudioBuffer(detector, self._config.audio.input, self._context.settings.max_prompt_audio_seconds)

    @property
    def _conversation_response(self) -> RealtimeResponse | None:
        """The active response that writes to the conversation. There is at most one."""
        return next((response for response in self._active_responses if response.conversation), None)

    def is_busy(self) -> bool:
        return bool(self._active_responses or self._transcriber.pending_count)

    def has_pending_input(self) -> bool:
        return bool(self._context.speech_worker) and self._input_buffer.has_pending_turn

    async def handle_message(self, message: bytes) -> None:
        """Handle one client event. Any error is reported as an `error` event, and the session continues."""
        event_id = None
        try:
            validate_json_size(message, self._context.settings)
            fields = client_events.parse_json(message)
            event_id = client_events.EventEnvelope.model_validate(fields).event_id
            await self._dispatch_event(client_events.CLIENT_EVENT_ADAPTER.validate_python(fields))
        except Exception as error:
            self.events.put("error", error=serialize_error(error) | {"event_id": event_id})
        await self.events.wait_for_capacity()

    async def _dispatch_event(self, event: client_events.ClientEvent) -> None:
        match event:
            case client_events.SessionUpdateEvent():
                self._config = self._build_config(event.session)
                if self._context.speech_worker:
                    self._input_buffer.set_config(self._config.audio.input)
                self._emit_session_event("session.updated")
            case client_events.AudioAppendEvent():
                await self._append_audio(event.audio)
            case client_events.AudioCommitEvent():
                await self._add_committed_audio(self._input_buffer.commit())
            case client_events.AudioClearEvent():
                self._input_buffer.clear()
                self.events.put("input_audio_buffer.cleared")
            case client_events.ItemCreateEvent():
                item = await self._parse_item(event.item)
                self._conversation.add_item(item, event.previous_item_id)
                if self._config.is_transcription_enabled:
                    await self._transcriber.submit_item(item, self._config)
            case client_events.ItemRetrieveEvent():
                item = self._conversation.get_item(event.item_id, "retrieve")
                serialized_item = await asyncio.to_thread(item.serialize, include_media=True)
                self.events.put("conversation.item.retrieved", item=serialized_item)
            case client_events.ItemTruncateEvent():
                item = self._conversation.get_item(event.item_id, "truncate")
                validate_truncation(item, event.audio_end_ms)
                self._cancel_response_for_item(item)
                self._conversation.truncate_item(item, event.audio_end_ms)
            case client_events.ItemDeleteEvent():
                item = self._conversation.get_item(event.item_id, "delete")
                self._conversation.delete_item(item)
                self._cancel_response_for_item(item)
            case client_events.ResponseCreateEvent():
                await self._create_response(event.response)
            case client_events.ResponseCancelEvent():
                self._cancel_response(event.response_id)

    def _emit_session_event(self, event_type: str) -> None:
        session_fields = {"id": self.id, "object": "realtime.session", "model": self._context.model_name}
        self.events.put(event_type, session=self._config.serialize() | session_fields)

    def _build_config(self, changes: dict[str, object]) -> SessionConfig:
        config = self._config.merge_changes(changes)
        with set_error_param("instructions"):
            self._context.validate_character_count(len(config.instructions))
        return config

    async def _parse_item(self, message: MessageItem) -> ConversationItem:
        return await parse_item(message, self._config.audio.input.format.wire_format, self._context)

    async def _append_audio(self, base64_audio: str) -> None:
        input_buffer = self._input_buffer
        turn_detection = self._config.audio.input.turn_detection
        with set_error_param("audio"):
            buffer_events = await asyncio.to_thread(lambda: input_buffer.append(decode_base64(base64_audio)))
        for event in buffer_events:
            if isinstance(event, SpeechStarted):
                self.events.put(
                    "input_audio_buffer.speech_started", item_id=event.item_id, audio_start_ms=event.start_ms
                )
                self._is_response_pending = False  # the new turn's response will answer both turns
                if turn_detection and turn_detection.interrupt_response and self._conversation_response:
                    self._conversation_response.cancel("turn_detected")
                continue
            await self._add_committed_audio(event)
            responds_to_turns = turn_detection and turn_detection.create_response and self._config.type == "realtime"
            if responds_to_turns and not event.is_overflow:
                self._is_response_pending = True
                self._start_pending_response()

    async def _add_committed_audio(self, audio: CommittedAudio) -> None:
        if audio.was_detected:
            self.events.put("input_audio_buffer.speech_stopped", item_id=audio.item_id, audio_end_ms=audio.end_ms)
        content = AudioContent(self._config.audio.input.format.wire_format, audio.data)
        item = ConversationItem("user", [content], audio.item_id)
        previous_item_id = self._conversation.items[-1].id if self._conversation.items else None
        self.events.put("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_item_id)
        self._conversation.add_item(item)
        # Overflow audio is always transcribed: the rest of the turn evicts it, and the prompt then uses its transcript.
        if self._config.is_transcription_enabled or audio.is_overflow:
            await self._transcriber.submit_item(item, self._config)

    async def _create_response(self, request: client_events.ResponseRequest) -> None:
        if self._config.type == "transcription":
            raise InputError("A transcription session makes no responses.", "type")
        config = self._build_config(request.model_extra or {})
        items = self._conversation.items if request.input is None else await self._resolve_input(request.input)
        if request.conversation == "none":
            if sum(not response.conversation for response in self._active_responses) >= MAX_OUT_OF_BAND_RESPONSES:
                message = f"The session has reached its maximum of {MAX_OUT_OF_BAND_RESPONSES} out-of-band responses."
                raise RealtimeError("rate_limit_exceeded", message)
            self._start_response(items, config, None, request.metadata)
            return
        if self._conversation_response:
            message = f"The response {self._conversation_response.id} is in progress. Wait for it, or cancel it."
            raise RealtimeError("conversation_already_has_active_response", message)
        self._start_response(items, config, self._conversation, request.metadata)

    async def _resolve_input(self, entries: list[MessageItem | ItemReference]) -> list[ConversationItem]:
        items = []
        for entry in entries:
            if isinstance(entry, ItemReference):
                items.append(self._conversation.get_item(entry.id, "reference", "input"))
            else:
                items.append(await self._parse_item(entry))
            validate_media_limits(items, self._context)
        return items

    def _start_response(
        self,
        items: list[ConversationItem],
        config: SessionConfig,
        conversation: Conversation | None,
        metadata: dict[str, str] | None,
    ) -> None:
        response = RealtimeResponse(self._context, self.events, config, conversation, metadata)
        self._active_responses.append(response)
        finished_items = [item for item in items if item.status != "in_progress"]
        response.start(finished_items, self._task_group, self._on_response_done)

    def _start_pending_response(self) -> None:
        if self._is_response_pending and not self._conversation_response:
            self._is_response_pending = False
            self._start_response(self._conversation.items, self._config, self._conversation, None)

    def _on_response_done(self, response: RealtimeResponse) -> None:
        self._active_responses.remove(response)
        self._start_pending_response()

    def _cancel_response(self, response_id: str | None) -> None:
        response = self._conversation_response
        if response_id:
            response = next((active for active in self._active_responses if active.id == response_id), None)
        if not response:
            # LiveKit treats an error as harmless if its message starts with "Cancellation failed".
            raise RealtimeError("response_cancel_not_active", "Cancellation failed: no such response is in progress.")
        response.cancel("client_cancelled")

    def _cancel_response_for_item(self, item: ConversationItem) -> None:
        response = self._conversation_response
        if response and response.item is item:
            response.cancel("client_cancelled")
