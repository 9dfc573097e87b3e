"""Serve synthetic weights with each released model's size and file layout, and run every task on them.

    OMNIMASK_TEST_DATA=... python -m scripts.full_size_smoke_test DIRECTORY [--only omni-diffusion|diffa] [--small]

The outputs are meaningless. The test shows that the files load, the shapes match and the memory is sufficient. Each
model takes 18 GB in DIRECTORY. DIFFA-2 needs no test data.
"""

import os
import re
import time
from argparse import ArgumentParser
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file

from omnimask.check import CHECK_AUDIO_PATH
from omnimask.models.omni_diffusion import load_transformer
from tests.support import synthetic_diffa, synthetic_omni_diffusion
from tests.support.goldens import BACKBONE_DIRECTORY
from tests.support.server import Server, receive_until, send_event, serve

STEP_COUNT = 2
SENTENCE = "The kettle is on."
PCM_BYTES_PER_SECOND = 48_000
# For comparison, the authors' code in bfloat16 differs from float32 by 0.10 RMS, with 23 of 24 argmaxes equal.
MAX_LOGITS_RMS_ERROR = 0.15
MIN_MATCHING_ARGMAXES = 22

type Requests = dict[str, Callable[[], str]]  # by task name; each sends one request and describes the response


def build_omni_diffusion_requests(server: Server, samples_directory: Path) -> Requests:
    # Synthetic weights never emit a stop token, so use the `reference` profile, whose canvas lengths are fixed.
    text_fields = {"profile": "reference", "steps": STEP_COUNT, "seed": 0}
    # At a high temperature, some of the sampled tokens are speech codes.
    speech_fields = text_fields | {"temperature": 100}
    vqa_image = Image.open(samples_directory / "vqa_0.png")

    def read_sample(filename: str) -> bytes:
        return (samples_directory / filename).read_bytes()

    def stream_speech() -> str:
        with server.open_websocket() as websocket:
            send_event(websocket, "session.config", **speech_fields)
            send_event(websocket, "input.text", text=SENTENCE)
            send_event(websocket, "input.done")
            *_, audio_done, _ = receive_until(websocket, "session.done", timeout=3_600)
        return f"{audio_done['total_bytes'] / PCM_BYTES_PER_SECOND:.2f} s of speech"

    def ask_spoken_question() -> str:
        image = Image.open(samples_directory / "svqa_0.jpg")
        message = server.ask(read_sample("svqa_0.wav"), image, audio_output=True, **speech_fields)
        return _describe_speech(b64decode(message.audio.data))

    return {
        "ASR": lambda: _describe_text(server.transcribe(read_sample("asr_0.wav"), **text_fields)),
        "TTS": lambda: _describe_speech(server.speak(SENTENCE, **speech_fields)),
        "TTS, websocket": stream_speech,
        "Text to image": lambda: _describe_image(server.draw("A red lighthouse on a cliff at dawn.", steps=STEP_COUNT)),
        "Speech to image": lambda: _describe_image(server.draw(read_sample("s2i_0.wav"), steps=STEP_COUNT)),
        "VQA": lambda: _describe_text(server.ask("What is in the glass?", vqa_image, **text_fields).content),
        "Spoken VQA": ask_spoken_question,
    }


def build_diffa_requests(server: Server) -> Requests:
    fields = {"profile": "reference", "steps": STEP_COUNT}

    def loop_speech(duration_seconds: int) -> bytes:
        samples, sample_rate = soundfile.read(CHECK_AUDIO_PATH)
        file = BytesIO()
        soundfile.write(file, np.resize(samples, duration_seconds * sample_rate), sample_rate, format="WAV")
        return file.getvalue()

    def ask_question(*parts: str | bytes) -> str:
        return _describe_text(server.ask(*parts, **fields).content)

    return {
        "ASR, of 10 s": lambda: _describe_text(server.transcribe(loop_speech(10), **fields)),
        "A question about 30 s of audio": lambda: ask_question(loop_speech(30), "What can you hear?"),
        "A typed question": lambda: ask_question("Why is the sky blue?"),
    }


