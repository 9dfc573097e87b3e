"""The websocket's audio formats: 16-bit PCM at 24 kHz, and G.711 at 8 kHz."""

from dataclasses import dataclass
from typing import cast

import av
import numpy as np

from omnimask.media import SAMPLE_RATE
from omnimask.media.audio_writer import OUTPUT_SAMPLE_RATE, AudioWriter
from omnimask.media.resample import resample


@dataclass(frozen=True)
class WireFormat:
    codec_name: str
    sample_rate: int
    bytes_per_sample: int

    @property
    def bytes_per_ms(self) -> int:
        return self.sample_rate * self.bytes_per_sample // 1_000

    def create_codec_context(self, codec: av.Codec) -> av.AudioCodecContext:
        codec_context = cast(av.AudioCodecContext, av.CodecContext.create(codec))
        codec_context.sample_rate = self.sample_rate
        codec_context.layout = "mono"
        codec_context.format = "s16"
        return codec_context

    def decode_frames(self, data: bytes) -> list[av.AudioFrame]:
        """Decode `data`, ignoring a trailing partial sample."""
        aligned_data = data[: len(data) - len(data) % self.bytes_per_sample]
        if not aligned_data:
            return []
        return self.create_codec_context(av.Codec(self.codec_name, "r")).decode(av.Packet(aligned_data))

    def decode_samples(self, data: bytes) -> np.ndarray:
        """Decode a complete clip to float32 samples at the model's `SAMPLE_RATE`."""
        chunks = (frame.to_ndarray()[0].astype(np.float32) / 32_768 for frame in self.decode_frames(data))
        return np.concatenate(list(resample(chunks, self.sample_rate, SAMPLE_RATE)))


PCM = WireFormat("pcm_s16le", OUTPUT_SAMPLE_RATE, bytes_per_sample=2)
WIRE_FORMATS = {
    "audio/pcm": PCM,
    "audio/pcmu": WireFormat("pcm_mulaw", 8_000, bytes_per_sample=1),
    "audio/pcma": WireFormat("pcm_alaw", 8_000, bytes_per_sample=1),
}


class WireEncoder:
    """Encode one response's samples in `wire_format`, at the requested `speed`."""

    def __init__(self, wire_format: WireFormat, sample_rate: int, speed: float) -> None:
        self._pcm_writer = AudioWriter("pcm", sample_rate, speed)
        self._encoder = wire_format.create_codec_context(av.Codec(wire_format.codec_name, "w"))

    def write(self, samples: np.ndarray) -> bytes:
        return self._encode_frames(*PCM.decode_frames(self._pcm_writer.write(samples)))

    def close(self) -> bytes:
        return self._encode_frames(*PCM.decode_frames(self._pcm_writer.close()), None)

    def _encode_frames(self, *frames: av.AudioFrame | None) -> bytes:
        return b"".join(bytes(packet) for frame in frames for packet in self._encoder.encode(frame))
