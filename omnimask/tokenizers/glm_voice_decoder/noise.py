"""The decoder's noise. Each value depends only on the seed and its frame index, not on batching or chunking."""

import numpy as np
import torch
from torch import Tensor

from omnimask.tokenizers.glm_voice_decoder.config import HOP_LENGTH, NUM_HARMONICS, NUM_MEL_BINS

FRAMES_PER_RNG_BLOCK = 32  # each block of this many frames has its own random number generator
# The ids of the independent random number streams.
FLOW_STREAM_ID = 0
SOURCE_STREAM_ID = 1
PHASE_STREAM_ID = 2


class NoiseGenerator:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed % 2**64
        self.device = device

    def sample_flow_noise(self, start_frame: int, stop_frame: int) -> Tensor:
        """Return standard normal noise of shape (NUM_MEL_BINS, frames)."""
        return self._sample_normal(FLOW_STREAM_ID, start_frame, stop_frame, NUM_MEL_BINS).T

    def sample_source_noise(self, start_frame: int, stop_frame: int) -> Tensor:
        """Return standard normal noise of shape (HOP_LENGTH * frames, NUM_HARMONICS)."""
        noise = self._sample_normal(SOURCE_STREAM_ID, start_frame, stop_frame, HOP_LENGTH * NUM_HARMONICS)
        return noise.view(-1, NUM_HARMONICS)

    def sample_phases(self) -> Tensor:
        """Return the (NUM_HARMONICS,) initial phases in radians. The fundamental's phase is zero."""
        overtone_phases = self._create_rng(PHASE_STREAM_ID, 0).uniform(-np.pi, np.pi, NUM_HARMONICS - 1)
        return self._copy_to_device(np.array([0, *overtone_phases], np.float32))

    def _sample_normal(self, stream_id: int, start_frame: int, stop_frame: int, values_per_frame: int) -> Tensor:
        block_indices = range(start_frame // FRAMES_PER_RNG_BLOCK, (stop_frame - 1) // FRAMES_PER_RNG_BLOCK + 1)
        blocks = [
            self._create_rng(stream_id, block_index).standard_normal(
                (FRAMES_PER_RNG_BLOCK, values_per_frame), np.float32
            )
            for block_index in block_indices
        ]
        offset = start_frame % FRAMES_PER_RNG_BLOCK
        return self._copy_to_device(np.concatenate(blocks)[offset : offset + stop_frame - start_frame])

    def _copy_to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def _create_rng(self, stream_id: int, block_index: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream_id, block_index)))
