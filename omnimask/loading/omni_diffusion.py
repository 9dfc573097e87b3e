"""The loader for Omni-Diffusion and for checkpoints with its architecture.

A checkpoint whose `config.json` has an `omnimask` section bundles its own codecs, as nano does. Any other checkpoint
uses the codecs of the released model.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from omnimask.checkpoint.resolver import FileResolver
from omnimask.checkpoint.weights import list_shard_paths, load_module, read_config
from omnimask.loading.assembly import build_image_worker, build_speech_worker
from omnimask.loading.checkpoint_loader import CheckpointLoader
from omnimask.loading.loader import FinetuneTraits
from omnimask.loading.stored_config import parse_image_codec_config, parse_task_config
from omnimask.models import omni_diffusion, sensevoice, whisper
from omnimask.models.filterbank import FilterbankFrontend
from omnimask.models.projector import Projector
from omnimask.models.transformer import Transformer, TransformerConfig
from omnimask.settings import Settings
from omnimask.tasks.chat_templates import ChatTemplate, OmniDiffusionChatTemplate
from omnimask.tasks.context import ModelFamily
from omnimask.tokenizers import glm_voice_decoder, magvit
from omnimask.tokenizers.concatenative_vocoder import ConcatenativeVocoder
from omnimask.tokenizers.magvit import ImageCodec
from omnimask.tokenizers.text import BpeTokenizer, TextTokenizer
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker, Vocoder

IMAGE_CODEC_REPO_ID = "showlab/magvitv2"
IMAGE_CODEC_FILE = "pytorch_model.safetensors"
SPEECH_FRONTEND_REPO_ID = "FunAudioLLM/SenseVoiceSmall"
SPEECH_FRONTEND_FILE = "am.mvn"
VOCODER_FILE = "voice.safetensors"
CODEC_MEMORY_BYTES = {"speech": 1.5e9, "image": 1.5e9}  # weights and activations of the released codecs


class OmniDiffusionLoader(CheckpointLoader):
    family: ModelFamily = "omni-diffusion"
    default_dtype = "float32"
    finetune_traits: FinetuneTraits = FinetuneTraits(
        lora_learning_rate=1e-4, full_learning_rate=1e-5, min_default_steps=1, gradient_checkpointing=True
    )

    def __init__(self, model_source: str, settings: Settings, resolver: FileResolver) -> None:
        super().__init__(model_source, model_source, settings, resolver)
        self.omnimask_config = self.config_dict.get("omnimask", {})
        self.has_bundled_codecs = bool(self.omnimask_config)
        self.model_config = read_config(self.config_directory, TransformerConfig.from_dict)
        self.task_config = parse_task_config(self.omnimask_config.get("tasks", {}))
        if self.has_bundled_codecs:
            self.codec_memory_bytes = 0
        else:
            self.codec_memory_bytes = sum(CODEC_MEMORY_BYTES.get(modality, 0) for modality in settings.modalities)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return BpeTokenizer.load(self.resolver.resolve_directory(self.model_source, BpeTokenizer.FILES))

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return OmniDiffusionChatTemplate(self.tokenizer)

    def load_transformer(self) -> Transformer:
        return omni_diffusion.load_transformer(self.weights_directory, self.device, self.dtype)

    def load_image_worker(self) -> ImageCodecWorker:
        codec = self.load_image_codec()
        return build_image_worker(codec, self.task_config, self.device, self.stats, self.use_cuda_graphs)

    def load_speech_worker(self) -> SpeechCodecWorker:
        decoder = self.load_speech_decoder()
        encoder = self.load_speech_encoder()
        projector = self.load_projector(encoder.output_size)
        return build_speech_worker(encoder, projector, decoder, self.device, self.stats, self.use_cuda_graphs)

    def load_image_codec(self) -> ImageCodec:
        """Load the image codec, always in float32: codes are sign bits, and bfloat16 changes 1 code in 12."""
        if self.has_bundled_codecs and not self.settings.image_codec:
            path = self.resolver.resolve_file(self.model_source, f"image_codec/{IMAGE_CODEC_FILE}")
        else:
            path = self.resolver.resolve_file(self.settings.image_codec or IMAGE_CODEC_REPO_ID, IMAGE_CODEC_FILE)
        config = parse_image_codec_config(self.omnimask_config.get("image_codec", {}))
        return load_module(lambda: ImageCodec(config), [path], self.device, ignored_prefixes=magvit.IGNORED_PREFIXES)

    def load_speech_decoder(self) -> Vocoder:
        source = self.settings.speech_decoder
        if not self.has_bundled_codecs:
            directory = self.resolver.resolve_directory(source or glm_voice_decoder.REPO_ID, glm_voice_decoder.FILES)
            return glm_voice_decoder.load_speech_decoder(directory, self.device)
        if source:
            path = self.resolver.resolve_file(source, VOCODER_FILE)
        else:
            path = self.resolver.resolve_file(self.model_source, f"speech_decoder/{VOCODER_FILE}")
        codebook_size = len(self.tokenizer.speech_token_ids)
        return load_module(lambda: ConcatenativeVocoder(codebook_size), [path], self.device)

    def load_speech_encoder(self) -> sensevoice.SenseVoice | whisper.WhisperEncoder:
        if self.has_bundled_codecs:
            source = self.settings.speech_encoder or self.omnimask_config["speech_encoder"]
            directory = self.resolver.resolve_directory(source, whisper.FILES)
            return whisper.WhisperEncoder(str(directory)).requires_grad_(False).to(self.device)
        source = self.settings.speech_frontend or SPEECH_FRONTEND_REPO_ID
        frontend = FilterbankFrontend.load(self.resolver.resolve_file(source, SPEECH_FRONTEND_FILE))
        return self._load_speech_module(lambda: sensevoice.SenseVoice(frontend), sensevoice.CHECKPOINT_PREFIX)

    def load_projector(self, encoder_output_size: int) -> Projector:
        return self._load_speech_module(
            lambda: Projector(encoder_output_size, self.model_config.hidden_size), omni_diffusion.PROJECTOR_PREFIX
        )

    def _load_speech_module[M: nn.Module](self, build_module: Callable[[], M], prefix: str) -> M:
        """Load a module whose tensors are stored in the backbone's shards under `prefix`."""
        dtype = self.dtype
        if self.has_bundled_codecs:
            dtype = torch.float32
        elif dtype == torch.float16:
            dtype = torch.bfloat16  # the speech modules can overflow the range of float16
        shard_paths = list_shard_paths(self.weights_directory)
        return load_module(build_module, shard_paths, self.device, dtype, prefix, sensevoice.IGNORED_PREFIXES)
