"""Encode records once, cache them on disk, and mask their answers anew at each step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress
from pathlib import Path
from random import Random
from typing import TypedDict

import torch
from accelerate import PartialState
from torch import Tensor, nn

from omnimask.errors import InputError
from omnimask.loading.omni_diffusion import OmniDiffusionLoader
from omnimask.media.audio_reader import read_audio
from omnimask.media.image import read_image
from omnimask.records import AudioFile, ImageFile, Part, Record, Turn
from omnimask.tasks import chat_templates
from omnimask.tasks.chat_templates import ChatTemplate, PromptPart
from omnimask.tokenizers import glm_voice_tokenizer
from omnimask.tokenizers.magvit import ImageCodec
from omnimask.tokenizers.pixels import center_crop, image_to_tensor
from omnimask.tokenizers.text import TextTokenizer
from omnimask.training.atomic_files import save_atomically
from omnimask.training.loss import IGNORE_INDEX, TrainingExample, sample_mask, sample_mask_rate
from omnimask.training.trainer import show_progress
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens

MAX_PAD_COUNT = 16  # pad tokens appended after a record's last answer
MICRO_BATCH_TOKENS = 3_072  # tokens per forward pass; a longer record gets a pass of its own
RECORDS_PER_SHARD = 64


class EncodedRecord(TypedDict):
    """A tokenized record. Saved runs contain these keys, so they must not change."""

    ids: Tensor
    targets: list[tuple[int, int]]  # the start and stop index of each answer
    speech: list[Tensor]  # the speech encoder's output for the audio placeholders


class MediaEncoder:
    """Encode a record's media files. Each codec is loaded on first use."""

    def __init__(self, loader: OmniDiffusionLoader, speech_tokenizer_source: str) -> None:
        self.loader = loader
        self.settings = loader.settings
        self.speech_tokenizer_source = speech_tokenizer_source

    @cached_property
    def _image_codec(self) -> ImageCodec:
        return self.loader.load_image_codec()

    @cached_property
    def _speech_encoder(self) -> nn.Module:
        return self.loader.load_speech_encoder()

    @cached_property
    def _speech_tokenizer(self) -> nn.Module:
        directory = self.loader.resolver.resolve_directory(self.speech_tokenizer_source, glm_voice_tokenizer.FILES)
        return glm_voice_tokenizer.load_speech_tokenizer(directory, self.loader.device)

    def encode_image(self, path: Path, is_output: bool) -> list[int]:
        """Return an image's codes, at the resolution of a generated image if `is_output`, or else of a prompt's."""
        with _annotate_errors(path):
            image = read_image(path.read_bytes(), self.settings.max_megapixels)
        config = self.loader.task_config
        grid_size = config.output_image_grid_size if is_output else config.input_image_grid_size
        cropped = center_crop(image, grid_size * self._image_codec.config.downsample_factor)
        return self._image_codec.encode(image_to_tensor(cropped)[None].to(self.loader.device)).flatten().tolist()

    def encode_audio(self, path: Path) -> Tensor:
        """Return the speech encoder's features for audio in a prompt."""
        with _annotate_errors(path):
            samples = read_audio(path.read_bytes(), self.settings.max_prompt_audio_seconds)
        return self._speech_encoder([torch.from_numpy(samples).to(self.loader.device)])[0].cpu()

    def tokenize_speech(self, path: Path) -> list[int]:
        """Return the speech codes for audio in an answer."""
        with _annotate_errors(path):
            samples = read_audio(path.read_bytes(), self.settings.max_prompt_audio_seconds, first_channel=True)
        return self._speech_tokenizer(samples)


@contextmanager
def _annotate_errors(path: Path) -> Iterator[None]:
    """Prefix an InputError with `path`, because a record may have several files."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def encode_record(turns: Sequence[Turn], chat_template: ChatTemplate, media_encoder: MediaEncoder) -> EncodedRecord:
    """Apply the chat template, keeping the order of each turn's parts."""
    tokenizer = chat_template.tokenizer
    token_ids: list[int] = []
    target_spans = []
    audio_features = []
    prompt_turns = []
    for turn in turns:
        if turn.role != "assistant":
            parts = [_encode_prompt_part(part, media_encoder) for part in turn.parts]
            prompt_turns.append(chat_templates.Turn(turn.role, parts))
            continue
        prompt = chat_template.apply_chat_template(prompt_turns)
        prompt_turns = []
        answer = [token for part in turn.parts for token in _encode_answer_part(part, tokenizer, media_encoder)]
        answer += [tokenizer.end_turn_token_id, tokenizer.newline_token_id]
        token_ids += prompt.token_ids + answer
        target_spans.append((len(token_ids) - len(answer), len(token_ids)))
        audio_features += prompt.audio_embeddings
    return EncodedRecord(ids=torch.tensor(token_ids, dtype=torch.int32), targets=target_spans, speech=audio_features)


