"""Model capabilities, under the names that `/v1/models` lists."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from omnimask.errors import InputError
from omnimask.settings import Modality

Capability = Literal["chat", "audio_input", "transcription", "speech", "images", "realtime", "denoise"]


class CapabilityRequirement(NamedTuple):
    modality: Modality  # must be loaded for the capability to be available
    action: str  # the verb phrase in the error message "This model cannot ..."


CAPABILITY_REQUIREMENTS: dict[Capability, CapabilityRequirement] = {
    "chat": CapabilityRequirement(modality="text", action="chat"),
    "audio_input": CapabilityRequirement(modality="speech", action="accept audio input"),
    "transcription": CapabilityRequirement(modality="speech", action="transcribe"),
    "speech": CapabilityRequirement(modality="speech", action="synthesize speech"),
    "images": CapabilityRequirement(modality="image", action="process or generate images"),
    "realtime": CapabilityRequirement(modality="text", action="run a realtime session"),
    "denoise": CapabilityRequirement(modality="text", action="denoise a canvas of token ids"),
}
ALL_CAPABILITIES = tuple(CAPABILITY_REQUIREMENTS)


def validate_capability(capability: Capability, supported_capabilities: Sequence[Capability]) -> None:
    """Raise InputError if `capability` is not in `supported_capabilities`."""
    if capability not in supported_capabilities:
        action = CAPABILITY_REQUIREMENTS[capability].action
        raise InputError(f"This model cannot {action}. Its capabilities are: {', '.join(supported_capabilities)}.")
