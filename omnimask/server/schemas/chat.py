"""The request model of /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from omnimask.errors import InputError
from omnimask.media.audio_writer import AudioFormat
from omnimask.server.schemas.common import GenerationFields, Text

# OpenAI options that would change the output but are not implemented, each with the value that has no effect.
UNSUPPORTED_OPTION_DEFAULTS: dict[str, Any] = {
    "tools": [],
    "functions": [],
    "tool_choice": "auto",
    "function_call": "auto",
    "stop": [],
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "web_search_options": None,
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
}
TOOL_CHOICE_OPTIONS = ("tool_choice", "function_call")  # these options also accept the value "none"


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(BaseModel):
    data: str


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


ContentParts = list[Annotated[TextPart | ImagePart | AudioPart, Field(discriminator="type")]]


class AudioReference(BaseModel):
    id: str


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: ContentParts | None = None
    audio: AudioReference | None = Field(
        None, description="The id of an earlier audio response, used instead of `content`."
    )

    @field_validator("content", mode="before", json_schema_input_type=str | ContentParts | None)
    @classmethod
    def _convert_text_to_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class AudioOptions(BaseModel):
    format: Literal["wav", "mp3", "aac", "flac", "opus", "pcm16"] = "wav"

    @property
    def file_format(self) -> AudioFormat:
        return "pcm" if self.format == "pcm16" else self.format


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(GenerationFields):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    modalities: list[Literal["text", "audio"]] | None = None
    audio: AudioOptions | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def audio_output(self) -> bool:
        return "audio" in (self.modalities or ())

    @property
    def audio_format(self) -> AudioFormat:
        return (self.audio or AudioOptions()).file_format

    @property
    def max_output_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def reject_unsupported_options(self) -> None:
        """Raise InputError if an option in `UNSUPPORTED_OPTION_DEFAULTS` has a value that would change the output."""
        for name, value in (self.model_extra or {}).items():
            if name in TOOL_CHOICE_OPTIONS and value == "none":
                continue
            if name in UNSUPPORTED_OPTION_DEFAULTS and value not in (None, UNSUPPORTED_OPTION_DEFAULTS[name]):
                raise InputError(f"{name} is not supported by this model.", name)
