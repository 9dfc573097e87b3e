"""Image generation and inpainting, from a text or audio description."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import Literal

import numpy as np
from PIL import Image

from omnimask.engine.request import MaskedPosition
from omnimask.errors import CutShortError, InputError
from omnimask.tasks.chat_templates import Prompt
from omnimask.tasks.config import TaskName
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tasks.generation import extract_codes
from omnimask.tasks.pipeline import map_ordered
from omnimask.tasks.transcription import MIN_SPEECH_PROBABILITY, compute_speech_probability

Quality = Literal["low", "medium", "high"]
MASKED_CELL_COLOR = (128, 128, 128)  # RGB, in previews


@dataclass(frozen=True)
class ImageEdit:
    image: Image.Image
    mask: Image.Image  # the size of `image`, in mode "L": 255 in the region to inpaint, and 0 elsewhere


@dataclass(frozen=True)
class ImageOutput:
    image: Image.Image
    preview_index: int | None  # None for a final image
    prompt_tokens: int


@dataclass(frozen=True)
class _ImageRequest:
    """The inputs that all images of one request have in common."""

    task: TaskName
    prompt: Prompt
    negative_prompt: Sequence[int]
    answer: list[int | MaskedPosition]
    steps: int
    edit: ImageEdit | None
    preview_count: int


async def generate_images(
    context: TaskContext,
    description: str | np.ndarray,
    options: GenerationOptions,
    image_count: int = 1,
    quality: Quality = "medium",
    edit: ImageEdit | None = None,
    preview_count: int = 0,
) -> AsyncGenerator[ImageOutput, None]:
    """Validate and encode the input, then return a generator that yields each image's previews and final image.

    Image i uses the seed `options.seed + i`. Images after the first use temperature 1 unless `options` sets one.
    """
    context.require_capability("images")
    task, prompt, negative_prompt = await _build_prompts(context, description)
    answer = await _build_image_canvas(context, edit)
    steps = context.config.image_steps_by_quality[quality]
    if options.is_reference and not edit:
        # The authors' demo neither pre-fills nor constrains any position, and takes one step per position.
        answer = [MaskedPosition()] * len(answer)
        steps = len(answer)
    request = _ImageRequest(task, prompt, negative_prompt, answer, steps, edit, preview_count)

    def generate_image_at(index: int) -> AsyncGenerator[ImageOutput, None]:
        temperature = 1.0 if index > 0 and options.temperature is None else options.temperature
        image_options = replace(options, seed=options.seed + index, temperature=temperature)
        return _generate_image(context, request, image_options)

    return map_ordered(generate_image_at, range(image_count))


async def _generate_image(
    context: TaskContext, request: _ImageRequest, options: GenerationOptions
) -> AsyncGenerator[ImageOutput, None]:
    """Yield up to `request.preview_count` evenly spaced previews of one image, and then the final image."""
    tokenizer = context.tokenizer
    cell_count = context.config.output_image_grid_size**2
    prompt_tokens = len(request.prompt.token_ids)
    masked_count = sum(isinstance(position, MaskedPosition) for position in request.answer)
    loop = asyncio.get_running_loop()
    preview_queue: asyncio.Queue[list[int] | None] = asyncio.Queue()  # None marks the end of denoising
    last_progress_bucket = 0

    def on_step(tokens: list[int]) -> None:
        nonlocal last_progress_bucket
        filled_count = masked_count - tokens.count(tokenizer.mask_token_id)
        options.report_progress(filled_count / masked_count)
        progress_bucket = filled_count * (request.preview_count + 1) // masked_count
        if last_progress_bucket < progress_bucket <= request.preview_count:
            loop.call_soon_threadsafe(preview_queue.put_nowait, tokens[1 : cell_count + 1])
        last_progress_bucket = progress_bucket

    needs_callback = request.preview_count or options.progress  # a callback forces a host sync after every step
    denoise_task = asyncio.create_task(
        context.denoise(
            request.task,
            request.prompt,
            request.answer,
            request.steps,
            options,
            negative_prompt=request.negative_prompt,
            on_step=on_step if needs_callback else None,
        )
    )
    denoise_task.add_done_callback(lambda _: preview_queue.put_nowait(None))
    try:
        preview_index = 0
        while tokens := await preview_queue.get():
            preview = await _decode_preview(context, tokens)
            yield ImageOutput(await _composite_edit(request.edit, preview), preview_index, prompt_tokens)
            preview_index += 1
    finally:
        denoise_task.cancel()

    codes = extract_codes(denoise_task.result().tokens, tokenizer.image_token_ids)
    if not codes:
        raise CutShortError("The model's output contains no image tokens.")
    # Only the `reference` profile can produce the wrong number of codes. Pad or truncate as the authors' demo does.
    codes = (codes + codes[-1:] * cell_count)[:cell_count]
    image = await context.require_image_codec().decode_image(codes)
    yield ImageOutput(await _composite_edit(request.edit, image), preview_index=None, prompt_tokens=prompt_tokens)


async def _build_prompts(context: TaskContext, description: str | np.ndarray) -> tuple[TaskName, Prompt, Sequence[int]]:
    """Return the task name, the prompt, and the negative prompt for classifier-free guidance."""
    template = context.chat_template
    if isinstance(description, str):
        text = (await context.normalize_text(description)).strip()
        if not text:
            raise InputError("The image prompt is empty.", "prompt")
        return "draw", await asyncio.to_thread(template.build_image_prompt, text), ()
    if await compute_speech_probability(context, description) < MIN_SPEECH_PROBABILITY:
        raise InputError("The audio contains no speech to use as an image prompt.", "file")
    audio = await context.require_speech_codec().encode_audio(description)
    return "draw_from_speech", template.build_image_prompt(audio), template.build_image_prompt(None).token_ids


async def _build_image_canvas(context: TaskContext, edit: ImageEdit | None) -> list[int | MaskedPosition]:
    """Return the answer positions: the image's cells in row-major order, between pre-filled special tokens."""
    tokenizer = context.tokenizer
    if edit:
        cells = await _build_inpainting_cells(context, edit)
    else:
        cells = [MaskedPosition(tokenizer.image_token_ids)] * context.config.output_image_grid_size**2
    return [
        tokenizer.begin_image_token_id,
        *cells,
        tokenizer.end_image_token_id,
        tokenizer.end_turn_token_id,
        tokenizer.newline_token_id,
    ]


