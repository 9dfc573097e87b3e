"""Conversation items: their in-memory form, and conversion from and to the wire format."""

import asyncio
from dataclasses import dataclass, field

from PIL.Image import Image

from omnimask.errors import InputError
from omnimask.media.image import write_image
from omnimask.server.ids import generate_id
from omnimask.server.media_io import decode_base64, encode_base64, load_image_url
from omnimask.server.realtime.audio_formats import WireFormat
from omnimask.server.realtime.client_events import AudioPart, ImagePart, MessageItem, TextPart
from omnimask.server.sse import Event
from omnimask.tasks.chat_templates import PromptPart
from omnimask.tasks.context import TaskContext


@dataclass
class TextContent:
    text: str = ""


@dataclass
class AudioContent:
    wire_format: WireFormat
    data: bytes = b""  # empty after `release_data`
    text: str | None = None  # the transcript
    encoded: PromptPart | None = None  # the cached encoder output, or "" if the audio contains no speech
    transcription_task: asyncio.Task[None] | None = None
    byte_count: int = field(init=False)  # the length of `data`; unchanged by `release_data`

    def __post_init__(self) -> None:
        self.byte_count = len(self.data)

    @property
    def duration_seconds(self) -> float:
        return self.byte_count / self.wire_format.bytes_per_ms / 1_000

    def release_data(self) -> None:
        self.data = b""
        self.encoded = None


@dataclass
class ImageContent:
    image: Image  # a square at the model's input resolution
    encoded: PromptPart | None = None


type Content = TextContent | AudioContent | ImageContent


@dataclass(eq=False)
class ConversationItem:
    role: str
    parts: list[Content]
    id: str = field(default_factory=lambda: generate_id("item_"))
    status: str = "completed"

    @property
    def audio_parts(self) -> list[AudioContent]:
        return [part for part in self.parts if isinstance(part, AudioContent)]

    def estimate_content_bytes(self) -> int:
        """Estimate the memory of the item's text and images."""
        return sum(
            4 * part.image.width**2 if isinstance(part, ImageContent) else len(part.text or "") for part in self.parts
        )

    def serialize(self, include_media: bool = False) -> Event:
        """Return the item in wire format. With `include_media`, call this in a worker thread, because it is slow."""
        return {
            "id": self.id,
            "object": "realtime.item",
            "type": "message",
            "status": self.status,
            "role": self.role,
            "content": [self._serialize_part(part, include_media) for part in self.parts],
        }

    def _serialize_part(self, part: Content, include_media: bool) -> Event:
        direction = "output" if self.role == "assistant" else "input"
        if isinstance(part, TextContent):
            return {"type": f"{direction}_text", "text": part.text}
        if isinstance(part, AudioContent):
            media = {"audio": encode_base64(part.data)} if include_media and part.data else {}
            return {"type": f"{direction}_audio", "transcript": part.text} | media
        if not include_media:
            return {"type": "input_image"}
        data_url = f"data:image/png;base64,{encode_base64(write_image(part.image, 'png'))}"
        return {"type": "input_image", "image_url": data_url}


async def parse_item(message: MessageItem, wire_format: WireFormat, context: TaskContext) -> ConversationItem:
    """Decode and validate an item that the client sent."""
    item = ConversationItem(message.role, [], message.id or generate_id("item_"))
    context.validate_media_counts(sum(isinstance(part, ImagePart) for part in message.content))
    for part in message.content:
        if isinstance(part, TextPart):
            item.parts.append(TextContent(part.text))
        elif message.role != ("assistant" if part.type == "output_audio" else "user"):
            raise InputError(f"A message with the role {message.role} cannot hold {part.type}.", "content")
        elif isinstance(part, AudioPart):
            item.parts.append(await _parse_audio_part(part, wire_format, context))
        else:
            item.parts.append(ImageContent(await load_image_url(part.image_url, context)))
    character_count = sum(len(part.text or "") for part in item.parts if not isinstance(part, ImageContent))
    context.validate_character_count(character_count)
    validate_media_limits([item], context)
    return item


def validate_media_limits(items: list[ConversationItem], context: TaskContext) -> None:
    """Raise InputError unless one prompt can hold all the audio and images of `items`."""
    max_seconds = context.settings.max_prompt_audio_seconds
    user_audio = [audio for item in items if item.role == "user" for audio in item.audio_parts if audio.data]
    if sum(audio.duration_seconds for audio in user_audio) > max_seconds:
        raise InputError(f"Audio duration exceeds max_prompt_audio_seconds={max_seconds:g}.", "content")
    context.validate_media_counts(sum(isinstance(part, ImageContent) for item in items for part in item.parts))


async def _parse_audio_part(part: AudioPart, wire_format: WireFormat, context: TaskContext) -> AudioContent:
    """Decode a client's audio part. For `output_audio`, the audio is discarded and only the transcript is kept."""
    if part.type == "output_audio" or not part.audio:
        return AudioContent(wire_format, text=part.transcript or "")
    context.require_speech_codec()
    data = await asyncio.to_thread(decode_base64, part.audio)
    if len(data) < wire_format.bytes_per_ms:
        raise InputError("The audio is empty.", "content")
    return AudioContent(wire_format, data, part.transcript)
