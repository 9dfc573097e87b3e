"""Process-wide malloc settings. They have no effect on C libraries other than glibc."""

import ctypes
import gc
import platform

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# Parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3

RETAINED_BYTES = 1 << 27  # larger than one heap of a thread's arena, so that no heap is unmapped
LARGE_HIDDEN_SIZE = 1_024  # from about this hidden size, a layer's temporary tensors take megabytes


def configure_allocator(device_type: str, hidden_size: int) -> None:
    """Retain freed memory if a backbone with this `hidden_size` allocates large temporaries on the host."""
    if device_type != "cuda" and hidden_size >= LARGE_HIDDEN_SIZE:
        retain_freed_memory()


def retain_freed_memory() -> None:
    """Make malloc reuse large freed blocks. By default it unmaps them, and the next allocation page-faults again."""
    if GLIBC:
        for parameter in (M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD):
            GLIBC.mallopt(parameter, RETAINED_BYTES)


def release_freed_memory() -> None:
    """Return freed memory to the operating system, so that resident memory falls after a burst of requests."""
    gc.collect()
    if GLIBC:
        GLIBC.malloc_trim(0)
