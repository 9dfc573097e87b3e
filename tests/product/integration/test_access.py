"""Access control without an API key, CORS, the access log and metrics."""

import json
import re
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner
from websockets.exceptions import InvalidStatus

from omnimask.cli import app
from omnimask.settings import read_settings, validate_network_exposure
from tests.support.media import get_error_message, render_scene
from tests.support.server import build_content_part, receive_until, send_event, serve, wait_until

CHAT_REQUEST = {"messages": [{"role": "user", "content": "one"}]}
OTHER_ORIGIN = "https://elsewhere.example"
CORS_ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def no_auth_server():
    environment = {"OMNIMASK_CORS_ORIGINS": f"{CORS_ORIGIN}/", "OMNIMASK_ALLOWED_HOSTS": "omni.example"}
    with serve("--model", "nano", "--modalities", "text", "--no-auth", **environment) as server:
        yield server


def post_chat(server, **headers):
    return server.http.post("/v1/chat/completions", json=CHAT_REQUEST, headers=headers)


@pytest.mark.parametrize("options", [["0.0.0.0"], ["::"], [""], ["0"], ["192.0.2.1"], ["0.0.0.0", "--api-key", " "]])
def test_non_loopback_host_requires_api_key_before_model_loading(options, tmp_path):
    result = CliRunner().invoke(app, ["serve", "--model", str(tmp_path), "--host", *options])
    assert result.exit_code == 1 and "--no-auth" in result.output


def test_network_exposure_allows_loopback_no_auth_and_api_key():
    for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        validate_network_exposure(read_settings(host=host))
    validate_network_exposure(read_settings(host="0.0.0.0", no_auth=True))
    settings = read_settings(host="0.0.0.0", api_key="from a file\n")
    validate_network_exposure(settings)
    assert settings.api_key.get_secret_value() == "from a file"


@pytest.mark.parametrize("origin", [OTHER_ORIGIN, "null", "http://127.0.0.1:1", "http://localhost.elsewhere.example"])
def test_cross_origin_request_is_rejected_without_api_key(nano, origin):
    response = nano.http.post("/v1/audio/transcriptions", files={"file": b""}, headers={"Origin": origin})
    assert "OMNIMASK_CORS_ORIGINS" in get_error_message(response, 403)
    assert "access-control-allow-origin" not in response.headers
    for path in ("/v1/realtime", "/v1/audio/speech/stream"):
        with pytest.raises(InvalidStatus, match="403"), nano.open_websocket(path, {"Origin": origin}):
            pass


def test_dns_rebinding_host_is_rejected(nano, no_auth_server):
    for host in ("elsewhere.example:8000", "127.0.0.1.elsewhere.example"):
        assert "OMNIMASK_ALLOWED_HOSTS" in get_error_message(nano.http.get("/v1/models", headers={"Host": host}), 403)
        response = post_chat(no_auth_server, Host=host, Origin=f"http://{host}")
        assert "OMNIMASK_ALLOWED_HOSTS" in get_error_message(response, 403)


def test_local_and_allowed_hosts_are_accepted(nano, no_auth_server):
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000", "host.docker.internal:8000", "omnimask"):
        assert post_chat(nano, Host=host, Origin=f"http://{host}").is_success
    # A request without Origin is not from a browser, so --no-auth accepts any host name.
    assert post_chat(no_auth_server, Host="omnimask.default.svc.cluster.local").is_success
    assert post_chat(no_auth_server, Host="omni.example:8443", Origin="https://omni.example:8443").is_success
    assert post_chat(no_auth_server, Origin="https://omni.example").is_success  # a proxy that rewrites the host


def test_cors_is_enabled_only_for_listed_origins(nano, no_auth_server):
    def get_allowed_origin(server, origin):
        preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        response = server.http.options("/v1/chat/completions", headers={"Origin": origin} | preflight_headers)
        return response.headers.get("access-control-allow-origin")

    assert get_allowed_origin(nano, CORS_ORIGIN) is None
    assert get_allowed_origin(no_auth_server, OTHER_ORIGIN) is None
    assert get_allowed_origin(no_auth_server, CORS_ORIGIN) == CORS_ORIGIN
    response = post_chat(no_auth_server, Origin=CORS_ORIGIN)
    assert response.is_success and "X-Request-Id" in response.headers["access-control-expose-headers"]
    assert get_error_message(post_chat(no_auth_server, Origin=OTHER_ORIGIN), 403)
    with no_auth_server.open_websocket("/v1/realtime", {"Origin": CORS_ORIGIN}) as connection:
        assert "session.created" in connection.recv()


def test_access_log_has_request_id_and_no_user_content(nano, nano_log):
    image_part = build_content_part(render_scene())
    nano.http.post("/v1/audio/speech?key=private", json={"input": "private"})
    nano.http.get("/private", headers={"X-Request-Id": '"private", with a quote'})
    nano.http.get("/v1/models/private")
    nano.http.post("/v1/audio/transcriptions", files={"file": ("private.wav", b"private")})
    nano.http.post("/v1/chat/completions", json={"messages": [{"role": "private", "content": [image_part]}]})
    with nano.open_websocket("/v1/realtime?key=private") as connection:
        assert connection.response.headers["x-request-id"]
        send_event(connection, "private")
        receive_until(connection, "error")
    assert post_chat(nano, **{"X-Request-Id": "from-a-proxy"}).headers["x-request-id"] == "from-a-proxy"
    assert nano.openai.images.generate(prompt="a yellow triangle")._request_id
    wait_until(lambda: "from-a-proxy" in nano_log.read_text())
    lines = [json.loads(line) for line in nano_log.read_text().splitlines()]
    assert not re.search("private|triangle|base64", str(lines))
    [line] = [line for line in lines if line.get("request_id") == "from-a-proxy"]
    assert (line["method"], line["route"], line["status"]) == ("POST", "/v1/chat/completions", 200)


def test_metrics_increase_with_requests_and_cover_dashboard(nano):
    speech_labels = {"route": "/v1/audio/speech"}
    stages = ("backbone", "speech_encoder", "speech_decoder")
    series = [
        ("omnimask_requests_total", speech_labels | {"status": "200"}),
        ("omnimask_errors_total", speech_labels | {"kind": "400"}),
        ("omnimask_request_seconds_sum", speech_labels),
        ("omnimask_first_audio_seconds_sum", speech_labels),
        ("omnimask_first_audio_seconds_sum", {"route": "/v1/realtime"}),
        ("omnimask_pass_tokens_sum", {}),
        *(("omnimask_stage_seconds_sum", {"stage": stage}) for stage in stages),
    ]
    initial_values = [nano.get_metric(name, **labels) for name, labels in series]
    nano.transcribe(nano.speak("one two"))
    nano.http.post("/v1/audio/speech", json={})
    with nano.open_websocket("/v1/realtime") as connection:
        send_event(connection, "response.create", response={"instructions": "one"})
        receive_until(connection, "response.done")
        assert nano.get_metric("omnimask_open_requests") >= 1
    for (name, labels), initial_value in zip(series, initial_values, strict=True):
        assert nano.get_metric(name, **labels) > initial_value, name
    wait_until(lambda: nano.get_metric("omnimask_open_requests") == nano.get_metric("omnimask_queue_jobs") == 0)

    dashboard = json.loads((Path(__file__).parents[3] / "docker/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    exported_names = set(re.findall(r"^\w+", httpx.get(f"{nano.url}/metrics").text, re.MULTILINE))
    assert set() < set(re.findall(r"(?:omnimask|process)_\w+", queries)) <= exported_names
