"""Run `omnimask serve` in a subprocess, and call it through real clients."""

import json
import os
import socket
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from tempfile import TemporaryFile
from typing import Any

import httpx
import psutil
from openai import OpenAI
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import ClientConnection, connect


class Server:
    """Clients of a running server. The task methods send their `fields` as extra request fields, such as `seed`."""

    def __init__(self, url: str, pid: int, key: str) -> None:
        self.url = url
        self.pid = pid
        self.headers = {"Authorization": f"Bearer {key}"}
        self.openai = OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=3_600)
        self.http = httpx.Client(base_url=url, headers=self.headers, timeout=3_600)

    @property
    def address(self) -> tuple[str, int | None]:
        return self.http.base_url.host, self.http.base_url.port

    def wait_until_ready(self, process: subprocess.Popen) -> None:
        self.process = process
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if self.http.get("/ready").is_success:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"The server exited with status {process.returncode}.")

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the metric's series that have these `labels`."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def transcribe(self, audio: bytes, **fields: Any) -> str:
        return self.openai.audio.transcriptions.create(model="whisper-1", file=audio, extra_body=fields).text

    def speak(self, text: str, response_format: str = "wav", **fields: Any) -> bytes:
        fields["response_format"] = response_format
        return self.openai.audio.speech.create(model="tts-1", voice="alloy", input=text, extra_body=fields).content

    def draw(self, description: str | bytes, **fields: Any) -> Image.Image:
        if isinstance(description, str):
            encoded = self.openai.images.generate(prompt=description, extra_body=fields).to_dict()
        else:
            response = self.http.post("/v1/images/from-speech", files={"file": description}, data=fields)
            encoded = response.raise_for_status().json()
        return Image.open(BytesIO(b64decode(encoded["data"][0]["b64_json"])))

    def ask(self, *parts: str | bytes | Image.Image, audio_output: bool = False, **fields: Any) -> Any:
        """Send one user message to the chat route, and return the assistant's message."""
        if audio_output:
            fields |= {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
        messages: Any = [{"role": "user", "content": [build_content_part(part) for part in parts]}]
        return self.openai.chat.completions.create(model="any", messages=messages, extra_body=fields).choices[0].message

    def open_websocket(
        self, path: str = "/v1/audio/speech/stream", headers: dict[str, str] | None = None
    ) -> ClientConnection:
        headers = self.headers | (headers or {})
        return connect(self.url.replace("http", "ws") + path, additional_headers=headers, max_size=None)


def build_content_part(part: str | bytes | Image.Image) -> dict[str, Any]:
    """Build a chat content part. Bytes are treated as an audio file."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, bytes):
        return {"type": "input_audio", "input_audio": {"data": b64encode(part).decode(), "format": "wav"}}
    data_url = f"data:image/png;base64,{b64encode(encode_png(part)).decode()}"
    return {"type": "image_url", "image_url": {"url": data_url}}


def encode_png(image: Image.Image) -> bytes:
    file = BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def send_event(connection: ClientConnection, event_type: str, **fields: Any) -> None:
    connection.send(json.dumps({"type": event_type, **fields}))


def receive_until(connection: ClientConnection, event_type: str, timeout: float = 120) -> list[Any]:
    """Return the events and binary frames up to and including the first event of `event_type`."""
    received: list[Any] = []
    while not (received and isinstance(received[-1], dict) and received[-1]["type"] == event_type):
        message = connection.recv(timeout)
        received.append(message if isinstance(message, bytes) else json.loads(message))
    return received


def wait_until(condition: Callable[[], object], timeout_seconds: float = 60) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def find_unused_port() -> int:
    """Return a port for a server that cannot use port 0.

    The range is above Ray's worker ports and below the ephemeral ports, so neither can take it during start-up.
    """
    for port in range(20_000, 32_768):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("No TCP port from 20000 to 32767 is free.")


def wait_for_port(process: subprocess.Popen) -> int:
    """Return the TCP port that `process` listens on, as soon as there is one."""
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for connection in psutil.Process(process.pid).net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    return connection.laddr.port
        time.sleep(0.1)
    raise RuntimeError(f"The server exited with status {process.returncode}.")


@contextmanager
def serve(
    *options: object, log: Any = None, module: str = "omnimask", port: int = 0, **environment: object
) -> Iterator[Server]:
    """Run `omnimask serve` with these `options`, and wait until it is ready.

    With `port=0` the server binds a free port itself, so no other process can take that port during start-up.
    If `log` is None, the server's warnings and errors are written to stderr after it exits.
    """
    command = [sys.executable, "-m", module, "serve", "--port", str(port), *map(str, options)]
    server_environment = os.environ | {name: str(value) for name, value in environment.items()}
    with (
        TemporaryFile("w+") as default_log,
        subprocess.Popen(
            command, env=server_environment, stdout=log or default_log, stderr=log or default_log
        ) as process,
    ):
        try:
            url = f"http://127.0.0.1:{port or wait_for_port(process)}"
            server = Server(url, process.pid, server_environment.get("OMNIMASK_API_KEY", "unused"))
            server.wait_until_ready(process)
            yield server
        finally:
            process.terminate()
            process.wait()
            default_log.seek(0)
            sys.stderr.writelines(line for line in default_log if '"level": "info"' not in line)
