"""The operations of a denoising step, other than matmuls.

Each has a PyTorch implementation in `reference`, which specifies it, and a Triton kernel in `triton`.
"""

from importlib.util import find_spec
from typing import Literal

import torch

from omnimask.errors import StartupError
from omnimask.kernels.backend import KernelBackend
from omnimask.kernels.reference import REFERENCE_BACKEND

__all__ = ["REFERENCE_BACKEND", "KernelBackend", "KernelChoice", "select_backend", "use_launch_device"]

KernelChoice = Literal["auto", "triton", "torch"]


def select_backend(choice: KernelChoice, device: torch.device) -> KernelBackend:
    """Return the backend for `choice`. "auto" selects Triton only on a GPU; "triton" never falls back."""
    if choice == "torch" or (choice == "auto" and device.type != "cuda"):
        return REFERENCE_BACKEND
    if not find_spec("triton"):
        raise StartupError("Triton is not installed. Install it, or pass --kernels torch.")
    from triton import knobs

    if device.type != "cuda" and not knobs.runtime.interpret:
        raise StartupError(
            f"The Triton kernels need a GPU, and the device is {device}. "
            "Pass --kernels torch, or set TRITON_INTERPRET=1 to run them slowly in Triton's interpreter."
        )
    from omnimask.kernels.triton import TRITON_BACKEND

    return TRITON_BACKEND


def use_launch_device(device: torch.device) -> torch.cuda.device:
    """Return a context that makes `device` the current GPU. It has no effect for other device types.

    Triton launches on the thread's current GPU, regardless of the device of the tensors.
    """
    return torch.cuda.device(device if device.type == "cuda" else -1)
