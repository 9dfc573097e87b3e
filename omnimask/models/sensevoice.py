"""The released model's speech encoder: SenseVoiceSmall without its CTC head.

Attribute names match the released checkpoint, whose config does not store the sizes below. PyTorch's LayerNorm computes
in float32 for any input dtype, which matches the authors' explicit upcast from bfloat16.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from omnimask.layers.cuda_graph import BucketedGraphRunner, build_attention_bias
from omnimask.layers.linear import Linear
from omnimask.models.filterbank import FEATURE_SIZE, FilterbankFrontend

CHECKPOINT_PREFIX = "model.audio_model.model."
IGNORED_PREFIXES = (f"{CHECKPOINT_PREFIX}ctc.",)
HIDDEN_SIZE = 512
INTERMEDIATE_SIZE = 2048
NUM_HEADS = 4
NUM_MAIN_LAYERS = 49  # excluding the input layer, `encoders0`
NUM_TP_LAYERS = 20  # the layers of `tp_encoders`, which follow the main layers
FSMN_KERNEL_SIZE = 11
NUM_QUERY_EMBEDDINGS = 16
QUERY_IDS = [0, 1, 2, 15]  # the query embeddings that are prepended to every clip
GRAPH_LENGTH_BUCKETS = (32, 64, 128, 256, 384, 512)  # 512 positions cover 30 s
GRAPH_MAX_POSITIONS = 4_096


class Attention(nn.Module):
    """Self-attention plus an FSMN memory block, which adds the values and their depthwise convolution over time."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.linear_q_k_v = Linear(input_size, 3 * HIDDEN_SIZE)
        self.linear_out = Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.fsmn_block = nn.Conv1d(
            HIDDEN_SIZE, HIDDEN_SIZE, FSMN_KERNEL_SIZE, padding=FSMN_KERNEL_SIZE // 2, groups=HIDDEN_SIZE, bias=False
        )

    def forward(self, x: Tensor, valid_mask: Tensor | None, attention_bias: Tensor | None) -> Tensor:
        q, k, v = self.linear_q_k_v(x).chunk(3, dim=2)
        if valid_mask is not None:
            v = v * valid_mask[:, :, None]
        q_heads, k_heads, v_heads = (tensor.unflatten(2, (NUM_HEADS, -1)).transpose(1, 2) for tensor in (q, k, v))
        attention_output = F.scaled_dot_product_attention(q_heads, k_heads, v_heads, attention_bias)
        projected = self.linear_out(attention_output.transpose(1, 2).flatten(2))
        memory = v + self.fsmn_block(v.mT).mT
        return projected + memory


class EncoderLayer(nn.Module):
    def __init__(self, input_size: int = HIDDEN_SIZE) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(input_size)
        self.self_attn = Attention(input_size)
        self.norm2 = nn.LayerNorm(HIDDEN_SIZE)
        self.feed_forward = nn.Sequential(
            OrderedDict(
                w_1=Linear(HIDDEN_SIZE, INTERMEDIATE_SIZE),
                activation=nn.ReLU(),
                w_2=Linear(INTERMEDIATE_SIZE, HIDDEN_SIZE),
            )
        )

    def forward(self, x: Tensor, valid_mask: Tensor | None, attention_bias: Tensor | None) -> Tensor:
        attention_output = self.self_attn(self.norm1(x), valid_mask, attention_bias)
        # The input layer changes the feature size, so it has no residual connection here.
        x = x + attention_output if x.shape == attention_output.shape else attention_output
        return x + self.feed_forward(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoders0 = nn.ModuleList([EncoderLayer(FEATURE_SIZE)])
        self.encoders = nn.ModuleList(EncoderLayer() for _ in range(NUM_MAIN_LAYERS))
        self.after_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.tp_encoders = nn.ModuleList(EncoderLayer() for _ in range(NUM_TP_LAYERS))
        self.tp_norm = nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        """Map (batch, length, FEATURE_SIZE) to (batch, length, HIDDEN_SIZE).

        `valid_mask` is (batch, length) and false on padding, or None if there is no padding.
        """
        attention_bias = None if valid_mask is None else build_attention_bias(valid_mask, x.dtype)
        for layer in (*self.encoders0, *self.encoders):
            x = layer(x, valid_mask, attention_bias)
        x = self.after_norm(x)
        for layer in self.tp_encoders:
            x = layer(x, valid_mask, attention_bias)
        return self.tp_norm(x)


class SenseVoice(nn.Module):
    output_size = HIDDEN_SIZE

    def __init__(self, frontend: FilterbankFrontend) -> None:
        super().__init__()
        self.frontend = frontend
        self.embed = nn.Embedding(NUM_QUERY_EMBEDDINGS, FEATURE_SIZE)
        self.encoder = Encoder()
        self.graph_runner = BucketedGraphRunner(
            lambda valid_mask, x: self.encoder(x, valid_mask),
            self._build_dummy_inputs,
            GRAPH_LENGTH_BUCKETS,
            GRAPH_MAX_POSITIONS,
        )

    def forward(self, clips: Sequence[Tensor], seed: int | None = 0) -> list[Tensor]:
        """Map each (samples,) clip at 16 kHz to (4 + length, HIDDEN_SIZE), with one position per 60 ms.

        `seed` seeds the frontend's dither.
        """
        return self.encode_features([self.frontend(clip, seed) for clip in clips])

    def encode_features(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Map each clip's (length, FEATURE_SIZE) features to (4 + length, HIDDEN_SIZE)."""
        if not features:
            return []
        compute_dtype = self.encoder.tp_norm.weight.dtype
        queries = self.embed.weight[QUERY_IDS].to(compute_dtype)
        lengths = [len(QUERY_IDS) + len(clip_features) for clip_features in features]
        x = pad_sequence(list(features), batch_first=True).to(queries.device)
        x = torch.cat([queries.float().expand(len(x), -1, -1), x], 1)
        x = F.pad(x, (0, 0, 0, self.graph_runner.get_padded_length(lengths) - max(lengths)))
        x = x * HIDDEN_SIZE**0.5 + _compute_position_encoding(x.shape[1], x.device)
        outputs = self.graph_runner(lengths, x.to(compute_dtype))
        return [output[:length] for output, length in zip(outputs, lengths, strict=True)]

    def _build_dummy_inputs(self, batch_size: int, length: int) -> list[Tensor]:
        return [self.encoder.tp_norm.weight.new_zeros(batch_size, length, FEATURE_SIZE)]


def _compute_position_encoding(length: int, device: torch.device) -> Tensor:
    """Return the (length, FEATURE_SIZE) sinusoidal encoding of positions 1 to `length`.

    It is always float32, because bfloat16 cannot distinguish large positions.
    """
    frequencies = 10_000 ** -torch.linspace(0, 1, FEATURE_SIZE // 2, device=device)
    angles = torch.arange(1, length + 1, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)
