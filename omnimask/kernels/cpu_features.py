"""Select the CPU's compute dtype from the instruction sets that oneDNN and ATen may use.

cpuid alone is insufficient: `ONEDNN_MAX_CPU_ISA` and `ATEN_CPU_CAPABILITY` restrict each library independently.
"""

import os
from functools import cache

import torch

from omnimask.kernels.onednn import HAS_ONEDNN, supports_bfloat16

# Values of ONEDNN_MAX_CPU_ISA under which oneDNN accepts bfloat16 but emulates it.
EMULATED_BFLOAT16_ISAS = ("AVX512_CORE", "AVX512_CORE_VNNI", "AVX2_VNNI_2")


@cache
def has_native_bfloat16() -> bool:
    """Return whether both oneDNN and ATen use the AVX-512 BF16 or AMX instructions."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return (
        HAS_ONEDNN
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and supports_bfloat16()
        and max_isa.upper() not in EMULATED_BFLOAT16_ISAS
    )


def has_int8_matmul() -> bool:
    """Return whether the CPU is an x86 with at least AVX2, where oneDNN has optimized int8 kernels."""
    return HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def get_compute_dtype(storage_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype of activations and matmuls on `device`, for weights stored in `storage_dtype`.

    Without native instructions, PyTorch's 16-bit matmuls are reference kernels, up to 30 times slower than float32.
    """
    if device.type != "cpu" or storage_dtype.itemsize != 2:
        return storage_dtype
    return storage_dtype if storage_dtype == torch.bfloat16 and has_native_bfloat16() else torch.float32
