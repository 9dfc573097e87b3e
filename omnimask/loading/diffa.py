"""The loader for DIFFA-2's adapters and LoRA update. LLaDA and Whisper are loaded from separate repositories."""

from functools import cached_property
from pathlib import Path

from omnimask.checkpoint.resolver import FileResolver
from omnimask.checkpoint.weights import CONFIG_FILE, read_config, read_json
from omnimask.loading.checkpoint_loader import CheckpointLoader
from omnimask.models import diffa, llada
from omnimask.models.transformer import Transformer
from omnimask.settings import Settings
from omnimask.tasks.chat_templates import ChatTemplate, DiffaChatTemplate
from omnimask.tasks.config import DIFFA_TASK_CONFIG
from omnimask.tokenizers.text import LladaTokenizer
from omnimask.workers.speech import SpeechEncoderWorker

ADAPTER_WEIGHTS_FILE = "pytorch_model.bin"  # the audio adapters and the LoRA factors
WHISPER_REPO_ID = "openai/whisper-large-v3"
WHISPER_WEIGHTS_FILE = "model.safetensors"
AUDIO_ENCODER_MEMORY_BYTES = 3.3e9  # the weights and activations of Whisper and the adapters


class DiffaLoader(CheckpointLoader):
    family = "diffa"
    default_dtype = "bfloat16"
    task_config = DIFFA_TASK_CONFIG
    supported_capabilities = ("chat", "audio_input", "transcription", "denoise")

    def __init__(self, model_source: str, settings: Settings, resolver: FileResolver) -> None:
        super().__init__(model_source, settings.backbone or llada.REPO_ID, settings, resolver)
        self.model_config = read_config(self.config_directory, llada.parse_config)
        self.codec_memory_bytes = AUDIO_ENCODER_MEMORY_BYTES if "speech" in settings.modalities else 0
        max_sequence_length = self.config_dict.get("max_sequence_length", settings.max_tokens)
        model_limits = {
            "max_tokens": min(settings.max_tokens, max_sequence_length),
            "max_prompt_audio_seconds": min(settings.max_prompt_audio_seconds, diffa.MAX_AUDIO_SECONDS),
            "modalities": settings.modalities - {"image"},
        }
        self.settings = settings.model_copy(update=model_limits)

    @cached_property
    def tokenizer(self) -> LladaTokenizer:
        return LladaTokenizer.load(self.resolver.resolve_directory(self.backbone_source, LladaTokenizer.FILES))

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return DiffaChatTemplate(self.tokenizer)

    def load_transformer(self) -> Transformer:
        lora_factors = llada.read_lora(self._adapter_weights_path, self.model_config)
        transformer = llada.load_transformer(self.weights_directory, self.device, self.dtype)
        llada.merge_lora(transformer, lora_factors)
        return transformer

    def load_speech_worker(self) -> SpeechEncoderWorker:
        source = self.settings.speech_encoder or WHISPER_REPO_ID
        config = diffa.parse_whisper_config(read_json(self.resolver.resolve_file(source, CONFIG_FILE)))
        adapters = diffa.load_adapters(self._adapter_weights_path, config, self.model_config.hidden_size, self.device)
        whisper = diffa.load_whisper(config, self.resolver.resolve_file(source, WHISPER_WEIGHTS_FILE), self.device)
        return SpeechEncoderWorker(diffa.AudioEncoder(whisper, adapters), self.device, self.stats)

    @cached_property
    def _adapter_weights_path(self) -> Path:
        return self.resolver.resolve_file(self.model_source, ADAPTER_WEIGHTS_FILE)
