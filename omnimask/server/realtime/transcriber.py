"""Transcribe the user's audio in the background."""

import asyncio
from contextlib import aclosing

from omnimask.errors import CutShortError
from omnimask.server.realtime.config import SessionConfig
from omnimask.server.realtime.errors import serialize_error
from omnimask.server.realtime.event_queue import EventQueue
from omnimask.server.realtime.items import AudioContent, ConversationItem
from omnimask.server.sse import Event
from omnimask.tasks.context import TaskContext
from omnimask.tasks.transcription import Segment, format_continuation, stream_segments

MAX_PENDING_CLIPS = 8  # bounds the audio held in memory; at this count, the session stops reading messages


class InputTranscriber:
    """Transcribes one clip at a time, because clients concatenate transcripts in the order of their arrival."""

    def __init__(self, context: TaskContext, events: EventQueue, task_group: asyncio.TaskGroup) -> None:
        self._context = context
        self._events = events
        self._task_group = task_group
        self._lock = asyncio.Lock()
        self._capacity = asyncio.Semaphore(MAX_PENDING_CLIPS)
        self.pending_count = 0

    async def submit_item(self, item: ConversationItem, config: SessionConfig) -> None:
        """Queue each audio part that has no transcript. Events are emitted only if `config` enables transcription."""
        # Hold a reference to each `part.data` now: the conversation may evict it while `acquire()` blocks.
        clips = [(index, part, part.data) for index, part in enumerate(item.parts) if isinstance(part, AudioContent)]
        for index, audio, data in clips:
            if audio.text is None:
                await self._capacity.acquire()
                self.pending_count += 1
                content_ids: dict[str, object] = {"item_id": item.id, "content_index": index}
                coroutine = self._transcribe_clip(audio, data, content_ids, config)
                audio.transcription_task = self._task_group.create_task(coroutine)

    async def _transcribe_clip(
        self, audio: AudioContent, data: bytes, content_ids: dict[str, object], config: SessionConfig
    ) -> None:
        def emit_event(event_suffix: str, **fields: object) -> None:
            if config.is_transcription_enabled:
                self._events.put(f"conversation.item.input_audio_transcription.{event_suffix}", **content_ids, **fields)

        return_logprobs = bool(config.include)
        transcript = ""
        all_logprobs = []
        try:
            async with self._lock:
                samples = await asyncio.to_thread(audio.wire_format.decode_samples, data)
                options = config.build_options(self._context)
                async with aclosing(stream_segments(self._context, [samples], options, return_logprobs)) as segments:
                    async for segment in segments:
                        if segment.truncated:
                            raise CutShortError("The transcript was truncated at the maximum canvas length.")
                        delta = format_continuation(transcript, segment.text)
                        if delta:
                            logprobs = self._serialize_logprobs(segment)
                            emit_event("delta", delta=delta, logprobs=logprobs if return_logprobs else None)
                            transcript += delta
                            all_logprobs += logprobs
            audio.text = transcript
            emit_event(
                "completed",
                transcript=transcript,
                usage={"type": "duration", "seconds": audio.duration_seconds},
                logprobs=all_logprobs if return_logprobs else None,
            )
        except Exception as error:
            emit_event("failed", error=serialize_error(error))
        finally:
            self.pending_count -= 1
            self._capacity.release()

    def _serialize_logprobs(self, segment: Segment) -> list[Event]:
        tokens = [self._context.tokenizer.decode([token_id]) for token_id in segment.tokens]
        return [
            {"token": token, "bytes": list(token.encode()), "logprob": logprob}
            for token, logprob in zip(tokens, segment.logprobs, strict=False)
        ]
