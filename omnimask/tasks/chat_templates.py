"""Chat templates, one for each model family. A template converts conversation turns to prompt token ids.

The instructions and system prompts are verbatim from the models' training data, including their grammatical errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from torch import Tensor

from omnimask.tokenizers.text import LladaTokenizer, TextTokenizer
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens

TRANSCRIPTION_INSTRUCTION = "Convert the speech to text.\n"
TEXT_TO_SPEECH_INSTRUCTION = "Convert the text to speech.\n"
TEXT_TO_IMAGE_INSTRUCTION = "Generate an image based on the provided text description.\n"
SPEECH_TO_IMAGE_SYSTEM_PROMPT = "Please generate an image based on the input audio."
AUDIO_CHAT_SYSTEM_PROMPT = "Please response the input audio."
AUDIO_IMAGE_CHAT_SYSTEM_PROMPT = "Please response the input audio based on the given image."

DIFFA_SYSTEM_PROMPT = "You are a helpful voice assistant."
DIFFA_TRANSCRIPTION_INSTRUCTION = "Please transcribe the audio to text."
DIFFA_AUDIO_PREFIX = "This is the audio: "
DIFFA_AUDIO_SUFFIX = "<audio>. "  # "<audio>" is plain text, not a special token, and remains in the prompt

PromptPart = str | AudioEmbeddings | ImageTokens


@dataclass(frozen=True)
class Turn:
    """One message of a conversation, with its audio and images already encoded."""

    role: str
    parts: Sequence[PromptPart]


@dataclass
class Prompt:
    token_ids: list[int] = field(default_factory=list)
    # One (token_count, hidden_size) tensor per clip. They replace the audio placeholders in `token_ids`, in order.
    audio_embeddings: list[Tensor] = field(default_factory=list)


class ChatTemplate(ABC):
    """A model family's prompt format. Every prompt ends where the assistant's answer starts."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.tokenizer = tokenizer

    @abstractmethod
    def apply_chat_template(self, turns: Sequence[Turn]) -> Prompt:
        """Format and tokenize `turns`, without adding a system message."""

    @abstractmethod
    def build_chat_prompt(self, turns: Sequence[Turn]) -> Prompt:
        """Build the prompt for a conversation, adding the family's default system message if one applies."""

    @abstractmethod
    def build_transcription_prompt(self, audio: AudioEmbeddings) -> Prompt:
        """Build the speech-to-text prompt."""

    def build_speech_prompt(self, text: str) -> Prompt:
        """Build the text-to-speech prompt. Only families with the "speech" capability implement this."""
        raise NotImplementedError(f"{type(self).__name__} has no text-to-speech prompt.")

    def build_image_prompt(self, description: str | AudioEmbeddings | None) -> Prompt:
        """Build the image generation prompt. Only families with the "images" capability implement this.

        If `description` is None, build the unconditional prompt for classifier-free guidance in speech-to-image.
        """
        raise NotImplementedError(f"{type(self).__name__} has no image generation prompt.")


class OmniDiffusionChatTemplate(ChatTemplate):
    """ChatML, with audio placeholders and image tokens between begin and end tokens."""

    def apply_chat_template(self, turns: Sequence[Turn]) -> Prompt:
        tokenizer = self.tokenizer
        prompt = Prompt()
        items: list[str | int] = []  # text to tokenize, or token ids
        for turn in turns:
            items += [tokenizer.begin_turn_token_id, f"{turn.role}\n"]
            for part in turn.parts:
                match part:
                    case AudioEmbeddings(embeddings):
                        placeholders = [tokenizer.audio_placeholder_token_id] * len(embeddings)
                        items += [tokenizer.begin_audio_token_id, *placeholders, tokenizer.end_audio_token_id]
                        prompt.audio_embeddings.append(embeddings)
                    case ImageTokens(codes):
                        offset = tokenizer.image_token_ids.start
                        image_token_ids = [offset + code for code in codes]
                        items += [tokenizer.begin_image_token_id, *image_token_ids, tokenizer.end_image_token_id]
                    case str():
                        items.append(part)
            items += [tokenizer.end_turn_token_id, "\n"]
        items += [tokenizer.begin_turn_token_id, "assistant\n"]

        # Adjacent strings are tokenized together, because a token such as ".\n" can span two of them.
        for is_text, group in groupby(items, key=lambda item: isinstance(item, str)):
            if is_text:
                prompt.token_ids += tokenizer.encode("".join(map(str, group)))
            else:
                prompt.token_ids += map(int, group)
        return prompt

    def build_chat_prompt(self, turns: Sequence[Turn]) -> Prompt:
        part_types = {type(part) for turn in turns for part in turn.parts}
        formatted_turns = [Turn(turn.role, _arrange_parts(turn.parts)) for turn in turns]
        if AudioEmbeddings in part_types and not _has_system_turn(turns):
            system_prompt = AUDIO_IMAGE_CHAT_SYSTEM_PROMPT if ImageTokens in part_types else AUDIO_CHAT_SYSTEM_PROMPT
            formatted_turns.insert(0, Turn("system", [system_prompt]))
        return self.apply_chat_template(formatted_turns)

    def build_transcription_prompt(self, audio: AudioEmbeddings) -> Prompt:
        return self.apply_chat_template([Turn("user", [TRANSCRIPTION_INSTRUCTION, audio])])

    def build_speech_prompt(self, text: str) -> Prompt:
        return self.apply_chat_template([Turn("user", [TEXT_TO_SPEECH_INSTRUCTION, text])])

    def build_image_prompt(self, description: str | AudioEmbeddings | None) -> Prompt:
        if isinstance(description, str):
            return self.apply_chat_template([Turn("user", [TEXT_TO_IMAGE_INSTRUCTION, description])])
        parts: list[PromptPart] = [] if description is None else ["\n", description]
        return self.apply_chat_template([Turn("system", [SPEECH_TO_IMAGE_SYSTEM_PROMPT]), Turn("user", parts)])


