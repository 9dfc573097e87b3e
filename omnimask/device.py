"""Device selection and free memory checks."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from omnimask.errors import StartupError

CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # v2 and v1


def select_device(name: str) -> torch.device:
    """Return the device called `name`. "auto" selects CUDA if it is available, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise StartupError(f"Cannot use the device {name}: {str(error).splitlines()[0]}") from None


def get_free_memory(device: torch.device) -> int:
    """Return the free bytes on `device`. For the CPU, the result is capped by the container's memory limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free_bytes = psutil.virtual_memory().available
    for path in CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # the file is missing, or contains "max"
            free_bytes = min(free_bytes, int(Path(path).read_text()))
    return free_bytes


def require_memory(device: torch.device, required_bytes: float, model_name: str, suggestion: str = "") -> None:
    """Raise StartupError unless `device` has `required_bytes` free. `suggestion` is a way to reduce memory use."""
    free_bytes = get_free_memory(device)
    if free_bytes < required_bytes:
        alternative = f", or {suggestion}" if suggestion else ""
        raise StartupError(
            f"{model_name} needs about {required_bytes / 1e9:.1f} GB of memory, "
            f"and {device} has {free_bytes / 1e9:.1f} GB free. "
            f"Use a larger device{alternative}; to try omnimask on this one, pass --model nano."
        )