def _encode_prompt_part(part: Part, media_encoder: MediaEncoder) -> PromptPart:
    match part:
        case AudioFile(path):
            return AudioEmbeddings(media_encoder.encode_audio(path))
        case ImageFile(path):
            return ImageTokens(media_encoder.encode_image(path, is_output=False))
    return part


def _encode_answer_part(part: Part, tokenizer: TextTokenizer, media_encoder: MediaEncoder) -> list[int]:
    match part:
        case AudioFile(path):
            token_ids = [tokenizer.speech_token_ids[code] for code in media_encoder.tokenize_speech(path)]
            return [tokenizer.begin_audio_token_id, *token_ids, tokenizer.end_audio_token_id]
        case ImageFile(path):
            token_ids = [tokenizer.image_token_ids[code] for code in media_encoder.encode_image(path, is_output=True)]
            return [tokenizer.begin_image_token_id, *token_ids, tokenizer.end_image_token_id]
    return tokenizer.encode(part)


@torch.no_grad()
def encode_dataset(
    records: Sequence[Record], chat_template: ChatTemplate, media_encoder: MediaEncoder, cache_directory: Path
) -> list[EncodedRecord]:
    """Encode the shards that `cache_directory` lacks, divided among the processes, and memory-map all of them."""
    process_state = PartialState()
    max_tokens = media_encoder.settings.max_tokens

    def encode_and_validate(record: Record) -> EncodedRecord:
        with record.annotate_errors():
            encoded = encode_record(record.turns, chat_template, media_encoder)
            token_count = len(encoded["ids"])
            if token_count > max_tokens:
                raise InputError(f"The record has {token_count:,} tokens, which exceeds max_tokens={max_tokens}.")
        return encoded

    cache_directory.mkdir(exist_ok=True)
    shards = [
        (cache_directory / f"{start}.pt", records[start : start + RECORDS_PER_SHARD])
        for start in range(0, len(records), RECORDS_PER_SHARD)
    ]
    for path, shard in show_progress(shards[process_state.process_index :: process_state.num_processes], "encoding"):
        if not path.exists():
            save_atomically([encode_and_validate(record) for record in shard], path)
    process_state.wait_for_everyone()
    return [record for path, _ in shards for record in torch.load(path, weights_only=True, mmap=True)]


def mask_targets(record: EncodedRecord, tokenizer: TextTokenizer, random: Random) -> TrainingExample:
    """Append pad tokens, then mask the answers and pads at one sampled rate. At least one token is masked."""
    padded_ids = record["ids"].tolist() + [tokenizer.pad_token_id] * random.randint(1, MAX_PAD_COUNT)
    target_spans = [*record["targets"], (len(record["ids"]), len(padded_ids))]
    target_indices = [index for span in target_spans for index in range(*span)]
    target_ids = [padded_ids[index] for index in target_indices]
    is_masked = sample_mask(target_ids, sample_mask_rate(random), tokenizer.pad_token_id, random)

    token_ids = padded_ids.copy()
    labels = [IGNORE_INDEX] * len(padded_ids)
    for index in list(compress(target_indices, is_masked)) or target_indices[:1]:
        token_ids[index] = tokenizer.mask_token_id
        labels[index] = padded_ids[index]
    return TrainingExample(token_ids, labels, record["speech"])


def compute_shard_losses(
    compute_loss: Callable[[Sequence[TrainingExample]], Tensor], examples: Sequence[TrainingExample]
) -> Iterator[Tensor]:
    """Yield this process's terms of the mean loss over `examples`, one for each packed micro-batch."""
    process_state = PartialState()
    total_weight = sum(example.total_weight for example in examples)
    micro_batches: list[list[TrainingExample]] = []
    token_count = 0
    for example in examples[process_state.process_index :: process_state.num_processes]:
        if not micro_batches or token_count + len(example.token_ids) > MICRO_BATCH_TOKENS:
            micro_batches.append([])
            token_count = 0
        micro_batches[-1].append(example)
        token_count += len(example.token_ids)
    for micro_batch in micro_batches:
        yield compute_loss(micro_batch) * sum(example.total_weight for example in micro_batch) / total_weight
