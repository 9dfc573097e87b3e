"""Encode mono float32 samples in [-1, 1] as an audio file or stream."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from io import BytesIO
from typing import Literal, NamedTuple, cast

import av
import av.filter
import numpy as np

OUTPUT_SAMPLE_RATE = 24_000  # Hz; OpenAI's clients assume this rate for raw PCM
BIT_RATE = 64_000
OGG_PAGE_MICROSECONDS = 100_000  # by default the muxer buffers one second

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


class Encoding(NamedTuple):
    container: str
    codec: str
    media_type: str


ENCODINGS: dict[str, Encoding] = {
    "mp3": Encoding("mp3", "libmp3lame", "audio/mpeg"),
    "opus": Encoding("ogg", "libopus", "audio/ogg"),
    "aac": Encoding("adts", "aac", "audio/aac"),
    "flac": Encoding("flac", "flac", "audio/flac"),
    "wav": Encoding("wav", "pcm_s16le", "audio/wav"),
    "pcm": Encoding("s16le", "pcm_s16le", "audio/pcm"),
}


class AudioWriter:
    """One encoder for a whole response, so that its chunks join without a discontinuity or a second header."""

    def __init__(self, file_format: AudioFormat, sample_rate: int, speed: float = 1.0, streaming: bool = True) -> None:
        """Open the encoder. With `streaming`, the file header is written first and so contains no duration."""
        encoding = ENCODINGS[file_format]
        options = {"flush_packets": "1", "fflags": "+bitexact"}
        if file_format == "opus":
            options["page_duration"] = str(OGG_PAGE_MICROSECONDS)
        self._file = _StreamBuffer() if streaming else BytesIO()
        self._container = av.open(self._file, "w", encoding.container, container_options=options)
        stream = self._container.add_stream(encoding.codec, OUTPUT_SAMPLE_RATE, layout="mono")
        self._stream = cast(av.AudioStream, stream)
        self._stream.codec_context.bit_rate = BIT_RATE
        self._sample_rate = sample_rate
        self._sample_count = 0
        self._tempo_filter = _build_tempo_filter(sample_rate, speed) if speed != 1 else None

    @property
    def duration_seconds(self) -> float:
        """The duration of the samples written so far, before `speed` is applied."""
        return self._sample_count / self._sample_rate

    def write(self, samples: np.ndarray) -> bytes:
        """Return the encoded bytes that are ready. Without `streaming`, only `close` returns any."""
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = self._sample_rate
            frame.time_base = Fraction(1, self._sample_rate)
            frame.pts = self._sample_count
            self._sample_count += len(samples)
            self._encode_frame(frame)
        return self._file.getvalue() if isinstance(self._file, _StreamBuffer) else b""

    def close(self) -> bytes:
        """Flush the filter and the encoder, and return the remaining bytes."""
        self._encode_frame(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._file.getvalue()

    def _encode_frame(self, frame: av.AudioFrame | None) -> None:
        """Apply any tempo filter to `frame`, then encode it. A `frame` of None flushes the filter."""
        if self._tempo_filter:
            for filtered_frame in _apply_filter(self._tempo_filter, frame):
                self._container.mux(self._stream.encode(filtered_frame))
        elif frame is not None:
            self._container.mux(self._stream.encode(frame))


def write_audio(samples: np.ndarray, sample_rate: int, file_format: AudioFormat, speed: float = 1.0) -> bytes:
    """Encode a complete file at `OUTPUT_SAMPLE_RATE`, with its duration in the header."""
    writer = AudioWriter(file_format, sample_rate, speed, streaming=False)
    return writer.write(samples) + writer.close()


def _build_tempo_filter(sample_rate: int, speed: float) -> av.filter.Graph:
    graph = av.filter.Graph()
    # Two stages, because one `atempo` filter has a minimum speed of 0.5.
    stages = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]
    source = graph.add_abuffer(format="flt", sample_rate=sample_rate, layout="mono", time_base=Fraction(1, sample_rate))
    graph.link_nodes(source, *stages, graph.add("abuffersink")).configure()
    return graph


def _apply_filter(graph: av.filter.Graph, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
    graph.push(frame)
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield cast(av.AudioFrame, graph.pull())


class _StreamBuffer:
    """A file without `seek`, so that the muxer never rewrites bytes that were already sent."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def write(self, data: bytes) -> int:
        self._buffer += data
        return len(data)

    def getvalue(self) -> bytes:
        """Return and remove the buffered bytes."""
        data = bytes(self._buffer)
        self._buffer.clear()
        return data