def compare_logits(model_directory: Path) -> str:
    """Compare the full-size backbone's logits with the authors' float32 ones, and exit if they differ too much."""
    golden = load_file(BACKBONE_DIRECTORY / "released.forward.safetensors")
    transformer = load_transformer(model_directory, torch.device("cpu"), torch.bfloat16)
    token_count = len(golden["input_ids"])
    metadata = transformer.build_attention_metadata([token_count])
    hidden_states = transformer(transformer.embed_tokens(golden["input_ids"]), metadata, torch.arange(token_count))
    logits = transformer.lm_head(hidden_states).float()
    rms_error = (logits[:, golden["columns"]] - golden["logits"]).square().mean().sqrt().item()
    match_count = (logits.argmax(1) == golden["argmax"]).sum().item()
    summary = (
        f"Logits differ from the authors' float32 by {rms_error:.3f} RMS, "
        f"with {match_count} of {token_count} argmaxes the same"
    )
    if rms_error > MAX_LOGITS_RMS_ERROR or match_count < MIN_MATCHING_ARGMAXES:
        raise SystemExit(f"FAILED: {summary}")
    return summary


def format_peak_memory(pid: int) -> str:
    """Format the peak resident memory of `pid`, which includes memory-mapped weights."""
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return f"{int(kibibytes) * 1_024 / 1e9:.1f} GB"


def run_omni_diffusion(directory: Path, full_size: bool) -> None:
    test_data_directory = Path(os.environ["OMNIMASK_TEST_DATA"])
    _write_weights_once(synthetic_omni_diffusion.write_release, directory, test_data_directory, full_size)
    if full_size:
        print(_run_in_subprocess(compare_logits, directory / "model"), flush=True)
    _time_requests(
        synthetic_omni_diffusion.get_cli_options(directory),
        lambda server: build_omni_diffusion_requests(server, test_data_directory / "samples/authors"),
    )


def run_diffa(directory: Path, full_size: bool) -> None:
    _write_weights_once(synthetic_diffa.write_diffa, directory / "diffa", full_size)
    _time_requests(synthetic_diffa.get_cli_options(directory / "diffa"), build_diffa_requests)


def _time_requests(cli_options: list[str], build_requests: Callable[[Server], Requests]) -> None:
    start = time.perf_counter()
    with serve(*cli_options, "--device", "cpu", "--dtype", "bfloat16") as server:
        duration = time.perf_counter() - start
        print(f"Start-up: {duration:.1f} s, peak memory {format_peak_memory(server.pid)}", flush=True)
        for name, send_request in build_requests(server).items():
            start = time.perf_counter()
            print(f"{name}: {send_request()}, in {time.perf_counter() - start:.1f} s", flush=True)
        print(f"Peak memory: {format_peak_memory(server.pid)}", flush=True)


def _write_weights_once(write_weights: Callable[..., None], directory: Path, *arguments: object) -> None:
    if not (directory / "written").exists():
        _run_in_subprocess(write_weights, directory, *arguments)
        (directory / "written").touch()


def _run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Run `function` in a new process, so that its memory is released before the server starts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _describe_text(text: str) -> str:
    return f"{len(text)} characters"


def _describe_speech(wav: bytes) -> str:
    return f"{soundfile.info(BytesIO(wav)).duration:.2f} s of speech"


def _describe_image(image: Image.Image) -> str:
    return f"{image.width} x {image.height} pixels"


def main() -> None:
    runners = {"omni-diffusion": run_omni_diffusion, "diffa": run_diffa}
    parser = ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", choices=runners)
    parser.add_argument("--small", action="store_true", help="use small backbones, to test the script")
    arguments = parser.parse_args()
    directory = arguments.directory / "small" if arguments.small else arguments.directory
    for name in [arguments.only] if arguments.only else runners:
        print(f"== {name}", flush=True)
        runners[name](directory, full_size=not arguments.small)


if __name__ == "__main__":
    main()
