"""`omnimask serve --replicas`: a single-node Ray cluster with the lifetime of the command.

Ray reads its environment variables on import, so this module imports it only inside functions.
"""

import os
import secrets
import signal
import site
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from omnimask.errors import StartupError
from omnimask.settings import Settings

if TYPE_CHECKING:
    from ray.serve import Application
    from ray.serve.handle import DeploymentHandle


def serve_replicas(replicas: str, settings: Settings) -> None:
    """Start Ray and serve until SIGINT or SIGTERM. `replicas` is a count, or a range such as "2-8"."""
    if not find_spec("ray"):
        raise StartupError("--replicas requires Ray: pip install 'omnimask[ray]'")
    with _isolate_ray_environment() as home_directory:
        import ray

        from omnimask.server import cluster

        replica_range = cluster.parse_replica_range(replicas)
        max_replicas = replica_range[-1]
        runtime_env = {
            "env_vars": {"HOME": home_directory},
            "worker_process_setup_hook": f"{__name__}.{bind_grpc_to_loopback.__name__}",
        }
        with ray.init("local", include_dashboard=False, runtime_env=runtime_env):
            resources = ray.cluster_resources()
            cpu_count = int(resources.get("CPU", 0))
            gpu_count = int(resources.get("GPU", 0))
            if settings.device == "auto" and not gpu_count:
                settings = settings.model_copy(update={"device": "cpu"})
            application = cluster.build_application(settings, replica_range, cpu_count // max_replicas)
            if settings.device != "cpu" and gpu_count < max_replicas:
                raise StartupError(f"Each of {max_replicas} replicas needs a GPU, and this machine has {gpu_count}.")

            signal.signal(signal.SIGTERM, signal.default_int_handler)  # raises KeyboardInterrupt, as SIGINT does
            with suppress(KeyboardInterrupt):  # an interrupt during startup, or a second one, skips draining
                handle = _deploy_application(application, settings)
                _wait_for_interrupt()
                _drain_replicas(handle, settings.grace_seconds)


def bind_grpc_to_loopback() -> None:
    """Patch Ray to bind each replica's gRPC port to loopback. It binds all interfaces, and has no option for this."""
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, address: server.add_insecure_port("127.0.0.1:0")


def _deploy_application(application: Application, settings: Settings) -> DeploymentHandle:
    from ray import exceptions, serve

    try:
        http_options = {"host": settings.host, "port": settings.port}
        serve.start(http_options=http_options, logging_config={"enable_access_log": False})
        return serve.run(application, name="omnimask")
    except (RuntimeError, exceptions.RayError) as error:
        statuses = (status for app in serve.status().applications.values() for status in app.deployments.values())
        traceback_text = next((status.message for status in statuses if status.message), str(error))
        cause = traceback_text.strip().splitlines()[-1].removeprefix("omnimask.errors.StartupError: ")
        raise StartupError(f"Ray could not start the service: {cause}") from None


def _wait_for_interrupt() -> None:
    """Return on `KeyboardInterrupt`. Raise `StartupError` if the Ray node dies first."""
    import ray

    with suppress(KeyboardInterrupt):
        while ray.nodes()[0]["Alive"]:
            time.sleep(1)
        raise StartupError("Ray's node has died.")


def _drain_replicas(handle: DeploymentHandle, grace_seconds: float) -> None:
    from ray.serve.exceptions import RayServeException

    from omnimask.server.replica import Replica

    with suppress(TimeoutError, RayServeException):  # raised if no replica is running
        handle.broadcast(Replica.drain.__name__).results(timeout_s=grace_seconds + 2, return_exceptions=True)
        time.sleep(1)  # lets the last responses pass through the proxy


@contextmanager
def _isolate_ray_environment() -> Iterator[str]:
    """Set Ray's environment variables and a temporary HOME. Yield the real HOME, which holds the model caches."""
    home_directory = str(Path.home())
    with tempfile.TemporaryDirectory() as temporary_home:
        # Even with usage statistics disabled, Ray probes cloud metadata addresses unless its HOME has this file.
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),
            HOME=temporary_home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds Ray's own ports to loopback, on Linux too
            RAY_AUTH_MODE="token",  # prevents other local users and web pages from using Ray's ports
            RAY_AUTH_TOKEN=secrets.token_hex(),
            RAY_worker_niceness="0",  # at the default niceness, any other process would starve the replicas
            RAY_COLOR_PREFIX="0",
            RAY_DEDUP_LOGS="0",  # deduplication would drop the log lines of similar requests
            SERVE_SOCKET_REUSE_PORT_ENABLED="0",  # otherwise a second server would silently take half of the requests
        )
        yield home_directory
