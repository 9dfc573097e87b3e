"""The reference models that score generated speech and images. A `source` is a hub id or a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from transformers.utils import logging

from omnimask.errors import StartupError
from omnimask.media import SAMPLE_RATE
from omnimask.media.resample import resample


class Whisper:
    def __init__(self, source: str, device: torch.device) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor  # takes seconds to import

        with translate_load_errors(source, "--whisper"):
            self._processor = WhisperProcessor.from_pretrained(source)
            self._model = _load_model_strict(WhisperForConditionalGeneration, source, device)
        is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        self._language_options = {"language": "en", "task": "transcribe"} if is_multilingual else {}

    def transcribe(self, samples: np.ndarray, sample_rate: int = SAMPLE_RATE, max_tokens: int | None = None) -> str:
        """Transcribe `samples` as English, with greedy decoding."""
        samples = np.concatenate(list(resample(iter([samples]), sample_rate, SAMPLE_RATE)))
        # Audio beyond the 30 s input window requires long-form decoding, which advances by predicted timestamps.
        is_long_form = len(samples) > self._processor.feature_extractor.n_samples
        inputs = self._processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            truncation=False,
            padding="longest" if is_long_form else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device)
        token_ids = self._model.generate(
            **inputs, **self._language_options, return_timestamps=is_long_form, max_new_tokens=max_tokens
        )
        return self._processor.decode(token_ids[0], skip_special_tokens=True).strip()


class Clip:
    def __init__(self, source: str, device: torch.device) -> None:
        from transformers import CLIPModel, CLIPProcessor  # takes seconds to import

        with translate_load_errors(source, "--clip"):
            self._processor = CLIPProcessor.from_pretrained(source)
            self._model = _load_model_strict(CLIPModel, source, device)

    @torch.inference_mode()
    def compute_similarity(self, image: Image, text: str) -> float:
        """Return CLIP-T: the cosine similarity of the two embeddings. `text` is truncated to CLIP's context length."""
        max_length = self._model.config.text_config.max_position_embeddings
        inputs = self._processor(
            text=[text], images=[image], truncation=True, max_length=max_length, return_tensors="pt"
        )
        output = self._model(**inputs.to(self._model.device))
        return torch.cosine_similarity(output.image_embeds, output.text_embeds).item()


@contextmanager
def translate_load_errors(source: str, flag: str) -> Iterator[None]:
    """Silence transformers' logging, and convert a failure to load `source` into a `StartupError` that names `flag`."""
    logging.set_verbosity_error()  # otherwise Whisper logs warnings for every input
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"The reference model {source} cannot be loaded. Set {flag} to a hub id or a directory, or select other "
            f"tasks with --task. ({cause})"
        ) from None


def _load_model_strict(model_class: Any, source: str, device: torch.device) -> Any:
    """Load a model, and raise `ValueError` on missing weights, which transformers would initialize randomly."""
    model, loading_info = model_class.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if loading_info["missing_keys"]:
        raise ValueError(f"The checkpoint lacks weights that {model_class.__name__} requires.")
    return model.to(device)
