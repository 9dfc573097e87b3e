import asyncio
import os
import subprocess
import sys
from io import BytesIO

import pytest
from PIL import Image

from omnimask.errors import InputError
from omnimask.loading import NANO_DIRECTORY
from tests.support.media import DESCRIPTION, SCENE, encode_image, render_scene
from tests.support.scoring import classify_scene

MAX_NANO_BYTES = 12_000_000


def run_command(*arguments, stdin=b"", expected_exit_code=0, **variables):
    """Run `omnimask` on nano in a subprocess, with `variables` added to its environment."""
    command = [sys.executable, "-m", "omnimask", *map(str, arguments)]
    environment = os.environ | {"OMNIMASK_MODEL": "nano"} | variables
    result = subprocess.run(command, input=stdin, env=environment, capture_output=True)
    assert result.returncode == expected_exit_code, result.stderr
    return result


def test_commands_pipe_into_each_other():
    speech = run_command("speak", "-", "-o", "-", stdin=f"\ufeff{DESCRIPTION}\r\n".encode()).stdout
    draw_result = run_command("draw", "--audio", "-", "-o", "-", "--seed", 0, stdin=speech)
    assert classify_scene(Image.open(BytesIO(draw_result.stdout))) == SCENE
    assert draw_result.stderr == b""
    assert run_command("ask", "where is it", "--image", "-", stdin=draw_result.stdout).stdout == b"top left\n"


def test_transcribe_continues_after_invalid_file(omni, tmp_path):
    first_path = tmp_path / "one.mp3"
    invalid_path = tmp_path / "bad.wav"
    last_path = tmp_path / "two.flac"
    omni.speak("one").save(first_path)
    invalid_path.write_text("not audio")
    omni.speak("two").save(last_path)

    result = run_command("transcribe", first_path, invalid_path, last_path, expected_exit_code=1)
    assert result.stdout.decode().splitlines() == [f"{first_path}: one", f"{last_path}: two"]
    assert result.stderr.decode().startswith(f"omnimask: {invalid_path}: The audio cannot be decoded")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["transcribe", "absent.wav"], "absent.wav is not a file"),
        (["speak", "one", "-o", "speech.doc"], "the suffix must be one of"),
        (["draw", "a cat", "-o", "-"], "does not know the word 'cat'"),
        (["serve", "--dtype", "int3"], "dtype"),
        (["serve", "--kernels", "triton", "--device", "cpu"], "need a GPU"),
    ],
)
def test_error_message_is_one_line(arguments, expected_message):
    (line,) = run_command(*arguments, expected_exit_code=1, TRITON_INTERPRET="0").stderr.decode().splitlines()
    assert expected_message in line


def test_help_imports_no_heavy_dependencies():
    imported_modules = run_command("draw", "--help", PYTHONPROFILEIMPORTTIME="1").stderr.decode().split()
    assert "typer" in imported_modules
    assert not {"torch", "numpy", "fastapi", "av"} & set(imported_modules)


def test_check_passes_on_nano(tmp_path):
    report = run_command("check", "-o", tmp_path, TRITON_INTERPRET="0").stdout.decode()
    passed_checks = [line.split()[1] for line in report.splitlines() if line.startswith("ok")]
    assert passed_checks == ["kernels:", "speech:", "picture:"]
    assert {path.name for path in tmp_path.iterdir()} == {"report.txt", "speech.wav", "picture.png"}


def test_python_api_runs_every_task(omni):
    speech = omni.speak(str(DESCRIPTION)).encode("opus")
    assert omni.transcribe(speech) == str(DESCRIPTION)

    progress_fractions = []
    assert classify_scene(omni.draw(audio=speech, seed=0, progress=progress_fractions.append)) == SCENE
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1

    assert omni.ask("what is this", image=render_scene()) == "seven"
    answer = omni.ask_aloud(audio=omni.speak("where is it").encode(), image=encode_image(render_scene(), "JPEG"))
    assert answer.text == omni.transcribe(answer.speech.encode()) == "top left"
    with pytest.raises(InputError, match="Exactly one of text and audio"):
        omni.draw()


def test_python_api_works_inside_running_event_loop(omni):
    async def ask_from_coroutine():
        return omni.ask("what is this", image=render_scene())

    assert asyncio.run(ask_from_coroutine()) == "seven"


def test_nano_is_within_size_limit():
    assert sum(path.stat().st_size for path in NANO_DIRECTORY.rglob("*")) <= MAX_NANO_BYTES
