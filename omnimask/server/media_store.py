"""Short-term storage for data that later requests refer to: images by URL, and transcripts by audio id."""

import time
from collections import OrderedDict
from typing import NamedTuple

DEFAULT_TTL_SECONDS = 3_600
DEFAULT_CAPACITY_BYTES = 256_000_000
ENTRY_OVERHEAD_BYTES = 500  # memory used by an entry in addition to its data


class _Entry(NamedTuple):
    data: bytes
    expires_at: float  # Unix time


class MediaStore:
    """An in-memory key-value store that evicts expired entries, and the oldest entries when over capacity.

    It is not thread-safe. The methods are coroutines so that Ray replicas can share one store in another process.
    """

    def __init__(self, ttl_seconds: float = DEFAULT_TTL_SECONDS, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self._ttl_seconds = ttl_seconds
        self._free_bytes = capacity_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # oldest first

    async def put(self, key: str, data: bytes) -> int:
        """Store `data` under a new `key`, and return its expiration as a Unix time."""
        self._free_bytes -= len(data) + ENTRY_OVERHEAD_BYTES
        self._evict_entries()
        expires_at = time.time() + self._ttl_seconds
        self._entries[key] = _Entry(data, expires_at)
        return int(expires_at)

    async def get(self, key: str) -> bytes | None:
        """Return the data stored under `key`, or None if the key is unknown or was evicted."""
        self._evict_entries()
        entry = self._entries.get(key)
        return entry.data if entry else None

    def _evict_entries(self) -> None:
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if self._free_bytes >= 0 and oldest.expires_at > time.time():
                return
            self._entries.popitem(last=False)
            self._free_bytes += len(oldest.data) + ENTRY_OVERHEAD_BYTES
