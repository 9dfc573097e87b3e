"""Failures and shutdown of a real server. `tests/support/fault_injection.py` injects the faults."""

import json
import signal
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosedError

from tests.support.fault_injection import INJECTED_ERROR_TEXT
from tests.support.media import decode_audio, encode_wav, get_error_message
from tests.support.server import receive_until, send_event, serve, wait_until

SHORT_SPEECH_REQUEST = {"input": "one two three. four five six."}
LONG_SPEECH_REQUEST = {"input": "one two three four five six. " * 600, "response_format": "pcm"}
AUDIO_CHAT_REQUEST = {
    "messages": [{"role": "user", "content": "one two"}],
    "modalities": ["text", "audio"],
    "stream": True,
}


@contextmanager
def serve_with_faults(log_directory, *options, **environment):
    """Serve nano with fault injection. The server's `read_log()` returns its log entries."""
    log_path = log_directory / "log"
    with log_path.open("w") as log:
        module = "tests.support.fault_injection"
        with serve("--model", "nano", *options, log=log, module=module, **environment) as server:
            server.read_log = lambda: [json.loads(line) for line in log_path.read_text().splitlines()]
            yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_with_faults(tmp_path_factory.mktemp("faults")) as server:
        yield server


def build_fault_headers(fault):
    return {"X-Request-Id": fault}


def get_sse_data(response):
    return [line.removeprefix("data: ") for line in response.text.splitlines() if line]


def test_internal_error_is_logged_with_request_id_and_without_user_text(server):
    response = server.http.post(
        "/v1/audio/speech", json=SHORT_SPEECH_REQUEST, headers=build_fault_headers("fail-canvas-1")
    )
    assert "server log has the cause" in get_error_message(response, 500)
    assert server.transcribe(server.speak("one two")) == "one two"
    request_id = response.headers["x-request-id"]
    error_entry, access_entry = [entry for entry in server.read_log() if entry.get("request_id") == request_id]
    assert "submit_all_with_faults" in error_entry["exception"]
    assert error_entry["exception"].endswith("RuntimeError")
    assert (access_entry["level"], access_entry["route"], access_entry["status"]) == ("error", "/v1/audio/speech", 500)
    assert INJECTED_ERROR_TEXT not in str(server.read_log())
    assert server.get_metric("omnimask_errors_total", route="/v1/audio/speech", kind="500") == 1


@pytest.mark.parametrize(
    ("path", "body", "fault"),
    [
        ("/v1/audio/speech", SHORT_SPEECH_REQUEST | {"stream_format": "sse"}, "fail-canvas-2"),
        ("/v1/images/generations", {"prompt": "one", "n": 2, "stream": True}, "fail-canvas-2"),
        ("/v1/chat/completions", AUDIO_CHAT_REQUEST, "fail-last-audio"),
        ("/v1/audio/transcriptions", None, "fail-canvas-9"),
    ],
)
def test_failed_event_stream_ends_with_error_event(server, path, body, fault):
    request_kwargs = {"json": body}
    if not body:  # more segments than run concurrently, so that the first is transcribed before one fails
        segment = np.concatenate([decode_audio(server.speak("one two three four")), np.zeros(24_000)])
        request_kwargs = {"files": {"file": encode_wav(np.tile(segment, 40))}, "data": {"stream": "true"}}
    response = server.http.post(path, headers=build_fault_headers(fault), **request_kwargs)
    *earlier_events, last_event = map(json.loads, get_sse_data(response))
    assert response.status_code == 200
    assert earlier_events
    assert last_event["error"]["type"] == "server_error"
    for event in earlier_events:
        assert ".done" not in event.get("type", "")
        assert '"finish_reason": "' not in json.dumps(event)
    wait_until(lambda: server.get_metric("omnimask_errors_total", route=path, kind="midway"))


def test_openai_client_raises_on_error_event(server):
    headers = build_fault_headers("fail-last-audio")
    with pytest.raises(openai.APIError, match="server log has the cause"):
        list(server.openai.chat.completions.create(model="any", extra_headers=headers, **AUDIO_CHAT_REQUEST))


@pytest.mark.parametrize("file_format", ["mp3", "wav", "pcm"])
def test_failed_audio_stream_drops_connection(server, file_format):
    body = SHORT_SPEECH_REQUEST | {"response_format": file_format}
    headers = build_fault_headers("fail-canvas-2")
    with server.http.stream("POST", "/v1/audio/speech", json=body, headers=headers) as response:
        assert response.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_websockets_report_failed_response(server):
    with server.open_websocket(headers=build_fault_headers("fail-last-audio")) as connection:
        send_event(connection, "input.text", text="one two three")
        send_event(connection, "input.done")
        *_, audio, error, done, _ = receive_until(connection, "session.done")
        assert isinstance(audio, bytes)
        assert error["type"] == "error"
        assert (done["type"], done["error"]) == ("audio.done", True)
    with server.open_websocket("/v1/realtime", build_fault_headers("fail-last-audio")) as connection:
        send_event(connection, "response.create", response={"instructions": "one two three"})
        events = receive_until(connection, "response.done")
        assert "response.output_audio.delta" in [event["type"] for event in events]
        response = events[-1]["response"]
        assert response["status"] == "failed"
        assert response["output"][0]["status"] == "incomplete"
    assert INJECTED_ERROR_TEXT not in str(server.read_log())


