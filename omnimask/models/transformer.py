"""The backbone: a Qwen2 decoder with bidirectional attention, over packed sequences.

Attribute names match the released checkpoint, so its tensors load without renaming.
"""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from itertools import accumulate, pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from omnimask.kernels import REFERENCE_BACKEND, KernelBackend
from omnimask.kernels.metadata import SequenceSpan
from omnimask.layers.linear import LayerLinearOps, Linear, LinearMethod, build_module_linear, split_mlp_rows


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    mask_token_id: int
    qkv_bias: bool = True
    logit_shift: int = 1  # the output at position p predicts the token at position p + logit_shift
    rope_full_precision: bool = False  # whether rotary embeddings are applied in float32

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        """Read the fields that have no default from a checkpoint's `config.json`, and ignore all other keys."""
        return cls(**{field.name: config_dict[field.name] for field in fields(cls) if field.default is MISSING})

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_size(self) -> int:
        """The output size of the key projection, and of the value projection."""
        return self.num_key_value_heads * self.head_dim

    @property
    def qkv_weight_count(self) -> int:
        """The number of elements in one layer's query, key and value matrices."""
        return self.hidden_size * (self.hidden_size + 2 * self.kv_size)

    @property
    def layer_weight_count(self) -> int:
        """The number of elements in all of one layer's matrices."""
        return self.qkv_weight_count + self.hidden_size * (self.hidden_size + 3 * self.intermediate_size)

    @property
    def parameter_count(self) -> int:
        bias_count = self.hidden_size + 2 * self.kv_size if self.qkv_bias else 0
        # Includes two RMSNorm weights.
        layer_parameter_count = self.layer_weight_count + bias_count + 2 * self.hidden_size
        embedding_count = self.vocab_size * self.hidden_size  # `lm_head` has the same size
        return self.num_hidden_layers * layer_parameter_count + 2 * embedding_count + self.hidden_size


@dataclass(frozen=True)
class AttentionMetadata:
    """The layout of a batch of sequences, packed without padding, and the operators that run it.

    Each sequence attends only to itself. The defaults are for training. The engine passes a KV cache, so that a
    forward pass can compute only some of a sequence's tokens.
    """

    spans: Sequence[SequenceSpan]
    cos: Tensor  # (tokens, 1, head_dim)
    sin: Tensor  # (tokens, 1, head_dim), with the first half negated
    kernels: KernelBackend = REFERENCE_BACKEND
    linear_ops: Sequence[LayerLinearOps] | None = None  # one entry per layer; None calls the modules
    kv_cache: Tensor | None = None  # (layers, 2, slots, kv_heads, head_dim)
    slot_mapping: Tensor | None = None  # (tokens,): the cache slot of each token's key and value
    tiles: Tensor | None = None  # `spans` split into query tiles, for the attention kernel


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, hidden_states: Tensor, kernels: KernelBackend) -> Tensor:
        return kernels.rms_norm(hidden_states, self.weight, self.eps)


