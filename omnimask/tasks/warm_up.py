"""Warm-up before serving, so that lazy initialization and start-up failures do not occur in the first request."""

import asyncio

import numpy as np

from omnimask.engine.request import Canvas, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams
from omnimask.media import SAMPLE_RATE
from omnimask.tasks.context import TaskContext
from omnimask.tasks.generation import build_speech_position
from omnimask.workers.speech import SpeechCodecWorker, SpeechEncoderWorker


async def warm_up(context: TaskContext) -> None:
    """Run the engine and each loaded codec once, and capture their CUDA graphs."""
    is_gpu = context.engine.transformer.device.type != "cpu"
    await _warm_up_engine(context, is_gpu)
    if context.speech_worker:
        await _warm_up_speech_encoder(context.speech_worker)
    if "speech" in context.capabilities:
        await _warm_up_speech_decoder(context.require_speech_codec())
    # On a CPU the image codec has no lazy initialization, and a full-size image takes many seconds.
    if context.image_worker and is_gpu:
        await context.image_worker.capture_graphs()
        image = await context.image_worker.decode_image([0] * context.config.output_image_grid_size**2)
        await context.image_worker.encode_image(image)


async def _warm_up_engine(context: TaskContext, is_gpu: bool) -> None:
    await asyncio.to_thread(context.engine.warm_up)
    tokenizer = context.tokenizer
    positions = [MaskedPosition()]
    if is_gpu:
        # The sampling kernel is compiled separately for each size of the restricted LM head.
        modality_positions = (build_speech_position(tokenizer), MaskedPosition(tokenizer.image_token_ids))
        positions += [position for position in modality_positions if position.allowed_range]
    for position in positions:
        canvas = Canvas([tokenizer.newline_token_id], [position])
        await asyncio.wrap_future(context.engine.submit(canvas, SamplingParams(steps=1, restrict_lm_head=True)))


async def _warm_up_speech_encoder(worker: SpeechEncoderWorker) -> None:
    await worker.capture_graphs()
    await asyncio.to_thread(lambda: worker.vad)  # the first access loads the model
    await worker.encode_audio(np.zeros(SAMPLE_RATE, np.float32))


async def _warm_up_speech_decoder(worker: SpeechCodecWorker) -> None:
    codes = [0, 0]
    await worker.decode_speech(codes, seed=0)
    stream = worker.vocoder.create_stream(seed=0, run_flow_per_chunk=False)
    async for _ in worker.stream_speech(stream, codes, is_last=True):
        pass
