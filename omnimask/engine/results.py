"""Host-side processing of a step's output: progress, callbacks and completion."""

import numpy as np

from omnimask.engine.job import Job
from omnimask.engine.request import DenoiseOutput
from omnimask.kernels.metadata import FILLED_AT_COLUMN, TOKEN_COLUMN

NONFINITE_MESSAGE = "The model's output is not finite. If it runs in float16, use bfloat16 or float32."


def process_step_output(job: Job, canvas_table: np.ndarray, nonfinite_count: float, mask_token_id: int) -> None:
    """Advance `job` to `canvas_table`, call its `on_step`, and resolve its future if it has finished or failed."""
    if nonfinite_count:
        job.resolve_future(FloatingPointError(NONFINITE_MESSAGE))
        return
    job.advance(canvas_table[:, TOKEN_COLUMN] == mask_token_id)
    canvas = job.canvas
    tokens = canvas_table[:, TOKEN_COLUMN].tolist()
    if canvas.on_step and not job.future.done():
        try:
            canvas.on_step(tokens)
        except Exception as error:  # a callback's error fails only its own job
            job.resolve_future(error)
    stop_index = canvas.stop_condition.find_stop_index(tokens) if canvas.stop_condition else None
    has_stopped = stop_index is not None and mask_token_id not in tokens[:stop_index]
    if has_stopped or not job.masked_count:
        filled_at = canvas_table[:, FILLED_AT_COLUMN].tolist()
        logprobs = job.device_state.logprobs.tolist() if canvas.return_logprobs and job.device_state else None
        job.resolve_future(DenoiseOutput(tokens, filled_at, job.pass_count, logprobs))