class Attention(nn.Module):
    """The attention weights. `DecoderLayer` applies them through its linear operators, which may be fused."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.q_proj = Linear(config.hidden_size, config.hidden_size, bias=config.qkv_bias)
        self.k_proj = Linear(config.hidden_size, config.kv_size, bias=config.qkv_bias)
        self.v_proj = Linear(config.hidden_size, config.kv_size, bias=config.qkv_bias)
        self.o_proj = Linear(config.hidden_size, config.hidden_size, bias=False)


class MLP(nn.Module):
    """The feed-forward weights. `DecoderLayer` applies them through its linear operators, which may be fused."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=False)


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.head_dim = config.head_dim
        self.intermediate_size = config.intermediate_size
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = MLP(config)

    def build_linear_ops(self, linear_method: LinearMethod) -> LayerLinearOps:
        """Build one operator for each group of projections that share an input."""
        attention = self.self_attn
        return LayerLinearOps(
            qkv=linear_method([attention.q_proj, attention.k_proj, attention.v_proj]),
            output=linear_method([attention.o_proj]),
            gate_up=linear_method([self.mlp.gate_proj, self.mlp.up_proj]),
            down=linear_method([self.mlp.down_proj]),
        )

    def forward(
        self, hidden_states: Tensor, metadata: AttentionMetadata, output_indices: Tensor | None = None
    ) -> Tensor:
        """Run the layer. With `output_indices`, everything after attention is computed only for those tokens."""
        kernels = metadata.kernels
        if metadata.linear_ops:
            linear_ops = metadata.linear_ops[self.layer_index]
        else:
            linear_ops = self.build_linear_ops(build_module_linear)
        kv_cache = None if metadata.kv_cache is None else metadata.kv_cache[self.layer_index]

        q, k, v = (
            projection.unflatten(1, (-1, self.head_dim))
            for projection in linear_ops.qkv(self.input_layernorm(hidden_states, kernels))
        )
        q, k, v = kernels.apply_rotary_embedding(q, k, v, metadata.cos, metadata.sin, kv_cache, metadata.slot_mapping)
        attention_output = kernels.compute_attention(q, k, v, metadata.spans, metadata.tiles).flatten(1)
        if output_indices is not None:
            hidden_states = hidden_states.index_select(0, output_indices)
            attention_output = attention_output.index_select(0, output_indices)
        hidden_states = hidden_states + linear_ops.output(attention_output)[0]

        chunks = split_mlp_rows(self.post_attention_layernorm(hidden_states, kernels), self.intermediate_size)
        mlp_outputs = [linear_ops.down(kernels.silu_and_mul(*linear_ops.gate_up(chunk)))[0] for chunk in chunks]
        return hidden_states + (mlp_outputs[0] if len(mlp_outputs) == 1 else torch.cat(mlp_outputs))


class TransformerModel(nn.Module):
    """The modules that the checkpoint stores under `model.`."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        embedding_weight = torch.empty(config.vocab_size, config.hidden_size)
        if not embedding_weight.is_meta:  # on the meta device, `normal_` imports the compiler, which takes a second
            embedding_weight.normal_()
        self.embed_tokens = nn.Embedding.from_pretrained(embedding_weight, freeze=False)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.model = TransformerModel(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The compute dtype. On a CPU the matrices may be stored in a narrower one."""
        return self.model.norm.weight.dtype

    @property
    def layers(self) -> list[DecoderLayer]:
        return cast(list[DecoderLayer], list(self.model.layers))

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(token_ids).to(self.dtype)

    def build_attention_metadata(self, sequence_lengths: Sequence[int]) -> AttentionMetadata:
        """Return the metadata for a forward pass over whole sequences, without a KV cache."""
        offsets = accumulate(sequence_lengths, initial=0)
        spans = [SequenceSpan(start, stop, start, stop) for start, stop in pairwise(offsets)]
        positions = torch.cat([torch.arange(length) for length in sequence_lengths]).to(self.device)
        cos, sin = self.compute_rotary_tables(positions)
        return AttentionMetadata(spans, cos, sin)

    def compute_rotary_tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return `AttentionMetadata.cos` and `AttentionMetadata.sin` for `positions` of shape (tokens,)."""
        head_dim = self.config.head_dim
        dtype = torch.float32 if self.config.rope_full_precision else self.dtype
        frequencies = 1.0 / self.config.rope_theta ** (torch.arange(0, head_dim, 2, device=self.device) / head_dim)
        angles = positions[:, None, None] * frequencies
        cos = angles.cos().to(dtype)
        sin = angles.sin().to(dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def forward(self, embeddings: Tensor, metadata: AttentionMetadata, output_indices: Tensor) -> Tensor:
        """Map (tokens, hidden_size) embeddings to the final hidden states at `output_indices`, for `lm_head`."""
        *layers, last_layer = self.layers
        hidden_states = embeddings
        for layer in layers:
            hidden_states = layer(hidden_states, metadata)
        hidden_states = last_layer(hidden_states, metadata, output_indices)
        return self.model.norm(hidden_states, metadata.kernels)
