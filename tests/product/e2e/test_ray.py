"""Two nano replicas on Ray Serve, on loopback. Tests share the cluster and run in order; the SIGTERM test stops it."""

import asyncio
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from ipaddress import ip_address
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omnimask.errors import StartupError
from omnimask.settings import read_settings
from tests.support.server import find_unused_port, receive_until, send_event, serve

pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20"),
]

API_KEY = "the-key-of-the-cluster"
PROMPT = "a red seven on a white background"
TIMEOUT_SECONDS = 600  # allows for a heavily loaded machine; each wait ends as soon as its condition holds
MANIFEST_PATH = Path(__file__).parents[3] / "docker/kuberay.yaml"


@pytest.fixture(scope="module")
def log_directory():
    with tempfile.TemporaryDirectory() as directory:  # pytest's own paths are too long for Ray's sockets
        yield Path(directory)


@pytest.fixture(scope="module")
def cluster(log_directory):
    options = "--model", "nano", "--device", "cpu", "--replicas", 2
    with (
        (log_directory / "command.log").open("w") as log,
        serve(*options, log=log, port=find_unused_port(), OMNIMASK_API_KEY=API_KEY, RAY_TMPDIR=log_directory) as server,
    ):
        wait_for_cluster(lambda: len(count_requests(server)) == 2)
        yield server


def wait_for_cluster(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def list_child_processes(server):
    return psutil.Process(server.pid).children(recursive=True)


def list_replica_processes(server):
    processes = []
    for process in list_child_processes(server):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(process.cmdline()):
                processes.append(process)
    return processes


def count_requests(server, route=None):
    """Return the number of completed requests to `route`, by id of live replica."""
    response = server.http.get("/metrics")
    families = text_string_to_metric_families(response.text if response.is_success else "")
    counts = {}
    for sample in (sample for family in families for sample in family.samples):
        replica_id = sample.labels["replica"]
        counts.setdefault(replica_id, 0)
        if sample.name == "omnimask_requests_total" and sample.labels["route"] == route:
            counts[replica_id] += sample.value
    return counts


def repeat_on_both_replicas(server, route, send_request):
    """Repeat `send_request` until both replicas have served `route`."""
    initial_counts = count_requests(server, route)

    def have_both_served():
        send_request()
        counts = count_requests(server, route)
        return sum(count > initial_counts.get(replica_id, 0) for replica_id, count in counts.items()) == 2

    wait_for_cluster(have_both_served)


def populate_media_store(server):
    """Store an image and an audio transcript, and return two functions that assert that each is still available."""
    url = server.openai.images.generate(prompt=PROMPT, response_format="url", quality="low").data[0].url
    image_file = httpx.get(url, timeout=TIMEOUT_SECONDS).raise_for_status().content
    image = Image.open(BytesIO(image_file))
    answer = server.ask("what colour is it", image, audio_output=True, seed=0)

    def count_prompt_tokens(assistant_fields):
        messages = [{"role": "assistant"} | assistant_fields, {"role": "user", "content": "what is this"}]
        return server.openai.chat.completions.create(model="any", messages=messages, max_tokens=4).usage.prompt_tokens

    def check_image_url():
        assert httpx.get(url, timeout=TIMEOUT_SECONDS).content == image_file

    def check_audio_id():
        assert count_prompt_tokens({"audio": {"id": answer.audio.id}}) == expected_prompt_tokens

    assert image.size == (64, 64)
    expected_prompt_tokens = count_prompt_tokens({"content": answer.audio.transcript})
    return check_image_url, check_audio_id


def test_api_key_is_required_for_http_and_websockets(cluster):
    for path in ("/v1/models", "/metrics"):
        response = httpx.get(cluster.url + path, timeout=TIMEOUT_SECONDS)
        assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
    with pytest.raises(InvalidStatus, match="401"):
        connect(cluster.url.replace("http", "ws") + "/v1/realtime", open_timeout=TIMEOUT_SECONDS)
    assert "<title>" in httpx.get(cluster.url, timeout=TIMEOUT_SECONDS).text


def test_all_listeners_are_on_loopback(cluster):
    addresses = []
    for process in [psutil.Process(cluster.pid), *list_child_processes(cluster)]:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    addresses.append(connection.laddr.ip)
    assert len(addresses) > 5
    assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_websockets_work(cluster):
    with cluster.open_websocket() as connection:
        send_event(connection, "input.text", text=PROMPT)
        send_event(connection, "input.done")
        messages = receive_until(connection, "session.done", TIMEOUT_SECONDS)
    audio = b"".join(message for message in messages if isinstance(message, bytes))
    assert len(audio) > 24_000
    subprotocols = ["realtime", f"openai-insecure-api-key.{API_KEY}"]
    with connect(
        cluster.url.replace("http", "ws") + "/v1/realtime", subprotocols=subprotocols, open_timeout=TIMEOUT_SECONDS
    ) as connection:
        assert receive_until(connection, "session.created", TIMEOUT_SECONDS)
        assert connection.subprotocol == "realtime"


def test_service_continues_while_killed_replica_is_replaced(cluster):
    checks = []
    repeat_on_both_replicas(cluster, "/v1/images/generations", lambda: checks.append(populate_media_store(cluster)))
    clip = cluster.speak("four two", seed=0)
    initial_replica_ids = set(count_requests(cluster))
    expected_transcript = cluster.transcribe(clip)
    transcripts = []
    errors = []
    stop = threading.Event()

    def run_client():
        while not stop.wait(0.2):  # the delay leaves CPU time for the new replica to start
            try:
                transcripts.append(cluster.transcribe(clip))
            except (openai.InternalServerError, openai.APIConnectionError) as error:
                errors.append(error)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(run_client) for _ in range(3)]
        try:
            wait_for_cluster(lambda: len(transcripts) >= 3)
            list_replica_processes(cluster)[0].kill()
            count_at_kill = len(transcripts)
            wait_for_cluster(lambda: len(transcripts) > count_at_kill + len(clients))
            assert set(count_requests(cluster)) < initial_replica_ids  # only the surviving replica is serving
            wait_for_cluster(lambda: set(count_requests(cluster)) - initial_replica_ids)
        finally:
            stop.set()
    assert not any(future.exception() for future in clients)
    assert set(transcripts) == {expected_transcript}
    assert len(errors) <= len(clients)  # only the requests in flight on the killed replica
    for check_image_url, check_audio_id in checks:  # some were stored by the killed replica
        check_image_url()
        check_audio_id()
    repeat_on_both_replicas(cluster, "/v1/images/files/{name}", check_image_url)
    repeat_on_both_replicas(cluster, "/v1/chat/completions", check_audio_id)


