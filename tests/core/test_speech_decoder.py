"""GLM-4-Voice's decoder: the authors' outputs on synthetic weights, batching, streaming and checkpoint validation."""

import os
import re
import shutil
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from omnimask.errors import InputError, StartupError
from omnimask.layers.cuda_graph import CudaGraphRunner
from omnimask.tokenizers.glm_voice_decoder import FILES, encoder, load_speech_decoder
from omnimask.tokenizers.glm_voice_decoder.config import HOP_LENGTH, count_mel_frames, read_decoder_config
from omnimask.tokenizers.glm_voice_decoder.decoder import group_by_length
from omnimask.tokenizers.glm_voice_decoder.flow import Flow, FlowInput
from omnimask.tokenizers.glm_voice_decoder.layers import PaddingMask, pad_batch, unpad_batch
from omnimask.tokenizers.glm_voice_decoder.loading import build_weight_normed_vocoder
from omnimask.tokenizers.glm_voice_decoder.noise import NoiseGenerator
from omnimask.tokenizers.glm_voice_decoder.streaming import FlowState, VocoderState, run_flow_step, run_vocoder_step
from omnimask.tokenizers.glm_voice_decoder.vocoder import synthesize_waveform
from tests.support.goldens import DEVICE, build_synthetic_tensor
from tests.support.marks import mark_slow
from tests.support.synthetic_omni_diffusion import read_manifest
from tests.support.synthetic_speech_decoder import SPEECH_DECODER_GOLDENS, write_speech_decoder

GOLDEN = load_file(SPEECH_DECODER_GOLDENS / "golden.safetensors", device=str(DEVICE))
CASES = ["plain", "prompt"]
EMPTY_MEL = torch.empty(80, 0, device=DEVICE)


@pytest.fixture(scope="module")
def full_size_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speech_decoder")
    write_speech_decoder(directory)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def full_size_decoder(full_size_directory):
    return load_speech_decoder(full_size_directory, DEVICE)


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small_speech_decoder")
    write_speech_decoder(directory, small=True)
    return directory


@pytest.fixture(scope="module")
def small_decoder(small_directory):
    return load_speech_decoder(small_directory, DEVICE)


@pytest.fixture
def checkpoint_directory(small_directory, tmp_path):
    """A copy of the small checkpoint that a test may modify."""
    return shutil.copytree(small_directory, tmp_path / "decoder")


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def generate_codes(code_count):
    return torch.randint(16_384, (code_count,), generator=torch.Generator().manual_seed(code_count)).to(DEVICE)


def generate_input(name, shape, mean=0, std=1):
    return build_synthetic_tensor(name, shape, mean, std).to(DEVICE)


def generate_flow_noise(case, codes):
    return generate_input(f"{case}.flow_noise", (count_mel_frames(len(codes)), 80)).T


def generate_phases_and_noise(case, frame_count):
    """Return the random inputs of `Vocoder.generate_source` for a golden case."""
    phases = generate_input(f"{case}.phase", (9,), std=1.8)
    phases[0] = 0
    return phases, generate_input(f"{case}.source_noise", (HOP_LENGTH * frame_count, 9))


def build_flow_input(case):
    codes = GOLDEN[f"{case}.tokens"]
    if case == "plain":
        return FlowInput(codes, generate_flow_noise(case, codes), EMPTY_MEL)
    codes = torch.cat([GOLDEN["prompt.prompt_tokens"], codes])
    prompt_mel = generate_input("prompt.prompt_mel", (55, 80), mean=-1, std=1.5).T
    speaker_embedding = generate_input("prompt.speaker", (192,))
    return FlowInput(codes, generate_flow_noise(case, codes), prompt_mel, speaker_embedding)


def build_random_flow_input(code_count):
    noise = NoiseGenerator(0, DEVICE).sample_flow_noise(0, count_mel_frames(code_count))
    return FlowInput(generate_codes(code_count), noise, EMPTY_MEL)


def get_goldens(cases, stage):
    return [GOLDEN[f"{case}.{stage}"] for case in cases]


