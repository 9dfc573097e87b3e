import pytest
import torch

from omnimask.bench.baseline import Baseline
from omnimask.models.omni_diffusion import load_transformer
from tests.support.goldens import DEVICE, TRAJECTORIES, build_expected_output, build_request

# Sorting the full vocabulary takes about 10 ms per row on a CPU, so a CPU runs only these short trajectories.
CPU_TRAJECTORIES = [
    "audio_embeddings",
    "blocks",
    "guidance_aligned",
    "guidance_released",
    "maskgit_plus",
    "topk_margin",
]


@pytest.fixture(scope="module")
def baseline(small_weights):
    return Baseline(load_transformer(small_weights, DEVICE, torch.float32))


@pytest.mark.parametrize("name", TRAJECTORIES if DEVICE.type == "cuda" else CPU_TRAJECTORIES)
def test_baseline_matches_golden_trajectory(baseline, name):
    trajectory = TRAJECTORIES[name]
    assert baseline.denoise(*build_request(trajectory)) == build_expected_output(trajectory)