def test_sigterm_drains_stops_all_processes_and_logs_no_secrets(cluster, log_directory):
    child_processes = list_child_processes(cluster)
    fields = {"prompt": PROMPT, "stream": True, "partial_images": 4, "n": 2}
    with cluster.http.stream("POST", "/v1/images/generations?note=" + API_KEY, json=fields) as stream:
        cluster.process.terminate()
        assert stream.read().count(b"image_generation.completed") == 2
    assert cluster.process.wait(TIMEOUT_SECONDS) == 0
    wait_for_cluster(lambda: not any(map(is_alive, child_processes)))
    log_contents = b"".join(file.read_bytes() for file in log_directory.rglob("*") if file.is_file())
    assert b"/v1/images/generations" in log_contents
    assert not [secret for secret in (API_KEY, PROMPT, "four two") if secret.encode() in log_contents]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_dead_engine_fails_health_check_and_aborts_requests():
    from omnimask.server.replica import Replica

    replica = Replica(read_settings(model="nano", modalities="text"))
    abort_errors = []
    replica._server_state.active_requests.add(abort_errors.append)
    asyncio.run(replica.check_health())
    replica._omni.close()
    with pytest.raises(RuntimeError, match="engine has stopped"):
        asyncio.run(replica.check_health())
    assert [error.status_code for error in abort_errors] == [503]


def test_manifest_builds_only_with_api_key(monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from omnimask.server.cluster import build

    spec = yaml.safe_load(MANIFEST_PATH.read_text())["spec"]
    (application,) = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    assert application.import_path == f"{build.__module__}:build"
    with pytest.raises(StartupError, match="--no-auth"):
        build(application.args)
    monkeypatch.setenv("OMNIMASK_API_KEY", API_KEY)
    deployment = build(application.args)._bound_deployment
    (workers,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    assert deployment.ray_actor_options["num_gpus"] == 1
    assert deployment._deployment_config.autoscaling_config.max_replicas == workers["maxReplicas"]
    for invalid_args in ({"replicas": 0}, {"replicas": "3-2"}, {"replicas": "two"}, {"api_key": API_KEY}):
        with pytest.raises(StartupError, match="replicas"):
            build(invalid_args)