class NanoChatTemplate(OmniDiffusionChatTemplate):
    """Nano is trained on Omni-Diffusion's format. Its tokenizer encodes each instruction as a single token."""


class DiffaChatTemplate(ChatTemplate):
    """LLaDA's chat format, as DIFFA-2 uses it. A turn's audio clips precede its text."""

    tokenizer: LladaTokenizer

    def apply_chat_template(self, turns: Sequence[Turn]) -> Prompt:
        tokenizer = self.tokenizer
        prompt = Prompt([tokenizer.bos_token_id])
        for turn in [*turns, Turn("assistant", [])]:
            clips = [part.embeddings for part in turn.parts if isinstance(part, AudioEmbeddings)]
            text = "\n".join(part for part in turn.parts if part and isinstance(part, str))
            header = [tokenizer.begin_turn_token_id, *tokenizer.encode(turn.role), tokenizer.end_header_token_id]
            prompt.token_ids += [*header, *self._tokenize_content(clips, text), tokenizer.end_turn_token_id]
            prompt.audio_embeddings += clips
        prompt.token_ids.pop()  # the assistant's turn has no end-of-turn token yet
        return prompt

    def build_chat_prompt(self, turns: Sequence[Turn]) -> Prompt:
        if not _has_system_turn(turns):
            turns = [Turn("system", [DIFFA_SYSTEM_PROMPT]), *turns]
        return self.apply_chat_template(turns)

    def build_transcription_prompt(self, audio: AudioEmbeddings) -> Prompt:
        return self.build_chat_prompt([Turn("user", [audio, DIFFA_TRANSCRIPTION_INSTRUCTION])])

    def _tokenize_content(self, clips: Sequence[Tensor], text: str) -> list[int]:
        """Tokenize a turn's content, and insert one audio placeholder for each embedding of each clip."""
        tokenizer = self.tokenizer
        clip_text = DIFFA_AUDIO_PREFIX + DIFFA_AUDIO_SUFFIX
        token_ids = tokenizer.encode("\n\n" + clip_text * len(clips) + text)
        for clip_index in reversed(range(len(clips))):
            preceding_text = "\n\n" + clip_text * clip_index + DIFFA_AUDIO_PREFIX
            offset = len(tokenizer.encode(preceding_text)) - 1  # before the prefix's trailing space
            token_ids[offset:offset] = [tokenizer.audio_placeholder_token_id] * len(clips[clip_index])
        return token_ids


def _has_system_turn(turns: Sequence[Turn]) -> bool:
    return any(turn.role == "system" for turn in turns)


def _arrange_parts(parts: Sequence[PromptPart]) -> list[PromptPart]:
    """Order the parts as in Omni-Diffusion's training data (text, audio, images), separated by newlines.

    A turn that contains only audio starts with a newline, as in the authors' demo.
    """
    ordered_parts = sorted(
        filter(None, parts), key=lambda part: (isinstance(part, ImageTokens), isinstance(part, AudioEmbeddings))
    )
    separated_parts: list[PromptPart] = [item for part in ordered_parts for item in ("\n", part)]
    is_audio_only = all(isinstance(part, AudioEmbeddings) for part in ordered_parts)
    return separated_parts if is_audio_only else separated_parts[1:]
