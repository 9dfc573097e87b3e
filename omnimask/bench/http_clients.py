"""HTTP and websocket clients. They run in a separate process, so that they never hold the server's GIL."""

import json
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from typing import NamedTuple

from websockets.sync.client import connect

from omnimask.bench.load_generator import Client, RequestTiming, run_clients
from omnimask.errors import OmnimaskError

HOST = "127.0.0.1"
SPEECH_PATH = "/v1/audio/speech"


class HttpRequest(NamedTuple):
    """A POST request that is encoded in advance, so that encoding is not timed."""

    path: str
    content_type: str
    body: bytes


def send_requests(
    interface: str, port: int, headers: Mapping[str, str], client_count: int, requests: Sequence[HttpRequest]
) -> list[RequestTiming]:
    """Connect `client_count` clients of `interface` ("http" or "websocket"), then send and time `requests`."""
    open_client = _open_http_client if interface == "http" else _open_websocket_client
    with ExitStack() as stack:
        clients = [stack.enter_context(open_client(port, headers)) for _ in range(client_count)]
        return run_clients(clients, requests)


@contextmanager
def _open_http_client(port: int, headers: Mapping[str, str]) -> Iterator[Client[HttpRequest]]:
    def send_request(request: HttpRequest) -> float | None:
        connection.request("POST", request.path, request.body, {**headers, "Content-Type": request.content_type})
        response = connection.getresponse()
        first_byte = response.read(1)
        first_byte_time = time.perf_counter()
        body = first_byte + response.read()
        if response.status != HTTPStatus.OK:
            raise OmnimaskError(f"{request.path} returned status {response.status}: {body.decode()}")
        return first_byte_time if request.path == SPEECH_PATH else None

    with closing(HTTPConnection(HOST, port)) as connection:
        connection.connect()
        yield send_request


@contextmanager
def _open_websocket_client(port: int, headers: Mapping[str, str]) -> Iterator[Client[HttpRequest]]:
    def send_request(request: HttpRequest) -> float | None:
        """Send the fields of an HTTP speech request as websocket events."""
        fields = json.loads(request.body)
        text = fields.pop("input")
        connection.send(json.dumps({"type": "session.config", **fields}))
        connection.send(json.dumps({"type": "input.text", "text": text}))
        connection.send(json.dumps({"type": "input.done"}))

        first_audio_time = None
        while True:
            message = connection.recv()
            if isinstance(message, bytes):
                first_audio_time = first_audio_time or time.perf_counter()
                continue
            event = json.loads(message)
            if event["type"] == "error":
                raise OmnimaskError(f"The speech websocket returned an error: {event['message']}")
            if event["type"] == "session.done":
                return first_audio_time

    tcp_socket = socket.create_connection((HOST, port))  # an explicit socket bypasses any configured proxy
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with connect(f"ws://{HOST}:{port}{SPEECH_PATH}/stream", sock=tcp_socket, additional_headers=headers) as connection:
        yield send_request
