import pytest
import torch

from omnimask.engine.engine import Engine
from omnimask.kernels import select_backend
from omnimask.models.omni_diffusion import load_transformer
from tests.support.goldens import DEVICE


@pytest.fixture(scope="session")
def transformer(small_weights):
    return load_transformer(small_weights, DEVICE, torch.float32)


@pytest.fixture(scope="session")
def triton_kernels():
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as monkeypatch:
        if DEVICE.type == "cpu":
            from tests.core.interpreter import patch_interpreter

            patch_interpreter(monkeypatch)
        yield select_backend("triton", DEVICE)


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return request.getfixturevalue("triton_kernels") if request.param == "triton" else select_backend("torch", DEVICE)


@pytest.fixture
def start_engine(transformer):
    """A factory of engines that are closed after the test. `kernels` defaults to the "auto" backend for `DEVICE`."""
    engines = []

    def create_engine(kernels=None, **options):
        engines.append(Engine(transformer, kernels or select_backend("auto", DEVICE), **options))
        return engines[-1]

    yield create_engine
    for engine in engines:
        engine.close()
