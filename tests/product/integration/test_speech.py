"""/v1/audio/speech and its websocket."""

import struct
from base64 import b64decode

import numpy as np
import pytest

from tests.support.media import convert_pcm_to_wav, decode_audio, get_error_message, parse_sse_events
from tests.support.server import receive_until, send_event

URL = "/v1/audio/speech"
SENTENCES = "One, two, three. A red circle! Four five six?"
EXPECTED_TRANSCRIPT = "one two three a red circle four five six"


def synthesize_samples(nano, text, **fields):
    return np.frombuffer(nano.speak(text, "pcm", **fields), "<i2") / 32_768


def join_audio_frames(messages):
    return b"".join(frame for frame in messages if isinstance(frame, bytes))


def get_event_types(messages):
    return [event["type"] for event in messages if isinstance(event, dict)]


@pytest.mark.parametrize("file_format", ["mp3", "opus", "aac", "flac", "wav"])
@pytest.mark.parametrize("text", ["seven eight nine", "Seven. Eight. Nine."])
def test_every_format_contains_complete_audio(nano, file_format, text):
    data = nano.speak(text, file_format)
    assert nano.transcribe(data) == "seven eight nine"
    assert -1 <= len(decode_audio(data)) - len(synthesize_samples(nano, text)) < 2_400  # lossy encoders add padding


def test_default_format_is_mp3_and_header_names_model(nano):
    response = nano.http.post(
        URL, json={"input": "two", "voice": {"id": "any"}, "model": "gpt-4o-mini-tts", "speed": None}
    )
    assert (response.headers["content-type"], response.headers["x-model"]) == ("audio/mpeg", "nano")
    assert nano.transcribe(response.content) == "two"


def test_pcm_is_24_khz_and_concatenates_sentences(nano):
    full_samples = synthesize_samples(nano, SENTENCES)
    sentence_samples = [synthesize_samples(nano, text) for text in ("one two three", "a red circle", "four five six")]
    assert nano.transcribe(convert_pcm_to_wav(nano.speak(SENTENCES, "pcm"))) == EXPECTED_TRANSCRIPT
    np.testing.assert_allclose(full_samples, np.concatenate(sentence_samples), atol=0.002)


def test_wav_has_one_header_with_exact_sizes_unless_streamed(nano):
    buffered = nano.speak("one two")
    streamed = nano.speak(SENTENCES)
    assert struct.unpack_from("<I", buffered, 4)[0] == len(buffered) - 8
    (data_size,) = struct.unpack_from("<I", buffered, buffered.index(b"data") + 4)
    assert data_size == 2 * len(synthesize_samples(nano, "one two"))
    assert streamed.count(b"RIFF") == 1
    assert streamed[4:8] == streamed[streamed.index(b"data") + 4 :][:4] == b"\xff" * 4


@pytest.mark.parametrize("speed", [0.25, 0.8, 2, 4])
def test_speed_changes_duration_but_not_pitch(nano, speed):
    def compute_median_frequency(samples):
        power = np.abs(np.fft.rfft(samples)) ** 2
        return np.fft.rfftfreq(len(samples), 1 / 24_000)[np.searchsorted(power.cumsum(), power.sum() / 2)]

    text = "one nine one nine one nine one nine"
    baseline = synthesize_samples(nano, text)
    stretched = synthesize_samples(nano, text, speed=speed)
    assert len(stretched) == pytest.approx(len(baseline) / speed, rel=0.05)
    assert compute_median_frequency(stretched) == pytest.approx(compute_median_frequency(baseline), rel=0.12)


def test_long_unpunctuated_text_keeps_all_words_at_constant_rate(nano):
    words = ["three", "one", "four", "one", "five", "nine", "two", "six"] * 14
    assert len(" ".join(words)) > 425
    seconds = len(synthesize_samples(nano, " ".join(words))) / 24_000
    # Each word takes 0.48 seconds, and each of the 11 segments starts with 0.164 seconds of silence.
    assert seconds == pytest.approx(0.48 * len(words) + 0.164 * 11, abs=0.01)


