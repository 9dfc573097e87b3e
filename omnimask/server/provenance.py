"""The model name and seed that responses carry, so that a client can reproduce a result."""

from typing import Any
from urllib.parse import quote

from omnimask.tasks.context import TaskContext


def build_provenance_fields(context: TaskContext, seed: int) -> dict[str, Any]:
    """Return the model name and `seed` as fields of a JSON event."""
    return {"model": context.model_name, "seed": seed}


def build_provenance_headers(context: TaskContext, seed: int) -> dict[str, str]:
    """Return the model name and `seed` as HTTP headers, for responses whose body is not a JSON object."""
    return {"X-Model": quote(context.model_name), "X-Seed": str(seed)}
