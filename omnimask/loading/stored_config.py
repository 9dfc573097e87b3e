"""Convert between the `omnimask` section of a checkpoint's `config.json` and the configuration classes.

Each table maps a stored key to a field name. Users' checkpoints contain the stored keys, so those never change:
after renaming a field, edit only the value. See docs/checkpoints.md.
"""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from omnimask.engine.sampling_params import FIELD_NAMES
from omnimask.errors import StartupError
from omnimask.tasks.config import TaskConfig, TaskName
from omnimask.tokenizers.magvit import ImageCodecConfig

# Maps the keys of `omnimask.tasks` to the fields of `TaskConfig`.
TASK_CONFIG_KEYS = {
    "drawn_grid": "output_image_grid_size",
    "seen_grid": "input_image_grid_size",
    "picture_steps": "image_steps_by_quality",
    "shortest_transcript": "min_transcript_length",
    "transcript_steps": "transcript_steps_per_token",
    "longest_clip": "max_segment_seconds",
    "least_clip_rows": "min_audio_tokens",
    "shortest_speech": "min_speech_length",
    "codes_per_token": "speech_codes_per_token",
    "longest_sentence": "max_sentence_tokens",
    "longest_opening": "max_first_segment_tokens",
    "text_answer": "text_answer_length",
    "spoken_answer": "spoken_answer_length",
    "opener_share": "speech_start_fraction",
    "single_turn": "single_turn",
    "demo_transcript": "reference_transcript_length",
    "demo_speech": "reference_speech_length",
    "demo_stops": "reference_stops_at_pad",
    "alignment": "guidance_alignment",
    "sampling": "sampling_overrides",
    "fast": "fast_sampling_overrides",
}
# The keys of `omnimask.tasks` whose value is `{task name: {sampling key: value}}`. `TaskConfig` keeps both levels as
# they are stored, and `SamplingParams.from_dict` maps the sampling keys to fields.
PER_TASK_KEYS = ("sampling", "fast")
TASK_NAMES = get_args(TaskName)
# `seed` is set per request and `alignment` per model, so neither is stored per task.
SAMPLING_KEYS = tuple(key for key in FIELD_NAMES if key not in ("seed", "alignment"))
# Maps the keys of `omnimask.image_codec` to the fields of `ImageCodecConfig`.
IMAGE_CODEC_KEYS = {
    "bits": "num_bits",
    "groups": "num_groups",
    "encoder_widths": "encoder_channels",
    "encoder_blocks": "encoder_block_counts",
    "decoder_widths": "decoder_channels",
    "decoder_blocks": "decoder_block_counts",
}


def parse_task_config(section: Mapping[str, Any]) -> TaskConfig:
    """Build a `TaskConfig` from `omnimask.tasks`. Raise `StartupError` for an unknown key."""
    field_values = _translate_keys(section, TASK_CONFIG_KEYS, "omnimask.tasks")
    _validate_sampling_overrides(section)
    return TaskConfig(**field_values)


def serialize_task_config(config: TaskConfig) -> dict[str, Any]:
    """Return the value of `omnimask.tasks` for `config`."""
    section = {key: getattr(config, field_name) for key, field_name in TASK_CONFIG_KEYS.items()}
    _validate_sampling_overrides(section)
    return section


def parse_image_codec_config(section: Mapping[str, Any]) -> ImageCodecConfig:
    """Build an `ImageCodecConfig` from `omnimask.image_codec`. Raise `StartupError` for an unknown key."""
    return ImageCodecConfig(**_translate_keys(section, IMAGE_CODEC_KEYS, "omnimask.image_codec"))


def serialize_image_codec_config(config: ImageCodecConfig) -> dict[str, Any]:
    """Return the value of `omnimask.image_codec` for `config`."""
    return {key: getattr(config, field_name) for key, field_name in IMAGE_CODEC_KEYS.items()}


def _validate_sampling_overrides(tasks_section: Mapping[str, Any]) -> None:
    """Validate the task names and the sampling keys under each of `PER_TASK_KEYS`."""
    for key in PER_TASK_KEYS:
        path = f"omnimask.tasks.{key}"
        overrides_by_task = tasks_section.get(key, {})
        _validate_keys(overrides_by_task, TASK_NAMES, path)
        for task, overrides in overrides_by_task.items():
            _validate_keys(overrides, SAMPLING_KEYS, f"{path}.{task}")


def _translate_keys(section: Mapping[str, Any], field_names: Mapping[str, str], path: str) -> dict[str, Any]:
    _validate_keys(section, field_names, path)
    return {field_names[key]: value for key, value in section.items()}


def _validate_keys(section: object, valid_keys: Collection[str], path: str) -> None:
    if not isinstance(section, Mapping):
        raise StartupError(f"{path} in config.json must be a JSON object, not {section!r}.")
    for key in section:
        if key not in valid_keys:
            raise StartupError(f"Unknown key {path}.{key} in config.json. Valid keys: {', '.join(valid_keys)}.")
