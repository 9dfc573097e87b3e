import pytest

from omnimask import Omni
from tests.support.server import serve


@pytest.fixture(scope="session")
def nano_log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "nano.log"


@pytest.fixture(scope="session")
def nano(nano_log):
    """A server with default settings. No request from any test may cause a traceback in its log."""
    with nano_log.open("w") as log, serve("--model", "nano", log=log) as server:
        yield server
    assert "Traceback" not in nano_log.read_text()


@pytest.fixture(scope="session")
def omni():
    with Omni.from_pretrained("nano") as model:
        yield model
