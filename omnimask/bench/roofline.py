"""The roofline model: a lower bound on the time of a forward pass, from measured FLOP/s and memory bandwidth."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from timeit import timeit
from typing import Self

import torch
from torch import Tensor, nn

from omnimask.bench.timing import measure_seconds
from omnimask.kernels.cpu_features import get_compute_dtype
from omnimask.layers.linear import Linear, LinearMethod, build_fused_linear, build_module_linear
from omnimask.models.transformer import TransformerConfig
from omnimask.stats import PassStats

MATMUL_TOKEN_COUNT = 2_048  # enough for a matmul to reach the device's peak FLOP/s
MAX_READ_BYTES = 2**30  # far larger than any cache
BURST_COUNT = 8
BURST_SECONDS = 0.05


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float
    layer_bytes: int  # the weights of all decoder layers, which every pass reads

    @classmethod
    def measure(cls, config: TransformerConfig, storage_dtype: torch.dtype, device: torch.device) -> Self:
        """Measure `device` at the model's hidden size. If the layers fit in a cache, the bandwidth is the cache's."""
        embedding_parameter_count = 2 * config.vocab_size * config.hidden_size  # includes the LM head
        layer_bytes = (config.parameter_count - embedding_parameter_count) * storage_dtype.itemsize

        compute_dtype = get_compute_dtype(storage_dtype, device)
        hidden_states = torch.randn(MATMUL_TOKEN_COUNT, config.hidden_size, dtype=compute_dtype, device=device)
        layer = Linear(config.hidden_size, config.intermediate_size, bias=False, device=device, dtype=storage_dtype)
        layer.requires_grad_(False)
        buffer = torch.ones(min(layer_bytes, MAX_READ_BYTES) // torch.float32.itemsize, device=device)

        linear_op = find_fastest_linear_method(layer, hidden_states)([layer])
        matmul_seconds = _measure_min_seconds(partial(linear_op, hidden_states), device)
        read_seconds = _measure_min_seconds(buffer.sum, device)
        return cls(
            flops_per_second=2 * MATMUL_TOKEN_COUNT * layer.weight.numel() / matmul_seconds,
            bytes_per_second=buffer.nbytes / read_seconds,
            layer_bytes=layer_bytes,
        )

    def compute_min_seconds(self, pass_stats: PassStats) -> float:
        """Return the larger of the compute-bound and memory-bound times of one forward pass."""
        return max(pass_stats.flops / self.flops_per_second, self.layer_bytes / self.bytes_per_second)


def find_fastest_linear_method(layer: nn.Linear, inputs: Tensor) -> LinearMethod:
    """Return the unquantized method that applies `layer` to `inputs` in the least time."""
    methods: list[LinearMethod] = [build_module_linear, build_fused_linear]
    return min(methods, key=lambda method: measure_seconds(partial(method([layer]), inputs), inputs.device, repeats=3))


def _measure_min_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the seconds per call in the fastest burst of calls. Bursts amortize the cost of synchronizing a GPU."""
    calls_per_burst = math.ceil(BURST_SECONDS / measure_seconds(function, device, warmup_count=1))
    run_burst = partial(timeit, function, number=calls_per_burst)
    return min(measure_seconds(run_burst, device) for _ in range(BURST_COUNT)) / calls_per_burst
