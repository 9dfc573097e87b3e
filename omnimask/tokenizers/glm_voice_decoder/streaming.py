"""The state that the flow and the vocoder keep between chunks. Code and frame indices count from the clip's start."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnimask.tokenizers.glm_voice_decoder.config import (
    ATTENTION_BLOCK_SIZE,
    HOP_LENGTH,
    NUM_MEL_BINS,
    OUTPUT_SAMPLE_RATE,
    count_mel_frames,
)
from omnimask.tokenizers.glm_voice_decoder.flow import Flow, FlowInput
from omnimask.tokenizers.glm_voice_decoder.noise import NoiseGenerator
from omnimask.tokenizers.glm_voice_decoder.vocoder import F0_CONTEXT_FRAMES, FILTER_CONTEXT_FRAMES, Vocoder

# The chunk size doubles up to its maximum: small chunks give a low latency, and large ones amortize the overlap.
FIRST_CHUNK_CODES = 2 * ATTENTION_BLOCK_SIZE
MAX_CHUNK_CODES = 8 * ATTENTION_BLOCK_SIZE
FIRST_CHUNK_FRAMES = 32
MAX_CHUNK_FRAMES = 512
# Codes that are rerun as left context for a chunk. Their mel frames are its prompt, which keeps the voice consistent.
CONTEXT_CODES = 4 * ATTENTION_BLOCK_SIZE
# The last frames of a chunk lack right context, so they are withheld and crossfaded with the next chunk.
OVERLAP_FRAMES = 34
VOCODER_CONTEXT_FRAMES = F0_CONTEXT_FRAMES + FILTER_CONTEXT_FRAMES


def _get_start_frame(code_index: int) -> int:
    """Return the even frame index nearest to the start of a code.

    The estimator halves the frame rate, and must pair the same frames in every chunk.
    """
    return (count_mel_frames(code_index) + 1) // 2 * 2


class FlowState:
    """The flow's state for one clip.

    With `is_chunked`, the result is an approximation, because each frame depends on the whole clip. Chunks end at
    fixed code indices, so the result does not depend on how the codes are split between calls to `append_codes`.
    """

    def __init__(self, noise_generator: NoiseGenerator, is_chunked: bool) -> None:
        self.noise_generator = noise_generator
        self.is_chunked = is_chunked
        self.is_input_complete = False
        self.chunk_size = FIRST_CHUNK_CODES
        self.context_start = 0  # the index of the first buffered code
        self.chunk_start = 0  # the index of the first code that has not been run
        self.codes = torch.empty(0, dtype=torch.long)  # the buffered codes from `context_start`, on the host
        no_frames = torch.empty(NUM_MEL_BINS, 0, device=noise_generator.device)
        self.prompt_mel = no_frames  # the frames already output, from `context_start`
        self.overlap_mel = no_frames  # the frames withheld from the previous chunk

    def append_codes(self, codes: Tensor, is_last: bool) -> None:
        self.codes = torch.cat([self.codes, codes.to(self.codes)])
        self.is_input_complete = is_last

    @property
    def pending_code_count(self) -> int:
        return self.context_start + len(self.codes) - self.chunk_start

    @property
    def is_ready(self) -> bool:
        """Whether the next chunk can be run."""
        if self.is_input_complete:
            return self.pending_code_count > 0
        return self.is_chunked and self.pending_code_count >= self.chunk_size

    @property
    def chunk_stop(self) -> int:
        """The code index at which the next chunk ends, exclusive."""
        if self.is_chunked:
            return self.chunk_start + min(self.pending_code_count, self.chunk_size)
        return self.chunk_start + self.pending_code_count

    @property
    def chunk_frame_count(self) -> int:
        """The number of frames in the next chunk, including its prompt."""
        return count_mel_frames(self.chunk_stop) - _get_start_frame(self.context_start)

    def build_input(self) -> FlowInput:
        """Return the flow's input for the next chunk."""
        # Frame indices are computed for the whole clip, so that rounding drops no frame at a chunk boundary.
        start_frame = _get_start_frame(self.context_start)
        noise = self.noise_generator.sample_flow_noise(start_frame, count_mel_frames(self.chunk_stop))
        return FlowInput(self.codes[: self.chunk_stop - self.context_start], noise, self.prompt_mel)

    def commit_chunk(self, mel: Tensor) -> Tensor:
        """Advance past the chunk whose flow output is `mel`, and return the frames that are now final."""
        overlap_length = self.overlap_mel.shape[1]
        fade_in = torch.linspace(0, torch.pi / 2, overlap_length, device=mel.device).sin().square()
        crossfaded = self.overlap_mel.lerp(mel[:, :overlap_length], fade_in)
        mel = torch.cat([crossfaded, mel[:, overlap_length:]], 1)
        final_mel = mel[:, :-OVERLAP_FRAMES]
        self.overlap_mel = mel[:, -OVERLAP_FRAMES:]

        self.chunk_start = self.chunk_stop
        self.chunk_size = min(2 * self.chunk_size, MAX_CHUNK_CODES)

        context_start = max(self.chunk_start - CONTEXT_CODES, 0)
        dropped_frame_count = _get_start_frame(context_start) - _get_start_frame(self.context_start)
        self.prompt_mel = torch.cat([self.prompt_mel, final_mel], 1)[:, dropped_frame_count:]
        self.codes = self.codes[context_start - self.context_start :]
        self.context_start = context_start
        return final_mel


