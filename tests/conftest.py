"""Fixtures for `tests/core` and `tests/product`. `core` needs no web stack, so it also runs on a bare CUDA image."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.goldens import BACKBONE_DIRECTORY
from tests.support.synthetic_diffa import write_diffa
from tests.support.synthetic_omni_diffusion import read_manifest, write_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
torch.backends.cudnn.allow_tf32 = False  # the goldens are float32
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Divide the cores among xdist workers, because oversubscribed OpenMP threads busy-wait for each other.
    torch.set_num_threads(max(1, torch.get_num_threads() // int(worker_count)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for servers and commands that tests start


@pytest.fixture(scope="session")
def test_data_directory():
    """The directory of third-party test data, which is not in the repository."""
    directory = os.environ.get("OMNIMASK_TEST_DATA")
    if not directory:
        pytest.skip("OMNIMASK_TEST_DATA is not set: this test needs the released tokenizer or recordings of people")
    return Path(directory)


@pytest.fixture(scope="session")
def small_weights(tmp_path_factory):
    """A directory with the small synthetic backbone in the released layout: two shards and no tokenizer."""
    directory = tmp_path_factory.mktemp("weights")
    manifest = read_manifest(BACKBONE_DIRECTORY / "small.tsv")
    write_model(directory, BACKBONE_DIRECTORY / "small.config.json", manifest, torch.float32, shard_count=2)
    return directory


@pytest.fixture(scope="session")
def small_checkpoint(small_weights, test_data_directory, tmp_path_factory):
    """A directory with `small_weights` and the released tokenizer."""
    directory = tmp_path_factory.mktemp("small", numbered=False)
    tokenizer_directory = test_data_directory / "conformance/backbone/tokenizer"
    for path in (*small_weights.iterdir(), *tokenizer_directory.iterdir()):
        (directory / path.name).symlink_to(path.resolve())
    return directory


@pytest.fixture(scope="session")
def small_diffa(tmp_path_factory):
    """A directory with small synthetic versions of DIFFA-2's three repositories."""
    directory = tmp_path_factory.mktemp("diffa")
    write_diffa(directory, full_size=False)
    return directory
