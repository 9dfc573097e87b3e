"""Resampling, the filterbank frontend, SenseVoice and the projector, compared with the authors' outputs."""

import json
import math
import wave

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from omnimask.checkpoint.weights import load_module, load_weights
from omnimask.errors import InputError, StartupError
from omnimask.media.resample import resample
from omnimask.models.filterbank import FilterbankFrontend, add_dither, compute_log_mel, split_frames
from omnimask.models.omni_diffusion import PROJECTOR_PREFIX
from omnimask.models.projector import Projector
from omnimask.models.sensevoice import CHECKPOINT_PREFIX, IGNORED_PREFIXES, SenseVoice
from tests.support.goldens import CONFORMANCE_DIRECTORY, DEVICE, build_synthetic_tensor, build_synthetic_weights
from tests.support.synthetic_omni_diffusion import read_manifest

GOLDEN_DIRECTORY = CONFORMANCE_DIRECTORY / "speech_encoder"
GOLDEN = load_file(GOLDEN_DIRECTORY / "golden.safetensors")
LENGTH_CASES = json.loads((GOLDEN_DIRECTORY / "golden.json").read_text())["lengths"]
STATISTICS_PATH = GOLDEN_DIRECTORY / "synthetic.mvn"
STATISTICS_TEXT = STATISTICS_PATH.read_text()
FRONTEND = FilterbankFrontend.load(STATISTICS_PATH)
STAGES = ["encoders0.0.self_attn", "encoders0.0", "encoders.0", "encoders.48", "after_norm", "tp_encoders.0", "tp_norm"]


def assert_matches_golden(name, actual, tolerance):
    """Compare `actual` with the golden `name`. A key of the form `name@k` stores only every k-th value."""
    (key,) = (key for key in GOLDEN if key.partition("@")[0] == name)
    actual = torch.as_tensor(actual).cpu()
    if "@" in key:
        actual = actual.flatten()[:: int(key.partition("@")[2])]
    torch.testing.assert_close(actual, GOLDEN[key], atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}")


def resample_to_16khz(chunks, sample_rate):
    return np.concatenate(list(resample(chunks, sample_rate, 16_000)))


def generate_noise(sample_count):
    return build_synthetic_tensor("noise", (sample_count,), 0, 0.2)


def read_clip(name):
    with wave.open(str(GOLDEN_DIRECTORY / f"clip_{name}.wav")) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        return torch.from_numpy(resample_to_16khz([pcm.mean(1, dtype=np.float32) / 32768], file.getframerate()))


