"""Nano's speech decoder. It concatenates waveform snippets of one speaker from a codebook, one code per 80 ms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from omnimask.media import SAMPLE_RATE

SAMPLES_PER_CODE = 1_280
CROSSFADE_SAMPLES = 64  # each snippet overlaps the next one by this many samples
LEADING_SILENCE_SAMPLES = 2_560  # separates sentences, and keeps the first word audible when playback starts


class ConcatenativeStream:
    """The decoding state of one clip. Its tensors are on the host."""

    def __init__(self) -> None:
        self.pending_codes = torch.empty(0, dtype=torch.long)
        self._needs_flush = False  # whether the last codes have arrived and `_overlap` has not been output
        self._leading_silence = torch.zeros(LEADING_SILENCE_SAMPLES)  # empty after the first chunk
        self._overlap = torch.zeros(1, CROSSFADE_SAMPLES)  # the faded-out end of the previous snippet

    def append_codes(self, codes: Tensor, is_last: bool) -> None:
        self.pending_codes = torch.cat([self.pending_codes, codes.cpu()])
        self._needs_flush = is_last

    @property
    def is_ready(self) -> bool:
        """Whether `ConcatenativeVocoder.decode_next_chunks` has samples to output."""
        return len(self.pending_codes) > 0 or self._needs_flush

    def join_snippets(self, snippets: Tensor) -> Tensor:
        """Crossfade `snippets`, the codebook entries of `pending_codes`, and return the samples that are final."""
        bodies, tails = snippets.split([SAMPLES_PER_CODE, CROSSFADE_SAMPLES], dim=1)
        fade_in = torch.linspace(0, 1, CROSSFADE_SAMPLES)
        overlaps = torch.cat([self._overlap, tails * (1 - fade_in)])
        self._overlap = overlaps[-1:]
        bodies[:, :CROSSFADE_SAMPLES] = bodies[:, :CROSSFADE_SAMPLES] * fade_in + overlaps[:-1]
        chunks = [self._leading_silence, bodies.flatten()]
        if self._needs_flush:
            chunks.append(self._overlap[0])
        samples = torch.cat(chunks)

        self.pending_codes = self.pending_codes[:0]
        self._leading_silence = self._leading_silence[:0]
        self._needs_flush = False
        return samples


class ConcatenativeVocoder(nn.Module):
    """A deterministic speech decoder without a flow model. It ignores seeds and `run_flow_per_chunk`."""

    sample_rate = SAMPLE_RATE

    def __init__(self, codebook_size: int) -> None:
        super().__init__()
        self.snippets = nn.Buffer(torch.zeros(codebook_size, SAMPLES_PER_CODE + CROSSFADE_SAMPLES))

    def decode(self, clips: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Map each clip's (codes,) to (samples,) in [-1, 1]."""
        streams = [ConcatenativeStream() for _ in clips]
        for stream, codes in zip(streams, clips, strict=True):
            stream.append_codes(codes, is_last=True)
        return self.decode_next_chunks(streams)

    def create_stream(self, seed: int, run_flow_per_chunk: bool) -> ConcatenativeStream:
        return ConcatenativeStream()

    def decode_next_chunks(self, streams: Sequence[ConcatenativeStream]) -> list[Tensor]:
        """Return the samples of each stream's pending codes. If this raises, no stream is modified."""
        # A lookup can fail, so all lookups precede the first state update.
        stream_snippets = [self.snippets[stream.pending_codes].cpu() for stream in streams]
        return [stream.join_snippets(snippets) for stream, snippets in zip(streams, stream_snippets, strict=True)]
