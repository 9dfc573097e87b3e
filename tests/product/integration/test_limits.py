"""API key authentication, and the limits on request size, concurrency and idle time."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import psutil
import pytest
from starlette.exceptions import HTTPException
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from omnimask.server.middleware.limits import IdleTimeoutMiddleware
from tests.support.media import encode_audio, encode_image, get_error_message, render_scene
from tests.support.server import receive_until, send_event, serve, wait_until

MAX_HEADER_BYTES = 64 * 1_024
LOW_LIMITS = {"OMNIMASK_MAX_UPLOAD_MEGABYTES": 1, "OMNIMASK_MAX_REQUESTS": 3, "OMNIMASK_MAX_TRANSCRIPTION_SECONDS": 30}


class MediaHostHandler(BaseHTTPRequestHandler):
    """Serves a redirect at /moved, 1.1 MB at /large, and an image at every other path."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/image")
        self.end_headers()
        self.wfile.write(bytes(1_100_000) if self.path == "/large" else encode_image(render_scene()))


@pytest.fixture(scope="module")
def media_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), MediaHostHandler) as server:
        server.requested_paths = []
        server.netloc = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def api_key_server(media_host):
    with serve(
        "--model", "nano", OMNIMASK_API_KEY="sesame", OMNIMASK_MEDIA_HOSTS=media_host.netloc, **LOW_LIMITS
    ) as server:
        yield server


@pytest.fixture(scope="module")
def short_timeout_server():
    limits = {"OMNIMASK_MAX_IDLE_SECONDS": 2, "OMNIMASK_MAX_MESSAGE_MEBIBYTES": 1, "OMNIMASK_MAX_UPLOAD_MEGABYTES": 2}
    with serve("--model", "nano", **limits) as server:
        yield server


def build_request_head(path, content_length):
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {content_length}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n"


def wait_until_received(server):
    """Wait for the server to read what other connections have sent, by making round trips through its event loop."""
    for _ in range(5):
        server.http.get("/health").raise_for_status()


def post_image_url(server, url):
    parts = [{"type": "text", "text": "what is this"}, {"type": "image_url", "image_url": {"url": url}}]
    return server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]})


def test_api_key_is_required(api_key_server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer sésame".encode()}):
        assert "API key" in get_error_message(httpx.get(f"{api_key_server.url}/v1/models", headers=headers), 401)
    with pytest.raises(InvalidStatus, match="401"):
        connect(api_key_server.url.replace("http", "ws") + "/v1/audio/speech/stream").close()
    assert [model.id for model in api_key_server.openai.models.list()] == ["nano"]


def test_api_key_is_accepted_as_subprotocol(api_key_server):
    url = api_key_server.url.replace("http", "ws") + "/v1/realtime"
    with connect(url, subprotocols=["realtime", "openai-insecure-api-key.sesame"]) as connection:
        assert (connection.subprotocol, json.loads(connection.recv())["type"]) == ("realtime", "session.created")
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, subprotocols=["realtime", "openai-insecure-api-key.wrong"]).close()


def test_excessive_json_values_and_wrong_content_type_are_rejected(nano):
    response = nano.http.post("/v1/chat/completions", json={"messages": [{}] * 300_000})
    assert "max_json_values" in get_error_message(response, 413)
    response = nano.http.post("/v1/audio/speech", data={"input": "one"})
    assert "Content-Type: application/json" in get_error_message(response)


def test_public_paths_need_no_api_key(api_key_server):
    assert httpx.get(f"{api_key_server.url}/health").json()["status"] == "ok"
    assert httpx.get(f"{api_key_server.url}/v1/audio/models").json()["models"][0]["id"]
    assert set(httpx.get(f"{api_key_server.url}/v1/audio/voices").json()["voices"][0]) == {"id", "name"}
    assert httpx.get(api_key_server.openai.images.generate(prompt="one", response_format="url").data[0].url).is_success


def test_upload_size_limit_with_and_without_content_length(api_key_server):
    content_length_response = api_key_server.http.post("/v1/audio/transcriptions", files={"file": bytes(1_100_000)})
    assert "max_upload_megabytes=1." in get_error_message(content_length_response, 413)
    chunked_response = api_key_server.http.post(
        "/v1/audio/speech", content=iter([b" " * 100_000] * 11), headers={"Content-Type": "application/json"}
    )
    assert "max_upload_megabytes=1." in get_error_message(chunked_response, 413)
    chunked_form_response = api_key_server.http.post(
        "/v1/audio/transcriptions",
        content=iter([content_length_response.request.read()]),
        headers={"Content-Type": content_length_response.request.headers["Content-Type"]},
    )
    assert "content-length" not in chunked_form_response.request.headers
    assert "max_upload_megabytes=1." in get_error_message(chunked_form_response, 413)


