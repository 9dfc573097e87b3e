"""Encoding records as token ids, and masking their targets."""

import json
from random import Random

import pytest
import torch
from accelerate import PartialState

from omnimask.loading import NANO_DIRECTORY
from omnimask.records import read_records
from omnimask.tasks.chat_templates import (
    TEXT_TO_IMAGE_INSTRUCTION,
    TRANSCRIPTION_INSTRUCTION,
    NanoChatTemplate,
    OmniDiffusionChatTemplate,
    Turn,
)
from omnimask.tasks.generation import extract_codes
from omnimask.tokenizers.text import BpeTokenizer, WordTokenizer
from omnimask.training.dataset import EncodedRecord, compute_shard_losses, encode_record, mask_targets
from omnimask.training.loss import IGNORE_INDEX, TrainingExample
from omnimask.training.nano.adaptation import apply_serving_format, build_spoken_variant
from omnimask.training.nano.speech_codes import get_speech_codes
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens
from recipes.nano.export import TASK_CONFIG
from tests.support.goldens import AUDIO_PLACEHOLDER_TOKEN_ID, BACKBONE_DIRECTORY

CASES = json.loads((BACKBONE_DIRECTORY / "prompts.json").read_text())["training"]
FIRST_TOKEN_IDS = {"audio_codes": 151688, "image_codes": 168072}
TOKENIZER = WordTokenizer.load(NANO_DIRECTORY)
TEMPLATE = NanoChatTemplate(TOKENIZER)
AUDIO = AudioEmbeddings(torch.zeros(34, 1))
IMAGE = ImageTokens(range(1_024))


class FakeMediaEncoder:
    """The authors' cases specify the number of codes for each file, but not their values."""

    def encode_image(self, path, is_output):
        return range(256) if is_output else IMAGE.codes

    def encode_audio(self, path):
        return AUDIO.embeddings

    def tokenize_speech(self, path):
        return range(25)


def parse_record(record, directory):
    for name in record.get("audios", []) + record.get("images", []):
        (directory / name).touch()
    (directory / "data.jsonl").write_text(json.dumps(record))
    return read_records(directory / "data.jsonl")[0]


