"""Values for FastAPI's `responses` argument, for routes that return a `Response` and so declare no response model."""

from typing import Any, get_args

from pydantic import BaseModel

from omnimask.media.audio_writer import ENCODINGS
from omnimask.server.schemas.images import ImageFormat
from omnimask.server.schemas.responses import (
    ChatCompletionResponse,
    ErrorResponse,
    ImagesResponse,
    TranscriptionResponse,
)

OpenApiResponses = dict[int | str, dict[str, Any]]
SSE_MEDIA_TYPE = "text/event-stream"


def _describe_success(json_model: type[BaseModel] | None, *other_media_types: str) -> OpenApiResponses:
    """Describe a 200 response whose body is either `json_model` or of one of `other_media_types`."""
    response: dict[str, Any] = {"content": {media_type: {} for media_type in other_media_types}}
    if json_model:
        response["model"] = json_model
    return {200: response}


ERROR_RESPONSES: OpenApiResponses = {"4XX": {"model": ErrorResponse, "description": "The request was rejected."}}
CHAT_RESPONSES = _describe_success(ChatCompletionResponse, SSE_MEDIA_TYPE)
IMAGE_RESPONSES = _describe_success(ImagesResponse, SSE_MEDIA_TYPE)
IMAGE_FILE_RESPONSES = _describe_success(None, *(f"image/{file_format}" for file_format in get_args(ImageFormat)))
SPEECH_RESPONSES = _describe_success(None, *(encoding.media_type for encoding in ENCODINGS.values()), SSE_MEDIA_TYPE)
TRANSCRIPTION_RESPONSES = _describe_success(TranscriptionResponse, "text/plain", "text/vtt", SSE_MEDIA_TYPE)
