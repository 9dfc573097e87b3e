"""Build the engine and the codec workers from loaded modules.

The loaders and the benchmarks' random-weight models share these functions. This module must not import pydantic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omnimask.engine.engine import Engine
from omnimask.kernels import KernelBackend
from omnimask.memory import configure_allocator
from omnimask.models.projector import Projector
from omnimask.models.sensevoice import SenseVoice
from omnimask.models.transformer import Transformer
from omnimask.stats import StatsCollector
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.glm_voice_decoder import SpeechDecoder
from omnimask.tokenizers.magvit import ImageCodec
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker, SpeechEncoder, Vocoder


def build_engine(transformer: Transformer, kernels: KernelBackend, **engine_options: Any) -> Engine:
    """Configure the process-wide allocator for `transformer`, then start an engine."""
    configure_allocator(transformer.device.type, transformer.config.hidden_size)
    return Engine(transformer, kernels, **engine_options)


def build_speech_worker(
    encoder: SpeechEncoder,
    projector: Projector,
    decoder: Vocoder,
    device: torch.device,
    stats: StatsCollector,
    cuda_graphs: bool,
) -> SpeechCodecWorker:
    """Build the speech worker. Only the released model's encoder and decoder support `cuda_graphs`."""

    def embed_clips(clips: Sequence[Tensor]) -> list[Tensor]:
        return [projector(hidden_states) for hidden_states in encoder(clips)]

    graph_runners = []
    if cuda_graphs and isinstance(encoder, SenseVoice) and isinstance(decoder, SpeechDecoder):
        graph_runners = [encoder.graph_runner, *decoder.graph_runners]
    return SpeechCodecWorker(embed_clips, decoder, device, stats, graph_runners)


def build_image_worker(
    codec: ImageCodec, task_config: TaskConfig, device: torch.device, stats: StatsCollector, cuda_graphs: bool
) -> ImageCodecWorker:
    return ImageCodecWorker(
        codec, task_config.input_image_grid_size, task_config.output_image_grid_size, device, stats, cuda_graphs
    )
