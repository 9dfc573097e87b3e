"""Conversion of a chat request's messages to task inputs: text, audio samples and images."""

from collections.abc import Sequence

from omnimask.errors import InputError
from omnimask.media import SAMPLE_RATE
from omnimask.server.media_io import load_base64_audio, load_image_url
from omnimask.server.media_store import MediaStore
from omnimask.server.schemas.chat import AudioPart, ChatMessage, ImagePart
from omnimask.tasks.chat import Message, MessagePart
from omnimask.tasks.context import TaskContext

AUDIO_ID_PREFIX = "audio_"


async def load_messages(
    messages: Sequence[ChatMessage], context: TaskContext, media_store: MediaStore
) -> list[Message]:
    """Decode the media in `messages`, and replace each reference to an earlier audio response with its transcript."""
    image_count = sum(isinstance(part, ImagePart) for message in messages for part in message.content or ())
    context.validate_media_counts(image_count, turn_count=len(messages))
    max_audio_seconds = context.settings.max_prompt_audio_seconds
    audio_seconds = 0.0
    loaded_messages = []
    for message in messages:
        parts: list[MessagePart] = []
        for part in message.content or ():
            if isinstance(part, ImagePart):
                parts.append(await load_image_url(part.image_url.url, context))
            elif isinstance(part, AudioPart):
                samples = await load_base64_audio(part.input_audio.data, context.settings)
                audio_seconds += len(samples) / SAMPLE_RATE
                if audio_seconds > max_audio_seconds:
                    raise InputError(f"Total audio duration exceeds max_prompt_audio_seconds={max_audio_seconds:g}.")
                parts.append(samples)
            else:
                parts.append(part.text)
        has_text = any(isinstance(part, str) and part for part in parts)
        if message.audio and not has_text:
            parts.append(await _get_transcript(message.audio.id, media_store))
        role = "system" if message.role == "developer" else message.role
        loaded_messages.append(Message(role, parts))
    return loaded_messages


async def _get_transcript(audio_id: str, media_store: MediaStore) -> str:
    # Forcing the prefix prevents an audio id from addressing an image in the same store.
    transcript = await media_store.get(AUDIO_ID_PREFIX + audio_id.removeprefix(AUDIO_ID_PREFIX))
    if transcript is None:
        raise InputError("The audio id is unknown or has expired. Send its transcript as the message's content.")
    return transcript.decode()
