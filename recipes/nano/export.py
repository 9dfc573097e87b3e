"""Nano's configuration, and functions that write its checkpoint in the released model's layout."""

from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from omnimask.loading.stored_config import serialize_image_codec_config, serialize_task_config
from omnimask.models.transformer import TransformerConfig
from omnimask.tasks import chat_templates
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.magvit import ImageCodecConfig
from omnimask.training.atomic_files import write_json
from omnimask.training.nano import images, scenes
from omnimask.training.nano.speech_codes import CODEBOOK_SIZE
from recipes.nano.audio_dataset import SPEECH_ENCODER

TEMPLATE_TOKENS = (
    "\n",
    "system\n",
    "user\n",
    "assistant\n",
    chat_templates.TRANSCRIPTION_INSTRUCTION,
    chat_templates.TEXT_TO_SPEECH_INSTRUCTION,
    chat_templates.TEXT_TO_IMAGE_INSTRUCTION,
    chat_templates.SPEECH_TO_IMAGE_SYSTEM_PROMPT,
    chat_templates.AUDIO_CHAT_SYSTEM_PROMPT,
    chat_templates.AUDIO_IMAGE_CHAT_SYSTEM_PROMPT,
)
CONTROL_TOKEN_NAMES = [
    "endoftext",
    "im_start",
    "im_end",
    "mask",
    "begin_of_image",
    "end_of_image",
    "begin_of_audio",
    "end_of_audio",
    "context_of_audio",
]
TEXT_TOKENS = [*scenes.WORDS, *TEMPLATE_TOKENS]
ADDED_TOKENS = [
    *(f"<|{name}|>" for name in CONTROL_TOKEN_NAMES),
    *(f"<|audio_{code}|>" for code in range(CODEBOOK_SIZE)),
    *(f"<|image_{code}|>" for code in range(2**images.CODE_BITS)),
]

TRANSFORMER_CONFIG = TransformerConfig(
    vocab_size=len(TEXT_TOKENS) + len(ADDED_TOKENS),
    hidden_size=160,
    intermediate_size=384,
    num_hidden_layers=6,
    num_attention_heads=5,
    num_key_value_heads=5,
    rms_norm_eps=1e-6,
    rope_theta=1_000.0,
    mask_token_id=len(TEXT_TOKENS) + CONTROL_TOKEN_NAMES.index("mask"),
)
IMAGE_CODEC_CONFIG = ImageCodecConfig(
    num_bits=images.CODE_BITS,
    num_groups=4,
    encoder_channels=(16, 16, 32, 64),
    encoder_block_counts=(0, 0, 1, 1),
    decoder_channels=(16, 32, 48, 96),
    decoder_block_counts=(1, 1, 1, 1),
)
TASK_CONFIG = TaskConfig(
    output_image_grid_size=images.GRID_SIZE,
    input_image_grid_size=images.GRID_SIZE,
    min_transcript_length=16,
    max_segment_seconds=6.0,
    min_speech_length=30,
    speech_codes_per_token=7.5,
    max_sentence_tokens=scenes.MAX_PHRASE_WORDS,
    text_answer_length=16,
    spoken_answer_length=75,
    single_turn=True,
    reference_transcript_length=16,
    reference_speech_length=70,
    guidance_alignment="aligned",
    # A lower top_p gives cleaner but less varied images. Audio prompts use it, because they add recognition errors.
    sampling_overrides={
        "draw": {"temperature": 1.0, "top_p": 1.0},
        "draw_from_speech": {"temperature": 1.0, "top_p": 0.9},
    },
)


def write_config_files(directory: Path) -> None:
    """Write every file of the checkpoint except the weights."""
    omnimask_config = {
        "vocabulary": "words",
        "speech_encoder": SPEECH_ENCODER,
        "image_codec": serialize_image_codec_config(IMAGE_CODEC_CONFIG),
        "tasks": serialize_task_config(TASK_CONFIG),
    }
    write_json(
        directory / "config.json", {"model_type": "Dream", **asdict(TRANSFORMER_CONFIG), "omnimask": omnimask_config}
    )
    write_json(directory / "vocab.json", {token: index for index, token in enumerate(TEXT_TOKENS)})
    write_json(
        directory / "added_tokens.json", {token: index for index, token in enumerate(ADDED_TOKENS, len(TEXT_TOKENS))}
    )


def write_backbone(directory: Path, tensors: dict[str, Tensor]) -> None:
    """Write `tensors` as one shard, with its index."""
    shard = "model-00001-of-00001.safetensors"
    write_json(directory / "model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, shard)})
    write_tensors(directory / shard, tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file in float16."""
    path.parent.mkdir(exist_ok=True)
    # `save_file` would use mode 0o600.
    path.write_bytes(save({name: tensor.half().contiguous() for name, tensor in tensors.items()}))
