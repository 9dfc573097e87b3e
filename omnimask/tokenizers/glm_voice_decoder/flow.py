"""The flow-matching model, which maps codes to a log-mel spectrogram by integrating a velocity field from noise.

Attribute names match `flow.pt`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.layers.cuda_graph import BucketedGraphRunner
from omnimask.tokenizers.glm_voice_decoder.config import GUIDANCE_SCALE, NUM_MEL_BINS, SpeechDecoderConfig
from omnimask.tokenizers.glm_voice_decoder.encoder import Encoder
from omnimask.tokenizers.glm_voice_decoder.estimator import Estimator
from omnimask.tokenizers.glm_voice_decoder.layers import PaddingMask, build_conv, pad_batch, unpad_batch

NUM_EULER_STEPS = 10
TIMESTEPS = [1 - math.cos(math.pi / 2 * step / NUM_EULER_STEPS) for step in range(NUM_EULER_STEPS + 1)]
NUM_LENGTH_REGULATOR_BLOCKS = 4
# Buckets are multiples of 32, so that the estimator's downsampled length is a multiple of 16. Otherwise attention
# would copy its mask in every layer to align it.
GRAPH_FRAME_BUCKETS = (64, 128, 192, 256, 384, 512, 768, 1_024)
GRAPH_MAX_FRAMES = 4_096
GRAPH_CODE_BUCKETS = (32, 64, 160)
GRAPH_MAX_CODES = 512


@dataclass(frozen=True)
class FlowInput:
    codes: Tensor  # (codes,), starting with the prompt's
    noise: Tensor  # (NUM_MEL_BINS, frames); the encoded codes are interpolated to this length
    prompt_mel: Tensor  # (NUM_MEL_BINS, prompt_frames): the first frames, which the output continues and excludes
    speaker_embedding: Tensor | None = None  # (speaker_embedding_size,); None, as in Omni-Diffusion, means zeros

    @property
    def frame_count(self) -> int:
        return self.noise.shape[1]


class Flow(nn.Module):
    def __init__(self, config: SpeechDecoderConfig) -> None:
        super().__init__()
        self.input_embedding = nn.Embedding(config.codebook_size, config.code_embedding_size)
        self.spk_embed_affine_layer = nn.Linear(config.speaker_embedding_size, NUM_MEL_BINS)
        self.encoder = Encoder(config)
        self.encoder_proj = nn.Linear(config.encoder_hidden_size, NUM_MEL_BINS)
        self.length_regulator = nn.ModuleDict({"model": _build_length_regulator()})
        self.decoder = nn.ModuleDict({"estimator": Estimator(config)})
        self.encoder_runner = BucketedGraphRunner(
            self._run_encoder, self._build_dummy_encoder_inputs, GRAPH_CODE_BUCKETS, GRAPH_MAX_CODES
        )
        self.velocity_runner = BucketedGraphRunner(
            self._compute_velocity, self._build_dummy_velocity_inputs, GRAPH_FRAME_BUCKETS, GRAPH_MAX_FRAMES
        )

    def forward(self, inputs: Sequence[FlowInput]) -> list[Tensor]:
        """Return each input's (NUM_MEL_BINS, frames) mel spectrogram, without the frames of its prompt."""
        frame_counts = [item.frame_count for item in inputs]
        x = pad_batch([item.noise for item in inputs], self.velocity_runner.get_padded_length(frame_counts))
        conditioning = F.pad(self.build_conditioning(inputs), (0, x.shape[2] - max(frame_counts)))
        for time, next_time in pairwise(TIMESTEPS):
            timesteps = x.new_full([len(x)], time, dtype=torch.float64)
            x = x + (next_time - time) * self.velocity_runner(frame_counts, x, conditioning, timesteps)
        mels = unpad_batch(x, frame_counts)
        return [mel[:, item.prompt_mel.shape[1] :] for mel, item in zip(mels, inputs, strict=True)]

    def encode_codes(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Map each clip's (codes,) to (codes, encoder_hidden_size)."""
        lengths = [len(codes) for codes in clips]
        codes = pad_batch(clips, self.encoder_runner.get_padded_length(lengths))
        codes = codes.to(self.input_embedding.weight.device, non_blocking=True)
        hidden_states = self.encoder_runner(lengths, codes)
        return [clip.T for clip in unpad_batch(hidden_states.mT, lengths)]

    def build_conditioning(self, inputs: Sequence[FlowInput]) -> Tensor:
        """Return (batch, 3 * NUM_MEL_BINS, frames): the encoded codes, the speaker embedding and the prompt mel."""
        frame_counts = [item.frame_count for item in inputs]
        encoded_clips = self.encode_codes([item.codes for item in inputs])
        # `interpolate` rounds as in training. Integer arithmetic would assign an adjacent code to some frames.
        interpolated = [
            F.interpolate(self.encoder_proj(clip).T[None], frame_count)[0]
            for clip, frame_count in zip(encoded_clips, frame_counts, strict=True)
        ]
        content = pad_batch(interpolated)
        padding = PaddingMask.from_lengths(frame_counts, content.device)
        content = padding.apply_layers(self.length_regulator["model"].children(), content)

        default_speaker = content.new_zeros(self.spk_embed_affine_layer.in_features)
        speakers = torch.stack(
            [default_speaker if item.speaker_embedding is None else item.speaker_embedding for item in inputs]
        )
        speakers = self.spk_embed_affine_layer(F.normalize(speakers))[..., None].expand_as(content)

        prompts = pad_batch([item.prompt_mel for item in inputs], max(frame_counts))
        return torch.cat([content, speakers, prompts], 1)

    def _run_encoder(self, valid_mask: Tensor | None, codes: Tensor) -> Tensor:
        return self.encoder(self.input_embedding(codes), PaddingMask(valid_mask))

    def _compute_velocity(
        self, valid_mask: Tensor | None, x: Tensor, conditioning: Tensor, timesteps: Tensor
    ) -> Tensor:
        """Return the velocity with classifier-free guidance. Both estimator passes run in one batch."""
        inputs = torch.cat([x.repeat(2, 1, 1), torch.cat([conditioning, torch.zeros_like(conditioning)])], 1)
        padding = PaddingMask(valid_mask).transform_mask(lambda mask: mask.repeat(2, 1))
        conditional, unconditional = self.decoder["estimator"](inputs, timesteps.repeat(2), padding).chunk(2)
        return (1 + GUIDANCE_SCALE) * conditional - GUIDANCE_SCALE * unconditional

    def _build_dummy_encoder_inputs(self, batch_size: int, code_count: int) -> list[Tensor]:
        return [self.encoder_proj.weight.new_zeros(batch_size, code_count, dtype=torch.long)]

    def _build_dummy_velocity_inputs(self, batch_size: int, frame_count: int) -> list[Tensor]:
        weight = self.encoder_proj.weight
        x = weight.new_zeros(batch_size, NUM_MEL_BINS, frame_count)
        conditioning = weight.new_zeros(batch_size, 3 * NUM_MEL_BINS, frame_count)
        timesteps = weight.new_zeros(batch_size, dtype=torch.float64)
        return [x, conditioning, timesteps]


def _build_length_regulator() -> nn.Sequential:
    """Return the convolutions that smooth the encoded codes after their interpolation to the mel frame rate."""
    layers: list[nn.Module] = []
    for _ in range(NUM_LENGTH_REGULATOR_BLOCKS):
        layers += [build_conv(NUM_MEL_BINS, NUM_MEL_BINS, kernel_size=3), nn.GroupNorm(1, NUM_MEL_BINS), nn.Mish()]
    return nn.Sequential(*layers, build_conv(NUM_MEL_BINS, NUM_MEL_BINS, kernel_size=1))
