"""The standalone server process on uvicorn: startup, signal handling, the watchdog and shutdown."""

import asyncio
import faulthandler
import gc
import logging
import os
import signal
import socket
import time
from functools import partial
from types import FrameType
from typing import NoReturn

import uvicorn

from omnimask.memory import release_freed_memory
from omnimask.omni import Omni
from omnimask.server.app import create_app
from omnimask.server.http_protocol import LimitedHttpProtocol
from omnimask.server.log_config import configure_logging
from omnimask.server.state import ServerState
from omnimask.settings import validate_network_exposure

FATAL_EXIT_DELAY_SECONDS = 2  # lets a health probe observe the fatal error before the process exits
ABORT_FLUSH_SECONDS = 0.1  # lets aborted requests send their errors
MIN_CLOSE_TIMEOUT_SECONDS = 2  # lets clients read the last responses
MIN_WATCHDOG_TIMEOUT_SECONDS = 30  # how long the event loop may be blocked
MAINTENANCE_INTERVAL_TICKS = 50  # five seconds, since uvicorn ticks every 0.1 seconds

logger = logging.getLogger(__name__)


def run_server(omni: Omni) -> NoReturn:
    """Serve `omni`, then exit the process: with status 0 after a signal, or status 1 after a fatal error."""
    settings = omni.settings
    validate_network_exposure(settings)
    configure_logging(settings.log_level)
    app = create_app(omni)
    server_state: ServerState = app.state.server_state
    config = uvicorn.Config(
        app,
        host=settings.host,
        port=settings.port,
        http=partial(LimitedHttpProtocol, max_idle_seconds=settings.max_idle_seconds),  # type: ignore[arg-type]
        ws_max_size=int(settings.max_message_mebibytes * 2**20),
        ws_per_message_deflate=False,  # PCM compresses poorly, and compression would run on the event loop
        log_config=None,
        access_log=False,
    )
    DrainingServer(config, server_state, settings.grace_seconds).run()
    # A normal exit joins every thread, so it would wait for the current step, and forever if a thread is hung.
    os._exit(1 if server_state.fatal_error else 0)


class DrainingServer(uvicorn.Server):
    """A uvicorn server that drains requests before it shuts down.

    The server keeps listening while it drains, so that /ready can return 503. Websockets stay open until they are idle.
    """

    def __init__(self, config: uvicorn.Config, state: ServerState, grace_seconds: float) -> None:
        super().__init__(config)
        self._state = state
        self._grace_seconds = grace_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # otherwise a full garbage collection scans every library object and stalls all requests
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. SIGINT while already draining ends the grace period."""
        if not self.started:  # warm-up can take minutes, and there are no requests to drain
            os._exit(0)
        is_forced = self._state.is_draining and sig == signal.SIGINT
        self._state.start_draining(0 if is_forced else self._grace_seconds)

    async def on_tick(self, counter: int) -> bool:
        """Run periodic maintenance, and return whether the server should stop."""
        if counter % MAINTENANCE_INTERVAL_TICKS == 0:
            _reset_watchdog(max(self._state.max_step_seconds, MIN_WATCHDOG_TIMEOUT_SECONDS))
            asyncio.get_running_loop().run_in_executor(None, release_freed_memory)
        return await super().on_tick(counter) or bool(self._state.not_ready_reason)

    async def main_loop(self) -> None:
        """Serve until `on_tick` returns True, then drain. uvicorn closes the port after this returns."""
        state = self._state
        await super().main_loop()
        if state.is_draining:
            request_count = len(state.active_requests)
            logger.info("Stopping: %d open requests have %g seconds to finish", request_count, self._grace_seconds)
            _reset_watchdog(self._grace_seconds + FATAL_EXIT_DELAY_SECONDS + 3 * MIN_CLOSE_TIMEOUT_SECONDS)
        await state.drain_requests()
        close_deadline = state.drain_deadline
        if state.fatal_error:
            logger.critical(state.fatal_error)
            close_deadline = 0
            await asyncio.sleep(FATAL_EXIT_DELAY_SECONDS)
        # Without this delay, uvicorn would close an aborted websocket before its error is sent.
        await asyncio.sleep(ABORT_FLUSH_SECONDS if state.active_requests else 0)
        # Clients may use the rest of the grace period to read responses that are already complete.
        self.config.timeout_graceful_shutdown = int(max(close_deadline - time.monotonic(), MIN_CLOSE_TIMEOUT_SECONDS))


def _reset_watchdog(timeout_seconds: float) -> None:
    """Dump every thread's stack and exit with status 1, unless this is called again within `timeout_seconds`.

    The timer fires even while a hung thread holds the GIL.
    """
    faulthandler.dump_traceback_later(timeout_seconds, exit=True)