def run_vocoder_unchunked(vocoder, mel, noise_generator):
    (f0,) = vocoder.f0_predictor([mel])
    noise = noise_generator.sample_source_noise(0, mel.shape[1])
    source = vocoder.generate_source(f0, noise_generator.sample_phases(), noise)
    return vocoder([mel], [source])[0]


def run_vocoder_chunked(vocoder, mel, noise_generator, first_chunk_frames, frames_per_append):
    state = VocoderState(noise_generator, first_chunk_frames)
    chunks = []
    for start in range(0, mel.shape[1], frames_per_append):
        stop = start + frames_per_append
        state.append_mel(mel[:, start:stop], is_last=stop >= mel.shape[1])
        while state.is_ready:
            chunks += run_vocoder_step(vocoder, [state])
    return torch.cat(chunks)


def run_flow_chunked(flow, codes):
    state = FlowState(NoiseGenerator(0, DEVICE), is_chunked=True)
    state.append_codes(codes, is_last=True)
    chunks = []
    while state.is_ready:
        chunks += run_flow_step(flow, [state])
    return torch.cat([*chunks, state.overlap_mel], 1)


def append_and_decode(stream, codes, is_last):
    """Append `codes` to `stream`, and return the nonempty chunks of samples that become available."""
    stream.append_codes(codes, is_last)
    chunks = []
    while stream.is_ready:
        chunks += stream.decoder.decode_next_chunks([stream])
    return [chunk for chunk in chunks if len(chunk)]


def decode_as_stream(decoder, codes, run_flow_per_chunk, codes_per_append, seed=0):
    stream = decoder.create_stream(seed, run_flow_per_chunk)
    chunks = []
    for next_codes in codes.split(codes_per_append):
        chunks += append_and_decode(stream, next_codes, is_last=False)
    return chunks + append_and_decode(stream, codes[:0], is_last=True)


def assert_load_fails(directory, *message_fragments):
    with pytest.raises(StartupError, match=".*".join(map(re.escape, message_fragments))):
        load_speech_decoder(directory, DEVICE)


@pytest.mark.parametrize(("component", "build_module"), [("flow", Flow), ("hift", build_weight_normed_vocoder)])
def test_tensor_names_and_shapes_match_released_checkpoint(full_size_directory, component, build_module):
    manifest = read_manifest(SPEECH_DECODER_GOLDENS / f"{component}.tsv")
    with torch.device("meta"):
        tensors = build_module(read_decoder_config(full_size_directory / "config.yaml")).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert shapes == {name: entry["shape"] for name, entry in manifest.items()}


@pytest.mark.parametrize("cases", [["plain"], ["prompt"], CASES], ids="+".join)
def test_every_stage_matches_golden(full_size_decoder, cases):
    flow = full_size_decoder.flow
    flow_inputs = [build_flow_input(case) for case in cases]
    assert_close(flow.encode_codes([item.codes for item in flow_inputs]), get_goldens(cases, "encoder"), 5e-5)

    frame_counts = [item.frame_count for item in flow_inputs]
    conditioning = flow.build_conditioning(flow_inputs)
    assert_close(unpad_batch(conditioning[:, :80], frame_counts), get_goldens(cases, "mu"), 5e-5)

    estimator_input = torch.cat([pad_batch([item.noise for item in flow_inputs]), conditioning], 1)
    timesteps = torch.full([len(cases)], 0.25, dtype=torch.float64, device=DEVICE)
    velocity = flow.decoder["estimator"](estimator_input, timesteps, PaddingMask.from_lengths(frame_counts, DEVICE))
    assert_close(unpad_batch(velocity, frame_counts), get_goldens(cases, "velocity"), 1e-4)

    vocoder = full_size_decoder.vocoder
    mels = get_goldens(cases, "mel")
    assert_close([f0.float() for f0 in vocoder.f0_predictor(mels)], get_goldens(cases, "f0"), 5e-3)
    for case, f0 in zip(cases, get_goldens(cases, "f0"), strict=True):
        source = vocoder.generate_source(f0, *generate_phases_and_noise(case, len(f0)))
        assert_close(source, GOLDEN[f"{case}.source"], 1e-3)
    assert_close(vocoder(mels, get_goldens(cases, "source")), get_goldens(cases, "wave"), 1e-5)


