"""Options and arguments that several commands share.

An option that is a setting defaults to `None`, so that its environment variable or the default in `Settings` applies.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

Seed = Annotated[int | None, typer.Option(help="Makes sampling reproducible.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write; its suffix selects the format. - is standard output.")
]
Audio = Annotated[Path | None, typer.Option(help="An audio file to use instead of the text; - is standard input.")]
Text = Annotated[str | None, typer.Argument(help="The prompt, or - to read standard input.")]


def _build_option(description: str, default: str) -> Any:
    return typer.Option(help=description, show_default=default)


Model = Annotated[str | None, _build_option("A hub id, a directory, or nano.", "lijiang/Omni-Diffusion")]
Device = Annotated[str | None, _build_option("cpu, cuda or cuda:N.", "a GPU if any")]
Dtype = Annotated[str | None, _build_option("float32, bfloat16 or float16.", "the model's")]
Kernels = Annotated[str | None, _build_option("auto, triton or torch.", "auto")]
Profile = Annotated[str | None, _build_option("standard, reference or fast.", "standard")]
Modalities = Annotated[str | None, _build_option("The modalities to load.", "text,speech,image")]
ImageCodec = Annotated[str | None, _build_option("A hub id or a directory.", "showlab/magvitv2")]
SpeechDecoder = Annotated[str | None, _build_option("A hub id or a directory.", "zai-org/glm-4-voice-decoder")]
SpeechFrontend = Annotated[
    str | None, _build_option("A hub id or a directory with am.mvn.", "FunAudioLLM/SenseVoiceSmall")
]
SpeechEncoder = Annotated[str | None, _build_option("Whisper: a hub id or a directory.", "the model's")]
Backbone = Annotated[
    str | None, _build_option("DIFFA-2's LLaDA backbone: a hub id or a directory.", "GSAI-ML/LLaDA-8B-Instruct")
]
