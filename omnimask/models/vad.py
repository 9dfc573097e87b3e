"""Voice activity detection with Silero VAD."""

from importlib.metadata import distribution

import numpy as np
import onnxruntime

from omnimask.stats import StatsCollector

FRAME_SAMPLES = 512  # 32 ms at 16 kHz
CONTEXT_SAMPLES = 64  # the end of the previous frame, which is prepended to each frame
LSTM_STATE_SHAPE = (1, 1, 128)
MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"


class VoiceActivityDetector:
    """The VAD model. It has no per-stream state, so threads may share it."""

    def __init__(self, stats: StatsCollector | None = None) -> None:
        self.stats = stats or StatsCollector()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # The file is located by path, because importing `silero_vad` limits PyTorch to one thread process-wide.
        path = str(distribution("silero-vad").locate_file(MODEL_FILE))
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def compute_max_speech_probability(self, samples: np.ndarray) -> float:
        """Return the highest speech probability of any frame, after normalizing the clip's peak amplitude."""
        samples = samples - samples.mean()
        normalized = samples * (0.5 / max(float(np.abs(samples).max()), 1e-6))
        probabilities = VoiceActivityStream(self).process_samples(np.pad(normalized, 4 * FRAME_SAMPLES))
        return float(probabilities.max())


class VoiceActivityStream:
    """The detector's state for one audio stream."""

    def __init__(self, detector: VoiceActivityDetector) -> None:
        self._detector = detector
        self._buffer = np.zeros(CONTEXT_SAMPLES, np.float32)  # the context, then samples not yet processed
        self._hidden_state = np.zeros(LSTM_STATE_SHAPE, np.float32)
        self._cell_state = np.zeros(LSTM_STATE_SHAPE, np.float32)

    def process_samples(self, samples: np.ndarray) -> np.ndarray:
        """Append `samples`, and return the speech probability of each frame that they complete."""
        self._buffer = np.concatenate([self._buffer, samples])
        window_length = CONTEXT_SAMPLES + FRAME_SAMPLES
        if len(self._buffer) < window_length:
            return np.zeros(0, np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(self._buffer, window_length)[::FRAME_SAMPLES]
        self._buffer = self._buffer[len(frames) * FRAME_SAMPLES :]
        inputs = {"input": np.ascontiguousarray(frames), "h": self._hidden_state, "c": self._cell_state}
        with self._detector.stats.time_stage("voice_activity"):
            probabilities, self._hidden_state, self._cell_state = self._detector.session.run(None, inputs)
        return probabilities.ravel()
