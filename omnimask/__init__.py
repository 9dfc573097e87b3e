"""An inference server for masked-diffusion models of text, speech and images."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omnimask.omni import Omni

__all__ = ["Omni"]

# ONNX Runtime, which runs the voice activity detector, otherwise sends telemetry to Microsoft once it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # Imported lazily, so that `omnimask --help` and code that uses only the engine do not import every dependency.
    if name == "Omni":
        from omnimask.omni import Omni

        return Omni
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
