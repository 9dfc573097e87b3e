"""The outputs of the authors' code on synthetic weights, and their cases converted to engine requests."""

import json
from pathlib import Path

import torch

from omnimask.engine.request import Canvas, DenoiseOutput, InputEmbeddings, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams
from tests.data.conformance import synthetic

CONFORMANCE_DIRECTORY = Path(__file__).parents[1] / "data/conformance"
BACKBONE_DIRECTORY = CONFORMANCE_DIRECTORY / "backbone"
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

MASK_TOKEN_ID = 151666
BEGIN_AUDIO_TOKEN_ID = 151684
AUDIO_PLACEHOLDER_TOKEN_ID = 151686
VOCAB_SIZE = 176264

ORDER_BY_ALGORITHM = {
    "entropy": "entropy",
    "entropy-penalty": "entropy",
    "maskgit_plus": "confidence",
    "topk_margin": "margin",
}


def _read_cases(filename):
    content = json.loads((BACKBONE_DIRECTORY / filename).read_text())
    cases = content["cases"] if isinstance(content, dict) else content
    return {case["name"]: case for case in cases}


TRAJECTORIES = _read_cases("sampler.json")  # whole generations
CHOICES = _read_cases("choice.json")  # single sampling steps


def build_synthetic_weights(manifest):
    return {name: torch.from_numpy(array) for name, array in synthetic.generate_weights(manifest)}


def build_synthetic_tensor(name, shape, mean, std):
    return torch.from_numpy(synthetic.generate_tensor(name, tuple(shape), mean, std))


def get_sampling_fields(case):
    """Return the fields of `SamplingParams` that both trajectory and choice cases specify."""
    return {
        "order": ORDER_BY_ALGORITHM[case["alg"]],
        "temperature": case["temperature"],
        "top_p": case["top_p"] or 1.0,
        "top_k": case["top_k"] or 0,
        "repeat_penalty": case["repeat_penalty"] if case["alg"] == "entropy-penalty" else 1.0,
        "position_penalty": case["max_position_penalty"],
    }


def build_request(case):
    """Return the canvas and sampling parameters of a trajectory case."""
    answer = [MaskedPosition()] * case["max_new_tokens"]
    if case["add_boa_token"]:
        answer[len(answer) // 5] = BEGIN_AUDIO_TOKEN_ID
    input_embeddings = None
    if "embeddings" in case:
        positions = [index for index, token in enumerate(case["prompt"]) if token == AUDIO_PLACEHOLDER_TOKEN_ID]
        input_embeddings = InputEmbeddings(positions, build_synthetic_tensor(**case["embeddings"]).to(DEVICE))
    params = SamplingParams(
        case["steps"],
        block_size=case["block_size"],
        guidance=case["cfg"],
        alignment=case.get("guidance", "aligned"),
        **get_sampling_fields(case),
    )
    return Canvas(case["prompt"], answer, input_embeddings, case.get("uncond_prompt", ())), params


def build_expected_output(case):
    return DenoiseOutput(case["tokens"], case["filled_at"], case["forward_passes"])
