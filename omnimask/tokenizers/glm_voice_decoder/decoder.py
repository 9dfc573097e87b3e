"""Decode speech codes to samples in batches, as whole clips or as streams."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnimask.errors import InputError
from omnimask.tokenizers.glm_voice_decoder.config import OUTPUT_SAMPLE_RATE
from omnimask.tokenizers.glm_voice_decoder.estimator import Attention
from omnimask.tokenizers.glm_voice_decoder.flow import Flow
from omnimask.tokenizers.glm_voice_decoder.noise import NoiseGenerator
from omnimask.tokenizers.glm_voice_decoder.streaming import (
    FIRST_CHUNK_FRAMES,
    MAX_CHUNK_FRAMES,
    FlowState,
    VocoderState,
    run_flow_step,
    run_vocoder_step,
)
from omnimask.tokenizers.glm_voice_decoder.vocoder import Vocoder

MAX_BATCH_FRAMES = 4_096  # mel frames per batch, padding included: 48 s of speech


class SpeechDecoder:
    """The flow model and the vocoder. It has no per-clip state, so threads may share it.

    Output samples are float32 in [-0.99, 0.99], on the device of the weights.
    """

    sample_rate = OUTPUT_SAMPLE_RATE

    def __init__(self, flow: Flow, vocoder: Vocoder) -> None:
        self.flow = flow
        self.vocoder = vocoder
        self.device = flow.input_embedding.weight.device
        self.graph_runners = [flow.encoder_runner, flow.velocity_runner, vocoder.filter_runner]
        for attention in [module for module in flow.modules() if isinstance(module, Attention)]:
            attention.fuse_qkv()
        # Pitch errors accumulate as phase errors. In float64, the pitch depends on neither the chunk size nor TF32,
        # at a cost of 1% more arithmetic.
        vocoder.f0_predictor.double()

    def decode(self, clips: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Map each clip's (codes,) to (samples,). Up to rounding, a result does not depend on the rest of the batch."""
        streams = [
            SpeechStream(self, seed, run_flow_per_chunk=False, first_chunk_frames=MAX_CHUNK_FRAMES) for seed in seeds
        ]
        for stream, codes in zip(streams, clips, strict=True):
            stream.append_codes(codes, is_last=True)
        chunks = {stream: [torch.empty(0, device=self.device)] for stream in streams}
        while ready_streams := [stream for stream in streams if stream.is_ready]:
            for stream, samples in zip(ready_streams, self.decode_next_chunks(ready_streams), strict=True):
                chunks[stream].append(samples)
        return [torch.cat(chunks[stream]) for stream in streams]

    def create_stream(self, seed: int, run_flow_per_chunk: bool) -> "SpeechStream":
        """Start decoding a clip incrementally.

        With `run_flow_per_chunk=False`, the samples equal those of `decode`, and none is output before the
        last code arrives.
        """
        return SpeechStream(self, seed, run_flow_per_chunk, FIRST_CHUNK_FRAMES)

    def decode_next_chunks(self, streams: Sequence["SpeechStream"]) -> list[Tensor]:
        """Return each stream's next chunk of samples, which may be empty. If this raises, no stream is modified."""
        # The states replace their tensors and never write to them, so shallow copies are sufficient for a rollback.
        states = [state for stream in streams for state in (stream.flow_state, stream.vocoder_state)]
        snapshots = [vars(state).copy() for state in states]
        try:
            self._run_flow(streams)
            return self._run_vocoder(streams)
        except Exception:
            for state, snapshot in zip(states, snapshots, strict=True):
                vars(state).update(snapshot)
            raise

    def _run_flow(self, streams: Sequence["SpeechStream"]) -> None:
        """Generate mel frames for the streams whose vocoder has no input left."""
        pending = [stream for stream in streams if stream.flow_state.is_ready and not stream.vocoder_state.is_ready]
        for indices in group_by_length([stream.flow_state.chunk_frame_count for stream in pending]):
            batch = [pending[index] for index in indices]
            mels = run_flow_step(self.flow, [stream.flow_state for stream in batch])
            for stream, mel in zip(batch, mels, strict=True):
                stream.vocoder_state.append_mel(mel, is_last=False)
        for stream in streams:
            if stream.needs_flush:
                stream.vocoder_state.append_mel(stream.flow_state.overlap_mel, is_last=True)

    def _run_vocoder(self, streams: Sequence["SpeechStream"]) -> list[Tensor]:
        ready_states = [stream.vocoder_state for stream in streams if stream.vocoder_state.is_ready]
        chunks: dict[VocoderState, Tensor] = {}
        for indices in group_by_length([state.chunk_frame_count for state in ready_states]):
            batch = [ready_states[index] for index in indices]
            chunks.update(zip(batch, run_vocoder_step(self.vocoder, batch), strict=True))
        return [chunks.get(stream.vocoder_state, torch.empty(0, device=self.device)) for stream in streams]


class SpeechStream:
    """The decoding state of one clip. It is not thread-safe, and does not need to be closed."""

    def __init__(self, decoder: SpeechDecoder, seed: int, run_flow_per_chunk: bool, first_chunk_frames: int) -> None:
        noise_generator = NoiseGenerator(seed, decoder.device)
        self.decoder = decoder
        self.flow_state = FlowState(noise_generator, run_flow_per_chunk)
        self.vocoder_state = VocoderState(noise_generator, first_chunk_frames)

    def append_codes(self, codes: Tensor, is_last: bool) -> None:
        """Append any number of codes. If `codes` is on the host, this does no work on the device."""
        if self.flow_state.is_input_complete:
            raise RuntimeError("Cannot append codes after a call with is_last=True.")
        codebook_size = self.decoder.flow.input_embedding.num_embeddings
        # On CUDA, an out-of-range index triggers a device-side assertion, which would fail every later request.
        if ((codes < 0) | (codes >= codebook_size)).any():
            raise InputError(f"Speech codes must be in the range 0 to {codebook_size - 1:,}.")
        self.flow_state.append_codes(codes, is_last)

    @property
    def is_ready(self) -> bool:
        """Whether `SpeechDecoder.decode_next_chunks` can make progress on this stream."""
        return self.vocoder_state.is_ready or self.flow_state.is_ready or self.needs_flush

    @property
    def needs_flush(self) -> bool:
        """Whether the flow has run its last chunk, and its overlap frames have not been passed to the vocoder."""
        is_flow_finished = self.flow_state.is_input_complete and self.flow_state.pending_code_count == 0
        return is_flow_finished and not self.vocoder_state.is_input_complete


def group_by_length(frame_counts: Sequence[int]) -> list[list[int]]:
    """Group the indices of clips of similar length into batches.

    No clip is padded to more than twice its length, and only a batch of one clip can exceed `MAX_BATCH_FRAMES`.
    """
    batches: list[list[int]] = []
    padded_length = 0  # the frame count of the longest clip in `batches[-1]`
    for index in sorted(range(len(frame_counts)), key=lambda index: -frame_counts[index]):
        has_capacity = bool(batches) and padded_length * (len(batches[-1]) + 1) <= MAX_BATCH_FRAMES
        if has_capacity and padded_length <= 2 * frame_counts[index]:
            batches[-1].append(index)
        else:
            batches.append([index])
            padded_length = frame_counts[index]
    return batches