def test_sse_audio_matches_plain_audio(nano):
    request = {"input": SENTENCES, "response_format": "pcm", "stream_format": "sse"}
    *deltas, done = parse_sse_events(nano.http.post(URL, json=request, headers={"Accept": "application/octet-stream"}))
    assert {event["type"] for event in deltas} == {"speech.audio.delta"}
    assert b"".join(b64decode(event["audio"]) for event in deltas) == nano.speak(SENTENCES, "pcm")
    assert (done["type"], done["usage"]["input_tokens"]) == ("speech.audio.done", 9)


def test_fast_profile_matches_standard_audio(nano):
    np.testing.assert_allclose(
        synthesize_samples(nano, SENTENCES, profile="fast"), synthesize_samples(nano, SENTENCES), atol=0.001
    )


def test_text_normalization_handles_case_digits_and_spelling(nano):
    assert nano.speak("What COLOR is it, 42") == nano.speak("what colour is it four two")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"input": "One. Two. A purple circle."}, "'purple'. It knows: red, green"),
        ({"input": " ... "}, "no words"),
        ({"input": "one " * 5_001}, "max_speech_characters=20000"),
        ({"input": "one", "speed": 4.5}, "speed"),
        ({"input": "one", "response_format": "midi"}, "response_format"),
        ({}, "input"),
    ],
)
def test_invalid_request_is_rejected(nano, fields, expected_message):
    assert expected_message in get_error_message(nano.http.post(URL, json=fields))


def test_websocket_synthesizes_sentence_before_input_ends(nano):
    with nano.open_websocket() as connection:
        for text in ("One tw", "o three. A red"):
            send_event(connection, "input.text", text=text)
        start, *frames, done = receive_until(connection, "audio.done")
        assert (start["sentence_index"], start["sentence_text"], start["sample_rate"]) == (0, "One two three.", 24_000)
        assert done["total_bytes"] == len(join_audio_frames(frames))
        assert nano.transcribe(convert_pcm_to_wav(join_audio_frames(frames))) == "one two three"

        send_event(connection, "input.text", text=" circle")
        send_event(connection, "input.done")
        later_messages = receive_until(connection, "session.done")
        assert (later_messages[0]["sentence_index"], later_messages[-1]["total_sentences"]) == (1, 2)
        assert nano.transcribe(convert_pcm_to_wav(join_audio_frames(later_messages))) == "a red circle"


def test_websocket_continues_after_errors_and_cancel(nano):
    with nano.open_websocket() as connection:
        for message in ("{", '{"type": "dance"}', '{"type": "input.text", "text": "Purple. "}', b"\xff"):
            connection.send(message)
            assert get_event_types(receive_until(connection, "error")) == ["error"]
        send_event(connection, "input.text", text="One two three four five six. " * 300)
        before_cancel = receive_until(connection, "audio.start")
        send_event(connection, "input.cancel")
        cancelled_messages = before_cancel + receive_until(connection, "session.done")
        event_types = get_event_types(cancelled_messages)
        assert event_types.count("audio.start") == event_types.count("audio.done") < 300

        send_event(connection, "session.config", response_format="wav")
        send_event(connection, "input.text", text="nine")
        send_event(connection, "input.done")
        after_cancel = receive_until(connection, "session.done")
        assert get_event_types(after_cancel) == ["audio.start", "audio.done", "session.done"]
        assert nano.transcribe(join_audio_frames(after_cancel)) == "nine"


def test_websocket_close_flushes_pending_text(nano):
    with nano.open_websocket() as connection:
        send_event(connection, "input.text", text="One. Two")
        send_event(connection, "session.close")
        assert nano.transcribe(convert_pcm_to_wav(join_audio_frames(list(connection)))) == "one two"