@pytest.mark.parametrize("case", mark_slow(CASES, "prompt"))
def test_end_to_end_output_matches_golden(full_size_decoder, case):
    (mel,) = full_size_decoder.flow([build_flow_input(case)])
    assert_close(mel, GOLDEN[f"{case}.mel"], 2e-4)
    phases, noise = generate_phases_and_noise(case, mel.shape[1])
    noise_generator = SimpleNamespace(
        device=DEVICE,
        sample_phases=lambda: phases,
        sample_source_noise=lambda start, stop: noise[HOP_LENGTH * start : HOP_LENGTH * stop],
    )
    vocoder = full_size_decoder.vocoder
    samples = run_vocoder_chunked(vocoder, mel, noise_generator, first_chunk_frames=32, frames_per_append=1_000)
    assert_close(samples, GOLDEN[f"{case}.wave"], 1e-2)
    assert_close(samples, run_vocoder_unchunked(vocoder, mel, noise_generator), 1e-5)


@pytest.mark.slow
def test_output_with_graph_padding_matches_golden(full_size_directory, monkeypatch):
    if DEVICE.type == "cpu":  # the model is too large to trace quickly, so run it eagerly on the padded shapes
        monkeypatch.setattr(CudaGraphRunner, "capture", lambda runner, inputs: lambda: runner._function(*inputs))
    decoder = load_speech_decoder(full_size_directory, DEVICE)
    for runner in decoder.graph_runners:
        runner.enable_graphs()
    mels = get_goldens(CASES, "mel")
    assert_close(decoder.flow([build_flow_input(case) for case in CASES]), mels, 2e-4)
    assert_close(decoder.vocoder(mels, get_goldens(CASES, "source")), get_goldens(CASES, "wave"), 1e-5)


@pytest.mark.slow
def test_authors_streaming_algorithm_matches_golden(full_size_decoder):
    """The golden includes the algorithm's defects: a repeated frame, crossfade gain above 1, per-chunk phase reset."""
    vocoder = full_size_decoder.vocoder
    window = torch.hamming_window(68, periodic=False, device=DEVICE)
    output_mel = EMPTY_MEL
    overlap_mel = None
    source_overlap = None
    waveforms = []
    for code_count in (10, 20, 24):
        codes = GOLDEN["stream.tokens"][:code_count]
        is_last = code_count == 24
        (mel,) = full_size_decoder.flow([FlowInput(codes, generate_flow_noise("stream", codes), output_mel)])
        if overlap_mel is not None:
            crossfaded = mel[:, :34] * window[:34] + overlap_mel * window[34:]
            mel = torch.cat([output_mel[:, -1:], crossfaded, mel[:, 34:]], 1)
        if not is_last:
            overlap_mel = mel[:, -34:]
            mel = mel[:, :-34]
        (f0,) = vocoder.f0_predictor([mel])
        source = vocoder.generate_source(f0, *generate_phases_and_noise("stream", mel.shape[1]))
        if source_overlap is not None:
            source[:HOP_LENGTH] = source_overlap
        output_mel = torch.cat([output_mel, mel], 1)
        source_overlap = source[-HOP_LENGTH:]
        (waveform,) = vocoder([mel], [source])
        waveforms.append(waveform if is_last else waveform[:-HOP_LENGTH])
    assert_close(output_mel, GOLDEN["stream.mel"], 2e-4)
    assert_close(torch.cat(waveforms), GOLDEN["stream.wave"], 1e-2)