def test_duration_limit_applies_to_file_without_duration_header(api_key_server):
    file = encode_audio(np.zeros(24_000 * 40), "webm", "libopus", live=True)
    response = api_key_server.http.post("/v1/audio/transcriptions", files={"file": file})
    assert "max_transcription_seconds=30" in get_error_message(response)


def test_max_requests_returns_429(api_key_server):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(api_key_server.open_websocket())
        response = api_key_server.http.post("/v1/audio/speech", json={"input": "one"})
        assert "max_requests=3" in get_error_message(response, 429)
        assert response.headers["retry-after"] == "1"
    wait_until(lambda: api_key_server.http.post("/v1/audio/speech", json={"input": "one"}).is_success)


def test_image_url_is_fetched_only_from_media_hosts(nano, api_key_server, media_host):
    assert "OMNIMASK_MEDIA_HOSTS" in get_error_message(post_image_url(nano, f"http://{media_host.netloc}/image"))
    response = post_image_url(api_key_server, f"http://localhost:{media_host.server_port}/image")
    assert "OMNIMASK_MEDIA_HOSTS" in get_error_message(response)
    assert "302" in get_error_message(post_image_url(api_key_server, f"http://{media_host.netloc}/moved"))
    assert media_host.requested_paths == ["/moved"]
    response = post_image_url(api_key_server, f"http://{media_host.netloc}/large")
    assert "max_upload_megabytes=1." in get_error_message(response)
    response = post_image_url(api_key_server, f"http://{media_host.netloc}/image")
    assert response.json()["choices"][0]["message"]["content"] == "seven"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/denoise", {"prompt": [1], "canvas": [None] * 3_000}),  # many minutes of work
        ("/v1/audio/speech", {"input": "one two three four five six. " * 600}),
        ("/v1/images/generations", {"prompt": "one " * 2_000, "n": 10, "stream": True, "partial_images": 32}),
    ],
    ids=["plain", "streamed", "events"],
)
def test_disconnect_cancels_jobs_while_other_requests_are_served(nano, path, body):
    def get_job_count():
        return nano.http.get("/health").json()["jobs"]

    data = json.dumps(body)
    with socket.create_connection(nano.address) as client:
        client.sendall((build_request_head(path, len(data)) + data).encode())
        wait_until(get_job_count)
        assert nano.ask("what is this", render_scene()).content == "seven"
        wait_until(get_job_count)
    wait_until(lambda: not any(get_job_count() for _ in range(20)), timeout_seconds=10)


def test_routing_and_parsing_errors_use_openai_format(nano):
    assert get_error_message(nano.http.get("/v1/embeddings"), 404)
    assert get_error_message(nano.http.get("/v1/audio/speech"), 405)
    for body in (b"{", b"\xff", b'{"input": "\\ud800"}', b'{"input": "one", "speed": NaN}', b"[" * 20_000):
        response = nano.http.post("/v1/audio/speech", content=body, headers={"Content-Type": "application/json"})
        assert get_error_message(response)


def test_api_key_server_accepts_any_host_and_origin(api_key_server):
    headers = {"Host": "omni.example", "Origin": "https://app.example"}
    assert api_key_server.http.post("/v1/audio/speech", json={"input": "one"}, headers=headers).is_success
    assert get_error_message(httpx.get(f"{api_key_server.url}/metrics"), 401)
    assert api_key_server.get_metric("omnimask_errors_total", route="/metrics", kind="401") == 1


@pytest.mark.parametrize(
    ("request_text", "expected_response"),
    [
        ("", b""),
        ("POST /v1/audio/speech HTTP/1.1\r\n", b""),
        (build_request_head("/v1/audio/speech", 100) + "{", b"HTTP/1.1 408"),
        (build_request_head("/v1/audio/speech", 10**9), b"HTTP/1.1 413"),
    ],
    ids=["nothing", "partial headers", "partial body", "too large"],
)
def test_stalled_request_is_terminated(short_timeout_server, request_text, expected_response):
    with socket.create_connection(short_timeout_server.address, timeout=60) as client:
        client.sendall(request_text.encode())
        assert client.recv(12) == expected_response


