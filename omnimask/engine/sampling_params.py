"""The sampling parameters of a request, and the denoising schedule derived from them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from omnimask.errors import InputError

ConfidenceOrder = Literal["entropy", "confidence", "margin", "probability"]
PositionShape = Literal["ramp", "flat"]
FillSchedule = Literal["falling", "even"]  # Dream's schedule and LLaDA's, respectively
GuidanceAlignment = Literal["aligned", "released"]

# Maps the public keys, which appear in checkpoints and requests, to the fields of `SamplingParams`.
FIELD_NAMES = {
    "steps": "steps",
    "order": "order",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "repeat_penalty": "repeat_penalty",
    "position_penalty": "position_penalty",
    "position_shape": "position_shape",
    "block_size": "block_size",
    "guidance": "guidance",
    "alignment": "alignment",
    "seed": "seed",
    "pace": "fill_schedule",
    "factor": "factor",
    "threshold": "threshold",
    "refresh": "cache_refresh_interval",
    "cut_head": "restrict_lm_head",
    "quantized": "quantized",
}

# Inclusive bounds, by public key. The temperature and penalty bounds prevent float32 overflow in the logits.
VALID_RANGES = {
    "steps": (1, 1_000_000),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 1_000_000_000),
    "repeat_penalty": (0.01, 100),
    "position_penalty": (0.01, 100),
    "block_size": (1, 1_000_000),
    "guidance": (0, 100),
    "factor": (0, 1_000_000),
    "threshold": (0, 1),
    "refresh": (1, 1_000_000),
}


@dataclass(frozen=True)
class SamplingParams:
    steps: int
    order: ConfidenceOrder = "entropy"  # the confidence measure that decides which positions are filled first
    temperature: float = 0.0
    top_p: float = 0.9  # 1 disables the filter
    top_k: int = 50  # 0 disables the filter
    repeat_penalty: float = 1.0
    position_penalty: float = 1.0
    position_shape: PositionShape = "ramp"  # "ramp" follows the authors' code, and "flat" their paper
    block_size: int | None = None
    guidance: float = 0.0  # the scale of classifier-free guidance
    # "released" reads the unconditional branch at the conditional branch's positions, as the authors' code does.
    alignment: GuidanceAlignment = "aligned"
    seed: int = 0
    fill_schedule: FillSchedule = "falling"

    # Parallel decoding rules, which fill confident positions ahead of the schedule. See `kernels.reference.commit`.
    factor: float | None = None
    threshold: float | None = None

    # Optimizations that can change the output.
    cache_refresh_interval: int = 1  # passes per full recomputation; the passes in between reuse the KV cache
    restrict_lm_head: bool = False  # compute logits only for the tokens that the masked positions allow
    quantized: bool = False  # use the engine's 8-bit weights, if it has them

    def __post_init__(self) -> None:
        for key, (minimum, maximum) in VALID_RANGES.items():
            value = getattr(self, FIELD_NAMES[key])
            if value is not None and not minimum <= value <= maximum:
                raise InputError(f"{key} must be between {minimum} and {maximum:,}, not {value}.", key)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Build the parameters from a mapping with the public keys in `FIELD_NAMES`."""
        if unknown_keys := values.keys() - FIELD_NAMES.keys():
            raise ValueError(f"Unknown sampling parameters: {', '.join(sorted(unknown_keys))}.")
        return cls(**{FIELD_NAMES[key]: value for key, value in values.items()})


class ScheduleStep(NamedTuple):
    """The position counts of one denoising step."""

    masked_count: int  # masked positions in the whole answer, before the step
    block_masked_count: int  # masked positions in the current block: the leftmost, as earlier blocks are filled
    fill_count: int  # positions that the step fills


def build_schedule(is_masked: Sequence[bool], params: SamplingParams) -> list[ScheduleStep]:
    """Return the counts of every step. They are independent of the model's output, so they need no host sync."""
    answer_length = len(is_masked)
    masked_count = sum(is_masked)
    block_size = params.block_size or answer_length
    schedule = []
    for block_start in range(0, answer_length, block_size):
        block = is_masked[block_start : block_start + block_size]
        block_masked_count = sum(block)
        block_step_count = max(1, min(params.steps, answer_length) * len(block) // answer_length)
        for step_index in range(block_step_count):
            if not block_masked_count:
                break
            remaining_step_count = block_step_count - step_index
            if params.fill_schedule == "even" or remaining_step_count == 1:
                fill_count = -(-block_masked_count // remaining_step_count)  # ceiling division
            else:  # the integer form of a timestep that decreases linearly from 1 to 0.001
                fill_count = max(1, 999 * block_masked_count // (1000 * block_step_count - 999 * step_index))
            schedule.append(ScheduleStep(masked_count, block_masked_count, fill_count))
            masked_count -= fill_count
            block_masked_count -= fill_count
    return schedule


def get_next_step(schedule: Sequence[ScheduleStep], masked_count: int) -> ScheduleStep:
    """Return the remainder of the first step that leaves fewer than `masked_count` masks.

    It is a partial step if the threshold or factor rule has filled positions ahead of the schedule.
    """
    step = schedule[bisect_right(schedule, -masked_count, key=lambda step: step.fill_count - step.masked_count)]
    filled_count = step.masked_count - masked_count
    return ScheduleStep(masked_count, step.block_masked_count - filled_count, step.fill_count - filled_count)