def test_magnitudes_and_samples_are_clamped():
    def synthesize_single_bin(magnitude, window):
        filter_output = generate_input("angles", (18, 65))
        filter_output[:9] = -50
        filter_output[2] = np.log(magnitude)
        return synthesize_waveform(filter_output, window)

    window = torch.hann_window(16, device=DEVICE)
    scaled_window = 1_000 * window  # scales the samples down, so that only the magnitude is clamped
    assert_close(synthesize_single_bin(1e6, scaled_window), 2 * synthesize_single_bin(50, scaled_window), 1e-7)
    assert 1e-4 < synthesize_single_bin(1e6, scaled_window).abs().max() < 0.5
    assert [bound.item() for bound in synthesize_single_bin(100, window).aminmax()] == pytest.approx([-0.99, 0.99])


def test_encoder_output_is_independent_of_query_chunk_size(small_decoder, monkeypatch):
    clips = [generate_codes(code_count) for code_count in (273, 251, 7)]
    chunked_outputs = small_decoder.flow.encode_codes(clips)
    monkeypatch.setattr(encoder, "QUERY_CHUNK_SIZE", 1_000)
    assert_close(chunked_outputs, [small_decoder.flow.encode_codes([codes])[0] for codes in clips], 5e-5)


def test_flow_output_is_independent_of_padding(small_decoder):
    flow_inputs = [build_random_flow_input(code_count) for code_count in (1, 13, 32, 2)]
    assert_close(small_decoder.flow(flow_inputs), [small_decoder.flow([item])[0] for item in flow_inputs], 2e-4)


def test_batched_output_matches_unbatched(small_decoder):
    code_counts = [13, 1, 90, 0, 24, 2, 50, 13]
    clips = [generate_codes(code_count) for code_count in code_counts]
    seeds = range(len(clips))
    batched = small_decoder.decode(clips, seeds)
    assert [len(samples) for samples in batched] == [HOP_LENGTH * count_mel_frames(count) for count in code_counts]
    unbatched = [small_decoder.decode([codes], [seed])[0] for codes, seed in zip(clips, seeds, strict=True)]
    # Same tolerance as the golden waveforms: rounding errors in the mel change F0, and accumulate as phase error.
    assert_close(batched, unbatched, 1e-2)
    assert small_decoder.decode([], []) == []


def test_grouping_bounds_batch_size_and_padding():
    assert group_by_length([10, 5_000, 1_500, 1_400, 1_300, 12, 700]) == [[1], [2, 3], [4, 6], [5, 0]]


def test_randomness_depends_only_on_seed(small_decoder):
    torch_rng_state = torch.get_rng_state()
    numpy_rng_state = np.random.get_state()[1].copy()
    seeds = (1, 1, 2, -1, 2**32 + 1)
    first, repeated, *others = (small_decoder.decode([generate_codes(3)], [seed])[0] for seed in seeds)
    assert torch.equal(first, repeated)
    assert all((first - other).abs().max() > 0.01 for other in others)
    assert torch.equal(torch_rng_state, torch.get_rng_state())
    assert (numpy_rng_state == np.random.get_state()[1]).all()


def test_noise_is_standard_normal_and_determined_by_frame_index():
    generator = NoiseGenerator(5, DEVICE)
    flow_noise = generator.sample_flow_noise(0, 200)
    source_noise = generator.sample_source_noise(0, 70)
    assert torch.equal(flow_noise[:, 37:129], generator.sample_flow_noise(37, 129))
    assert torch.equal(source_noise[HOP_LENGTH * 31 : HOP_LENGTH * 64], generator.sample_source_noise(31, 64))
    for noise in (flow_noise, source_noise):
        assert [value.item() for value in torch.std_mean(noise)] == pytest.approx([1, 0], abs=0.03)
    assert len(flow_noise.unique(dim=1).T) == 200
    assert generator.sample_phases()[0] == 0
    assert 1 < generator.sample_phases().abs().max() <= torch.pi


