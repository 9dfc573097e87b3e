import os
import subprocess
import sys

import pytest
from PIL import Image

from omnimask.training.nano.scenes import Description
from tests.support.media import DESCRIPTION, SCENE
from tests.support.scoring import classify_scene, matches_description


@pytest.fixture
def run_example(nano, tmp_path, pytestconfig):
    def run_script(name):
        command = ["sh" if name.endswith(".sh") else sys.executable, pytestconfig.rootpath / "examples" / name]
        environment = os.environ | {"OPENAI_BASE_URL": f"{nano.url}/v1"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()

    return run_script


def test_curl_example(run_example, tmp_path):
    assert run_example("curl.sh") == ["a red circle on a white background"]
    assert matches_description(Image.open(tmp_path / "picture.png"), Description("circle", "red", None, "white"))


def test_openai_sdk_example(run_example):
    assert run_example("openai_sdk.py") == ["Heard: a green seven on a black background", "Colour: green"]


def test_speech_socket_example(run_example, nano, tmp_path):
    assert run_example("speech_socket.py") == ["Speaking: One two three.", "Speaking: Four five six."]
    assert nano.transcribe((tmp_path / "streamed.wav").read_bytes()) == "one two three four five six"


def test_demo(tmp_path, pytestconfig):
    stdout = subprocess.check_output(
        [sys.executable, "-m", "scripts.demo", tmp_path], cwd=pytestconfig.rootpath, text=True
    )
    assert f'heard "{DESCRIPTION}"' in stdout
    assert classify_scene(Image.open(tmp_path / "from-speech.png").resize((64, 64))) == SCENE
