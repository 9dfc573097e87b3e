"""The request model of /v1/audio/speech, and the client messages of its websocket."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from omnimask.media.audio_writer import AudioFormat
from omnimask.server.schemas.common import GenerationFields, NullAsDefaultModel, Text


class SpeechFields(NullAsDefaultModel, GenerationFields):
    """The fields that the HTTP request and the websocket's configuration share."""

    voice: str | dict[str, str] | None = Field(None, description="Any name is accepted; the model has one voice.")
    speed: float = Field(1, ge=0.25, le=4)


class SpeechRequest(SpeechFields):
    input: Text
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"


class ConfigMessage(SpeechFields):
    type: Literal["session.config"] = "session.config"
    response_format: AudioFormat = "pcm"


class TextMessage(BaseModel):
    type: Literal["input.text"]
    text: str


class ControlMessage(BaseModel):
    type: Literal["input.done", "input.cancel", "session.close"]


ClientMessage = ConfigMessage | TextMessage | ControlMessage
CLIENT_MESSAGE_ADAPTER: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])
