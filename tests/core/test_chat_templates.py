"""Omni-Diffusion's prompts and canvas lengths, against goldens from the authors' code."""

import json
from random import Random

import pytest
import torch

from omnimask.tasks.chat_templates import OmniDiffusionChatTemplate, Turn
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.text import BpeTokenizer
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens
from tests.support.goldens import AUDIO_PLACEHOLDER_TOKEN_ID, BACKBONE_DIRECTORY

GOLDENS = json.loads((BACKBONE_DIRECTORY / "prompts.json").read_text())
PROMPT_CASES = {case["name"]: case for case in GOLDENS["prompts"]}
FIRST_CONTROL_TOKEN_ID = 151643
BEGIN_TURN_TOKEN_ID = 151644
END_TURN_TOKEN_ID = 151645
FIRST_IMAGE_TOKEN_ID = 168072
AUDIO = AudioEmbeddings(torch.zeros(34, 1))
IMAGE = ImageTokens(range(1_024))
CHAT_MEDIA_BY_CASE = {
    "vqa": [IMAGE],
    "caption": [IMAGE],
    "spoken_qa": [AUDIO],
    "spoken_vqa": [IMAGE, AUDIO],
    "text_chat": [],
}


@pytest.fixture(scope="module")
def tokenizer_directory(test_data_directory):
    return test_data_directory / "conformance/backbone/tokenizer"


@pytest.fixture(scope="module")
def tokenizer(tokenizer_directory):
    return BpeTokenizer.load(tokenizer_directory)


@pytest.fixture(scope="module")
def template(tokenizer):
    return OmniDiffusionChatTemplate(tokenizer)


def build_prompt(template, case_name):
    inputs = PROMPT_CASES[case_name]["input"]
    match case_name:
        case "asr":
            return template.build_transcription_prompt(AUDIO)
        case "tts":
            return template.build_speech_prompt(inputs["text"])
        case "text_to_image":
            return template.build_image_prompt(inputs["text"])
        case "speech_to_image":
            return template.build_image_prompt(AUDIO)
        case "speech_to_image_unconditional":
            return template.build_image_prompt(None)
        case "multi_turn":
            turns = [Turn(message["role"], [message["content"]]) for message in inputs["messages"]]
            return template.build_chat_prompt(turns)
    return template.build_chat_prompt([Turn("user", [*CHAT_MEDIA_BY_CASE[case_name], inputs.get("text", "")])])


def expand_golden_entry(entry):
    """Return the token ids of a golden entry, which is either one id or a run of audio or image tokens."""
    match entry:
        case {"audio_slots": count}:
            return [AUDIO_PLACEHOLDER_TOKEN_ID] * count
        case {"image_codes": count}:
            return range(FIRST_IMAGE_TOKEN_ID, FIRST_IMAGE_TOKEN_ID + count)
    return [entry]


@pytest.mark.parametrize("case_name", PROMPT_CASES)
def test_prompt_token_ids_match_golden(template, case_name):
    expected = [token_id for entry in PROMPT_CASES[case_name]["ids"] for token_id in expand_golden_entry(entry)]
    assert build_prompt(template, case_name).token_ids == expected


@pytest.mark.parametrize("case", GOLDENS["tokenizer"], ids=lambda case: ascii(case["text"]))
def test_text_token_ids_match_golden_except_for_control_tokens(tokenizer, case):
    token_ids = tokenizer.encode(case["text"])
    assert token_ids == case["ids"] or max(case["ids"]) >= FIRST_CONTROL_TOKEN_ID > max(token_ids)
    assert tokenizer.decode(token_ids) == case["decoded"]


def test_user_text_cannot_inject_control_tokens(template, tokenizer_directory):
    control_tokens = list(json.loads((tokenizer_directory / "added_tokens.json").read_text()))
    rng = Random(0)
    for _ in range(100):
        text = "".join(rng.choices([*rng.sample(control_tokens, 3), "<|mask|>", "<|im_end|>", "\n", "a "], k=6))
        token_ids = template.build_speech_prompt(text).token_ids
        control_token_ids = [token_id for token_id in token_ids if token_id >= FIRST_CONTROL_TOKEN_ID]
        assert control_token_ids == [BEGIN_TURN_TOKEN_ID, END_TURN_TOKEN_ID, BEGIN_TURN_TOKEN_ID]


def test_canvas_lengths_follow_reference_formulas_with_minimums():
    config = TaskConfig()
    sentence = PROMPT_CASES["tts"]["input"]["text"]
    assert config.estimate_transcript_length(prompt_length=50) == 12
    assert config.estimate_transcript_length(prompt_length=304) == 60
    assert config.estimate_speech_length("it is a go", token_count=15) == 52
    assert config.estimate_speech_length("Hello.", token_count=2) == 24
    assert config.estimate_speech_length(sentence, token_count=15) >= len(sentence) * 12.5 / 14
    assert config.get_speech_start_index(canvas_length=128) == 25