def load_projector(manifest_name, hidden_size, dtype=torch.float32):
    tensors = {
        name: build_synthetic_tensor(name, entry["shape"], float(entry["mean"]), float(entry["std"]))
        for name, entry in read_manifest(GOLDEN_DIRECTORY / manifest_name).items()
        if name.startswith(PROJECTOR_PREFIX)
    }
    return load_weights(
        lambda: Projector(SenseVoice.output_size, hidden_size), tensors, DEVICE, dtype, prefix=PROJECTOR_PREFIX
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    shard_path = tmp_path_factory.mktemp("sensevoice") / "model.safetensors"
    save_file(build_synthetic_weights(GOLDEN_DIRECTORY / "small.tsv"), shard_path)
    yield load_module(
        lambda: SenseVoice(FRONTEND), [shard_path], DEVICE, prefix=CHECKPOINT_PREFIX, ignored_prefixes=IGNORED_PREFIXES
    )
    shard_path.unlink()  # about 1 GB


@pytest.fixture(scope="module")
def projectors():
    """The full-size and small projectors, keyed by the name of their golden output."""
    return {"projected": load_projector("released.tsv", 3584), "projected_small": load_projector("small.tsv", 64)}


@pytest.mark.parametrize("sample_rate", [8_000, 24_000, 44_100, 48_000])
def test_resampling_matches_golden(sample_rate):
    samples = build_synthetic_tensor("resample", (301,), 0, 0.2).numpy()
    assert_matches_golden(f"resample.{sample_rate}", resample_to_16khz([samples], sample_rate), 2e-5)


@pytest.mark.parametrize("sample_rate", [1_000, 8_001, 11_025, 15_999, 44_100, 44_101, 48_000, 384_000])
@pytest.mark.parametrize(("seconds", "extra_samples"), [(0, 1), (0, 50), (1, -1), (1, 0), (1, 1), (2, 333)])
def test_resampling_matches_windowed_sinc_at_clip_and_chunk_boundaries(sample_rate, seconds, extra_samples):
    samples = generate_noise(seconds * sample_rate + extra_samples).numpy()
    actual = resample_to_16khz([samples], sample_rate)
    assert len(actual) == math.ceil(len(samples) * 16_000 / sample_rate)
    cutoff = 0.99 * min(sample_rate, 16_000)
    for output_index in {index % len(actual) for index in (-2, -1, 0, 1, 7_777, 15_999, 16_000, 16_001, 32_000)}:
        distances = cutoff * (np.arange(len(samples)) / sample_rate - output_index / 16_000)
        in_window = abs(distances) < 6
        weights = np.sinc(distances[in_window]) * np.cos(np.pi * distances[in_window] / 12) ** 2
        assert actual[output_index] == pytest.approx(cutoff / sample_rate * samples[in_window] @ weights, abs=1e-6)


@pytest.mark.parametrize("sample_rate", [8_001, 16_000, 44_100])
def test_resampling_is_independent_of_chunking(sample_rate):
    samples = generate_noise(3 * sample_rate + 5).numpy()
    chunks = np.split(samples, [0, 1, 1, 700, sample_rate - 1, sample_rate, sample_rate + 9, 3 * sample_rate + 4])
    np.testing.assert_array_equal(resample_to_16khz(chunks, sample_rate), resample_to_16khz([samples], sample_rate))


def test_resampling_reads_only_one_second_ahead():
    chunks = iter([np.zeros(4_410, np.float32)] * 100)
    assert len(next(resample(chunks, 44_100, 16_000))) == 16_000
    assert len(list(chunks)) == 89


def test_resampling_empty_input_yields_no_chunks():
    assert not list(resample([], 44_100, 16_000))


@pytest.mark.parametrize("sample_rate", [-1, 0, 999, 384_001, 2**31 - 1])
def test_out_of_range_sample_rate_is_rejected(sample_rate):
    with pytest.raises(InputError, match="sample rate"):
        resample_to_16khz([np.zeros(10, np.float32)], sample_rate)


def test_frontend_matches_golden():
    clip_a = read_clip("a")
    clip_b = read_clip("b")
    dither = build_synthetic_tensor("dither", (60, 400), 0, 1)
    assert_matches_golden("a.waveform", clip_a, 2e-5)
    assert_matches_golden("a.fbank", compute_log_mel(split_frames(clip_a)), 1e-2)
    assert_matches_golden("b.fbank", compute_log_mel(split_frames(clip_b)), 1e-3)
    assert_matches_golden("b.fbank_dithered", compute_log_mel(split_frames(clip_b) + dither), 1e-3)
    assert_matches_golden("a.features", FRONTEND(clip_a, seed=None), 2e-3)
    assert_matches_golden("b.features", FRONTEND(clip_b, seed=None), 2e-3)


def test_frontend_with_released_statistics_matches_golden(test_data_directory):
    frontend = FilterbankFrontend.load(test_data_directory / "conformance/speech_encoder/am.mvn")
    assert_matches_golden("b.features_real_cmvn", frontend(read_clip("b"), seed=None), 2e-3)


def test_spectrum_of_dithered_silence_matches_golden():
    frames = add_dither(split_frames(torch.zeros(60 * 16_000)), seed=0)
    assert_matches_golden("silence.fbank_mean", compute_log_mel(frames).mean(0), 0.15)


def test_dither_depends_only_on_seed():
    silence = torch.zeros(4_000)
    rng_state = torch.get_rng_state()
    features = FRONTEND(silence)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(FRONTEND(silence), features)
    assert not torch.equal(FRONTEND(silence, seed=1), features)
    assert not torch.equal(FRONTEND(silence, seed=None), features)


@pytest.mark.parametrize("case", LENGTH_CASES, ids=lambda case: case["samples"])
def test_output_lengths_match_golden(case):
    samples = torch.zeros(case["samples"])
    assert len(split_frames(samples)) == case["fbank_frames"]
    assert FRONTEND(samples).shape == (case["feature_rows"], 560)
    with torch.device("meta"):
        encoder = SenseVoice(FRONTEND)
    encoder.encoder.forward = lambda x, _valid_mask: x
    assert len(encoder([samples])[0]) == case["placeholders"]


def test_features_are_finite_for_extreme_amplitudes():
    assert FRONTEND(generate_noise(1_000) * 1e38).isfinite().all()


def replace_first_statistic(replacement):
    return STATISTICS_TEXT.replace("-15.7358", replacement, 1).encode()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(None, id="missing"),
        pytest.param(b"", id="empty"),
        pytest.param(b"\xff\xfe", id="binary"),
        pytest.param(STATISTICS_TEXT[:-100].encode(), id="truncated"),
        pytest.param(STATISTICS_TEXT.replace("<AddShift>", "").encode(), id="missing_tag"),
        pytest.param(replace_first_statistic(""), id="too_few_values"),
        pytest.param(replace_first_statistic("1 2"), id="too_many_values"),
        pytest.param(replace_first_statistic("word"), id="non_numeric"),
        pytest.param(replace_first_statistic("nan"), id="nan"),
        pytest.param(replace_first_statistic("1e99"), id="overflow"),
    ],
)
def test_malformed_statistics_error_names_file(tmp_path, content):
    path = tmp_path / "malformed.mvn"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=r"malformed\.mvn"):
        FilterbankFrontend.load(path)


