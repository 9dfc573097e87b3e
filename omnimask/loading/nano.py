"""The loader for nano and its fine-tuned checkpoints: Omni-Diffusion's architecture with a word-level tokenizer."""

from functools import cached_property

from omnimask.loading.loader import FinetuneTraits
from omnimask.loading.omni_diffusion import OmniDiffusionLoader
from omnimask.tasks.chat_templates import ChatTemplate, NanoChatTemplate
from omnimask.tokenizers.text import WordTokenizer


class NanoLoader(OmniDiffusionLoader):
    family = "nano"
    finetune_traits = FinetuneTraits(
        lora_learning_rate=3e-3, full_learning_rate=5e-4, min_default_steps=400, gradient_checkpointing=False
    )

    @cached_property
    def tokenizer(self) -> WordTokenizer:
        return WordTokenizer.load(self.resolver.resolve_directory(self.model_source, WordTokenizer.FILES))

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return NanoChatTemplate(self.tokenizer)
