"""Formatting a transcript as plain text, SubRip or WebVTT."""

import html
import re
from typing import Literal

from omnimask.tasks.transcription import Transcript

TextFormat = Literal["text", "srt", "vtt"]
MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def format_transcript(transcript: Transcript, text_format: TextFormat) -> str:
    if text_format == "text":
        return transcript.text + "\n"
    cues = ["WEBVTT\n\n"] if text_format == "vtt" else []
    for cue_number, segment in enumerate(transcript.segments, 1):
        timing = f"{_format_timestamp(segment.start)} --> {_format_timestamp(segment.end)}"
        text = " ".join(segment.text.split())  # a blank line would end the cue
        if text_format == "vtt":
            cues.append(f"{timing}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{cue_number}\n{timing.replace('.', ',')}\n{_escape_subrip(text)}\n\n")
    return "".join(cues)


def _escape_subrip(text: str) -> str:
    """Insert a zero-width character into anything that would parse as a tag or "-->". SubRip has no escape syntax."""
    return re.sub(r"(?<=[<{])|(?<=--)(?=>)", "\N{WORD JOINER}", text)


def _format_timestamp(seconds: float) -> str:
    """Format `seconds` as HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(seconds * 1_000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1_000:06.3f}"
