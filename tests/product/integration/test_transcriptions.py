"""/v1/audio/transcriptions."""

import re
from random import Random

import numpy as np
import pytest
from openai.types.audio import TranscriptionVerbose

from omnimask.media.audio_reader import read_audio
from omnimask.server.schemas.responses import TranscriptionResponse
from omnimask.tokenizers.text import DIGIT_WORDS
from tests.support.media import decode_audio, encode_audio, encode_wav, get_error_message, parse_sse_events

TEXT = "a green square on a black background"
URL = "/v1/audio/transcriptions"
# Each function encodes mono samples `x` at 24 kHz as an audio file.
FILE_ENCODERS = {
    "wav, 8 kHz": lambda x: encode_audio(x, "wav", "pcm_s16le", 8_000),
    "wav, float at 96 kHz": lambda x: encode_audio(x, "wav", "pcm_f32le", 96_000),
    "wav, 24-bit 5.1": lambda x: encode_audio(x, "wav", "pcm_s24le", layout="5.1"),
    "wav, mu-law": lambda x: encode_audio(x, "wav", "pcm_mulaw", 8_000),
    "wav, streamed with no sizes": lambda x: encode_audio(x, "wav", "pcm_s16le", live=True),
    "wav, one channel silent": lambda x: encode_wav(np.stack([0 * x, x], 1)),
    "wav, very quiet": lambda x: encode_wav(x / 100),
    "wav, with a DC offset": lambda x: encode_wav(x / 2 + 0.2),
    "wav, one channel inverted": lambda x: encode_wav(np.stack([x, -x], 1)),
    "wav, quiet after a loud click": lambda x: encode_wav(
        np.concatenate([np.resize([1.0, 1, 1, -1, -1, -1], 600), x / 30])
    ),
    "wav, longer than its header says": lambda x: (
        encode_wav(x)[:40] + (4_096).to_bytes(4, "little") + encode_wav(x)[44:]
    ),
    "wav, two concatenated": lambda x: encode_wav(x[:30_000]) + encode_wav(x[30_000:]),
    "flac": lambda x: encode_audio(x, "flac", "flac", 44_100, "stereo"),
    "mp3": lambda x: encode_audio(x, "mp3", "libmp3lame", 48_000, "stereo"),
    "mp3, with junk at its end": lambda x: encode_audio(x, "mp3", "libmp3lame") + b"TAG" + bytes(range(200)),
    "ogg": lambda x: encode_audio(x, "ogg", "libopus"),
    "webm, with no duration": lambda x: encode_audio(x, "webm", "libopus", live=True),
    "m4a, index last": lambda x: encode_audio(x, "ipod", "aac", 44_100),
    "mp4, in fragments as Safari's": lambda x: encode_audio(
        x, "mp4", "aac", live=True, movflags="frag_keyframe+empty_moov"
    ),
}


@pytest.fixture(scope="module")
def speech(nano):
    return decode_audio(nano.speak(TEXT))


@pytest.fixture(scope="module")
def long_recording(nano):
    """About a minute of audio with pauses between phrases, and its transcript."""
    random = Random(0)
    phrases = [" ".join(random.choices(DIGIT_WORDS, k=random.randint(2, 4))) for _ in range(26)]
    clips = [np.pad(decode_audio(nano.speak(phrase)), (0, random.randint(9_000, 20_000))) for phrase in phrases]
    return np.concatenate(clips), " ".join(phrases)


@pytest.mark.parametrize("file_type", FILE_ENCODERS)
def test_file_format_is_detected_from_content(nano, speech, file_type):
    file = ("recording.mp3", FILE_ENCODERS[file_type](speech), "text/plain")
    assert nano.openai.audio.transcriptions.create(model="gpt-4o-transcribe", file=file, language="en").text == TEXT


def test_concatenated_mp3_files(nano):
    first, second = (decode_audio(nano.speak(text)) for text in ("one two", "three four"))
    concatenated = encode_audio(first, "mp3", "libmp3lame", 44_100) + encode_audio(second, "mp3", "libmp3lame", 44_100)
    assert nano.transcribe(concatenated) == "one two three four"


def test_trailing_wav_tags_are_not_decoded_as_audio(speech):
    tagged = encode_wav(speech) + b"LIST" + (9_000).to_bytes(4, "little") + b"INFO" + b"x" * 8_996
    np.testing.assert_array_equal(read_audio(tagged, 60), read_audio(encode_wav(speech), 60))


