"""The health of the server, its active requests, and graceful shutdown."""

import asyncio
import math
import time
from collections.abc import Callable

from starlette.exceptions import HTTPException

from omnimask.engine.engine import Engine

# Defaults for `max_step_seconds`. On a GPU the first step of each shape compiles kernels; on a CPU one step of the
# full-size model over a long sequence takes minutes.
DEFAULT_MAX_GPU_STEP_SECONDS = 300
DEFAULT_MAX_CPU_STEP_SECONDS = 3_600
DRAIN_POLL_INTERVAL_SECONDS = 0.05
STOPPING_MESSAGE = "The server is stopping."

# Cancels a request's handler, which then raises the given exception.
AbortCallback = Callable[[Exception], None]


class ServerState:
    """State shared by the health routes, the middleware, and the process or Ray replica that runs the app."""

    def __init__(self, engine: Engine, max_step_seconds: float | None) -> None:
        self._engine = engine
        is_cpu = engine.transformer.device.type == "cpu"
        default_max_step_seconds = DEFAULT_MAX_CPU_STEP_SECONDS if is_cpu else DEFAULT_MAX_GPU_STEP_SECONDS
        self.max_step_seconds = max_step_seconds or default_max_step_seconds
        self.active_requests: set[AbortCallback] = set()  # one entry per POST request or websocket
        self.is_draining = False
        self.drain_deadline = math.inf  # on the `time.monotonic` clock
        self._fatal_error: str | None = None

    @property
    def fatal_error(self) -> str | None:
        """The message of an error that requires a process restart, or None. It is never cleared once set."""
        if not self._engine.is_alive:
            self._fatal_error = "The engine has stopped."
        elif self._engine.stats.busy_seconds > self.max_step_seconds:
            self._fatal_error = (
                f"The engine or a codec is hung: step duration exceeds max_step_seconds={self.max_step_seconds:g}."
            )
        return self._fatal_error

    @property
    def not_ready_reason(self) -> str | None:
        """The reason why new requests are rejected, or None if they are accepted."""
        return self.fatal_error or (STOPPING_MESSAGE if self.is_draining else None)

    def start_draining(self, grace_seconds: float) -> None:
        """Reject new requests, and give active ones `grace_seconds`. A later call can only shorten that period."""
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + grace_seconds)
        self.is_draining = True

    async def drain_requests(self) -> None:
        """Wait for active requests until `drain_deadline` or a fatal error, then abort those that remain."""
        while self.active_requests and not self.fatal_error and time.monotonic() < self.drain_deadline:
            await asyncio.sleep(DRAIN_POLL_INTERVAL_SECONDS)
        self.abort_requests()

    def abort_requests(self) -> None:
        """Fail every active request with status 503."""
        for abort in self.active_requests:
            abort(HTTPException(503, self.fatal_error or STOPPING_MESSAGE))
