"""The flow's code encoder: a transformer with relative position encodings and block-causal attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.layers.linear import Linear
from omnimask.tokenizers.glm_voice_decoder.config import ATTENTION_BLOCK_SIZE, SpeechDecoderConfig
from omnimask.tokenizers.glm_voice_decoder.layers import PaddingMask, build_sequential

QUERY_CHUNK_SIZE = 25 * ATTENTION_BLOCK_SIZE  # queries per attention call, which keeps memory linear in the length


class RelativeAttention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.linear_q = Linear(hidden_size, hidden_size)
        self.linear_k = Linear(hidden_size, hidden_size)
        self.linear_v = Linear(hidden_size, hidden_size)
        self.linear_out = Linear(hidden_size, hidden_size)
        self.linear_pos = Linear(hidden_size, hidden_size, bias=False)
        self.pos_bias_u = nn.Parameter(torch.zeros(num_heads, hidden_size // num_heads))
        self.pos_bias_v = nn.Parameter(torch.zeros(num_heads, hidden_size // num_heads))

    def forward(self, x: Tensor, position_encoding: Tensor, padding: PaddingMask) -> Tensor:
        """Row i of `position_encoding` encodes a query-minus-key distance of `i + 1 - ATTENTION_BLOCK_SIZE`."""
        q, k, v = (self._split_heads(projection(x)) for projection in (self.linear_q, self.linear_k, self.linear_v))
        position_keys = self._split_heads(self.linear_pos(position_encoding)).mT * q.shape[3] ** -0.5
        positions = torch.arange(x.shape[1], device=x.device)
        outputs = []
        for start in range(0, len(positions), QUERY_CHUNK_SIZE):
            query_slice = slice(start, start + QUERY_CHUNK_SIZE)
            key_slice = slice(0, start + QUERY_CHUNK_SIZE)
            query_positions = positions[query_slice, None]
            key_positions = positions[key_slice]
            attention_mask = key_positions // ATTENTION_BLOCK_SIZE <= query_positions // ATTENTION_BLOCK_SIZE
            if padding.valid_mask is not None:
                attention_mask = attention_mask & padding.valid_mask[:, None, None, key_slice]
            distance_indices = (query_positions - key_positions + ATTENTION_BLOCK_SIZE - 1).clamp(min=0)
            position_scores = (q[:, :, query_slice] + self.pos_bias_v[:, None]) @ position_keys
            position_scores = position_scores.gather(3, distance_indices.expand(*q.shape[:2], -1, -1))
            outputs.append(
                F.scaled_dot_product_attention(
                    q[:, :, query_slice] + self.pos_bias_u[:, None],
                    k[:, :, key_slice],
                    v[:, :, key_slice],
                    position_scores.masked_fill(~attention_mask, -torch.inf),
                )
            )
        return self.linear_out(torch.cat(outputs, 2).transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, self.pos_bias_u.shape).transpose(-2, -3)


class EncoderLayer(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int, intermediate_size: int) -> None:
        super().__init__()
        self.norm_mha = nn.LayerNorm(hidden_size)
        self.self_attn = RelativeAttention(hidden_size, num_heads)
        self.norm_ff = nn.LayerNorm(hidden_size)
        self.feed_forward = build_sequential(
            w_1=Linear(hidden_size, intermediate_size), activation=nn.SiLU(), w_2=Linear(intermediate_size, hidden_size)
        )

    def forward(self, x: Tensor, position_encoding: Tensor, padding: PaddingMask) -> Tensor:
        x = x + self.self_attn(self.norm_mha(x), position_encoding, padding)
        return x + self.feed_forward(self.norm_ff(x))


class Encoder(nn.Module):
    def __init__(self, config: SpeechDecoderConfig) -> None:
        super().__init__()
        self.hidden_size = config.encoder_hidden_size
        self.embed = build_sequential(
            out=nn.Sequential(Linear(config.code_embedding_size, self.hidden_size), nn.LayerNorm(self.hidden_size))
        )
        self.encoders = nn.ModuleList(
            EncoderLayer(self.hidden_size, config.encoder_num_heads, config.encoder_intermediate_size)
            for _ in range(config.encoder_num_layers)
        )
        self.after_norm = nn.LayerNorm(self.hidden_size)

    def forward(self, x: Tensor, padding: PaddingMask) -> Tensor:
        """Map (batch, codes, code_embedding_size) to (batch, codes, hidden_size)."""
        exponents = -torch.arange(0, self.hidden_size, 2, device=x.device, dtype=torch.float64) / self.hidden_size
        distances = torch.arange(1 - ATTENTION_BLOCK_SIZE, x.shape[1], device=x.device)
        angles = distances[:, None] * torch.pow(10_000, exponents)
        position_encoding = torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(x.dtype)
        x = self.embed(x) * self.hidden_size**0.5
        for layer in self.encoders:
            x = layer(x, position_encoding, padding)
        return self.after_norm(x)