@pytest.mark.parametrize(("byte_count", "expected_status"), [(MAX_HEADER_BYTES, 200), (MAX_HEADER_BYTES + 1, 400)])
def test_header_size_limit_is_64_kib(nano, byte_count, expected_status):
    with socket.create_connection(nano.address, timeout=60) as client:
        # The server counts the bytes that follow its first read, so the first two lines are sent separately.
        client.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n")
        wait_until_received(nano)
        client.sendall(b"X-Long: ".ljust(byte_count, b"a"))
        if expected_status == 200:
            wait_until_received(nano)
            client.sendall(b"\r\n\r\n")
        with HTTPResponse(client) as response:
            response.begin()
            assert response.status == expected_status
            assert (b"limit of 65536 bytes" in response.read()) == (expected_status == 400)


def test_unterminated_header_closes_connection(nano):
    with socket.create_connection(nano.address) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * 50_000_000)


def test_h2c_upgrade_request_keeps_its_body(nano):
    upgrade_headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for text in ("one two", "three"):
        speech = nano.http.post(
            "/v1/audio/speech", json={"input": text, "response_format": "wav"}, headers=upgrade_headers
        )
        transcription = nano.http.post(
            "/v1/audio/transcriptions", files={"file": speech.content}, headers=upgrade_headers
        )
        assert transcription.json()["text"] == text


def test_total_size_of_buffered_bodies_is_limited(short_timeout_server):
    with ExitStack() as stack:
        for _ in range(12):
            client = stack.enter_context(socket.create_connection(short_timeout_server.address))
            client.sendall(build_request_head("/v1/audio/speech", 2_000_000).encode() + b" " * 1_999_999)
        wait_until(lambda: short_timeout_server.get_metric("omnimask_errors_total", kind="429"))
    wait_until(lambda: not short_timeout_server.get_metric("omnimask_open_requests"))
    body = {"input": "one", "padding": " " * 1_900_000}
    assert short_timeout_server.http.post("/v1/audio/speech", json=body).is_success


def is_connected(server, client):
    """Return whether the server-side socket of `client` exists in the kernel, where it can outlive its descriptor."""
    endpoints = server.address, client.getsockname()
    return any((connection.laddr, connection.raddr) == endpoints for connection in psutil.net_connections("tcp4"))


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="The reset comes from Linux's TCP_USER_TIMEOUT")
def test_client_that_stops_reading_is_disconnected(short_timeout_server):
    text = "one two three four. " * 900
    body = json.dumps({"input": text, "response_format": "pcm", "speed": 0.25})
    with (
        socket.create_connection(short_timeout_server.address) as client,
        short_timeout_server.open_websocket() as connection,
    ):
        client.sendall((build_request_head("/v1/audio/speech", len(body)) + body).encode())
        send_event(connection, "session.config", speed=0.25)
        send_event(connection, "input.text", text=text)
        wait_until(lambda: short_timeout_server.get_metric("omnimask_open_requests") == 2)
        assert is_connected(short_timeout_server, client)
        gauges = ("omnimask_open_requests", "omnimask_queue_jobs")
        wait_until(lambda: all(short_timeout_server.get_metric(name) == 0 for name in gauges))
        # TCP_USER_TIMEOUT is twice the idle timeout. Reading before it expires would cause a clean close, not a reset.
        wait_until(lambda: not is_connected(short_timeout_server, client))
        with pytest.raises(ConnectionResetError):
            while client.recv(2**20):
                pass
        with pytest.raises(ConnectionClosedError):
            receive_until(connection, "session.done")


def test_idle_timeout_applies_to_blocked_send():
    async def app(scope, receive, send):
        await send({"type": "websocket.send", "text": ""})

    with pytest.raises(HTTPException, match="408"):
        asyncio.run(IdleTimeoutMiddleware(app, 0.01)({"type": "websocket"}, None, lambda _: asyncio.Event().wait()))


@pytest.mark.parametrize("path", ["/v1/audio/speech/stream", "/v1/realtime"])
def test_websocket_message_size_and_idle_time_are_limited(short_timeout_server, path):
    with short_timeout_server.open_websocket(path) as connection:
        send_event(connection, "input.done", padding=[0] * 100_000)
        assert "max_json_values" in str(receive_until(connection, "error")[-1])
        with pytest.raises(ConnectionClosedError, match=r"1008.*Idle"):
            connection.recv(60)
    with short_timeout_server.open_websocket(path) as connection, pytest.raises(ConnectionClosedError, match="1009"):
        connection.send(" " * (2**20 + 1))
        receive_until(connection, "error")


def test_websocket_is_not_idle_during_generation(short_timeout_server):
    with short_timeout_server.open_websocket() as connection:
        send_event(connection, "input.text", text="one two three four. " * 60)
        send_event(connection, "input.done")
        assert receive_until(connection, "session.done")[-1]["total_sentences"] == 60
