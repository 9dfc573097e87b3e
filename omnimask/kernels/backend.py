"""The interface that both kernel backends implement."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class KernelBackend(NamedTuple):
    """One implementation of every kernel. The functions of the same names in `reference` document the signatures."""

    name: str
    prefill_canvas: Callable[..., Tensor]
    sample_tokens: Callable[..., tuple[Tensor, Tensor]]
    commit_tokens: Callable[..., None]
    rms_norm: Callable[..., Tensor]
    apply_rotary_embedding: Callable[..., tuple[Tensor, Tensor, Tensor]]
    compute_attention: Callable[..., Tensor]
    silu_and_mul: Callable[..., Tensor]
    quantize_fp8: Callable[..., tuple[Tensor, Tensor]]
