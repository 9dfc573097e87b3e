"""Decode audio files to mono float32 at `SAMPLE_RATE`.

The format is detected from the content, and the duration is measured from the packets instead of the header.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import chain, groupby
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from omnimask.errors import InputError
from omnimask.media import SAMPLE_RATE
from omnimask.media.mp4 import Mp4AudioView
from omnimask.media.resample import resample
from omnimask.media.wav import PcmWav, has_stale_data_size

MAX_TRACKS = 64  # opening a file starts a decoder for each track
DEMUXER_OPTIONS = {
    # Only self-contained formats, because a playlist would make FFmpeg open other files. MP4 has its own options.
    "format_whitelist": "wav,w64,flac,mp3,ogg,matroska,webm,aac,aiff,caf,amr,au,asf,mpeg",
    "protocol_whitelist": "none",
    "max_streams": str(MAX_TRACKS + 1),
    "max_pixels": "1",  # opening a file decodes one frame of each video or cover image, whatever its size
}
MP4_INDEX_BYTES_PER_PACKET = 2 * 24  # FFmpeg's entries are 24 bytes, in an array that grows by doubling
MIN_MP4_PACKET_SECONDS = 0.009  # converts a duration limit to a packet limit
MAX_ENCODER_PADDING_SECONDS = 1.0  # the packets' total duration may exceed the audio's by this much
PHASE_CANCELLATION_RATIO = 0.05  # use the first channel if the stereo downmix's peak is below this fraction of its peak


class AudioReader:
    """Iterate over the samples of a seekable file in chunks, in constant memory."""

    def __init__(
        self,
        file: BinaryIO,
        max_duration_seconds: float,
        limit_name: str = "max_transcription_seconds",
        first_channel: bool = False,
    ) -> None:
        """Raise InputError, naming the setting `limit_name`, if the audio exceeds `max_duration_seconds`."""
        self._file = file
        self._max_duration_seconds = max_duration_seconds
        self._limit_name = limit_name
        self._first_channel = first_channel
        self._pcm_wav = PcmWav.parse(file)
        if self._pcm_wav:
            self.duration_seconds = self._pcm_wav.duration_seconds
            self._validate_duration(self.duration_seconds)
        else:
            self.duration_seconds = self._sum_packet_durations()

    def __iter__(self) -> Iterator[np.ndarray]:
        sample_count = 0
        for samples in self._decode_chunks():
            sample_count += len(samples)
            self._validate_duration(sample_count / SAMPLE_RATE)
            if not np.isfinite(samples).all():
                raise InputError("The audio has non-finite samples.")
            yield samples
        if not sample_count:
            raise InputError("The file holds no audio.")

    def _sum_packet_durations(self) -> float:
        """Estimate the duration by demuxing, which is much faster than decoding. Stop as soon as it is too long."""
        total_seconds = 0.0
        with self._open_container() as container:
            for packet in container.demux(_select_track(container)):
                total_seconds += (packet.duration or 0) * float(packet.time_base or 0)
                self._validate_duration(total_seconds - MAX_ENCODER_PADDING_SECONDS)
        return total_seconds

    def _decode_chunks(self) -> Iterator[np.ndarray]:
        if self._pcm_wav:
            yield from resample(self._pcm_wav.read_chunks(self._file), self._pcm_wav.sample_rate, SAMPLE_RATE)
            return
        with self._open_container() as container:
            # Concatenated recordings can change their sample rate or channel layout mid-stream.
            for sample_rate, frames in groupby(_decode_frames(container), lambda frame: frame.sample_rate):
                yield from resample(_downmix(frames, self._first_channel), sample_rate, SAMPLE_RATE)

    def _validate_duration(self, duration_seconds: float) -> None:
        if duration_seconds > self._max_duration_seconds:
            raise InputError(f"Audio duration exceeds {self._limit_name}={self._max_duration_seconds:g}.")

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        """Open the file with FFmpeg, and convert its errors, also those raised inside the block, to InputError."""
        self._file.seek(0)
        if not self._file.read(1):
            raise InputError("The file is empty.")
        options = DEMUXER_OPTIONS.copy()
        if has_stale_data_size(self._file):
            options["ignore_length"] = "1"
        mp4_view = Mp4AudioView.parse(self._file)
        if mp4_view:
            options |= {"format_whitelist": "mp4", "max_streams": str(mp4_view.track_count)}
        self._file.seek(0)
        try:
            with av.open(mp4_view or self._file, "r", options=options) as container:
                self._validate_container(container, is_mp4=mp4_view is not None)
                yield container
        except av.error.PatchWelcomeError:
            message = "The audio uses a feature that FFmpeg cannot decode, such as an Ogg chain that changes its rate."
            raise InputError(message) from None
        except av.error.MemoryError:  # raised if `max_streams` or the `limit_ffmpeg_allocations` limit is exceeded
            raise InputError("The file has too many tracks, or too large an index.") from None
        except (av.FFmpegError, OSError) as error:  # OSError: a corrupt header caused an invalid seek
            raise InputError(
                f"The audio cannot be decoded ({error.strerror}). Send WAV, FLAC, MP3, Ogg, WebM or M4A."
            ) from None

    def _validate_container(self, container: InputContainer, is_mp4: bool) -> None:
        if len(container.streams) > MAX_TRACKS:  # some demuxers stop at `max_streams` without an error
            raise InputError(f"The file has over {MAX_TRACKS} tracks.")
        if not container.streams.audio:
            raise InputError("The file holds no audio.")
        # Beyond this count, `limit_ffmpeg_allocations` may have truncated the index.
        max_packets = _compute_max_mp4_packets(self._max_duration_seconds)
        if is_mp4 and len(_select_track(container).index_entries) > max_packets:
            raise InputError(
                f"The MP4's audio has over {max_packets:,} packets, the maximum for "
                f"{self._limit_name}={self._max_duration_seconds:g}."
            )


def read_audio(
    file: bytes | BinaryIO,
    max_duration_seconds: float,
    limit_name: str = "max_prompt_audio_seconds",
    first_channel: bool = False,
) -> np.ndarray:
    """Decode a whole file. Channels are averaged unless `first_channel` is set."""
    stream = BytesIO(file) if isinstance(file, bytes) else file
    return np.concatenate(list(AudioReader(stream, max_duration_seconds, limit_name, first_channel)))


def limit_ffmpeg_allocations(max_duration_seconds: float) -> None:
    """Limit the size of each FFmpeg allocation, process-wide, to the index of an MP4 of `max_duration_seconds`.

    FFmpeg allocates whatever index an MP4's header declares, even gigabytes for a file of a few kilobytes.
    """
    if sys.platform != "win32":  # on Windows, a module does not expose the symbols of the libraries that it links
        max_bytes = MP4_INDEX_BYTES_PER_PACKET * _compute_max_mp4_packets(max_duration_seconds)
        ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(max_bytes))


def _compute_max_mp4_packets(max_duration_seconds: float) -> int:
    """Return the packet limit. It covers at least two hours, and is capped by FFmpeg's 2 GiB allocation limit."""
    packet_count = max(max_duration_seconds, 7_200) / MIN_MP4_PACKET_SECONDS
    return int(min(packet_count, 2**31 / MP4_INDEX_BYTES_PER_PACKET))


