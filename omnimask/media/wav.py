"""WAV headers: a fast path for mono 16-bit PCM, and detection of a stale data size."""

import re
import wave
from collections.abc import Iterator
from io import SEEK_CUR, SEEK_END, BytesIO
from typing import BinaryIO, NamedTuple, Self

import numpy as np

READ_SIZE_BYTES = 2**18
MAX_HEADER_BYTES = 4_096
MAX_RIFF_CHUNKS = 100  # the maximum number of chunks that are read to find the data chunk
SAMPLE_BYTES = 2
# What may follow the data chunk: the header of another chunk (but not of a second file), or an ID3 tag.
TRAILING_METADATA = re.compile(rb"(?!RIFF)[\w ]{4}...\0|ID3|TAG", re.DOTALL)


class PcmWav(NamedTuple):
    """A mono 16-bit PCM WAV file, read without FFmpeg, whose start-up cost dominates for short clips."""

    sample_rate: int
    data_offset: int
    data_size: int  # bytes

    @classmethod
    def parse(cls, file: BinaryIO) -> Self | None:
        """Return None if `file` is in any other format, or if its header has no reliable size."""
        if has_stale_data_size(file):
            return None
        file.seek(0)
        header_bytes = BytesIO(file.read(MAX_HEADER_BYTES))
        try:
            with wave.open(header_bytes, "rb") as reader:
                header = reader.getparams()
        except (wave.Error, EOFError, RuntimeError):  # RuntimeError: a chunk extends past the end of the file
            return None
        # A live recorder may leave the frame count at zero.
        if header.nchannels != 1 or header.sampwidth != SAMPLE_BYTES or not header.framerate or not header.nframes:
            return None
        data_offset = header_bytes.tell()
        available_frames = (file.seek(0, SEEK_END) - data_offset) // SAMPLE_BYTES
        return cls(header.framerate, data_offset, SAMPLE_BYTES * min(header.nframes, available_frames))

    @property
    def duration_seconds(self) -> float:
        return self.data_size / SAMPLE_BYTES / self.sample_rate

    def read_chunks(self, file: BinaryIO) -> Iterator[np.ndarray]:
        file.seek(self.data_offset)
        for offset in range(0, self.data_size, READ_SIZE_BYTES):
            data = file.read(min(READ_SIZE_BYTES, self.data_size - offset))
            yield np.frombuffer(data, "<i2") / np.float32(32_768)


def has_stale_data_size(file: BinaryIO) -> bool:
    """Return whether `file` is a WAV with samples past its declared size, as an interrupted or live recorder writes."""
    file.seek(0)
    riff_header = file.read(12)
    if riff_header[:4] != b"RIFF" or riff_header[8:] != b"WAVE":
        return False
    for _ in range(MAX_RIFF_CHUNKS):
        chunk_header = file.read(8)
        chunk_size = int.from_bytes(chunk_header[4:], "little")
        file.seek(chunk_size + chunk_size % 2, SEEK_CUR)
        if chunk_header[:4] == b"data":
            trailing_bytes = file.read(8)
            return len(trailing_bytes) == 8 and not TRAILING_METADATA.match(trailing_bytes)
    return False