def encode_for_nano(question, answer, directory):
    turns = {"system": "Be helpful.", "user": question, "assistant": answer}
    record = {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
    record |= {
        f"{modality}s": [modality] * (question + answer).count(f"<|{modality}|>") for modality in ("audio", "image")
    }
    return encode_record(
        apply_serving_format(parse_record(record, directory), TOKENIZER).turns, TEMPLATE, FakeMediaEncoder()
    )


def expand_golden_entry(entry):
    if isinstance(entry, int):
        return [entry]
    ((modality, count),) = entry.items()
    return (
        [AUDIO_PLACEHOLDER_TOKEN_ID] * count
        if modality == "audio_slots"
        else range(FIRST_TOKEN_IDS[modality], FIRST_TOKEN_IDS[modality] + count)
    )


@pytest.fixture(scope="module")
def chat_template(test_data_directory):
    return OmniDiffusionChatTemplate(BpeTokenizer.load(test_data_directory / "conformance/backbone/tokenizer"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_encoded_records_match_goldens(chat_template, case, tmp_path):
    encoded = encode_record(parse_record(case["record"], tmp_path).turns, chat_template, FakeMediaEncoder())
    assert encoded["ids"].tolist() == [token for entry in case["ids"] for token in expand_golden_entry(entry)]
    assert [list(span) for span in encoded["targets"]] == case["target_spans"]


@pytest.mark.parametrize(
    ("question", "answer", "serving_prompt"),
    [
        (
            "<|image|>\nWhat COLOR is it?",
            "red",
            TEMPLATE.build_chat_prompt([Turn("user", ["what colour is it", IMAGE])]),
        ),
        ("<|image|> <|audio|>", "red", TEMPLATE.build_chat_prompt([Turn("user", [AUDIO, IMAGE])])),
        ("<|audio|>", "red", TEMPLATE.build_chat_prompt([Turn("user", [AUDIO])])),
        ("<|audio|>", "<|image|>", TEMPLATE.build_image_prompt(AUDIO)),
        (f"{TRANSCRIPTION_INSTRUCTION}<|audio|>", "red", TEMPLATE.build_transcription_prompt(AUDIO)),
        (f"{TEXT_TO_IMAGE_INSTRUCTION}A red 7.", "<|image|>", TEMPLATE.build_image_prompt("a red seven")),
    ],
)
def test_nano_training_prompts_equal_serving_prompts(question, answer, serving_prompt, tmp_path):
    encoded = encode_for_nano(question, answer, tmp_path)
    assert encoded["ids"][: encoded["targets"][0][0]].tolist() == serving_prompt.token_ids


def test_target_spans_share_mask_rate_and_padding_has_lower_rate():
    record = EncodedRecord(ids=torch.arange(300) % 38, targets=[(20, 120), (200, 300)], speech=[])
    mask_rates = []
    pad_masks = []
    for seed in range(500):
        example = mask_targets(record, TOKENIZER, Random(seed))
        is_masked = torch.tensor(example.labels) != IGNORE_INDEX
        original_ids = torch.where(is_masked, torch.tensor(example.labels), torch.tensor(example.token_ids))
        assert original_ids[:300].equal(record["ids"]) and set(original_ids[300:].tolist()) == {TOKENIZER.pad_token_id}
        assert is_masked.equal(torch.tensor(example.token_ids) == TOKENIZER.mask_token_id)
        assert not is_masked[:20].any() and not is_masked[120:200].any()
        mask_rates.append([is_masked[20:120].float().mean(), is_masked[200:300].float().mean()])
        pad_masks.append(is_masked[300:])
    mask_rates = torch.tensor(mask_rates)
    assert {len(pad_mask) for pad_mask in pad_masks} == set(range(1, 17))
    assert mask_rates.min() < 0.2 and mask_rates.max() == 1 and mask_rates.T.corrcoef()[0, 1] > 0.9
    assert torch.cat(pad_masks).float().mean() / mask_rates.mean() == pytest.approx(0.6, abs=0.04)


def test_micro_batch_losses_sum_to_batch_mean():
    PartialState(cpu=True)
    random = Random(0)
    examples = [TrainingExample([0] * 1_000, random.choices([IGNORE_INDEX, 1, index], k=1_000)) for index in range(10)]

    def compute_mean_label(batch):
        return (
            torch.tensor([label for example in batch for label in example.labels if label != IGNORE_INDEX])
            .double()
            .mean()
        )

    losses = list(compute_shard_losses(compute_mean_label, examples))
    assert len(losses) == 4 and sum(losses) == pytest.approx(compute_mean_label(examples))


@pytest.mark.parametrize(
    ("question", "answer", "is_speakable"),
    [
        ("where is it", "top left", True),
        (f"{TRANSCRIPTION_INSTRUCTION}<|audio|>", "red", False),
        ("red", "<|image|>", False),
    ],
)
def test_spoken_variants_are_built_only_for_chat_answers(question, answer, is_speakable, tmp_path):
    encoded = encode_for_nano(question, answer, tmp_path)
    variants = [build_spoken_variant(encoded, TEMPLATE, TASK_CONFIG, Random(seed)) for seed in range(40)]
    examples = [example for example in variants if example]
    assert bool(examples) == is_speakable and len(examples) < 20
    for example in examples:
        original_ids = [
            token if label == IGNORE_INDEX else label
            for token, label in zip(example.token_ids, example.labels, strict=True)
        ]
        canvas = original_ids[encoded["targets"][0][0] :]
        assert len(canvas) == TASK_CONFIG.spoken_answer_length and TOKENIZER.decode(canvas) == answer
        assert extract_codes(canvas, TOKENIZER.speech_token_ids) == get_speech_codes(answer)
