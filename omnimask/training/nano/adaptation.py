"""The fine-tuning steps that are specific to nano: prompt normalization, vocabulary extension and spoken answers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from omnimask.checkpoint.weights import CONFIG_FILE, read_json
from omnimask.errors import InputError
from omnimask.models.transformer import Transformer
from omnimask.records import AudioFile, ImageFile, Part, Record, Turn
from omnimask.tasks import chat_templates
from omnimask.tasks.chat_templates import TRANSCRIPTION_INSTRUCTION, ChatTemplate, Prompt
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.text import WordTokenizer, is_word
from omnimask.training.atomic_files import write_json
from omnimask.training.dataset import EncodedRecord
from omnimask.training.loss import TrainingExample
from omnimask.training.nano import scenes
from omnimask.training.nano.examples import ExampleGenerator

INSTRUCTIONS = (  # nano's tokenizer encodes each instruction as one token
    TRANSCRIPTION_INSTRUCTION,
    chat_templates.TEXT_TO_SPEECH_INSTRUCTION,
    chat_templates.TEXT_TO_IMAGE_INSTRUCTION,
)
SPOKEN_VARIANT_PROBABILITY = 0.25


def use_math_attention() -> AbstractContextManager[None]:
    """Select unfused attention, whose backward pass is faster on sequences as short as nano's."""
    return sdpa_kernel(SDPBackend.MATH)


def find_new_words(records: Sequence[Record], tokenizer: WordTokenizer) -> list[str]:
    texts = {_split_instruction(turn)[1] for record in records for turn in record.turns if turn.role != "system"}
    words = {word for text in texts for word in tokenizer.split_words(text) if is_word(word)}
    return sorted(words.difference(tokenizer.words))


def apply_serving_format(record: Record, tokenizer: WordTokenizer) -> Record:
    """Rewrite `record` with exactly the prompts that serving uses, because nano does not generalize across wordings."""
    with record.annotate_errors():
        turns = [Turn(turn.role, [*_format_parts(turn, tokenizer)]) for turn in record.turns if turn.role != "system"]
    system_prompt = _select_system_prompt(turns)
    return replace(record, turns=[Turn("system", [system_prompt]), *turns] if system_prompt else turns)


def build_spoken_variant(
    record: EncodedRecord, chat_template: ChatTemplate, config: TaskConfig, random: Random
) -> TrainingExample | None:
    """With `SPOKEN_VARIANT_PROBABILITY`, return `record` with its last answer in both text and speech.

    If an answer is trained only as text, the model generates incorrect speech for it.
    """
    tokenizer = chat_template.tokenizer
    token_ids = record["ids"].tolist()
    answer_start, answer_stop = record["targets"][-1]
    answer = token_ids[answer_start : answer_stop - 2]  # without the end-of-turn and newline tokens
    text = tokenizer.decode(answer)
    speakable_word_count = sum(word in scenes.WORDS for word in text.split())
    is_speakable = 0 < len(answer) == speakable_word_count <= scenes.MAX_PHRASE_WORDS
    is_transcription = tokenizer.encode(TRANSCRIPTION_INSTRUCTION)[0] in token_ids
    if not is_speakable or is_transcription or random.random() >= SPOKEN_VARIANT_PROBABILITY:
        return None
    prompt = Prompt(token_ids[:answer_start], record["speech"])
    return ExampleGenerator(chat_template, config, {}, random).build_spoken_answer(prompt, text)


def write_extended_vocabulary(base_directory: Path, new_words: Sequence[str], output_directory: Path) -> None:
    """Insert `new_words` after the existing text tokens and shift every later id, so that text ids stay lowest."""
    shift = len(new_words)
    text_tokens = read_json(base_directory / "vocab.json")
    text_tokens |= {word: token_id for token_id, word in enumerate(new_words, len(text_tokens))}
    write_json(output_directory / "vocab.json", text_tokens)

    added_tokens = read_json(base_directory / "added_tokens.json")
    shifted_tokens = {token: token_id + shift for token, token_id in added_tokens.items()}
    write_json(output_directory / "added_tokens.json", shifted_tokens)

    config = read_json(base_directory / CONFIG_FILE)
    config["vocab_size"] += shift
    config["mask_token_id"] += shift
    write_json(output_directory / CONFIG_FILE, config)


def insert_token_rows(transformer: Transformer, new_token_ids: range) -> None:
    """Give each new token a random embedding, and the mean of the text tokens' output weights."""
    embedding = transformer.model.embed_tokens
    head = transformer.lm_head
    start = new_token_ids.start
    noise = torch.randn(len(new_token_ids), embedding.weight.shape[1]).to(embedding.weight)
    embedding_rows = noise * embedding.weight[:start].std()
    head_rows = head.weight[:start].mean(0).expand(len(new_token_ids), -1)
    for module, rows in ((embedding, embedding_rows), (head, head_rows)):
        weight = torch.cat([module.weight[:start], rows, module.weight[start:]])
        module.weight = nn.Parameter(weight, requires_grad=False)


def unfreeze_token_rows(transformer: Transformer, new_token_ids: range) -> None:
    """Train only the new tokens' rows. The others get zero gradients, which AdamW without weight decay ignores."""
    for weight in (transformer.model.embed_tokens.weight, transformer.lm_head.weight):
        gradient_mask = torch.zeros_like(weight[:, :1])
        gradient_mask[new_token_ids.start : new_token_ids.stop] = 1
        weight.requires_grad_().register_hook(gradient_mask.mul)


def _split_instruction(turn: Turn) -> tuple[str, str]:
    """Return the task instruction that starts the turn's text, or "", and the remaining text."""
    text = " ".join(part for part in turn.parts if isinstance(part, str)).strip()
    instruction = next((candidate for candidate in INSTRUCTIONS if text.startswith(candidate.strip())), "")
    return instruction, text.removeprefix(instruction.strip())


def _select_system_prompt(turns: Sequence[Turn]) -> str | None:
    user_parts = [part for turn in turns if turn.role == "user" for part in turn.parts]
    input_types = set(map(type, user_parts))
    if AudioFile not in input_types or TRANSCRIPTION_INSTRUCTION in user_parts:
        return None
    if ImageFile in map(type, turns[-1].parts):
        return chat_templates.SPEECH_TO_IMAGE_SYSTEM_PROMPT
    if ImageFile in input_types:
        return chat_templates.AUDIO_IMAGE_CHAT_SYSTEM_PROMPT
    return chat_templates.AUDIO_CHAT_SYSTEM_PROMPT


def _format_parts(turn: Turn, tokenizer: WordTokenizer) -> Iterator[Part]:
    """Yield the turn's instruction, text, audio and images, in that order and separated by newlines."""
    instruction, text = _split_instruction(turn)
    audio_files = [part for part in turn.parts if isinstance(part, AudioFile)]
    image_files = [part for part in turn.parts if isinstance(part, ImageFile)]
    if audio_files and turn.role == "assistant":
        raise InputError(
            "Nano cannot learn speech in an assistant's turn: its voice is a fixed set of recorded words, and has no "
            "tokenizer. Give the answer as text."
        )
    parts: list[Part] = [*filter(None, [tokenizer.normalize_text(text)]), *audio_files, *image_files]
    if text.strip() and not parts:
        raise InputError(f"Nano reads and writes only words and digits, and {text.strip()[:40]!r} has none.")
    first_prefix = instruction or ("\n" if parts == audio_files else "")
    for index, part in enumerate(parts):
        prefix = "\n" if index else first_prefix
        if prefix:
            yield prefix
        yield part
