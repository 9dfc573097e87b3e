"""The events that a client sends."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter
from pydantic_core import from_json

from omnimask.server.realtime.config import RealtimeModel, ShortString
from omnimask.server.realtime.errors import RealtimeError

MAX_ITEMS = 512  # items in a conversation, or in `ResponseRequest.input`


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


class AudioPart(BaseModel):
    type: Literal["input_audio", "output_audio"]
    audio: str | None = None
    transcript: str | None = None


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


class MessageItem(BaseModel):
    type: Literal["message"]
    id: ShortString | None = None
    role: Literal["system", "user", "assistant"]
    content: list[Annotated[TextPart | AudioPart | ImagePart, Field(discriminator="type")]] = Field(max_length=64)


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: ShortString


class ResponseRequest(RealtimeModel):
    """The `response` of a `response.create` event. Extra fields override the session's configuration."""

    model_config = ConfigDict(extra="allow")

    conversation: Literal["auto", "none"] = "auto"
    input: list[Annotated[MessageItem | ItemReference, Field(discriminator="type")]] | None = Field(
        None, max_length=MAX_ITEMS
    )
    metadata: dict[ShortString, ShortString] | None = Field(None, max_length=16)


class SessionUpdateEvent(BaseModel):
    type: Literal["session.update"]
    session: dict[str, Any]


class AudioAppendEvent(BaseModel):
    type: Literal["input_audio_buffer.append"]
    audio: str


class AudioCommitEvent(BaseModel):
    type: Literal["input_audio_buffer.commit"]


class AudioClearEvent(BaseModel):
    type: Literal["input_audio_buffer.clear"]


class ItemCreateEvent(BaseModel):
    type: Literal["conversation.item.create"]
    item: MessageItem
    previous_item_id: ShortString | None = None


class ItemRetrieveEvent(BaseModel):
    type: Literal["conversation.item.retrieve"]
    item_id: ShortString


class ItemTruncateEvent(BaseModel):
    type: Literal["conversation.item.truncate"]
    item_id: ShortString
    content_index: Literal[0]
    audio_end_ms: NonNegativeInt


class ItemDeleteEvent(BaseModel):
    type: Literal["conversation.item.delete"]
    item_id: ShortString


class ResponseCreateEvent(RealtimeModel):
    type: Literal["response.create"]
    response: ResponseRequest = ResponseRequest()


class ResponseCancelEvent(BaseModel):
    type: Literal["response.cancel"]
    response_id: ShortString | None = None


ClientEvent = (
    SessionUpdateEvent
    | AudioAppendEvent
    | AudioCommitEvent
    | AudioClearEvent
    | ItemCreateEvent
    | ItemRetrieveEvent
    | ItemTruncateEvent
    | ItemDeleteEvent
    | ResponseCreateEvent
    | ResponseCancelEvent
)
CLIENT_EVENT_ADAPTER: TypeAdapter[ClientEvent] = TypeAdapter(Annotated[ClientEvent, Field(discriminator="type")])


class EventEnvelope(BaseModel):
    """Parsed before the rest of an event, so that a validation error can include its `event_id`."""

    event_id: ShortString | None = None


def parse_json(message: str | bytes) -> object:
    try:
        return from_json(message, allow_inf_nan=False)
    except ValueError as error:
        raise RealtimeError("invalid_json", f"The JSON is not valid: {error}.") from None
