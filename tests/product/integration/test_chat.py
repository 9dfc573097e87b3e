"""/v1/chat/completions."""

import struct
from base64 import b64decode, b64encode

import numpy as np
import pytest
from openai.types.chat import ChatCompletion
from PIL import ExifTags, Image

from omnimask.server.schemas.responses import ChatCompletionResponse
from omnimask.training.nano import scenes
from tests.support.media import (
    DESCRIPTION,
    SCENE,
    convert_pcm_to_wav,
    encode_image,
    encode_wav,
    get_error_message,
    render_scene,
)
from tests.support.server import build_content_part

URL = "/v1/chat/completions"
AUDIO_OUTPUT_FIELDS = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


def build_user_message(*parts):
    return {"role": "user", "content": [part if isinstance(part, dict) else build_content_part(part) for part in parts]}


def build_image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(data).decode()}"}}


def encode_rotated_image(file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise for display
    options = {} if file_format == "TIFF" else {"quality": 95}
    return encode_image(render_scene().rotate(90), file_format, exif=exif.tobytes(), **options)


def encode_transparent_image(mode):
    """Return a PNG of a black seven on a background whose pixels are red but fully transparent."""
    image = render_scene(scenes.Scene("black", "seven", "red", "top left")).convert("RGBA")
    pixels = np.array(image)
    pixels[..., 3] = np.where(pixels[..., 0] > 120, 0, 255)
    return encode_image(Image.fromarray(pixels) if mode == "RGBA" else Image.fromarray(pixels).quantize(8))


def encode_image_with_mistyped_tag():
    """Return a rotated JPEG whose EXIF XResolution tag has the ASCII type instead of RATIONAL."""
    # Each directory entry is (tag, type, count, value). Type 3 is SHORT and type 2 is ASCII.
    orientation = struct.pack("<HHIH2x", ExifTags.Base.Orientation, 3, 1, 6)
    resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    entries = struct.pack("<H", 2) + orientation + resolution + bytes(4)  # entry count, entries, no next directory
    return encode_image(render_scene().rotate(90), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries, quality=95)


def encode_high_depth_grayscale(dtype=np.uint16, scale=257, file_format="PNG"):
    image = render_scene(scenes.Scene("white", "seven", "black", "top left")).convert("L")
    return encode_image(Image.fromarray(np.asarray(image).astype(dtype) * scale), file_format)


@pytest.mark.parametrize("question", scenes.QUESTIONS)
def test_answers_text_and_spoken_questions(nano, question):
    assert nano.ask(f"{question.capitalize()}?", render_scene()).content == SCENE.answer_question(question)
    message = nano.ask(nano.speak(question), render_scene(), audio_output=True)
    assert message.audio.transcript == nano.transcribe(b64decode(message.audio.data)) == SCENE.answer_question(question)


@pytest.mark.parametrize(
    ("file", "color", "background"),
    [
        pytest.param(encode_rotated_image("JPEG"), "yellow", "blue", id="rotated JPEG"),
        pytest.param(encode_rotated_image("HEIF"), "yellow", "blue", id="rotated HEIF"),
        pytest.param(encode_rotated_image("WEBP"), "yellow", "blue", id="rotated WebP"),
        pytest.param(
            encode_image(render_scene().resize((900, 900)).convert("CMYK"), "JPEG"), "yellow", "blue", id="large CMYK"
        ),
        pytest.param(encode_transparent_image("RGBA"), "black", "white", id="transparent"),
        pytest.param(encode_transparent_image("P"), "black", "white", id="transparent palette"),
        pytest.param(encode_high_depth_grayscale(), "white", "black", id="16-bit grey"),
        pytest.param(encode_high_depth_grayscale(np.float32, 1 / 255, "TIFF"), "white", "black", id="float grey"),
        pytest.param(encode_high_depth_grayscale(np.int32, 257, "TIFF"), "white", "black", id="32-bit grey"),
        pytest.param(encode_image_with_mistyped_tag(), "yellow", "blue", id="a mistyped EXIF tag"),
        pytest.param(encode_rotated_image("TIFF"), "yellow", "blue", id="rotated TIFF"),
    ],
)
def test_image_is_decoded_as_displayed(nano, file, color, background):
    completion = nano.openai.chat.completions.create(
        model="x", messages=[build_user_message("describe the picture", build_image_part(file))]
    )
    assert completion.choices[0].message.content == f"a {color} seven in the top left on a {background} background"


def test_later_turn_refers_to_earlier_image_and_audio_id(nano):
    messages = [{"role": "system", "content": "You are helpful."}, build_user_message("what is this", render_scene())]
    first = nano.http.post(URL, json={"messages": messages, **AUDIO_OUTPUT_FIELDS}).json()
    ChatCompletionResponse.model_validate(first)
    audio = ChatCompletion.model_validate(first).choices[0].message.audio
    messages += [{"role": "assistant", "audio": {"id": audio.id}}, {"role": "user", "content": "where is it"}]
    second = nano.openai.chat.completions.create(model="x", messages=messages)
    assert (audio.transcript, second.choices[0].message.content) == ("seven", "top left")
    assert (second.usage.completion_tokens, second.usage.total_tokens) == (2, second.usage.prompt_tokens + 2)


def test_max_tokens_sets_finish_reason(nano):
    def complete_with_limit(max_tokens):
        (choice,) = nano.openai.chat.completions.create(
            model="x",
            messages=[build_user_message("describe the picture", render_scene())],
            max_completion_tokens=max_tokens,
        ).choices
        return choice.message.content, choice.finish_reason

    assert complete_with_limit(3) == ("a yellow seven", "length")
    assert complete_with_limit(11) == (str(DESCRIPTION), "stop")
    audio = nano.ask("describe the picture", render_scene(), audio_output=True, max_tokens=3).audio
    assert audio.transcript == nano.transcribe(b64decode(audio.data)) == "a yellow seven"


@pytest.mark.parametrize("profile", ["standard", "fast"])
def test_stream_deltas_concatenate_to_full_answer(nano, profile):
    *chunks, usage_chunk = nano.openai.chat.completions.create(
        model="x",
        messages=[build_user_message("describe the picture", render_scene())],
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"profile": profile},
        **AUDIO_OUTPUT_FIELDS,
    )
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.get("content", "") for delta in deltas) == str(DESCRIPTION)
    speech = b"".join(b64decode(delta.get("audio", {}).get("data", "")) for delta in deltas)
    assert nano.transcribe(convert_pcm_to_wav(speech)) == str(DESCRIPTION)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert usage_chunk.usage.completion_tokens > usage_chunk.usage.completion_tokens_details.audio_tokens > 11


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "content": "one"}]}, "requires a user message"),
        ({"messages": [{"role": "tool", "content": "one"}]}, "role"),
        ({"messages": [build_user_message({"type": "file"})]}, "'file'"),
        ({"messages": [build_user_message("why")], "stream": True}, "'why'"),
        ({"messages": [build_user_message("one")], "tools": [{"type": "function"}]}, "tools is not supported"),
        ({"messages": [build_user_message("one")], "tool_choice": "required"}, "tool_choice is not supported"),
        ({"messages": [build_user_message("one")], "n": 2}, "n is not supported"),
        ({"messages": [build_user_message(build_image_part(b"not an image"))]}, "known format"),
        ({"messages": [build_user_message(build_image_part(encode_image(render_scene())[:150]))]}, "cannot be decoded"),
        ({"messages": [build_user_message(Image.new("1", (2_100, 100)))]}, "20:1"),
        ({"messages": [build_user_message(Image.new("1", (9_000, 8_000)))]}, "max_megapixels=64"),
        ({"messages": [build_user_message(*[Image.new("1", (1, 1))] * 200)]}, "max_tokens=8192"),
        (
            {"messages": [build_user_message(*[encode_wav(np.zeros(70_000), 1_000)] * 2)]},
            "max_prompt_audio_seconds=120",
        ),
        ({"messages": [build_user_message("one"), {"role": "assistant", "audio": {"id": "audio_0"}}]}, "expired"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected_and_server_keeps_working(nano, fields, expected_message):
    assert expected_message in get_error_message(nano.http.post(URL, json=fields))
    assert nano.ask("what is this", render_scene()).content == "seven"
