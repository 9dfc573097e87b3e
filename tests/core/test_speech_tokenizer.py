"""GLM-4-Voice's speech tokenizer, compared with the authors' outputs on synthetic weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from omnimask.checkpoint.weights import load_weights
from omnimask.media import SAMPLE_RATE
from omnimask.tokenizers.glm_voice_tokenizer import IGNORED_PREFIXES, SpeechTokenizer, read_whisper_config
from tests.support.goldens import CONFORMANCE_DIRECTORY, DEVICE, build_synthetic_tensor, build_synthetic_weights
from tests.support.marks import mark_slow

GOLDEN_DIRECTORY = CONFORMANCE_DIRECTORY / "speech_tokenizer"
GOLDEN = load_file(GOLDEN_DIRECTORY / "golden.safetensors", device=str(DEVICE))
SAMPLE_COUNTS = {"short": 19_500, "long": 70_000, "split": 490_000}


@pytest.fixture(scope="module")
def tokenizer():
    all_tensors = build_synthetic_weights(GOLDEN_DIRECTORY / "released.tsv")
    tensors = {name: tensor for name, tensor in all_tensors.items() if not name.startswith(IGNORED_PREFIXES)}
    return load_weights(lambda: SpeechTokenizer(read_whisper_config(GOLDEN_DIRECTORY)), tensors, DEVICE)


def generate_audio(case):
    """Return the input of the goldens: a frequency sweep with noise, under an amplitude envelope."""
    radians = 2 * np.pi * np.arange(SAMPLE_COUNTS[case]) / SAMPLE_RATE  # the phase of a 1 Hz sine
    noise = build_synthetic_tensor(f"{case}.audio", radians.shape, 0, 0.02).numpy()
    sweep = 0.3 * np.sin(1_500 * radians + 1_000 * np.sin(0.9 * radians))
    envelope = (0.5 + 0.5 * np.sin(1.3 * radians)) ** 4
    return (envelope * (sweep + noise)).astype(np.float32)


def assert_matches_golden(key, actual):
    torch.testing.assert_close(actual, GOLDEN[key], atol=2e-4, rtol=0)


def test_every_stage_matches_golden(tokenizer):
    features = tokenizer.extract_features(generate_audio("short"))
    first_layer = {}
    with tokenizer.layers[0].register_forward_hook(
        lambda _module, inputs, output: first_layer.update(input=inputs[0], output=output)
    ):
        assert_matches_golden("short.pooled", tokenizer.encode_features(features, SAMPLE_COUNTS["short"]))
    assert_matches_golden("short.features", features)
    assert_matches_golden("short.stem", first_layer["input"][0, :, ::20])
    assert_matches_golden("short.layer0", first_layer["output"][0, :, ::20])


def test_attention_is_causal_between_blocks(tokenizer):
    features = tokenizer.extract_features(generate_audio("long"))
    assert_matches_golden("long.pooled", tokenizer.encode_features(features, SAMPLE_COUNTS["long"])[:, ::20])


@pytest.mark.parametrize("case", mark_slow(SAMPLE_COUNTS, "split"))
def test_codes_match_golden_except_near_ties(tokenizer, case):
    codes = torch.tensor(tokenizer(generate_audio(case)), device=DEVICE)
    is_unambiguous = GOLDEN[f"{case}.margin"] >= 0.05
    assert codes[is_unambiguous].tolist() == GOLDEN[f"{case}.tokens"][is_unambiguous].tolist()