def _select_track(container: InputContainer) -> av.stream.Stream:
    """Return the audio track that a player would select."""
    return container.streams.best("audio") or container.streams.audio[0]


def _decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Skip an isolated invalid packet, as players do: a tag between concatenated files, or a truncated last packet."""
    previous_was_invalid = False
    for packet in container.demux(_select_track(container)):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if previous_was_invalid:
                raise
            previous_was_invalid = True
        else:
            previous_was_invalid = False
            yield from cast(list[av.AudioFrame], frames)


def _downmix(frames: Iterator[av.AudioFrame], first_channel: bool) -> Iterator[np.ndarray]:
    for _, same_format_frames in groupby(frames, lambda frame: (frame.layout.name, frame.format.name)):
        converter = av.AudioResampler("flt")  # the rate is unchanged, so it buffers nothing and needs no flush
        for frame in chain.from_iterable(map(converter.resample, same_format_frames)):
            channel_count = frame.layout.nb_channels
            samples = frame.to_ndarray().reshape(-1, channel_count)
            # A dot product, because NumPy's mean over such a short axis is many times slower.
            mean = np.dot(samples, np.full(channel_count, 1 / channel_count, np.float32))
            # The two channels cancel if one has inverted polarity.
            is_cancelled = (
                channel_count == 2 and np.abs(mean).max() < PHASE_CANCELLATION_RATIO * np.abs(samples[:, 0]).max()
            )
            yield samples[:, 0] if first_channel or is_cancelled else mean