class VocoderState:
    """The vocoder's state for one clip.

    Chunking is exact: each chunk is run with its whole receptive field, and the source's phase is carried over.
    """

    def __init__(self, noise_generator: NoiseGenerator, chunk_size: int) -> None:
        self.noise_generator = noise_generator
        self.is_input_complete = False
        self.chunk_size = chunk_size  # frames
        self.context_start = 0  # the index of the first buffered frame
        self.chunk_start = 0  # the index of the first frame whose samples have not been output
        self.mel = torch.empty(NUM_MEL_BINS, 0, device=noise_generator.device)  # frames from `context_start`
        self.phase_cycles: Tensor | float = 0.0  # the fundamental's phase at the start of the next chunk's source

    def append_mel(self, mel: Tensor, is_last: bool) -> None:
        self.mel = torch.cat([self.mel, mel], 1)
        self.is_input_complete = is_last

    @property
    def is_ready(self) -> bool:
        """Whether the next chunk can be run."""
        return self.chunk_stop > self.chunk_start

    @property
    def chunk_stop(self) -> int:
        """The frame index at which the next chunk ends, exclusive."""
        lookahead = 0 if self.is_input_complete else VOCODER_CONTEXT_FRAMES
        return min(self.chunk_start + self.chunk_size, self.context_start + self.mel.shape[1] - lookahead)

    @property
    def chunk_frame_count(self) -> int:
        return self.chunk_stop - self.chunk_start

    def get_window(self, context_frames: int) -> slice:
        """Return the columns of `mel` that contain the next chunk and `context_frames` on each side of it."""
        start = max(self.chunk_start - context_frames, 0)
        stop = self.chunk_stop + context_frames
        return slice(start - self.context_start, stop - self.context_start)

    def generate_source(self, vocoder: Vocoder, f0: Tensor) -> Tensor:
        """Return the source over the `FILTER_CONTEXT_FRAMES` window. `f0` spans the `VOCODER_CONTEXT_FRAMES` window."""
        window = self.get_window(FILTER_CONTEXT_FRAMES)
        f0 = f0[window]
        start_frame = self.context_start + window.start
        phases = self.noise_generator.sample_phases()
        noise = self.noise_generator.sample_source_noise(start_frame, start_frame + len(f0))
        return vocoder.generate_source(f0, phases, noise, self.phase_cycles)

    def commit_chunk(self, f0: Tensor, samples: Tensor) -> Tensor:
        """Advance past the chunk, and return its samples without their context.

        `f0` is the argument of `generate_source`, and `samples` is the vocoder's output for that source.
        """
        window_start = self.get_window(FILTER_CONTEXT_FRAMES).start
        left_context = self.chunk_start - self.context_start - window_start
        chunk_samples = samples[HOP_LENGTH * left_context : HOP_LENGTH * (left_context + self.chunk_frame_count)]

        self.chunk_start = self.chunk_stop
        self.chunk_size = min(2 * self.chunk_size, MAX_CHUNK_FRAMES)

        next_window_start = self.get_window(FILTER_CONTEXT_FRAMES).start
        elapsed_cycles = f0[window_start:next_window_start].sum() * HOP_LENGTH / OUTPUT_SAMPLE_RATE
        self.phase_cycles = (self.phase_cycles + elapsed_cycles).frac()

        context_start = max(self.chunk_start - VOCODER_CONTEXT_FRAMES, 0)
        self.mel = self.mel[:, context_start - self.context_start :]
        self.context_start = context_start
        return chunk_samples


def run_flow_step(flow: Flow, states: Sequence[FlowState]) -> list[Tensor]:
    """Run each state's next chunk in one batch, and return the final mel frames. Every state must be ready."""
    mels = flow([state.build_input() for state in states])
    return [state.commit_chunk(mel) for state, mel in zip(states, mels, strict=True)]


def run_vocoder_step(vocoder: Vocoder, states: Sequence[VocoderState]) -> list[Tensor]:
    """Run each state's next chunk in one batch, and return the samples. Every state must be ready."""
    f0_contours = vocoder.f0_predictor([state.mel[:, state.get_window(VOCODER_CONTEXT_FRAMES)] for state in states])
    sources = [state.generate_source(vocoder, f0) for state, f0 in zip(states, f0_contours, strict=True)]
    waveforms = vocoder([state.mel[:, state.get_window(FILTER_CONTEXT_FRAMES)] for state in states], sources)
    return [
        state.commit_chunk(f0, waveform) for state, f0, waveform in zip(states, f0_contours, waveforms, strict=True)
    ]
