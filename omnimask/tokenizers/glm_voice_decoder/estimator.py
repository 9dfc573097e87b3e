"""The flow's velocity estimator: a two-level U-Net over mel frames, with full self-attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.layers.linear import Linear
from omnimask.tokenizers.glm_voice_decoder.config import NUM_MEL_BINS, SpeechDecoderConfig
from omnimask.tokenizers.glm_voice_decoder.layers import PaddingMask, build_conv, build_sequential

INPUT_CHANNELS = 4 * NUM_MEL_BINS  # the noisy mel, the encoded codes, the speaker embedding and the prompt mel
NUM_NORM_GROUPS = 8


class ConvBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.block = nn.Sequential(
            build_conv(in_channels, out_channels, kernel_size=3), nn.GroupNorm(NUM_NORM_GROUPS, out_channels), nn.Mish()
        )

    def forward(self, x: Tensor, padding: PaddingMask) -> Tensor:
        return padding.apply_layers(self.block, x)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Mish(), Linear(4 * channels, channels))
        self.block1 = ConvBlock(in_channels, channels)
        self.block2 = ConvBlock(channels, channels)
        self.res_conv = build_conv(in_channels, channels, kernel_size=1)

    def forward(self, x: Tensor, time_embedding: Tensor, padding: PaddingMask) -> Tensor:
        hidden_states = self.block1(x, padding) + self.mlp(time_embedding)[..., None]
        return self.block2(hidden_states, padding) + self.res_conv(x)


class Attention(nn.Module):
    def __init__(self, channels: int, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.to_q = Linear(channels, num_heads * head_dim, bias=False)
        self.to_k = Linear(channels, num_heads * head_dim, bias=False)
        self.to_v = Linear(channels, num_heads * head_dim, bias=False)
        self.to_out = nn.Sequential(Linear(num_heads * head_dim, channels))

    def fuse_qkv(self) -> None:
        """Replace the three input projections with one. Call this after loading the weights and before `forward`."""
        weight = torch.cat([self.to_q.weight, self.to_k.weight, self.to_v.weight])
        del self.to_q, self.to_k, self.to_v
        self.to_qkv = Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.to_qkv.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor, padding: PaddingMask) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attention_output = F.scaled_dot_product_attention(q, k, v, padding.attention_bias)
        return self.to_out(attention_output.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, channels: int, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels)
        self.attn1 = Attention(channels, num_heads, head_dim)
        self.norm3 = nn.LayerNorm(channels)
        up_projection = build_sequential(proj=Linear(channels, 4 * channels))
        self.ff = build_sequential(net=nn.Sequential(up_projection, nn.GELU(), Linear(4 * channels, channels)))

    def forward(self, x: Tensor, padding: PaddingMask) -> Tensor:
        x = x + self.attn1(self.norm1(x), padding)
        return x + self.ff(self.norm3(x))


class UNetStage(nn.ModuleList):
    """A residual block, transformer blocks and, in the down and up stages, a convolution to the next stage.

    It is a list because the checkpoint names these children 0, 1 and 2.
    """

    def __init__(self, config: SpeechDecoderConfig, in_channels: int, transition: nn.Module | None = None) -> None:
        channels = config.estimator_channels
        transformer_blocks = (
            TransformerBlock(channels, config.estimator_num_heads, config.estimator_head_dim)
            for _ in range(config.estimator_blocks_per_stage)
        )
        super().__init__([ResidualBlock(in_channels, channels), nn.Sequential(*transformer_blocks)])
        if transition is not None:
            self.append(transition)

    def forward(self, x: Tensor, time_embedding: Tensor, padding: PaddingMask) -> Tensor:
        """Apply the residual block and the transformer blocks, but not the transition."""
        x = self[0](x, time_embedding, padding).mT.contiguous()
        for block in self[1].children():
            x = block(x, padding)
        return x.mT


class Estimator(nn.Module):
    def __init__(self, config: SpeechDecoderConfig) -> None:
        super().__init__()
        channels = config.estimator_channels
        self.time_mlp = build_sequential(
            linear_1=Linear(INPUT_CHANNELS, 4 * channels),
            activation=nn.SiLU(),
            linear_2=Linear(4 * channels, 4 * channels),
        )
        downsample = build_sequential(conv=nn.Conv1d(channels, channels, kernel_size=3, stride=2, padding=1))
        upsample = build_sequential(conv=nn.ConvTranspose1d(channels, channels, kernel_size=4, stride=2, padding=1))
        self.down_blocks = nn.ModuleList(
            [
                UNetStage(config, INPUT_CHANNELS, downsample),
                UNetStage(config, channels, build_conv(channels, channels, kernel_size=3)),
            ]
        )
        self.mid_blocks = nn.ModuleList(UNetStage(config, channels) for _ in range(config.estimator_num_mid_stages))
        self.up_blocks = nn.ModuleList(
            [
                UNetStage(config, 2 * channels, upsample),
                UNetStage(config, 2 * channels, build_conv(channels, channels, kernel_size=3)),
            ]
        )
        self.final_block = ConvBlock(channels, channels)
        self.final_proj = build_conv(channels, NUM_MEL_BINS, kernel_size=1)

    def forward(self, x: Tensor, timesteps: Tensor, padding: PaddingMask) -> Tensor:
        """Map (batch, INPUT_CHANNELS, frames) to (batch, NUM_MEL_BINS, frames). `timesteps` is (batch,) in float64."""
        exponents = -torch.linspace(0, 1, INPUT_CHANNELS // 2, device=x.device, dtype=torch.float64)
        angles = 1_000 * timesteps[:, None] * torch.pow(10_000, exponents)
        time_embedding = self.time_mlp(torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype))
        downsampled_padding = padding.transform_mask(lambda mask: mask[:, ::2])

        skip_connections = []
        for stage, stage_padding in zip(self.down_blocks, (padding, downsampled_padding), strict=True):
            x = stage(x, time_embedding, stage_padding)
            skip_connections.append(x)
            x = _apply_transition(stage, x, stage_padding)
        for stage in self.mid_blocks:
            x = stage(x, time_embedding, downsampled_padding)
        for stage, stage_padding in zip(self.up_blocks, (downsampled_padding, padding), strict=True):
            skip = skip_connections.pop()
            x = stage(torch.cat([x[..., : skip.shape[2]], skip], 1), time_embedding, stage_padding)
            x = _apply_transition(stage, x, stage_padding)
        return self.final_proj(self.final_block(x, padding))


def _apply_transition(stage: nn.Module, x: Tensor, padding: PaddingMask) -> Tensor:
    """Apply the convolution that ends a down or up `UNetStage`."""
    return stage.get_submodule("2")(padding.zero_padding(x))
