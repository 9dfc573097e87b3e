"""CPU time of a forward pass: the `standard` profile versus float32 matmuls, and `fast` versus llama.cpp.

Every layer computes every token, and there is no LM head, so the ratios do not depend on the number of layers.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

from omnimask.bench.random_model import RandomModel
from omnimask.bench.target_result import TargetResult, compute_speedup
from omnimask.bench.timing import measure_seconds
from omnimask.kernels import REFERENCE_BACKEND
from omnimask.layers.linear import LayerLinearOps, LinearMethod, build_fused_linear, build_packed_matmuls
from omnimask.layers.quantization import get_quantized_method, supports_quantization
from omnimask.memory import retain_freed_memory
from omnimask.models.transformer import Transformer, TransformerConfig

WORKLOAD_NAMES = ("tts", "picture", "vqa")  # 78, 305 and 1,114 tokens
MAX_MATMUL_RATIO = 1.25
MIN_LLAMA_CPP_SPEEDUP = 2

type Benchmark = Callable[[], object]


def measure_targets(
    model: RandomModel, workload_names: Collection[str], repeats: int, llama_bench_path: Path | None
) -> Iterator[TargetResult]:
    """Measure the "forward_pass" rows.

    `llama_bench_path` holds the output of `llama-bench -o json` on this machine. Without it, `fast` has no target.
    """
    config = model.spec.backbone
    llama_cpp_seconds = read_llama_bench(llama_bench_path, config) if llama_bench_path else {}
    retain_freed_memory()  # the loader also configures malloc this way for a full-size model
    transformer = model.build_transformer()
    linear_methods: dict[str, LinearMethod] = {"standard": build_fused_linear}
    if supports_quantization(model.device, model.dtype):
        linear_methods["fast"] = get_quantized_method(model.device, REFERENCE_BACKEND)
    linear_ops = {
        profile: [layer.build_linear_ops(method) for layer in transformer.layers]
        for profile, method in linear_methods.items()
    }

    token_counts = [model.spec.workloads[name].token_count for name in WORKLOAD_NAMES if name in workload_names]
    for token_count in token_counts:
        passes = {profile: _build_pass(transformer, ops, token_count) for profile, ops in linear_ops.items()}
        matmuls = [_build_float32_matmuls(token_count, *shape) for shape in _list_weight_shapes(config)]
        benchmarks = [*passes.values(), *(matmul for candidates in matmuls for matmul in candidates)]
        timings = _time_interleaved(benchmarks, model.device, repeats)

        layer_seconds = sum(min(timings[matmul] for matmul in candidates) for candidates in matmuls)
        matmul_seconds = layer_seconds * config.num_hidden_layers
        standard_seconds = timings[passes["standard"]]
        components = {
            "matmul_s": matmul_seconds,
            "ours_s": standard_seconds,
            "matmul_gflops": 2 * token_count * config.layer_weight_count / layer_seconds / 1e9,
        }
        case = f"standard against float32 matmuls, {token_count:,} tokens"
        yield TargetResult(case, standard_seconds / matmul_seconds, "x", "at most", MAX_MATMUL_RATIO, components)

        if "fast" not in passes:
            continue
        fast_seconds = timings[passes["fast"]]
        if token_count in llama_cpp_seconds:
            case = f"fast against llama.cpp, {token_count:,} tokens"
            yield compute_speedup(case, llama_cpp_seconds[token_count], fast_seconds, MIN_LLAMA_CPP_SPEEDUP)
        else:
            yield TargetResult(f"fast, {token_count:,} tokens", fast_seconds, "s", "at most", target=None)


def read_llama_bench(path: Path, config: TransformerConfig) -> dict[int, float]:
    """Return the seconds of llama.cpp's fastest configuration for each token count, scaled to `config`'s depth."""
    timings = defaultdict(list)
    for result in json.loads(path.read_text()):
        layer_count = round(result["model_n_params"] / config.layer_weight_count)
        layer_seconds = statistics.median(result["samples_ns"]) / 1e9 / layer_count
        timings[result["n_prompt"]].append(layer_seconds * config.num_hidden_layers)
    return {token_count: min(candidates) for token_count, candidates in timings.items()}


def _build_pass(transformer: Transformer, linear_ops: list[LayerLinearOps], token_count: int) -> Benchmark:
    embeddings = torch.randn(token_count, transformer.config.hidden_size, dtype=transformer.dtype)
    metadata = replace(transformer.build_attention_metadata([token_count]), linear_ops=linear_ops)
    return partial(transformer, embeddings, metadata, torch.arange(token_count))


def _list_weight_shapes(config: TransformerConfig) -> list[tuple[int, int]]:
    """Return the (output, input) features of a layer's fused QKV, output, fused gate and up, and down matrices."""
    return [
        (config.hidden_size + 2 * config.kv_size, config.hidden_size),
        (config.hidden_size, config.hidden_size),
        (2 * config.intermediate_size, config.hidden_size),
        (config.hidden_size, config.intermediate_size),
    ]


def _build_float32_matmuls(token_count: int, output_features: int, input_features: int) -> list[Benchmark]:
    """Return the same matmul through each of PyTorch's float32 libraries, on plain and on prepacked weights."""
    inputs = torch.randn(token_count, input_features)
    weight = torch.full((output_features, input_features), 0.01)
    return [partial(F.linear, inputs, weight), *build_packed_matmuls(inputs, weight)]


def _time_interleaved(benchmarks: list[Benchmark], device: torch.device, repeats: int) -> dict[Benchmark, float]:
    """Return each benchmark's median seconds. Runs are interleaved, so drift in CPU speed affects all equally."""
    durations = defaultdict(list)
    with torch.inference_mode():
        for _ in range(repeats):
            for benchmark in benchmarks:
                durations[benchmark].append(measure_seconds(benchmark, device))
    return {benchmark: statistics.median(samples) for benchmark, samples in durations.items()}