@pytest.mark.parametrize(
    ("frame_count", "first_chunk_frames", "frames_per_append"),
    [(6, 32, 6), (45, 1, 1), (150, 3, 41), (1_200, 32, 1_200)],
)
def test_chunked_vocoder_matches_unchunked(small_decoder, frame_count, first_chunk_frames, frames_per_append):
    mel = generate_input("mel", (80, frame_count), std=1.4)
    noise_generator = NoiseGenerator(3, DEVICE)
    expected = run_vocoder_unchunked(small_decoder.vocoder, mel, noise_generator)
    actual = run_vocoder_chunked(small_decoder.vocoder, mel, noise_generator, first_chunk_frames, frames_per_append)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("code_count", "chunk_frame_counts"), [(1, [6]), (40, [32, 64, 128, 51])])
def test_stream_chunks_double_in_size_and_match_decode(small_decoder, code_count, chunk_frame_counts):
    codes = generate_codes(code_count)
    chunks = decode_as_stream(small_decoder, codes, run_flow_per_chunk=False, codes_per_append=7, seed=4)
    assert [len(chunk) / HOP_LENGTH for chunk in chunks] == chunk_frame_counts
    assert_close(torch.cat(chunks), small_decoder.decode([codes], [4])[0], 1e-5)


@pytest.mark.parametrize("code_count", [1, 19, 20, 21, 60, 61, 143])
def test_chunked_flow_outputs_every_frame_for_any_append_size(small_decoder, code_count):
    codes = generate_codes(code_count)
    mel = run_flow_chunked(small_decoder.flow, codes)
    assert mel.shape[1] == count_mel_frames(code_count)
    # Matching one vocoder pass over the whole mel shows that the samples are continuous at chunk boundaries.
    expected = run_vocoder_unchunked(small_decoder.vocoder, mel, NoiseGenerator(0, DEVICE))
    assert_close(
        torch.cat(decode_as_stream(small_decoder, codes, run_flow_per_chunk=True, codes_per_append=3)), expected, 1e-5
    )
    stream = small_decoder.create_stream(0, run_flow_per_chunk=True)
    assert_close(torch.cat(append_and_decode(stream, codes, is_last=True)), expected, 1e-5)


def test_chunked_flow_outputs_samples_after_twenty_codes(small_decoder):
    stream = small_decoder.create_stream(0, run_flow_per_chunk=True)
    codes = generate_codes(20)
    assert not append_and_decode(stream, codes[:19], is_last=False)
    assert [len(chunk) / HOP_LENGTH for chunk in append_and_decode(stream, codes[19:], is_last=False)] == [32, 52]


def test_flow_chunks_are_aligned_and_cost_is_linear():
    """An identity flow exposes a dropped or repeated frame, a crossfade with gain, or a misaligned prompt."""
    code_ranges = []

    def run_identity_flow(flow_inputs):
        (flow_input,) = flow_inputs
        code_ranges.append((flow_input.codes[0].item(), flow_input.codes[-1].item() + 1))
        prompt_length = flow_input.prompt_mel.shape[1]
        assert torch.equal(flow_input.prompt_mel, flow_input.noise[:, :prompt_length])
        return [flow_input.noise[:, prompt_length:]]

    mel = run_flow_chunked(run_identity_flow, torch.arange(2_003))
    assert torch.equal(mel, NoiseGenerator(0, DEVICE).sample_flow_noise(0, count_mel_frames(2_003)))
    assert code_ranges[:4] == [(0, 20), (0, 60), (20, 140), (100, 220)]
    assert max(stop - start for start, stop in code_ranges) == 120
    assert sum(stop - start for start, stop in code_ranges) < 1.55 * 2_003


def test_flow_chunks_are_crossfaded():
    chunk_values = iter(range(4))

    def run_constant_flow(flow_inputs):
        return [torch.full_like(item.noise[:, item.prompt_mel.shape[1] :], next(chunk_values)) for item in flow_inputs]

    values = run_flow_chunked(run_constant_flow, generate_codes(150))[0].tolist()
    assert (values[0], values[-1]) == (0, 3)
    assert all(0 <= current - previous < 0.05 for previous, current in pairwise(values))


def test_chunked_flow_approximates_unchunked(small_decoder):
    """If chunks started on odd frames, the error would be three times as large."""
    flow_input = build_random_flow_input(150)
    (expected,) = small_decoder.flow([flow_input])
    assert (run_flow_chunked(small_decoder.flow, flow_input.codes) - expected).norm() < 0.3 * expected.norm()


