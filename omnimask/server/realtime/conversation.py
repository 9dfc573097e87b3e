"""A session's ordered items, within memory limits. Every change emits an event."""

import math

from omnimask.errors import InputError
from omnimask.server.ids import generate_id
from omnimask.server.realtime.client_events import MAX_ITEMS
from omnimask.server.realtime.errors import RealtimeError
from omnimask.server.realtime.event_queue import EventQueue
from omnimask.server.realtime.items import ConversationItem

MAX_CONTENT_BYTES = 16_000_000  # total size of the text and images in a conversation; exceeds any prompt's size


class Conversation:
    """A session's items. It keeps each role's newest `max_audio_seconds` of audio, and transcripts of older audio."""

    def __init__(self, events: EventQueue, max_audio_seconds: float) -> None:
        self.id = generate_id("conv_")
        self.items: list[ConversationItem] = []
        self._events = events
        self._max_audio_seconds = max_audio_seconds

    def get_item(self, item_id: str, action: str, param: str = "item_id") -> ConversationItem:
        """Return the item, or raise RealtimeError for `param` with the code `item_{action}_invalid_item_id`."""
        for item in self.items:
            if item.id == item_id:
                return item
        raise RealtimeError(f"item_{action}_invalid_item_id", f"The conversation has no item {item_id!r}.", param)

    def add_item(self, item: ConversationItem, previous_item_id: str | None = None) -> None:
        """Insert `item` after `previous_item_id`: at the start if that is "root", and at the end if it is None."""
        if any(item.id == other.id for other in self.items):
            raise RealtimeError("item_create_duplicate_item_id", f"The item {item.id!r} already exists.", "item.id")
        if not previous_item_id:
            index = len(self.items)
        elif previous_item_id == "root":
            index = 0
        else:
            index = self.items.index(self.get_item(previous_item_id, "create", "previous_item_id")) + 1
        self.items.insert(index, item)
        self.emit_item_event("added", item)
        if item.status != "in_progress":
            self.emit_item_event("done", item)
        self._evict_items(item)
        self._evict_audio(item.role)

    def emit_item_event(self, event_suffix: str, item: ConversationItem) -> None:
        """Emit `conversation.item.<event_suffix>`, unless `item` has been deleted."""
        if item in self.items:
            index = self.items.index(item)
            previous_item_id = self.items[index - 1].id if index else None
            self._events.put(
                f"conversation.item.{event_suffix}", previous_item_id=previous_item_id, item=item.serialize()
            )

    def delete_item(self, item: ConversationItem) -> None:
        self.items.remove(item)
        self._events.put("conversation.item.deleted", item_id=item.id)

    def truncate_item(self, item: ConversationItem, end_ms: int) -> None:
        """Truncate the item's audio. That also clears its transcript, because there are no word timestamps."""
        audio = item.audio_parts[0]
        bytes_per_ms = audio.wire_format.bytes_per_ms
        byte_count = end_ms * bytes_per_ms
        if byte_count <= audio.byte_count - bytes_per_ms:
            audio.data = audio.data[:byte_count]
            audio.byte_count = byte_count
            audio.text = ""
        self._events.put("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end_ms)

    def _evict_items(self, new_item: ConversationItem) -> None:
        content_bytes = sum(item.estimate_content_bytes() for item in self.items)
        for item in [item for item in self.items if item is not new_item]:
            if len(self.items) <= MAX_ITEMS and content_bytes <= MAX_CONTENT_BYTES:
                break
            content_bytes -= item.estimate_content_bytes()
            self.delete_item(item)

    def _evict_audio(self, role: str) -> None:
        total_seconds = 0.0
        audio_parts = [audio for item in self.items if item.role == role for audio in item.audio_parts]
        for audio in reversed(audio_parts):
            total_seconds += audio.duration_seconds
            if total_seconds > self._max_audio_seconds:
                audio.release_data()


def validate_truncation(item: ConversationItem, end_ms: int) -> None:
    if item.role != "assistant" or not item.audio_parts:
        raise RealtimeError("unsupported_content_type", "Only an assistant's audio can be truncated.", "item_id")
    duration_ms = math.ceil(1_000 * item.audio_parts[0].duration_seconds)
    if end_ms > duration_ms:
        raise InputError(f"audio_end_ms is past the end of the audio, which lasts {duration_ms} ms.", "audio_end_ms")
