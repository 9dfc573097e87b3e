"""Canvas lengths and sampling parameters for each task."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omnimask.engine.sampling_params import GuidanceAlignment, SamplingParams

# These names are stored in checkpoints. "demo_speak" is text-to-speech in the `reference` profile.
TaskName = Literal["transcribe", "speak", "demo_speak", "draw", "draw_from_speech", "text_answer", "spoken_answer"]

SPEECH_CODES_PER_SECOND = 12.5
SPEECH_CODES_PER_LETTER = SPEECH_CODES_PER_SECOND / 14  # English at a moderate speaking rate has 14 letters per second
LETTERS_PER_WIDE_CHARACTER = 3.5  # a Chinese character is one syllable
LETTERS_PER_DIGIT = 6  # the length of "seven "
SPEECH_SPECIAL_TOKEN_COUNT = 5  # begin-of-audio, end-of-audio, end-of-turn, newline and one pad token

_IMAGE_SAMPLING = {"repeat_penalty": 1.2, "position_penalty": 2.0}
# These dictionaries use the stored keys: "cut_head" restricts the LM head to the allowed tokens, "refresh" is the KV
# cache refresh interval, and "threshold" is the confidence above which a position is filled ahead of the schedule.
_FAST_SAMPLING = {"cut_head": True, "quantized": True}
_FAST_TEXT_SAMPLING = _FAST_SAMPLING | {"refresh": 8, "threshold": 0.9}
# The threshold is stricter than tuning on the nano model requires, because a full-size model is expected to be far
# less confident in its speech codes.
_FAST_SPEECH_SAMPLING = _FAST_SAMPLING | {"refresh": 4, "threshold": 0.99}
# Image tokens depend strongly on each other, so their cached keys and values become stale quickly.
_FAST_IMAGE_SAMPLING = _FAST_SAMPLING | {"refresh": 2, "threshold": 0.95}


@dataclass(frozen=True)
class TaskConfig:
    """A model's task settings. The defaults are Omni-Diffusion's, and lengths are in canvas positions.

    A checkpoint overrides them under `omnimask.tasks` in its `config.json`; `loading.stored_config` maps the keys.
    """

    output_image_grid_size: int = 16  # tokens along each side of a generated image
    input_image_grid_size: int = 32  # tokens along each side of an image in a prompt
    image_steps_by_quality: Mapping[str, int] = field(default_factory=lambda: {"low": 10, "medium": 50, "high": 256})
    min_transcript_length: int = 12
    transcript_steps_per_token: float = 0.5
    max_segment_seconds: float = 30.0  # longer audio is transcribed in segments
    min_audio_tokens: int = 1  # prompt tokens that an audio clip takes, however short it is
    min_speech_length: int = 24
    speech_codes_per_token: float = 3.5  # estimated speech codes per text token
    max_sentence_tokens: int = 48  # a longer sentence is synthesized in segments
    max_first_segment_tokens: int = 10  # a longer first segment is split after its first clause
    text_answer_length: int = 64
    spoken_answer_length: int = 128
    speech_start_fraction: float = 0.2  # the position of the begin-of-audio token in a spoken answer's canvas
    single_turn: bool = False  # whether to reduce a conversation to its last question and its last image
    reference_transcript_length: int = 50  # the `reference` profile uses the fixed lengths of the authors' demo
    reference_speech_length: int = 50
    reference_stops_at_pad: bool = False  # whether `reference` stops denoising text at the first pad token
    # Where classifier-free guidance reads the unconditional branch: "released" at the conditional branch's positions,
    # as the authors' code does, and "aligned" at the unconditional branch's own answer positions.
    guidance_alignment: GuidanceAlignment = "released"
    # By task name, the values that differ from the defaults. The keys are those of `SamplingParams.from_dict`.
    sampling_overrides: Mapping[str, Mapping[str, Any]] = field(
        default_factory=lambda: {
            "speak": {"repeat_penalty": 1.2},
            "draw": _IMAGE_SAMPLING,
            "draw_from_speech": _IMAGE_SAMPLING | {"repeat_penalty": 1.5, "guidance": 2.0},
            "spoken_answer": {"repeat_penalty": 1.2},
        }
    )
    # Applied after `sampling_overrides` in the `fast` profile. docs/performance.md has the supporting measurements.
    fast_sampling_overrides: Mapping[str, Mapping[str, Any]] = field(
        default_factory=lambda: {
            "transcribe": _FAST_TEXT_SAMPLING,
            "text_answer": _FAST_TEXT_SAMPLING,
            "speak": _FAST_SPEECH_SAMPLING,
            "spoken_answer": _FAST_SPEECH_SAMPLING,
            "draw": _FAST_IMAGE_SAMPLING,
            "draw_from_speech": _FAST_SAMPLING | {"threshold": 0.995},  # unclear speech tolerates less approximation
        }
    )

    def build_sampling_params(
        self, task: str, default_steps: int, fast: bool, **request_overrides: Any
    ) -> SamplingParams:
        """Merge the task's overrides, then the `fast` profile's, then the `request_overrides` that are not None."""
        values: dict[str, Any] = {"steps": default_steps, "alignment": self.guidance_alignment}
        values |= self.sampling_overrides.get(task, {})
        if fast:
            values |= self.fast_sampling_overrides.get(task, {})
        values |= {name: value for name, value in request_overrides.items() if value is not None}
        return SamplingParams.from_dict(values)

    def estimate_transcript_length(self, prompt_length: int) -> int:
        """Return the initial canvas length for a transcript. The authors use one fifth of the prompt length."""
        return max(prompt_length // 5, self.min_transcript_length)

    def estimate_speech_length(self, text: str, token_count: int) -> int:
        """Return the initial canvas length for synthesizing `text`, which has `token_count` tokens."""
        letter_count = sum(map(_estimate_letter_count, text))
        length_from_letters = math.ceil(letter_count * SPEECH_CODES_PER_LETTER) + SPEECH_SPECIAL_TOKEN_COUNT
        length_from_tokens = int(self.speech_codes_per_token * token_count)
        return max(length_from_tokens, length_from_letters, self.min_speech_length)

    def get_speech_start_index(self, canvas_length: int) -> int:
        """Return the index of the begin-of-audio token in a spoken answer's canvas."""
        return int(canvas_length * self.speech_start_fraction)


# DIFFA-2 fills the most probable positions first ("order"), an equal number per step ("pace"), with factor-based
# parallel decoding ("factor"; see `kernels.reference.commit`).
_DIFFA_SAMPLING = {"order": "probability", "pace": "even", "factor": 1.0}
DIFFA_TASK_CONFIG = TaskConfig(
    min_transcript_length=128,
    transcript_steps_per_token=1,
    min_audio_tokens=65,
    text_answer_length=128,
    reference_transcript_length=128,
    reference_stops_at_pad=True,
    guidance_alignment="aligned",
    sampling_overrides={
        "transcribe": _DIFFA_SAMPLING | {"block_size": 128},
        "text_answer": _DIFFA_SAMPLING | {"block_size": 32},
    },
    fast_sampling_overrides={task: {"quantized": True, "refresh": 8} for task in ("transcribe", "text_answer")},
)


def _estimate_letter_count(character: str) -> float:
    """Return the number of English letters that take as long to pronounce as `character`."""
    if character.isdigit():
        return LETTERS_PER_DIGIT
    return LETTERS_PER_WIDE_CHARACTER if unicodedata.east_asian_width(character) == "W" else 1
