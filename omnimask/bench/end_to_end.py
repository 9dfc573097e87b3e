"""End-to-end requests on fixed canvases: the engine and the codecs as the tasks call them, without the web stack."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from PIL import Image

from omnimask.bench.model_specs import Workload
from omnimask.bench.random_model import RandomModel
from omnimask.engine.engine import Engine
from omnimask.engine.request import InputEmbeddings
from omnimask.media import SAMPLE_RATE
from omnimask.tasks.config import SPEECH_SPECIAL_TOKEN_COUNT
from omnimask.tasks.generation import extract_codes
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker

SENTENCE = "The weather is lovely this morning."
SENTENCE_TOKEN_COUNT = 7
AUDIO_SECONDS = 5
CONCURRENT_REQUESTS_PER_TASK = 8  # enough to fill every batch

# The token counts of the released model's fixed prompts.
SPEECH_PROMPT_LENGTH = 14
TRANSCRIPTION_PROMPT_LENGTH = 16
NEGATIVE_PROMPT_LENGTH = 23

type Profile = Literal["standard", "fast"]
type Request = Callable[[], Coroutine[Any, Any, None]]


def create_codec_workers(model: RandomModel) -> tuple[SpeechCodecWorker, ImageCodecWorker]:
    """Build both codec workers and capture their CUDA graphs, as a server does before it listens."""
    cuda_graphs = model.device.type == "cuda"
    speech_worker = model.build_speech_worker(cuda_graphs)
    image_worker = model.build_image_worker(cuda_graphs)
    asyncio.run(speech_worker.capture_graphs())
    asyncio.run(image_worker.capture_graphs())
    return speech_worker, image_worker


@dataclass(frozen=True)
class EndToEndPipeline:
    """Runs requests through the encoder, the engine and the decoder, and discards their outputs."""

    model: RandomModel
    engine: Engine
    profile: Profile
    speech_worker: SpeechCodecWorker
    image_worker: ImageCodecWorker

    def get_requests(self) -> dict[str, Request]:
        """Return one end-to-end request of each task, by task name."""
        workloads = self.model.spec.workloads
        audio_seconds = min(AUDIO_SECONDS, self.model.task_config.max_segment_seconds)
        return {
            "ASR": partial(self._transcribe_audio, audio_seconds),
            "TTS": partial(self.synthesize_speech, workloads["tts"]),
            "text to image": partial(self.generate_image, workloads["picture"]),
            "speech to image": partial(self._generate_image_from_speech, audio_seconds, workloads["picture"]),
            "VQA": partial(self._answer_image_question, workloads["vqa"]),
        }

    async def generate_tokens(self, workload: Workload, **canvas_fields: Any) -> list[int]:
        canvas, params = self.model.build_request(workload, self.profile)
        output = await asyncio.wrap_future(self.engine.submit(replace(canvas, **canvas_fields), params))
        return output.tokens

    async def generate_image(self, workload: Workload, **canvas_fields: Any) -> None:
        tokens = await self.generate_tokens(workload, **canvas_fields)
        codes = extract_codes(tokens, self.model.tokenizer.image_token_ids)
        await self.image_worker.decode_image(codes[: self.model.task_config.output_image_grid_size**2])

    async def decode_speech(self, tokens: list[int]) -> None:
        await self.speech_worker.decode_speech(self._extract_speech_codes(tokens), seed=0)

    async def synthesize_speech(self, workload: Workload) -> None:
        await self.decode_speech(await self.generate_tokens(workload))

    async def stream_first_audio_chunk(self) -> None:
        """Synthesize `SENTENCE`, and return as soon as its first audio chunk is decoded."""
        answer_length = self.model.task_config.estimate_speech_length(SENTENCE, SENTENCE_TOKEN_COUNT)
        prompt_length = SPEECH_PROMPT_LENGTH + SENTENCE_TOKEN_COUNT
        workload = Workload("speak", prompt_length, answer_length, step_count=answer_length // 2)
        codes = self._extract_speech_codes(await self.generate_tokens(workload))
        stream = self.speech_worker.vocoder.create_stream(seed=0, run_flow_per_chunk=self.profile == "fast")
        async with aclosing(self.speech_worker.stream_speech(stream, codes, is_last=True)) as chunks:
            await anext(chunks)

    async def run_peak_load(self) -> None:
        """Run several requests of every task concurrently, and one request of `max_tokens`.

        The workloads are reduced to two steps, since memory use does not grow with the step count.
        """
        step_count = 2
        workloads = self.model.spec.workloads
        speech_workload = replace(workloads["tts"], step_count=step_count)
        image_workload = replace(workloads["picture"], step_count=step_count)
        vqa_workload = replace(workloads["vqa"], step_count=step_count)
        max_length_workload = replace(vqa_workload, prompt_length=self.engine.max_tokens - vqa_workload.answer_length)
        audio_seconds = self.model.task_config.max_segment_seconds

        async with asyncio.TaskGroup() as group:
            group.create_task(self.generate_tokens(max_length_workload))
            group.create_task(self.stream_first_audio_chunk())
            for _ in range(CONCURRENT_REQUESTS_PER_TASK):
                group.create_task(self._transcribe_audio(audio_seconds, step_count))
                group.create_task(self._generate_image_from_speech(audio_seconds, image_workload))
                group.create_task(self._answer_image_question(vqa_workload))
                group.create_task(self.generate_image(image_workload))
                group.create_task(self.synthesize_speech(speech_workload))

    async def _encode_noise(self, audio_seconds: float) -> InputEmbeddings:
        noise = np.random.default_rng(0).uniform(-1, 1, int(audio_seconds * SAMPLE_RATE)).astype(np.float32)
        embeddings = (await self.speech_worker.encode_audio(noise)).embeddings
        return InputEmbeddings(range(len(embeddings)), embeddings)

    async def _transcribe_audio(self, audio_seconds: float, step_count: int | None = None) -> None:
        task_config = self.model.task_config
        audio_embeddings = await self._encode_noise(audio_seconds)
        prompt_length = TRANSCRIPTION_PROMPT_LENGTH + len(audio_embeddings.positions)
        answer_length = task_config.estimate_transcript_length(prompt_length)
        step_count = step_count or int(answer_length * task_config.transcript_steps_per_token)
        workload = Workload("transcribe", prompt_length, answer_length, step_count)
        await self.generate_tokens(workload, input_embeddings=audio_embeddings)

    async def _generate_image_from_speech(self, audio_seconds: float, image_workload: Workload) -> None:
        audio_embeddings = await self._encode_noise(audio_seconds)
        prompt_length = NEGATIVE_PROMPT_LENGTH + len(audio_embeddings.positions)
        workload = replace(image_workload, task="draw_from_speech", prompt_length=prompt_length)
        negative_prompt = [self.model.tokenizer.newline_token_id] * NEGATIVE_PROMPT_LENGTH
        await self.generate_image(workload, input_embeddings=audio_embeddings, negative_prompt=negative_prompt)

    async def _answer_image_question(self, workload: Workload) -> None:
        resolution = self.image_worker.input_resolution
        image = Image.effect_noise((resolution, resolution), sigma=64).convert("RGB")
        await self.image_worker.encode_image(image)
        await self.generate_tokens(workload)

    def _extract_speech_codes(self, tokens: list[int]) -> list[int]:
        """Return the speech codes of `tokens`, without the positions that special tokens take in a real answer."""
        return extract_codes(tokens[:-SPEECH_SPECIAL_TOKEN_COUNT], self.model.tokenizer.speech_token_ids)