def test_out_of_range_codes_and_append_after_is_last_are_rejected(small_decoder):
    for code in (-1, 16_384):
        with pytest.raises(InputError, match="0 to 16,383"):
            small_decoder.decode([torch.tensor([5, code])], [0])
    stream = small_decoder.create_stream(0, run_flow_per_chunk=True)
    assert not append_and_decode(stream, generate_codes(0), is_last=True)
    with pytest.raises(RuntimeError, match="is_last=True"):
        append_and_decode(stream, generate_codes(1), is_last=True)


@pytest.mark.parametrize(
    ("filename", "tensor_name"),
    [("flow.pt", "encoder_proj.bias"), ("hift.pt", "ups.0.weight_g"), ("hift.pt", "conv_pre.weight_v")],
)
@pytest.mark.parametrize("fault", ["missing", "unexpected", "wrong_shape", "wrong_type"])
def test_invalid_checkpoint_error_names_tensor(checkpoint_directory, filename, tensor_name, fault):
    path = checkpoint_directory / filename
    tensors = torch.load(path, weights_only=True)
    tensor = tensors.pop(tensor_name)
    replacements = {
        "missing": {},
        "unexpected": {tensor_name: tensor, f"{tensor_name}_extra": tensor},
        "wrong_shape": {tensor_name: tensor[:1]},
        "wrong_type": {tensor_name: 3},
    }
    tensors |= replacements[fault]
    torch.save(tensors, path)
    assert_load_fails(checkpoint_directory, filename, tensor_name)


@pytest.mark.parametrize("filename", FILES)
@pytest.mark.parametrize("remaining_fraction", [None, 0, 0.5, 0.95])
def test_missing_or_truncated_file_error_names_file(checkpoint_directory, filename, remaining_fraction):
    path = checkpoint_directory / filename
    if remaining_fraction is None:
        path.unlink()
    else:
        os.truncate(path, int(remaining_fraction * path.stat().st_size))
    assert_load_fails(checkpoint_directory, filename)


def test_pickled_code_is_not_executed(checkpoint_directory):
    marker_path = checkpoint_directory / "executed"

    class CreateMarkerOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save({"input_embedding.weight": CreateMarkerOnUnpickle()}, checkpoint_directory / "flow.pt")
    assert_load_fails(checkpoint_directory, "flow.pt")
    assert not marker_path.exists()
    torch.save([torch.zeros(1)], checkpoint_directory / "flow.pt")
    assert_load_fails(checkpoint_directory, "flow.pt", "does not contain a state dict")


def test_yaml_tags_are_not_executed(checkpoint_directory):
    config_path = checkpoint_directory / "config.yaml"
    marker_path = checkpoint_directory / "executed"
    text = config_path.read_text()
    assert all(tag in text for tag in ("!new:", "!apply:", "!ref <"))
    config_path.write_text(
        f"{text}a: !apply:os.mkdir ['{marker_path}']\nb: !new:os.mkdir {{path: '{marker_path}'}}\nc: !name:os.mkdir\n"
    )
    assert load_speech_decoder(checkpoint_directory, DEVICE).sample_rate == 22_050
    config_path.write_text(f"{text}a: !!python/object/apply:os.mkdir ['{marker_path}']\n")
    assert_load_fails(checkpoint_directory, "config.yaml", "python/object/apply")
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("sample_rate: 22050", "sample_rate: 24000", "hift.sampling_rate is 24000"),
        ("<spk_embed_dim>", "<undefined>", "no value for flow.spk_embed_dim"),
        ("num_blocks: 2", "num_blocks: two", "flow.encoder.num_blocks is 'two'"),
    ],
)
def test_invalid_config_error_names_key(checkpoint_directory, original, replacement, message):
    config_path = checkpoint_directory / "config.yaml"
    config_path.write_text(config_path.read_text().replace(original, replacement))
    assert_load_fails(checkpoint_directory, "config.yaml", message)
