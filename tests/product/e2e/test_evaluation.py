import json
from itertools import product

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from omnimask.cli import app
from omnimask.errors import CutShortError, InputError, StartupError
from omnimask.evaluation.dataset import read_cases
from omnimask.evaluation.metrics import Scorer
from omnimask.evaluation.reference_models import Clip, Whisper
from omnimask.evaluation.text_normalization import TextNormalizer
from omnimask.loading import NANO_DIRECTORY
from omnimask.tasks.chat_templates import (
    TEXT_TO_IMAGE_INSTRUCTION,
    TEXT_TO_SPEECH_INSTRUCTION,
    TRANSCRIPTION_INSTRUCTION,
)
from omnimask.tokenizers.text import DIGIT_WORDS
from tests.support.goldens import BACKBONE_DIRECTORY
from tests.support.media import DESCRIPTION, render_scene

WHISPER_SOURCE = "openai/whisper-base"
CPU = torch.device("cpu")


def build_record(prompt, answer, **media_files):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return {"messages": messages, **media_files}


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_eval(data_path, *options, model="nano", expected_exit_code=0):
    arguments = ["eval", data_path, "--model", model, "--whisper", WHISPER_SOURCE, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.stderr
    return result


@pytest.fixture(scope="module")
def normalizer():
    return TextNormalizer(WHISPER_SOURCE)


@pytest.fixture(scope="module")
def media_directory(omni, tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    for name, text in {"digits": "four two seven", "question": "where is it", "description": DESCRIPTION}.items():
        omni.speak(str(text)).save(directory / f"{name}.flac")
    render_scene().save(directory / "image.png")
    return directory


@pytest.fixture(scope="module")
def clip_source(tmp_path_factory):
    """The directory of a tiny CLIP with random weights, which exercises the code but does not measure quality."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel, CLIPProcessor, CLIPTokenizer

    directory = tmp_path_factory.mktemp("clip")
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{character}</w>" for character in alphabet), "<|startoftext|>", "<|endoftext|>"]
    encoder_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vocab_config = {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = CLIPConfig(text_config=encoder_config | vocab_config, vision_config=encoder_config, projection_dim=8)
    torch.manual_seed(0)
    CLIPModel(config).save_pretrained(directory)
    tokenizer = CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    CLIPProcessor(CLIPImageProcessorPil(), tokenizer).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("digit_count", [1, 2, 3])
def test_digits_normalize_identically_in_every_format(normalizer, digit_count):
    for digits in product("0123456789", repeat=digit_count):
        digit_words = [DIGIT_WORDS[int(digit)] for digit in digits]
        texts = [" ".join(digit_words), ", ".join(digit_words).title()]
        texts += [separator.join(digits) for separator in ("", ", ", "-", ". ")]
        for text in texts:
            assert normalizer.split_words(f"{text}.") == list(digits)


@pytest.mark.parametrize(
    ("expected", "actual", "error_count", "word_count"),
    [
        ("MISTER GREY WON'T SEE THE COLOUR", "Mr. Gray won\u2019t see the color.", 0, 7),
        ("twenty one in the centre", "21 in the center", 0, 5),
        ("one two three four", "1244", 1, 4),
        ("one two three", "1.2.3", 0, 3),
        ("a red circle", "", 3, 3),
        ("", "thank you", 2, 0),
        ("今天很好。", "今天不好", 1, 4),
    ],
)
def test_word_error_count(normalizer, expected, actual, error_count, word_count):
    assert normalizer.count_word_errors(expected, actual) == (error_count, word_count)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [("a cat", "The cat."), ("7", "seven"), ("Yes", "Yes, it is."), ("(A)", "a"), ("-5", "minus five")],
)
def test_equivalent_answers_match(normalizer, expected, actual):
    assert normalizer.is_matching_answer(expected, actual)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [("cat", "not a cat"), ("no", "nobody"), ("(A)", "(B)"), ("A", "the"), ("-5", "5"), ("3.5", "35"), ("+", "?")],
)
def test_different_answers_do_not_match(normalizer, expected, actual):
    assert not normalizer.is_matching_answer(expected, actual)


def test_task_is_inferred_from_record(tmp_path):
    examples = json.loads((BACKBONE_DIRECTORY / "prompts.json").read_bytes())["training"]
    records = [example["record"] for example in examples]
    (tmp_path / "in.wav").touch()
    (tmp_path / "in.png").touch()
    cases = read_cases(write_records(tmp_path / "data.jsonl", *records))
    assert [(case.task, case.expected) for case in cases] == [
        ("asr", "good morning"),
        ("tts", "Good morning."),
        ("text_to_image", "A red lighthouse on a cliff at dawn."),
        ("speech_to_image", ""),
        ("vqa", "It is a cat."),
        ("qa", "Eleven."),
    ]
    with pytest.raises(InputError, match="line 2: The answer has no text"):
        read_cases(write_records(tmp_path / "data.jsonl", records[0], build_record("Say hello.", "<|audio|>")))


def test_every_metric_is_reported_for_each_profile(media_directory, clip_source, tmp_path):
    data_path = write_records(
        media_directory / "all_tasks.jsonl",
        build_record(TRANSCRIPTION_INSTRUCTION + "<|audio|>", "4, 2, 7.", audios=["digits.flac"]),
        build_record(TRANSCRIPTION_INSTRUCTION + "<|audio|>", "four two seven nine nine", audios=["digits.flac"]),
        build_record(TEXT_TO_SPEECH_INSTRUCTION + "The background is blue.", "<|audio|>"),
        build_record(TEXT_TO_SPEECH_INSTRUCTION + "Not nano's words, these.", "<|audio|>"),
        build_record("What is this?\n<|image|>", "7", images=["image.png"]),
        build_record("What colour is it?\n<|image|>", "red", images=["image.png"]),
        build_record("<|audio|>\n<|image|>", "Top left.\n<|audio|>", audios=["question.flac"], images=["image.png"]),
        build_record("a red circle", "a red circle"),
        build_record(TEXT_TO_IMAGE_INSTRUCTION + str(DESCRIPTION), "<|image|>"),
    )
    answers_path = tmp_path / "answers.jsonl"
    result = run_eval(data_path, "--json", "--clip", clip_source, "--answers", answers_path)
    report = json.loads(result.stdout)
    assert list(report) == ["standard", "fast"]

    standard = report["standard"]
    assert standard["wer"] == 2 / 8
    assert standard["tts_wer"] == 5 / 9
    assert standard["vqa_accuracy"] == 2 / 3
    assert standard["qa_accuracy"] == 1
    expected_similarity = Clip(clip_source, CPU).compute_similarity(render_scene(), str(DESCRIPTION))
    assert standard["clip_t"] == pytest.approx(expected_similarity, abs=0.02)

    assert standard["tasks"]["text_to_image"]["passes"] <= 50
    assert standard["passes"] > 1
    assert standard["seconds"] > 0
    assert 0 < report["fast"]["flops"] < standard["flops"]
    assert not standard["quantized"]
    assert ("with 8-bit" in result.stderr) == report["fast"]["quantized"]

    assert standard["records"] == 9
    assert standard["failed"] == 1
    assert standard["failures"][0]["line"] == 4
    assert "line 4" in result.stderr
    assert "does not know the word" in result.stderr

    answers = [json.loads(line) for line in answers_path.read_text().splitlines()]
    assert len(answers) == 18
    assert answers[5].items() >= {"line": 6, "answer": "yellow", "points": 0}.items()


def test_truncated_output_is_scored_as_empty(media_directory):
    record = build_record(TRANSCRIPTION_INSTRUCTION + "<|audio|>", "one two", audios=["digits.flac"])
    (case,) = read_cases(write_records(media_directory / "truncated.jsonl", record))
    scorer = Scorer({"asr"}, WHISPER_SOURCE, clip_source="unused", device=CPU)
    score = scorer.score_output(case, CutShortError("Truncated.", "one two"))
    assert score.numerator == score.denominator == 2
    assert score.error == "Truncated."


def test_librispeech_directory_is_evaluated(media_directory, tmp_path):
    for speaker_id, transcript in ((19, "FOUR TWO SEVEN"), (26, "FOUR TWO")):
        chapter_directory = tmp_path / f"test-clean/{speaker_id}/198"
        chapter_directory.mkdir(parents=True)
        (chapter_directory / f"{speaker_id}-198-0000.flac").symlink_to(media_directory / "digits.flac")
        (chapter_directory / f"{speaker_id}-198.trans.txt").write_text(f"{speaker_id}-198-0000 {transcript}\n")
    _, row = run_eval(tmp_path, "--profile", "standard").stdout.splitlines()
    assert row.split()[:6] == ["standard", "asr", "wer", "20.00%", "2", "0"]


def test_guidance_alignments_are_evaluated_separately(media_directory, clip_source, tmp_path):
    config = json.loads((NANO_DIRECTORY / "config.json").read_bytes())
    config["omnimask"]["tasks"]["sampling"]["draw_from_speech"]["guidance"] = 2.0
    (tmp_path / "config.json").write_text(json.dumps(config))
    for path in NANO_DIRECTORY.iterdir():
        if path.name != "config.json":
            (tmp_path / path.name).symlink_to(path)

    record = build_record("<|audio|>", "<|image|>", audios=["description.flac"])
    data_path = write_records(media_directory / "speech_to_image.jsonl", record)
    options = ["--alignment", "released", "--alignment", "aligned", "--profile", "standard", "--steps", 4]
    report = json.loads(run_eval(data_path, "--json", "--clip", clip_source, *options, model=tmp_path).stdout)
    assert list(report) == ["standard/released", "standard/aligned"]
    assert report["standard/released"]["speech_clip_t"] != report["standard/aligned"]["speech_clip_t"]


def test_invalid_input_is_reported_before_model_is_loaded(media_directory, tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    data_path = write_records(
        tmp_path / "data.jsonl",
        build_record("a red circle", "<|image|>"),
        build_record("<|audio|>", "one", audios=["bad.wav"]),
    )
    for options, expected_message in [
        ((), f"line 2: {tmp_path / 'bad.wav'}: The audio cannot be decoded"),
        (("--task", "asr"), "no asr records"),
        (("--task", "text_to_image", "--clip", media_directory), "Set --clip"),
        (("--answers", data_path), "must be a new file"),
    ]:
        # `tmp_path` is not a model, so loading it would fail with a different message.
        result = run_eval(data_path, "--json", *options, model=tmp_path, expected_exit_code=1)
        assert result.stdout == ""
        assert expected_message in result.stderr


def test_reference_model_of_wrong_architecture_is_rejected():
    with pytest.raises(StartupError, match="--clip"):
        Clip(WHISPER_SOURCE, CPU)


def test_whisper_transcribes_beyond_thirty_seconds(omni):
    first_speech = omni.speak("the background is blue")
    last_speech = omni.speak("describe the picture")
    silence = np.zeros(30 * first_speech.sample_rate, np.float32)
    samples = np.concatenate([first_speech.samples, silence, last_speech.samples])
    transcript = Whisper(WHISPER_SOURCE, CPU).transcribe(samples, first_speech.sample_rate).lower()
    assert "background" in transcript
    assert "picture" in transcript
