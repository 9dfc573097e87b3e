"""Text-to-speech over HTTP."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np
from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from omnimask.media.audio_writer import ENCODINGS, AudioWriter
from omnimask.server.dependencies import ContextDependency
from omnimask.server.errors import set_error_param
from omnimask.server.media_io import encode_base64
from omnimask.server.middleware.request_context import current_request, record_first_audio
from omnimask.server.provenance import build_provenance_headers
from omnimask.server.schemas.openapi import SPEECH_RESPONSES
from omnimask.server.schemas.speech import SpeechRequest
from omnimask.server.sse import Event, create_sse_response, prefetch_first_item
from omnimask.tasks.config import SPEECH_CODES_PER_SECOND
from omnimask.tasks.context import TaskContext
from omnimask.tasks.speech import count_tokens, segment_text, synthesize_speech

# The header of these formats contains the audio length. A one-segment response is buffered, so that it can be set.
FORMATS_WITH_LENGTH_HEADER = ("wav", "flac")

router = APIRouter()


@router.post("/v1/audio/speech", name="speech", response_class=Response, responses=SPEECH_RESPONSES)
async def create_speech(request: SpeechRequest, context: ContextDependency) -> Response:
    """Synthesize speech from `input`, and stream the audio as it is generated."""
    options = request.build_options(context)
    file_format = request.response_format
    with set_error_param("input"):
        segments = await asyncio.to_thread(segment_text, context, request.input, options)
    streaming = len(segments) > 1 or file_format not in FORMATS_WITH_LENGTH_HEADER
    writer = AudioWriter(file_format, context.output_sample_rate, request.speed, streaming)
    audio = synthesize_speech(context, segments, options, streaming)
    chunks = encode_audio_stream(audio, writer, start_time=current_request.get().start_time)

    headers = build_provenance_headers(context, options.seed)
    if request.stream_format == "sse":
        return await create_sse_response(_stream_events(context, segments, chunks, writer), headers)
    media_type = ENCODINGS[file_format].media_type
    if streaming:  # a later failure drops the connection, so a truncated body never appears complete
        return StreamingResponse(await prefetch_first_item(chunks), headers=headers, media_type=media_type)
    body = b"".join([chunk async for chunk in chunks])
    return Response(body, headers=headers, media_type=media_type)


async def encode_audio_stream(
    audio: AsyncGenerator[np.ndarray], writer: AudioWriter, start_time: float | None
) -> AsyncGenerator[bytes]:
    """Yield `audio` encoded by `writer`. If `start_time` is given, record the time to first audio from it."""
    async with aclosing(audio):
        async for samples in audio:
            data = await asyncio.to_thread(writer.write, samples)
            if start_time:
                record_first_audio(start_time)
                start_time = None
            if data:
                yield data
    yield await asyncio.to_thread(writer.close)


async def _stream_events(
    context: TaskContext, segments: list[str], chunks: AsyncGenerator[bytes], writer: AudioWriter
) -> AsyncGenerator[Event]:
    """Yield a delta event for each of `chunks`, then a final event with the token usage."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if chunk:
                yield {"type": "speech.audio.delta", "audio": encode_base64(chunk)}
    input_tokens = await asyncio.to_thread(lambda: sum(count_tokens(context, segment) for segment in segments))
    output_tokens = round(writer.duration_seconds * SPEECH_CODES_PER_SECOND)
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
    yield {"type": "speech.audio.done", "usage": usage}
