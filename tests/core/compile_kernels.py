"""Compiles every kernel for one NVIDIA architecture, without a GPU, and prints each kernel's shared memory in bytes.

This runs as a separate process, because kernels imported under Triton's interpreter cannot be compiled.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from omnimask.kernels.metadata import SamplingTensors, StepMetadata
from omnimask.kernels.triton import attention, commit, layer, prefill, sampling
from tests.support.goldens import VOCAB_SIZE

POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}
MIN_FP8_ARCHITECTURE = 89

# The released model's dimensions.
HIDDEN_SIZE = 3_584
INTERMEDIATE_SIZE = 18_944
ATTENTION_SHAPE = {"head_count": 28, "kv_head_count": 4, "head_dim": 128}

# Argument types by name. Arguments that are not listed here are int32 pointers.
ACTIVATION_ARGUMENTS = (
    *("hidden_states", "weight", "gate", "up", "source", "output", "logits"),
    *("q", "k", "v", "cos", "sin", "q_output", "k_cache", "v_cache"),
)
INTEGER_ARGUMENTS = (
    "row_count",
    "width",
    "row_stride",
    "q_stride",
    "kv_stride",
    "max_tiles",
    "vocab_size",
    "mask_token_id",
)
FIXED_ARGUMENT_TYPES = dict.fromkeys(INTEGER_ARGUMENTS, "i32") | {
    "eps": "fp32",
    "scales": "*fp32",
    "confidence": "*fp32",
    "confidences": "*fp32",
    "repetition_mask": "*u1",
    "sampling": SamplingTensors(*["*fp32"] * len(SamplingTensors._fields)),
    "step": StepMetadata(*["*i32"] * len(StepMetadata._fields)),
}


def compile_kernel(architecture, kernel, constants, argument_types, warp_count=4):
    """Compile `kernel`, and return its shared memory in bytes."""
    signature = {
        name: "constexpr" if name in constants else argument_types.get(name, "*i32") for name in kernel.arg_names
    }
    # Pointers are aligned, as at a launch. Triton prefetches only from aligned pointers, and that uses shared memory.
    attributes = {
        (index,): [["tt.divisibility", 16]]
        for index, argument_type in enumerate(signature.values())
        if argument_type[0] == "*"
    }
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warp_count})
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


def compile_all_kernels(architecture):
    shared_bytes = {}
    for kernel, constants in (
        (prefill.prefill_canvas_kernel, prefill.PREFILL_CONSTANTS),
        (commit.commit_tokens_kernel, {}),
    ):
        shared_bytes[kernel.__name__] = compile_kernel(architecture, kernel, constants, FIXED_ARGUMENT_TYPES)
    for dtype, pointer_type in POINTER_TYPES.items():
        types = FIXED_ARGUMENT_TYPES | dict.fromkeys(ACTIVATION_ARGUMENTS, pointer_type)
        variants = [
            (sampling.sample_tokens_kernel, sampling.get_sampling_constants(VOCAB_SIZE), types, sampling.WARP_COUNT),
            (layer.rms_norm_kernel, layer.get_block_shape(HIDDEN_SIZE), types),
            (layer.silu_and_mul_kernel, layer.get_block_shape(layer.MAX_SILU_BLOCK_COLUMNS), types),
            (layer.rotary_embedding_kernel, layer.get_rotary_constants(**ATTENTION_SHAPE), types),
            (attention.attention_kernel, attention.get_attention_constants(**ATTENTION_SHAPE, dtype=dtype), types),
        ]
        if architecture >= MIN_FP8_ARCHITECTURE:
            fp8_types = types | {"output": "*fp8e4nv"}
            variants.append((layer.quantize_fp8_kernel, layer.get_block_shape(INTERMEDIATE_SIZE), fp8_types, 16))
        for kernel, *arguments in variants:
            shared_bytes[f"{kernel.__name__} {dtype}"] = compile_kernel(architecture, kernel, *arguments)
    return shared_bytes


if __name__ == "__main__":
    print(json.dumps(compile_all_kernels(int(sys.argv[1]))))
