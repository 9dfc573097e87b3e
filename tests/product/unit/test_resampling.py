import struct
from io import BytesIO

import av
import numpy as np
import pytest
from safetensors.numpy import load_file

from omnimask.errors import InputError
from omnimask.media.audio_reader import read_audio
from omnimask.media.wav import PcmWav
from tests.data.conformance import synthetic
from tests.support.goldens import CONFORMANCE_DIRECTORY
from tests.support.media import encode_wav

GOLDEN_DIRECTORY = CONFORMANCE_DIRECTORY / "speech_encoder"
GOLDEN = load_file(GOLDEN_DIRECTORY / "golden.safetensors")


def encode_float_wav(samples, rate, tags=b""):
    """Encode (samples, channels) as float32 WAV. `rate` is not validated."""
    data = samples.astype("<f4").tobytes()
    block_align = 4 * samples.shape[1]
    layout = struct.pack("<IHHIIHH", 16, 3, samples.shape[1], rate, rate * block_align % 2**32, block_align, 32)
    body = b"WAVEfmt " + layout + tags + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def encode_aac_tone(rate, layout):
    """Encode one second of 440 Hz as ADTS, a format whose files can be concatenated."""
    file = BytesIO()
    with av.open(file, "w", "adts") as container:
        stream = container.add_stream("aac", rate, layout=layout)
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate, dtype=np.float32) / rate)
        frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_stereo_flac_matches_golden_waveform():
    samples = read_audio((GOLDEN_DIRECTORY / "clip_a.flac").read_bytes(), 10)
    assert (samples.shape, samples.dtype) == ((29_960,), np.float32)
    np.testing.assert_allclose(samples[::7], GOLDEN["a.waveform@7"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["clip_a", "clip_b"])
def test_wav_and_flac_decode_to_equal_samples(name):
    flac, wav = (read_audio((GOLDEN_DIRECTORY / f"{name}.{suffix}").read_bytes(), 10) for suffix in ("flac", "wav"))
    np.testing.assert_array_equal(flac, wav)


def test_16_khz_input_is_unchanged():
    samples = synthetic.generate_tensor("noise", (20_000, 1), 0, 0.2)
    np.testing.assert_array_equal(read_audio(encode_float_wav(samples, 16_000), 10), samples[:, 0])


@pytest.mark.parametrize(("rate", "channels"), [(8_000, 1), (24_000, 2), (44_100, 6), (48_000, 10)])
def test_downmix_and_resampling_match_goldens(rate, channels):
    samples = np.zeros((301, channels), np.float32)
    samples[:, -1] = channels * synthetic.generate_tensor("resample", (301,), 0, 0.2)
    np.testing.assert_allclose(
        read_audio(encode_float_wav(samples, rate), 10), GOLDEN[f"resample.{rate}"], atol=2e-5, rtol=0
    )


def test_rate_and_layout_can_change_mid_stream():
    samples = read_audio(
        encode_aac_tone(44_100, "stereo") + encode_aac_tone(44_100, "mono") + encode_aac_tone(24_000, "mono"), 10
    )
    assert len(samples) / 16_000 == pytest.approx(3, abs=0.2)
    for start in (4_000, 20_000, 38_000):
        assert 2 * abs(np.fft.rfft(samples[start : start + 8_000])).argmax() == 440


@pytest.mark.parametrize("rate", [0, 1, 999, 384_001, 2**31 - 1, 2**32 - 1])
def test_out_of_range_sample_rate_is_rejected(rate):
    with pytest.raises(InputError):
        read_audio(encode_float_wav(np.zeros((1_000, 1)), rate), 7_200)


def test_duration_limit_is_exact_at_any_sample_rate():
    assert len(read_audio(encode_float_wav(np.zeros((2 * 8_001, 1)), 8_001), 2)) == 32_000
    with pytest.raises(InputError, match="max_prompt_audio_seconds=2"):
        read_audio(encode_float_wav(np.zeros((2 * 8_001 + 1, 1)), 8_001), 2)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_samples_are_rejected(value):
    with pytest.raises(InputError, match="non-finite"):
        read_audio(encode_float_wav(np.full((1_000, 2), value), 44_100), 10)


def test_non_utf_8_title_is_ignored():
    tags = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9s\0"
    assert len(read_audio(encode_float_wav(np.zeros((1_000, 1)), 16_000, tags), 10)) == 1_000


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_pcm_wav_fast_path_matches_ffmpeg(rate, monkeypatch):
    samples = np.random.default_rng(rate).uniform(-1, 1, 150_001)
    complete_file = encode_wav(samples, rate)
    unknown_size = complete_file[:4] + b"\xff" * 4 + complete_file[8:40] + b"\xff" * 4 + complete_file[44:]
    files = [complete_file, complete_file[:-1_001], unknown_size, complete_file + b"LIST\4\0\0\0INFO"]
    assert all(PcmWav.parse(BytesIO(file)) for file in files)
    fast_path_results = [read_audio(file, 60) for file in files]
    monkeypatch.setattr(PcmWav, "parse", lambda _: None)
    for file, expected in zip(files, fast_path_results, strict=True):
        np.testing.assert_array_equal(read_audio(file, 60), expected, strict=True)