def test_accuracy_on_recorded_digits(nano, test_data_directory):
    paths = sorted((test_data_directory / "samples/digits").glob("*.wav"))
    is_correct = [nano.transcribe(path.read_bytes()) == DIGIT_WORDS[int(path.name[0])] for path in paths]
    assert np.mean(is_correct) >= 0.9


@pytest.mark.parametrize("noise_std", [0, 0.001, 0.1])
@pytest.mark.parametrize("seconds", [0.001, 2, 20])
def test_silence_and_noise_produce_no_text(nano, noise_std, seconds):
    assert nano.transcribe(encode_wav(np.random.default_rng(0).normal(0, noise_std, int(24_000 * seconds)))) == ""


def test_long_recording_has_each_word_once(nano, long_recording):
    samples, text = long_recording
    assert nano.transcribe(encode_audio(samples, "ipod", "aac", 44_100)) == text


def test_verbose_json_fields_match_audio(nano, long_recording):
    samples, text = long_recording
    body = nano.http.post(URL, files={"file": encode_wav(samples)}, data={"response_format": "verbose_json"}).json()
    TranscriptionResponse.model_validate(body)
    verbose = TranscriptionVerbose.model_validate(body)
    assert verbose.duration == pytest.approx(len(samples) / 24_000, abs=0.001)
    assert " ".join(segment.text for segment in verbose.segments) == verbose.text == text
    times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    for segment in verbose.segments:
        assert -0.5 < segment.avg_logprob < 0
        assert segment.no_speech_prob < 0.5
    segment = verbose.segments[3]
    segment_samples = samples[int(24_000 * segment.start) : int(24_000 * segment.end)]
    assert nano.transcribe(encode_wav(segment_samples)) == segment.text


@pytest.mark.parametrize(
    ("text_format", "pattern"),
    [
        ("text", f"{TEXT}\n"),
        ("srt", rf"1\n00:00:02,1\d\d --> 00:00:0[45],\d{{3}}\n{TEXT}\n\n"),
        ("vtt", rf"WEBVTT\n\n00:00:02\.1\d\d --> 00:00:0[45]\.\d{{3}}\n{TEXT}\n\n"),
    ],
)
def test_text_formats(nano, speech, text_format, pattern):
    file = encode_wav(np.pad(speech, (48_000, 0)))
    assert re.fullmatch(
        pattern, nano.openai.audio.transcriptions.create(model="x", file=file, response_format=text_format)
    )


def test_stream_deltas_concatenate_to_transcript(nano, long_recording):
    samples, text = long_recording
    *deltas, done = nano.openai.audio.transcriptions.create(model="x", file=encode_wav(samples), stream=True)
    assert len(deltas) > 5
    assert "".join(event.delta for event in deltas) == done.text == text


def test_stream_of_silence_has_done_event(nano):
    (done,) = parse_sse_events(nano.http.post(URL, files={"file": encode_wav(np.zeros(100))}, data={"stream": "true"}))
    assert (done["type"], done["text"]) == ("transcript.text.done", "")


def test_logprobs(nano, speech):
    result = nano.openai.audio.transcriptions.create(model="x", file=encode_wav(speech), include=["logprobs"])
    assert [entry.token for entry in result.logprobs] == TEXT.split()
    assert all(-1 < entry.logprob <= 0 for entry in result.logprobs)


@pytest.mark.parametrize(
    ("file", "fields", "expected_message"),
    [
        (b"", {}, "empty"),
        (b"this is not audio" * 100, {}, "cannot be decoded"),
        (b"#EXTM3U\n#EXTINF:1,\nother.wav\n", {}, "cannot be decoded"),
        (encode_wav(np.zeros(0)), {}, "no audio"),
        (encode_wav(np.full(999, np.nan), subtype="FLOAT"), {}, "non-finite"),
        (encode_wav(np.zeros(9)), {"response_format": "diarized_json"}, "response_format"),
        (encode_wav(np.zeros(9)), {"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        (encode_wav(np.zeros(9)), {"profile": "best"}, "profile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected(nano, file, fields, expected_message):
    assert expected_message in get_error_message(nano.http.post(URL, files={"file": file}, data=fields))


def test_corrupt_file_never_causes_server_error(nano, speech):
    random = Random(0)
    for file_type in FILE_ENCODERS:
        for _ in range(3):
            data = bytearray(FILE_ENCODERS[file_type](speech[:12_000]))
            for _ in range(random.choice([0, 5, 50])):
                data[random.randrange(random.choice([100, len(data)]))] = random.randrange(256)
            response = nano.http.post(URL, files={"file": bytes(data[: random.randint(20, 2 * len(data))])})
            assert response.status_code in (200, 400), file_type