@pytest.mark.parametrize(("fault", "expected_message"), [("die", "has stopped"), ("hang", "is hung")])
def test_dead_or_hung_engine_fails_health_check_and_exits(tmp_path, fault, expected_message):
    with serve_with_faults(tmp_path, "--modalities", "text", OMNIMASK_MAX_STEP_SECONDS=3) as server:
        response = server.http.post(
            "/v1/denoise", json={"prompt": [1], "canvas": [None]}, headers=build_fault_headers(fault)
        )
        assert response.is_server_error
        wait_until(lambda: server.http.get("/health").is_error)
        assert expected_message in get_error_message(server.http.get("/health"), 503)
        assert expected_message in get_error_message(server.http.post("/v1/denoise", json={}), 503)
        assert server.process.wait(60) == 1
        assert any(entry["level"] == "critical" and expected_message in entry["message"] for entry in server.read_log())


def test_codec_timeout_fails_health_check(tmp_path):
    with serve_with_faults(tmp_path, "--modalities", "text,speech", OMNIMASK_MAX_STEP_SECONDS=3) as server:
        files = {"file": server.speak("one two")}
        response = server.http.post("/v1/audio/transcriptions", files=files, headers=build_fault_headers("hang-codec"))
        assert "max_step_seconds=3" in get_error_message(response, 503)
        assert "is hung" in get_error_message(response, 503)
        assert "is hung" in get_error_message(server.http.get("/health"), 503)
        assert server.process.wait(60) == 1


def test_sigterm_waits_for_pending_websocket_input(tmp_path):
    with serve_with_faults(tmp_path, "--modalities", "text,speech", OMNIMASK_GRACE_SECONDS=60) as server:
        pcm = (decode_audio(server.speak("one two three")) * 32_767).astype("<i2").tobytes()
        transcription_path = "/v1/realtime?intent=transcription"
        with (
            server.open_websocket() as speech_socket,
            server.open_websocket(transcription_path) as vad_socket,
            server.open_websocket(transcription_path) as manual_socket,
            server.open_websocket(transcription_path) as silent_socket,
        ):
            send_event(speech_socket, "input.text", text="one two")
            send_event(manual_socket, "session.update", session={"audio": {"input": {"turn_detection": None}}})
            for connection, audio in ((vad_socket, pcm), (manual_socket, pcm), (silent_socket, bytes(48_000))):
                send_event(connection, "input_audio_buffer.append", audio=b64encode(audio).decode())
            receive_until(vad_socket, "input_audio_buffer.speech_started")
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionClosedError, match="1012"):
                receive_until(silent_socket, "unused.event.type")  # reads until the socket closes
            time.sleep(1)  # long enough for the other websockets to close, if they counted as idle
            send_event(speech_socket, "input.text", text=" three")
            send_event(speech_socket, "input.done")
            assert receive_until(speech_socket, "session.done")[0]["sentence_text"] == "one two three"
            for connection in (vad_socket, manual_socket):
                send_event(connection, "input_audio_buffer.commit")
                events = receive_until(connection, "conversation.item.input_audio_transcription.completed")
                assert events[-1]["transcript"] == "one two three"
        assert server.process.wait(60) == 0


def test_sigterm_drains_requests_then_aborts_remaining(tmp_path):
    with serve_with_faults(tmp_path, OMNIMASK_GRACE_SECONDS=10) as server, ThreadPoolExecutor() as executor:

        def submit_request(path, body):
            return executor.submit(server.http.post, path, json=body, headers=build_fault_headers("slow"))

        sse_request = submit_request("/v1/audio/speech", LONG_SPEECH_REQUEST | {"stream_format": "sse"})
        audio_request = submit_request("/v1/audio/speech", LONG_SPEECH_REQUEST)
        with server.open_websocket() as idle_socket, server.open_websocket() as busy_socket:
            send_event(busy_socket, "input.text", text=LONG_SPEECH_REQUEST["input"])
            wait_until(lambda: server.get_metric("omnimask_first_audio_seconds_count") == 3)
            short_request = submit_request("/v1/denoise", {"prompt": [1], "canvas": [None] * 10})
            long_request = submit_request("/v1/denoise", {"prompt": [1], "canvas": [None] * 300})
            wait_until(lambda: server.get_metric("omnimask_open_requests") == 6)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").is_success
            assert "stopping" in get_error_message(server.http.post("/v1/audio/speech", json=SHORT_SPEECH_REQUEST), 503)
            for connection in (idle_socket, busy_socket):
                assert not long_request.done()
                with pytest.raises(ConnectionClosedError, match="1012"):
                    receive_until(connection, "session.done")
        assert short_request.result().json()["passes"] == 10
        assert "stopping" in get_error_message(long_request.result(), 503)
        assert "stopping" in json.loads(get_sse_data(sse_request.result())[-1])["error"]["message"]
        assert isinstance(audio_request.exception(), httpx.RemoteProtocolError)
        assert server.process.wait(60) == 0
