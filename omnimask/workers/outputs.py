"""The encoders' outputs, which a chat template inserts into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AudioEmbeddings:
    embeddings: Tensor  # (token_count, hidden_size): one row for each audio placeholder in the prompt


@dataclass(frozen=True)
class ImageTokens:
    codes: Sequence[int]  # codebook indices in row-major order, without the vocabulary offset
