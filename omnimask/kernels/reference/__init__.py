"""The PyTorch reference implementation of each kernel."""

from omnimask.kernels.backend import KernelBackend
from omnimask.kernels.reference.attention import compute_attention
from omnimask.kernels.reference.commit import commit_tokens
from omnimask.kernels.reference.layer import apply_rotary_embedding, quantize_fp8, rms_norm, silu_and_mul
from omnimask.kernels.reference.prefill import prefill_canvas
from omnimask.kernels.reference.sampling import sample_tokens

REFERENCE_BACKEND = KernelBackend(
    name="torch",
    prefill_canvas=prefill_canvas,
    sample_tokens=sample_tokens,
    commit_tokens=commit_tokens,
    rms_norm=rms_norm,
    apply_rotary_embedding=apply_rotary_embedding,
    compute_attention=compute_attention,
    silu_and_mul=silu_and_mul,
    quantize_fp8=quantize_fp8,
)
