"""Speech-to-text."""

import asyncio
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response
from fastapi.responses import JSONResponse

from omnimask.media.audio_reader import AudioReader
from omnimask.server.dependencies import ContextDependency
from omnimask.server.errors import set_error_param
from omnimask.server.provenance import build_provenance_fields, build_provenance_headers
from omnimask.server.schemas.openapi import TRANSCRIPTION_RESPONSES
from omnimask.server.schemas.responses import DurationUsage, TranscriptionResponse, TranscriptionSegment
from omnimask.server.schemas.transcriptions import TranscriptionRequest
from omnimask.server.sse import Event, create_sse_response
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tasks.subtitles import MEDIA_TYPES, format_transcript
from omnimask.tasks.transcription import Segment, Transcript, format_continuation, stream_segments, transcribe_audio

SEEK_FRAMES_PER_SECOND = 100  # `seek` counts Whisper's frames of 10 ms

router = APIRouter()


@router.post("/v1/audio/transcriptions", name="transcriptions", responses=TRANSCRIPTION_RESPONSES)
async def create_transcription(
    request: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], context: ContextDependency
) -> Response:
    """Transcribe an audio file."""
    options = request.build_options(context)
    response_format = request.response_format
    headers = build_provenance_headers(context, options.seed)
    with set_error_param("file"):
        reader = await asyncio.to_thread(AudioReader, request.file.file, context.settings.max_transcription_seconds)
        if request.stream:
            events = _stream_events(context, reader, options, request.includes_logprobs)
            return await create_sse_response(events, headers)
        return_logprobs = request.includes_logprobs or response_format == "verbose_json"  # for `avg_logprob`
        transcript = await transcribe_audio(context, reader, options, return_logprobs)

    headers["X-Cut-Short"] = str(transcript.truncated).lower()
    if response_format == "json" or response_format == "verbose_json":
        response = _build_response(context, request, transcript, options)
        return JSONResponse(response.model_dump(exclude_unset=True), headers=headers)
    text = format_transcript(transcript, response_format)
    return Response(text, headers=headers, media_type=MEDIA_TYPES[response_format])


def _build_response(
    context: TaskContext, request: TranscriptionRequest, transcript: Transcript, options: GenerationOptions
) -> TranscriptionResponse:
    response = TranscriptionResponse(
        usage=DurationUsage(type="duration", seconds=transcript.duration_seconds),
        **_build_transcript_fields(context, transcript, options, request.includes_logprobs),
    )
    if request.response_format == "verbose_json":
        response.task = "transcribe"
        response.language = request.language or "unknown"
        response.duration = transcript.duration_seconds
        response.segments = [
            _build_verbose_segment(index, segment, options) for index, segment in enumerate(transcript.segments)
        ]
    return response


async def _stream_events(
    context: TaskContext, reader: AudioReader, options: GenerationOptions, include_logprobs: bool
) -> AsyncGenerator[Event]:
    """Yield a delta event for each segment that has text, then a final event with the whole transcript."""
    segments = []
    previous_text = ""
    async with aclosing(stream_segments(context, reader, options, include_logprobs)) as segment_stream:
        async for segment in segment_stream:
            segments.append(segment)
            if not segment.text:
                continue
            event: Event = {"type": "transcript.text.delta", "delta": format_continuation(previous_text, segment.text)}
            if include_logprobs:
                event["logprobs"] = _build_logprobs(context, [segment])
            yield event
            previous_text = segment.text
    transcript = Transcript.from_segments(segments)
    yield {"type": "transcript.text.done"} | _build_transcript_fields(context, transcript, options, include_logprobs)


def _build_transcript_fields(
    context: TaskContext, transcript: Transcript, options: GenerationOptions, include_logprobs: bool
) -> dict[str, Any]:
    """Return the fields that the JSON response and the final event of a stream share."""
    fields: dict[str, Any] = {"text": transcript.text, "cut_short": transcript.truncated}
    fields |= build_provenance_fields(context, options.seed)
    if include_logprobs:
        fields["logprobs"] = _build_logprobs(context, transcript.segments)
    return fields


def _build_logprobs(context: TaskContext, segments: list[Segment]) -> list[dict[str, Any]]:
    return [
        {"token": context.tokenizer.decode([token_id]), "logprob": logprob}
        for segment in segments
        for token_id, logprob in zip(segment.tokens, segment.logprobs, strict=True)
    ]


def _build_verbose_segment(index: int, segment: Segment, options: GenerationOptions) -> TranscriptionSegment:
    encoded_text = segment.text.encode()
    return TranscriptionSegment(
        id=index,
        seek=round(SEEK_FRAMES_PER_SECOND * segment.start),
        start=round(segment.start, 3),
        end=round(segment.end, 3),
        text=segment.text,
        tokens=segment.tokens,
        temperature=options.temperature or 0.0,
        avg_logprob=sum(segment.logprobs) / len(segment.logprobs),
        compression_ratio=len(encoded_text) / len(zlib.compress(encoded_text)),
        no_speech_prob=1 - segment.speech_probability,
    )
