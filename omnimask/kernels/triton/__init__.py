"""The Triton implementation of each kernel."""

from omnimask.kernels.backend import KernelBackend
from omnimask.kernels.triton.attention import compute_attention
from omnimask.kernels.triton.commit import commit_tokens
from omnimask.kernels.triton.layer import apply_rotary_embedding, quantize_fp8, rms_norm, silu_and_mul
from omnimask.kernels.triton.prefill import prefill_canvas
from omnimask.kernels.triton.sampling import sample_tokens

TRITON_BACKEND = KernelBackend(
    name="triton",
    prefill_canvas=prefill_canvas,
    sample_tokens=sample_tokens,
    commit_tokens=commit_tokens,
    rms_norm=rms_norm,
    apply_rotary_embedding=apply_rotary_embedding,
    compute_attention=compute_attention,
    silu_and_mul=silu_and_mul,
    quantize_fp8=quantize_fp8,
)
