"""The input audio buffer and its turn detection. Times are in ms since the session's first audio."""

from collections.abc import Iterator
from dataclasses import dataclass

import av

from omnimask.media import SAMPLE_RATE
from omnimask.media.silence import split_on_silence
from omnimask.models.vad import FRAME_SAMPLES, VoiceActivityDetector, VoiceActivityStream
from omnimask.server.ids import generate_id
from omnimask.server.realtime.config import AudioInputConfig, TurnDetectionConfig
from omnimask.server.realtime.errors import RealtimeError
from omnimask.tasks.transcription import MIN_SPEECH_PROBABILITY

FRAME_MS = 1_000 * FRAME_SAMPLES // SAMPLE_RATE
MIN_ONSET_MS = 2 * FRAME_MS  # continuous speech required to start a turn, so that clicks are ignored
HYSTERESIS_FACTOR = 0.7  # scales the speech probability threshold during a turn
IDLE_RETENTION_MS = 3_000  # audio kept outside a turn, so that a client can commit speech that the detector missed
MIN_COMMIT_MS = 100


@dataclass(frozen=True)
class SpeechStarted:
    item_id: str
    start_ms: int


@dataclass(frozen=True)
class CommittedAudio:
    item_id: str
    data: bytes
    end_ms: int
    was_detected: bool  # whether a `SpeechStarted` preceded it
    is_overflow: bool = False  # whether it was committed because the buffer was full, before the turn ended


type BufferEvent = SpeechStarted | CommittedAudio


class InputAudioBuffer:
    """Holds at most `max_seconds` of audio. It is not thread-safe, and `append` is too slow for the event loop."""

    def __init__(self, detector: VoiceActivityDetector, config: AudioInputConfig, max_seconds: float) -> None:
        self._detector = detector
        self._config = config
        self._capacity_ms = int(1_000 * max_seconds)
        self._data = bytearray()
        self._start_ms = 0
        self._reset_detection()

    @property
    def has_pending_turn(self) -> bool:
        """Whether a turn is in progress. Without turn detection, any uncommitted audio counts as a turn."""
        return bool(self._turn_item_id if self._config.turn_detection else self._data)

    @property
    def _end_ms(self) -> int:
        return self._start_ms + len(self._data) // self._config.format.wire_format.bytes_per_ms

    def set_config(self, config: AudioInputConfig) -> None:
        """Apply `config`. A change of audio format clears the buffer."""
        if config.format != self._config.format:
            self.clear()
        is_detection_toggled = bool(config.turn_detection) != bool(self._config.turn_detection)
        self._config = config
        if is_detection_toggled:
            self._reset_detection()

    def append(self, data: bytes) -> list[BufferEvent]:
        events: list[BufferEvent] = []
        turn_detection = self._config.turn_detection
        frame_bytes = FRAME_MS * self._config.format.wire_format.bytes_per_ms
        for offset in range(0, len(data), frame_bytes):
            if self._end_ms + FRAME_MS > self._start_ms + self._capacity_ms:
                events += self._handle_overflow()
            self._data += data[offset : offset + frame_bytes]
            if turn_detection:
                for probability in self._compute_speech_probabilities():
                    events += self._update_turn_state(probability, turn_detection)
        return events

    def commit(self) -> CommittedAudio:
        duration_ms = self._end_ms - self._start_ms
        if duration_ms < MIN_COMMIT_MS:
            message = f"The buffer holds {duration_ms} ms of audio, and a commit needs at least {MIN_COMMIT_MS} ms."
            raise RealtimeError("input_audio_buffer_commit_empty", message)
        audio = self._end_turn(self._end_ms)
        self.clear()
        return audio

    def clear(self) -> None:
        self._start_ms = self._end_ms
        self._data = bytearray()
        self._reset_detection()

    def _reset_detection(self) -> None:
        self._vad_stream = VoiceActivityStream(self._detector)
        self._resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        self._vad_input_ms = self._end_ms  # the end of the audio that the detector has received
        self._vad_output_ms = self._end_ms  # the end of the audio that the detector has classified
        self._turn_item_id: str | None = None  # set during a turn
        self._transition_ms = 0  # duration of continuous speech outside a turn, or of silence during a turn

    def _compute_speech_probabilities(self) -> Iterator[float]:
        """Yield the probability of each frame that the newest audio completes."""
        new_data = self._data[self._get_offset(self._vad_input_ms) : self._get_offset(self._end_ms)]
        self._vad_input_ms = self._end_ms
        for frame in self._config.format.wire_format.decode_frames(bytes(new_data)):
            for resampled in self._resampler.resample(frame):
                yield from self._vad_stream.process_samples(resampled.to_ndarray()[0])

    def _update_turn_state(self, probability: float, config: TurnDetectionConfig) -> Iterator[BufferEvent]:
        self._vad_output_ms += FRAME_MS
        if self._turn_item_id:
            is_silent = probability < HYSTERESIS_FACTOR * config.threshold
            self._transition_ms = self._transition_ms + FRAME_MS if is_silent else 0
            if is_silent and self._transition_ms >= config.end_of_turn_silence_ms:
                yield self._end_turn(self._vad_output_ms)
            return

        self._transition_ms = self._transition_ms + FRAME_MS if probability >= config.threshold else 0
        prefix_ms = MIN_ONSET_MS + config.prefix_padding_ms
        if self._transition_ms >= MIN_ONSET_MS:
            self._pop_until(self._vad_output_ms - prefix_ms)
            yield self._start_turn()
        else:
            self._pop_until(self._vad_output_ms - max(IDLE_RETENTION_MS, prefix_ms))

    def _handle_overflow(self) -> Iterator[BufferEvent]:
        """Free capacity by removing the audio up to a pause. It is committed if it has speech, or else discarded."""
        samples = self._config.format.wire_format.decode_samples(bytes(self._data))
        first_segment = next(split_on_silence([samples], 0.9 * self._capacity_ms / 1_000))
        split_ms = self._start_ms + 1_000 * len(first_segment) // SAMPLE_RATE
        if self._turn_item_id:
            silence_ms = self._transition_ms
            yield self._end_turn(min(split_ms, self._vad_output_ms), is_overflow=True)
            yield self._start_turn()
            self._transition_ms = silence_ms
        elif (
            not self._config.turn_detection
            and self._detector.compute_max_speech_probability(first_segment) >= MIN_SPEECH_PROBABILITY
        ):
            yield self._end_turn(split_ms, is_overflow=True)
        else:
            self._pop_until(split_ms)

    def _start_turn(self) -> SpeechStarted:
        self._turn_item_id = generate_id("item_")
        self._transition_ms = 0
        return SpeechStarted(self._turn_item_id, self._start_ms)

    def _end_turn(self, end_ms: int, is_overflow: bool = False) -> CommittedAudio:
        was_detected = self._turn_item_id is not None
        item_id = self._turn_item_id or generate_id("item_")
        self._turn_item_id = None
        self._transition_ms = 0
        return CommittedAudio(item_id, self._pop_until(end_ms), end_ms, was_detected, is_overflow)

    def _pop_until(self, end_ms: int) -> bytes:
        data = bytes(self._data[: self._get_offset(end_ms)])
        del self._data[: len(data)]
        self._start_ms = max(self._start_ms, end_ms)
        return data

    def _get_offset(self, time_ms: int) -> int:
        return max(time_ms - self._start_ms, 0) * self._config.format.wire_format.bytes_per_ms
