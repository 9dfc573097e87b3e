"""The reader for Omni-Diffusion's dataset format: JSON Lines of conversations, with placeholders for media files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from omnimask.errors import InputError


@dataclass(frozen=True)
class AudioFile:
    path: Path


@dataclass(frozen=True)
class ImageFile:
    path: Path


class MediaField(NamedTuple):
    name: str  # the JSON field that lists the paths
    part_type: type[AudioFile | ImageFile]


Part = str | AudioFile | ImageFile
PLACEHOLDERS = {"<|audio|>": MediaField("audios", AudioFile), "<|image|>": MediaField("images", ImageFile)}
PLACEHOLDER_PATTERN = re.compile(f"({'|'.join(map(re.escape, PLACEHOLDERS))})")
ROLE_ALIASES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Turn:
    role: str  # "system", "user" or "assistant"
    parts: Sequence[Part]  # in their original order; strings are not empty, and keep their whitespace

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Record:
    path: Path
    line_number: int  # 1-based
    turns: Sequence[Turn]  # at least one is a user turn, and the last is an assistant turn

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Prefix the message of any InputError raised in the block with this record's path and line number."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}, line {self.line_number}: {error}") from None


class _RawMessage(BaseModel):
    role: Literal["system", "user", "assistant", "human", "gpt"]
    content: str


class _RawRecord(BaseModel):
    messages: list[_RawMessage] = Field(validation_alias=AliasChoices("messages", "conversations"))
    audios: list[str] | None = None  # data exported from a table has null for an empty cell
    images: list[str] | None = None


def read_records(path: str | PathLike[str], require_answer_files: bool = True) -> list[Record]:
    """Read and validate every record in the file at `path`. Media paths are relative to that file's directory.

    If `require_answer_files` is false, the media files of a record's last turn may be missing or unlisted.
    """
    path = Path(path)
    records = []
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            with Record(path, line_number, turns=()).annotate_errors():
                turns = _build_turns(_parse_line(line), path.parent, require_answer_files)
            records.append(Record(path, line_number, turns))
    if not records:
        raise InputError(f"{path} contains no records.")
    return records


def _parse_line(line: str) -> _RawRecord:
    try:
        return _RawRecord.model_validate_json(line.strip().encode())
    except UnicodeError:
        raise InputError("The text is not UTF-8; save the file in that encoding.") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        if field_path := ".".join(map(str, first_error["loc"])):
            raise InputError(f"{field_path}: {first_error['msg']}.") from None
        message = first_error["msg"].replace("line 1 ", "")  # pydantic's line number is not the file's
        raise InputError(f"{message}. Each line must be one complete JSON object.") from None


def _build_turns(raw_record: _RawRecord, base_directory: Path, require_answer_files: bool) -> list[Turn]:
    """Split each message at its placeholders, and assign the listed paths to the placeholders in order."""
    roles = [ROLE_ALIASES.get(message.role, message.role) for message in raw_record.messages]
    if "user" not in roles or roles[-1] != "assistant":
        raise InputError("A record requires a user turn, and must end with an assistant turn.")
    remaining_paths = {field.name: iter(getattr(raw_record, field.name) or ()) for field in PLACEHOLDERS.values()}

    def resolve_part(segment: str, require_file: bool) -> Part:
        if segment not in PLACEHOLDERS:
            return segment
        field = PLACEHOLDERS[segment]
        relative_path = next(remaining_paths[field.name], "")
        path = base_directory / relative_path
        if require_file and not relative_path:
            raise InputError(f"There are more {segment} placeholders than paths in {field.name}.")
        if require_file and not path.is_file():
            raise InputError(f"{path} is not a file.")
        return field.part_type(path)

    turns = []
    for index, (role, message) in enumerate(zip(roles, raw_record.messages, strict=True)):
        is_answer = index == len(roles) - 1
        require_files = require_answer_files or not is_answer
        segments = filter(None, PLACEHOLDER_PATTERN.split(message.content))
        turns.append(Turn(role, tuple(resolve_part(segment, require_files) for segment in segments)))

    for placeholder, field in PLACEHOLDERS.items():
        unused_path = next(remaining_paths[field.name], None)
        if unused_path is not None:
            raise InputError(f"No {placeholder} placeholder corresponds to {unused_path!r} in {field.name}.")
    return turns
