"""The stage timings that the codec workers report, end to end on nano."""

import io
from collections import Counter

import pytest
from PIL import Image

GREEN = (41, 171, 71)
BLUE = (41, 81, 221)


@pytest.fixture
def stage_counts(omni):
    counts = Counter()
    with omni.context.stats.subscribe(on_pass=lambda _: None, on_stage=lambda stage, _: counts.update([stage])):
        yield counts


def encode_solid_image(color, file_format):
    buffer = io.BytesIO()
    Image.new("RGB", (90, 70), color).save(buffer, file_format, lossless=True)
    return buffer.getvalue()


def test_image_is_encoded_once_across_questions_and_file_formats(omni, stage_counts):
    question = "what colour is the background"
    assert omni.ask(question, image=encode_solid_image(GREEN, "PNG")) == "green"
    omni.ask("what is this", image=encode_solid_image(GREEN, "PNG"))
    assert omni.ask(question, image=encode_solid_image(GREEN, "WEBP")) == "green"
    assert stage_counts["image_encoder"] == 1
    assert omni.ask(question, image=encode_solid_image(BLUE, "PNG")) == "blue"
    assert stage_counts["image_encoder"] == 2


def test_every_speech_stage_is_timed(omni, stage_counts):
    assert omni.transcribe(omni.speak("red seven").encode()) == "red seven"
    assert [stage_counts[stage] for stage in ("speech_decoder", "voice_activity", "speech_encoder")] == [1, 1, 1]