async def _build_inpainting_cells(context: TaskContext, edit: ImageEdit) -> list[int | MaskedPosition]:
    """Encode `edit.image`, and mask every cell that `edit.mask` overlaps. Both are first resized to a square."""
    image_worker = context.require_image_codec()
    image_token_ids = context.tokenizer.image_token_ids
    grid_size = context.config.output_image_grid_size
    resolution = image_worker.output_resolution

    def resize_inputs() -> tuple[Image.Image, np.ndarray]:
        mask_coverage = edit.mask.convert("F").resize((grid_size, grid_size), Image.Resampling.BOX)
        square_image = edit.image.resize((resolution, resolution), Image.Resampling.BICUBIC)
        return square_image, np.asarray(mask_coverage).ravel() > 0

    square_image, cell_mask = await asyncio.to_thread(resize_inputs)
    image_tokens = await image_worker.encode_image_for_edit(square_image)
    return [
        MaskedPosition(image_token_ids) if is_masked else image_token_ids[code]
        for code, is_masked in zip(image_tokens.codes, cell_mask, strict=True)
    ]


async def _composite_edit(edit: ImageEdit | None, generated_image: Image.Image) -> Image.Image:
    """Paste `generated_image` into the masked region of `edit.image`. Pixels outside the mask are unchanged."""
    if not edit:
        return generated_image

    def composite_images() -> Image.Image:
        resized_image = generated_image.resize(edit.image.size, Image.Resampling.BICUBIC)
        return Image.composite(resized_image, edit.image, edit.mask)

    return await asyncio.to_thread(composite_images)


async def _decode_preview(context: TaskContext, tokens: list[int]) -> Image.Image:
    """Decode a partially denoised image.

    The decoder requires a code in every cell, so masked cells are decoded with the most frequent code and then
    overwritten with `MASKED_CELL_COLOR`.
    """
    image_token_ids = context.tokenizer.image_token_ids
    grid_size = context.config.output_image_grid_size
    filler_code = mode(extract_codes(tokens, image_token_ids) or [0])
    codes = [token - image_token_ids.start if token in image_token_ids else filler_code for token in tokens]
    image = await context.require_image_codec().decode_image(codes)
    is_masked = np.array([token not in image_token_ids for token in tokens]).reshape(grid_size, grid_size)
    image.paste(MASKED_CELL_COLOR, mask=Image.fromarray(is_masked).resize(image.size, Image.Resampling.NEAREST))
    return image
