"""A model with a released model's architecture and random weights, which has the same compute and memory cost.

This module imports no pydantic. `random_loader` connects it to `Omni` and the server.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor, nn

from omnimask.bench.model_specs import ModelSpec, Workload
from omnimask.checkpoint.weights import build_meta_module, load_weights
from omnimask.engine.engine import Engine
from omnimask.engine.request import Canvas, DenoiseOutput, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams
from omnimask.kernels import select_backend
from omnimask.loading.assembly import build_engine, build_image_worker, build_speech_worker
from omnimask.models import diffa
from omnimask.models.filterbank import FEATURE_SIZE, FilterbankFrontend
from omnimask.models.projector import Projector
from omnimask.models.sensevoice import SenseVoice
from omnimask.models.transformer import Transformer
from omnimask.stats import StatsCollector
from omnimask.tasks.config import TaskName
from omnimask.tasks.generation import build_stop_condition
from omnimask.tokenizers.glm_voice_decoder import SpeechDecoder
from omnimask.tokenizers.glm_voice_decoder.flow import Flow
from omnimask.tokenizers.glm_voice_decoder.vocoder import Vocoder
from omnimask.tokenizers.magvit import ImageCodec
from omnimask.tokenizers.text import TextTokenizer
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker, SpeechEncoderWorker

# A weight repeats after this many values, since sampling all of them takes minutes on a CPU. It is prime, so that the
# rows of a matrix differ.
RANDOM_VALUE_PERIOD = 200_003
# On a CPU, only this many layers have distinct weights. They still exceed any CPU cache, and sharing them leaves memory
# for the quantized copy.
CPU_UNIQUE_LAYER_COUNT = 4
# These parameters skip steps according to the model's confidence, which is meaningless with random weights.
ADAPTIVE_STEP_PARAMS = ("factor", "threshold")
# Speculative decoding is disabled: with random weights the output barely depends on the canvas, so nearly every draft
# would be accepted.
DRAFT_TOKEN_COUNT = 0

IMAGE_TASKS = ("draw", "draw_from_speech")
SPEECH_TASKS = ("speak", "demo_speak")


class SyntheticTokenizer(TextTokenizer):
    """Hashes each word or punctuation mark to one token.

    Token ids are in the released order: text, special tokens, speech codes, image codes.
    """

    def __init__(self, spec: ModelSpec) -> None:
        vocab_size = spec.backbone.vocab_size
        if spec.image_codec and spec.speech_decoder:
            image_start = vocab_size - 2**spec.image_codec.num_bits
            self.image_token_ids = range(image_start, vocab_size)
            self.speech_token_ids = range(image_start - spec.speech_decoder.codebook_size, image_start)

        self.mask_token_id = spec.backbone.mask_token_id
        self.end_audio_token_id = self.mask_token_id - 1
        self.begin_audio_token_id = self.mask_token_id - 2
        self.end_image_token_id = self.mask_token_id - 3
        self.begin_image_token_id = self.mask_token_id - 4
        self.audio_placeholder_token_id = self.mask_token_id - 5
        self.end_turn_token_id = self.mask_token_id - 6
        self.begin_turn_token_id = self.mask_token_id - 7
        self.pad_token_id = self.mask_token_id - 8
        self.text_token_ids = range(self.pad_token_id)
        (self.newline_token_id,) = self.encode("\n")

    def encode(self, text: str) -> list[int]:
        return [zlib.crc32(word.encode()) % len(self.text_token_ids) for word in re.findall(r"\w+|\S|\n", text)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return " ".join(str(token_id) for token_id in token_ids if token_id in self.text_token_ids)


class RandomModel:
    """Builds each component of `spec` on demand, on `device`, in the dtype that the released component is loaded in."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype
        self.tokenizer = SyntheticTokenizer(spec)
        self.stats = StatsCollector()
        self.task_config = replace(
            spec.task_config,
            sampling_overrides=_remove_adaptive_step_params(spec.task_config.sampling_overrides),
            fast_sampling_overrides=_remove_adaptive_step_params(spec.task_config.fast_sampling_overrides),
        )
        self._generator = torch.Generator(device).manual_seed(0)

    def build_request(
        self, workload: Workload, profile: Literal["reference", "standard", "fast"]
    ) -> tuple[Canvas, SamplingParams]:
        """Return the arguments of `Engine.submit` for `workload`.

        The stop condition is never met, but it is included where the tasks use one, because checking it takes time.
        """
        prompt = Random(0).choices(self.tokenizer.text_token_ids, k=workload.prompt_length)
        answer = [build_masked_position(self.tokenizer, workload.task)] * workload.answer_length
        has_stop_condition = profile != "reference" and workload.task not in IMAGE_TASKS
        stop_condition = build_stop_condition(self.tokenizer) if has_stop_condition else None
        canvas = Canvas(prompt, answer, stop_condition=stop_condition)
        params = self.task_config.build_sampling_params(workload.task, workload.step_count, fast=profile == "fast")
        return canvas, params

    def build_transformer(self) -> Transformer:
        share_layers = self.device.type == "cpu"
        return self.build_module(lambda: Transformer(self.spec.backbone), self.dtype, share_layers)

    def build_engine(self, transformer: Transformer, **engine_options: Any) -> Engine:
        """Configure the allocator and build an engine, as a loader does, with speculative decoding disabled."""
        kernels = select_backend("auto", self.device)
        return build_engine(transformer, kernels, stats=self.stats, draft_tokens=DRAFT_TOKEN_COUNT, **engine_options)

    def build_diffa_encoder_worker(self) -> SpeechEncoderWorker:
        config = diffa.parse_whisper_config(self.spec.whisper or {})
        whisper = self.build_module(lambda: diffa.WhisperEncoder(config))
        adapters = self.build_module(lambda: diffa.Adapters(config, self.spec.backbone.hidden_size))
        return SpeechEncoderWorker(diffa.AudioEncoder(whisper, adapters), self.device, self.stats)

    def build_speech_worker(self, cuda_graphs: bool) -> SpeechCodecWorker:
        decoder_config = self.spec.speech_decoder
        assert decoder_config
        frontend = FilterbankFrontend(shift=torch.zeros(FEATURE_SIZE), scale=torch.full([FEATURE_SIZE], 0.1))
        encoder = self.build_module(lambda: SenseVoice(frontend), self.dtype)
        hidden_size = self.spec.backbone.hidden_size
        projector = self.build_module(lambda: Projector(encoder.output_size, hidden_size), self.dtype)
        flow = self.build_module(lambda: Flow(decoder_config))
        vocoder = self.build_module(lambda: Vocoder(decoder_config))
        decoder = SpeechDecoder(flow, vocoder)
        return build_speech_worker(encoder, projector, decoder, self.device, self.stats, cuda_graphs)

    def build_image_worker(self, cuda_graphs: bool) -> ImageCodecWorker:
        codec_config = self.spec.image_codec
        assert codec_config
        codec = self.build_module(lambda: ImageCodec(codec_config))
        return build_image_worker(codec, self.task_config, self.device, self.stats, cuda_graphs)

    def build_module[M: nn.Module](
        self, factory: Callable[[], M], dtype: torch.dtype = torch.float32, share_layers: bool = False
    ) -> M:
        """Build a module with random weights.

        With `share_layers`, layer `i` uses the tensors of layer `i % CPU_UNIQUE_LAYER_COUNT`.
        """
        tensors: dict[str, Tensor] = {}
        for name, meta_tensor in build_meta_module(factory).state_dict().items():
            source_name = name
            if share_layers:
                source_name = re.sub(r"\d+", lambda match: str(int(match[0]) % CPU_UNIQUE_LAYER_COUNT), name)
            if source_name == name:
                tensors[name] = self._generate_weight(name, meta_tensor.shape, dtype)
            else:
                tensors[name] = tensors[source_name]
        return load_weights(factory, tensors, self.device, dtype)

    def _generate_weight(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Return a weight that preserves the variance of its input, since zeros or overflows would change timings."""
        if len(shape) < 2:
            return torch.full(shape, 0 if "bias" in name else 1, dtype=dtype, device=self.device)
        weight = torch.empty(shape, dtype=dtype, device=self.device)
        fan_in = shape[1:].numel()
        first_chunk, *other_chunks = weight.view(-1).split(RANDOM_VALUE_PERIOD)
        first_chunk.normal_(std=fan_in**-0.5, generator=self._generator)
        for chunk in other_chunks:
            chunk.copy_(first_chunk[: len(chunk)])
        return weight


def build_masked_position(tokenizer: TextTokenizer, task: TaskName) -> MaskedPosition:
    """Return a masked position that allows only the output modality of `task`, and no stop token."""
    if task in IMAGE_TASKS:
        return MaskedPosition(tokenizer.image_token_ids)
    if task in SPEECH_TASKS:
        return MaskedPosition(tokenizer.speech_token_ids)
    return MaskedPosition(tokenizer.text_token_ids)


def denoise(engine: Engine, canvas: Canvas, params: SamplingParams) -> DenoiseOutput:
    """Submit one job to `engine`, and block until it finishes."""
    return engine.submit(canvas, params).result()


def _remove_adaptive_step_params(overrides_by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        task: {name: value for name, value in overrides.items() if name not in ADAPTIVE_STEP_PARAMS}
        for task, overrides in overrides_by_task.items()
    }
