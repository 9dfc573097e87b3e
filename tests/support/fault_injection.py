"""The `omnimask` command with fault injection: `python -m tests.support.fault_injection serve ...`.

A request selects a fault with its X-Request-Id header:

    die, hang, slow    the engine thread exits, blocks or sleeps in every later forward pass
    hang-codec         the speech encoder's thread blocks
    fail-canvas-N      the request's N-th submission to the engine raises
    fail-last-audio    closing the request's audio writer raises
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from omnimask.cli import app
from omnimask.engine.engine import Engine
from omnimask.media.audio_writer import AudioWriter
from omnimask.server.middleware.request_context import current_request
from omnimask.workers import speech
from omnimask.workers.batcher import Batcher

original_submit_all = Engine.submit_all
original_close = AudioWriter.close
original_call = Batcher.__call__
blocked_executor = ThreadPoolExecutor()  # its threads would block a normal interpreter exit
INJECTED_ERROR_TEXT = "private words"  # represents user text in an exception, which must not be logged


def block_forever(*_):
    threading.Event().wait()


PASS_LISTENER_FAULTS = {"die": sys.exit, "hang": block_forever, "slow": lambda _: time.sleep(0.05)}


def raise_error_with_user_text():
    """Raise an error with simulated user text, built at run time so that the traceback's source line lacks it."""
    raise RuntimeError(INJECTED_ERROR_TEXT)


def submit_all_with_faults(engine, requests):
    if request := current_request.get(None):
        request.submission_count = getattr(request, "submission_count", 0) + 1
        listener = PASS_LISTENER_FAULTS.get(request.id)
        if listener and listener not in engine.stats.pass_listeners:
            engine.stats.pass_listeners.append(listener)
            blocked_executor.submit(block_forever)
        if request.id == f"fail-canvas-{request.submission_count}":
            raise_error_with_user_text()
    return original_submit_all(engine, requests)


def close_with_faults(writer):
    if current_request.get().id == "fail-last-audio":
        raise_error_with_user_text()
    return original_close(writer)


async def call_with_faults(batcher, item):
    request = current_request.get(None)
    if request and request.id == "hang-codec":
        speech._synchronize_for_engine = block_forever  # the speech encoder's last operation, on its own thread
    return await original_call(batcher, item)


if __name__ == "__main__":
    Engine.submit_all = submit_all_with_faults
    AudioWriter.close = close_with_faults
    Batcher.__call__ = call_with_faults
    app()