def test_tensor_names_and_shapes_match_released_checkpoint():
    with torch.device("meta"):
        encoder = SenseVoice(FilterbankFrontend.load(STATISTICS_PATH))
        projector = Projector(SenseVoice.output_size, 3584)
    tensors = encoder.state_dict(prefix=CHECKPOINT_PREFIX) | projector.state_dict(prefix=PROJECTOR_PREFIX)
    expected_shapes = {
        name: entry["shape"]
        for name, entry in read_manifest(GOLDEN_DIRECTORY / "released.tsv").items()
        if not name.startswith(IGNORED_PREFIXES)
    }
    assert {name: tensor.shape for name, tensor in tensors.items()} == expected_shapes
    assert not list(encoder.buffers())
    assert not encoder.frontend.shift.is_meta
    # The golden comparisons are not sensitive enough to detect a wrong epsilon.
    modules = (*encoder.modules(), *projector.modules())
    assert {module.eps for module in modules if isinstance(module, nn.LayerNorm)} == {1e-5}


@pytest.mark.parametrize("clip_name", ["a", "b"])
def test_every_stage_matches_golden(encoder, projectors, clip_name):
    activations = {}
    hooks = [
        encoder.encoder.get_submodule(stage).register_forward_hook(
            lambda _module, _inputs, output, stage=stage: activations.update({stage: output})
        )
        for stage in STAGES
    ]
    hooks.append(
        encoder.encoder.register_forward_pre_hook(lambda _module, inputs: activations.update(encoder_input=inputs[0]))
    )
    (hidden_states,) = encoder.encode_features([GOLDEN[f"{clip_name}.features"]])
    for hook in hooks:
        hook.remove()
    for stage in ("encoder_input", *STAGES):
        tolerance = 1e-3 if stage in ("encoder_input", "encoders.48") else 1e-4
        assert_matches_golden(f"{clip_name}.{stage}", activations[stage], tolerance)
    for key, projector in projectors.items():
        assert_matches_golden(f"{clip_name}.{key}", projector(hidden_states), 1e-4)


def test_long_clip_matches_golden(encoder, projectors):
    (hidden_states,) = encoder.encode_features([build_synthetic_tensor("long.features", (300, 560), 0, 1)])
    assert_matches_golden("long.projected_small", projectors["projected_small"](hidden_states), 1e-4)


def test_batch_of_waveforms_matches_golden(encoder, projectors):
    clip_names = ["b", "a"]
    outputs = encoder([read_clip(clip_name) for clip_name in clip_names], seed=None)
    for clip_name, hidden_states in zip(clip_names, outputs, strict=True):
        for key, projector in projectors.items():
            assert_matches_golden(f"{clip_name}.{key}", projector(hidden_states), 5e-4)


def test_batched_output_matches_unbatched(encoder):
    clips = [generate_noise(1), read_clip("b").to(DEVICE), torch.zeros(2_320)]
    for clip, hidden_states in zip(clips, encoder(clips, seed=7), strict=True):
        torch.testing.assert_close(hidden_states, encoder([clip], seed=7)[0], atol=2e-5, rtol=0)
    assert encoder([]) == []


def test_clip_shorter_than_one_frame_is_padded_to_one_frame(encoder):
    for hidden_states in encoder([generate_noise(0), generate_noise(1), generate_noise(399)]):
        assert hidden_states.shape == (5, SenseVoice.output_size)  # 4 query positions and 1 feature vector
        assert hidden_states.isfinite().all()


def test_bfloat16_error_is_within_that_of_the_authors_implementation(encoder):
    bfloat16_encoder = load_weights(lambda: SenseVoice(FRONTEND), encoder.state_dict(), DEVICE, torch.bfloat16)
    projector = load_projector("small.tsv", 64, torch.bfloat16)
    clip_names = ["a", "b"]
    outputs = bfloat16_encoder([read_clip(clip_name) for clip_name in clip_names], seed=None)
    for clip_name, hidden_states in zip(clip_names, outputs, strict=True):
        error = projector(hidden_states).cpu() - GOLDEN[f"{clip_name}.projected_small"]
        assert error.square().mean().sqrt() < 0.05
