"""Reading and validating JSON Lines datasets."""

import json

import pytest

from omnimask.errors import InputError
from omnimask.records import AudioFile, ImageFile, Turn, read_records


def build_record_line(question="hello", answer="hi", **media_fields):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages, **media_fields}, ensure_ascii=False)


@pytest.fixture
def dataset_path(tmp_path):
    for filename in ("in.wav", "out.wav", "in.png"):
        (tmp_path / filename).touch()
    return tmp_path / "data.jsonl"


def test_paths_are_assigned_to_placeholders_in_order_across_turns(dataset_path, tmp_path):
    dataset_path.write_text(
        build_record_line("<|audio|>\n<|image|>", "A cat.\n<|audio|>", audios=["in.wav", "out.wav"], images=["in.png"])
    )
    (record,) = read_records(dataset_path)
    question, answer = record.turns
    assert question == Turn("user", (AudioFile(tmp_path / "in.wav"), "\n", ImageFile(tmp_path / "in.png")))
    assert answer == Turn("assistant", ("A cat.\n", AudioFile(tmp_path / "out.wav")))


def test_bom_crlf_blank_lines_and_aliases_are_accepted(dataset_path):
    messages = [{"role": "human", "content": "a\u2028b"}, {"role": "gpt", "content": "é"}]
    aliased_line = json.dumps({"conversations": messages, "id": 7}, ensure_ascii=False)
    lines = [build_record_line(audios=None), "", "  ", aliased_line, ""]
    dataset_path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    first, second = read_records(dataset_path)
    assert (first.line_number, second.line_number) == (1, 4)
    assert second.turns == [Turn("user", ("a\u2028b",)), Turn("assistant", ("é",))]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (build_record_line()[:-1].encode(), "one complete JSON object"),
        (b"[]", "one complete JSON object"),
        (b"{}", "messages: Field required"),
        (build_record_line("café").encode("cp1252"), "not UTF-8"),
        (build_record_line().replace("user", "tool").encode(), "messages.0.role"),
        (build_record_line().replace("assistant", "user").encode(), "must end with"),
        (build_record_line("<|audio|>").encode(), "more <|audio|> placeholders"),
        (build_record_line(images=["in.png"]).encode(), "No <|image|> placeholder"),
        (build_record_line(answer="<|image|>", images=["missing.png"]).encode(), "missing.png is not a file"),
    ],
)
def test_invalid_record_error_includes_line_number(dataset_path, line, expected_message):
    dataset_path.write_bytes(build_record_line().encode() + b"\n\n" + line)
    with pytest.raises(InputError) as exc_info:
        read_records(dataset_path)
    assert "data.jsonl, line 3: " in str(exc_info.value)
    assert expected_message in str(exc_info.value)


def test_answer_files_are_optional_when_not_required(dataset_path):
    lines = [build_record_line(answer="<|image|>"), build_record_line(answer="<|audio|>", audios=["missing.wav"])]
    dataset_path.write_text("\n".join(lines))
    records = read_records(dataset_path, require_answer_files=False)
    assert [type(record.turns[-1].parts[0]) for record in records] == [ImageFile, AudioFile]
