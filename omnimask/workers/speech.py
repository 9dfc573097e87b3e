"""Workers that run the speech encoder and the vocoder off the event loop, batched across requests."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from omnimask.layers.cuda_graph import BucketedGraphRunner
from omnimask.stats import StatsCollector
from omnimask.workers.batcher import Batcher, create_codec_executor, get_max_batch_size
from omnimask.workers.outputs import AudioEmbeddings

if TYPE_CHECKING:
    from omnimask.models.vad import VoiceActivityDetector

# Maps 16 kHz clips in host memory to one (token_count, hidden_size) tensor per clip.
SpeechEncoder = Callable[[Sequence[Tensor]], list[Tensor]]
MAX_GPU_BATCH_SIZE = 8  # clips


class VocoderStream(Protocol):
    """The state of one utterance that is decoded incrementally."""

    def append_codes(self, codes: Tensor, is_last: bool) -> None: ...

    @property
    def is_ready(self) -> bool:
        """Whether enough codes are buffered to decode the next chunk."""


class Vocoder(Protocol):
    """A decoder from speech codes to audio samples."""

    @property
    def sample_rate(self) -> int: ...

    def decode(self, clips: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]: ...

    def create_stream(self, seed: int, run_flow_per_chunk: bool) -> VocoderStream:
        """Start decoding a clip. With `run_flow_per_chunk`, audio is produced before the last speech code arrives."""

    def decode_next_chunks(self, streams: Sequence[Any]) -> list[Tensor]:
        """Return the next chunk of each stream, which may be empty.

        Every stream must be ready, and come from `create_stream`. If this raises, no stream is modified.
        """


class SpeechEncoderWorker:
    """Encodes audio to prompt embeddings. CUDA graphs are enabled on each of `graph_runners`."""

    def __init__(
        self,
        encoder: SpeechEncoder,
        device: torch.device,
        stats: StatsCollector,
        graph_runners: Sequence[BucketedGraphRunner] = (),
    ) -> None:
        self.device = device
        self._encoder = encoder
        self._stats = stats
        self._graph_runners = graph_runners
        for runner in graph_runners:
            runner.enable_graphs()
        self._max_batch_size = get_max_batch_size(device, MAX_GPU_BATCH_SIZE)
        self._encode_executor = create_codec_executor(device)
        self._encode_batcher = Batcher(self._encode_batch, self._max_batch_size, self._encode_executor)

    @cached_property
    def vad(self) -> "VoiceActivityDetector":
        from omnimask.models.vad import VoiceActivityDetector  # ONNX Runtime is slow to import

        return VoiceActivityDetector(self._stats)

    async def capture_graphs(self) -> None:
        """Capture every CUDA graph in advance, so that no request waits for a capture."""
        for runner in self._graph_runners:
            await asyncio.wrap_future(self._encode_executor.submit(runner.capture_all))

    async def encode_audio(self, samples: np.ndarray) -> AudioEmbeddings:
        """Encode one clip of mono 16 kHz samples."""
        return await self._encode_batcher(samples)

    def _encode_batch(self, clips: list[np.ndarray]) -> list[AudioEmbeddings]:
        with self._stats.time_stage("speech_encoder"):
            outputs = self._encoder([torch.from_numpy(clip) for clip in clips])
            _synchronize_for_engine(outputs)
        return [AudioEmbeddings(embeddings) for embeddings in outputs]


class SpeechCodecWorker(SpeechEncoderWorker):
    """Encodes audio to prompt embeddings, and decodes speech codes to audio."""

    def __init__(
        self,
        encoder: SpeechEncoder,
        vocoder: Vocoder,
        device: torch.device,
        stats: StatsCollector,
        graph_runners: Sequence[BucketedGraphRunner] = (),
    ) -> None:
        super().__init__(encoder, device, stats, graph_runners)
        self.vocoder = vocoder
        self._decode_batcher = Batcher(self._decode_batch, self._max_batch_size, create_codec_executor(device))
        # Streams have their own executor, so that a chunk never queues behind complete clips.
        self._stream_batcher = Batcher(self._decode_stream_batch, self._max_batch_size, create_codec_executor(device))

    async def decode_speech(self, codes: list[int], seed: int) -> np.ndarray:
        """Decode a complete utterance to samples at the vocoder's sample rate."""
        return await self._decode_batcher((torch.tensor(codes, dtype=torch.long), seed))

    async def stream_speech(
        self, stream: VocoderStream, codes: list[int], is_last: bool
    ) -> AsyncGenerator[np.ndarray, None]:
        """Append `codes` to `stream`, and yield every audio chunk that can then be decoded."""
        stream.append_codes(torch.tensor(codes, dtype=torch.long), is_last)
        while stream.is_ready:
            samples = await self._stream_batcher(stream)
            if len(samples):
                yield samples

    def _decode_batch(self, requests: list[tuple[Tensor, int]]) -> list[np.ndarray]:
        with self._stats.time_stage("speech_decoder"):
            clips = [codes for codes, _ in requests]
            seeds = [seed for _, seed in requests]
            return [samples.cpu().numpy() for samples in self.vocoder.decode(clips, seeds)]

    def _decode_stream_batch(self, streams: list[VocoderStream]) -> list[np.ndarray]:
        with self._stats.time_stage("speech_decoder"):
            return [samples.cpu().numpy() for samples in self.vocoder.decode_next_chunks(streams)]


def _synchronize_for_engine(tensors: list[Tensor]) -> None:
    """Make `tensors`, written on this thread's CUDA stream, safe for the engine to read on the default stream."""
    if tensors[0].is_cuda:
        for tensor in tensors:
            tensor.record_stream(torch.cuda.default_stream())  # defers the allocator's reuse of its memory
        torch.cuda.current_stream().synchronize()
