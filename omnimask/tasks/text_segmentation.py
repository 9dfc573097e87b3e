"""Splitting text into sentences, clauses and segments of bounded size, for speech synthesis."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

_ABBREVIATIONS = r"Mr|Mrs|Ms|Dr|St|Prof|Jr|Sr|Mt|Fig|vs|Jan|Feb|Aug|Sep|Sept|Oct|Nov|Dec|[A-HJ-Z]|[a-z]\.[a-z]"
_NOT_AFTER_ABBREVIATION = "".join(rf"(?<!\b{word})" for word in _ABBREVIATIONS.split("|"))
_TERMINATOR = rf"(?:{_NOT_AFTER_ABBREVIATION}\.|[!?])"
_CLOSING_PUNCTUATION = "[\"')\\]\u201d\u2019\u300d]*+"
_CJK_TERMINATORS = "\u3002\uff01\uff1f"
_CJK_CLAUSE_SEPARATORS = "\uff0c\uff1b\uff1a\u3001"

SENTENCE_BOUNDARY_PATTERN = re.compile(
    rf"{_TERMINATOR}{_CLOSING_PUNCTUATION}\s"
    # A terminator that ends the text, except after a digit or single letter ("3.", "e."), where a stream may continue.
    rf"|(?<!\d)(?<!\b[a-z]){_TERMINATOR}{_CLOSING_PUNCTUATION}\Z"
    rf"|[{_CJK_TERMINATORS}]{_CLOSING_PUNCTUATION}"
    # A line break, except before a lower-case letter, which indicates a wrapped line.
    r"|\n(?![a-z])"
)
TERMINAL_PUNCTUATION_PATTERN = re.compile(rf"[.!?{_CJK_TERMINATORS}]{_CLOSING_PUNCTUATION}\s*\Z")
# Split points for an oversized sentence, in order of preference.
SPLIT_PATTERNS = (
    re.compile(rf"(?<=[,;:]\s)|(?<=[{_CJK_CLAUSE_SEPARATORS}])"),  # after a clause
    re.compile(r"(?<=\s)"),  # after whitespace
    re.compile(r"(?<=\W)"),  # after other punctuation
    re.compile(""),  # between any two characters
)
# At least 8 characters, or 3 in Chinese: a shorter clause would finish playing before the next segment is ready.
FIRST_CLAUSE_PATTERN = re.compile(rf".{{8,}}?[,;:]\s|.{{3,}}?[{_CJK_CLAUSE_SEPARATORS}]")


def split_sentences(text: str) -> tuple[list[str], str]:
    """Return the complete sentences of `text`, and the remainder after the last one."""
    offsets = [0, *(match.end() for match in SENTENCE_BOUNDARY_PATTERN.finditer(text))]
    sentences = [text[start:end] for start, end in pairwise(offsets)]
    return sentences, text[offsets[-1] :]


def split_first_clause(sentence: str) -> tuple[str, str]:
    """Return the first clause of `sentence` and the remainder, which is empty if there is only one clause."""
    match = FIRST_CLAUSE_PATTERN.match(sentence)
    offset = match.end() if match else len(sentence)
    return sentence[:offset], sentence[offset:]


def split_to_max_size(
    text: str, get_size: Callable[[str], int], max_size: int, patterns: Sequence[re.Pattern[str]] = SPLIT_PATTERNS
) -> list[str]:
    """Split `text` into segments of at most `max_size`, whose concatenation is `text`.

    The bound is approximate if `get_size` is not additive, as with a token count.
    """
    if not patterns or get_size(text) <= max_size:
        return [text]
    segments = [""]
    remaining_capacity = max_size  # the capacity left in `segments[-1]`
    for part in patterns[0].split(text):
        part_size = get_size(part)
        if part_size > max_size:
            segments += split_to_max_size(part, get_size, max_size, patterns[1:])
            remaining_capacity = max_size - get_size(segments[-1])
        elif part_size > remaining_capacity:
            segments.append(part)
            remaining_capacity = max_size - part_size
        else:
            segments[-1] += part
            remaining_capacity -= part_size
    return [segment for segment in segments if segment]
