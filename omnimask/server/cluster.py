"""Deployment on Ray Serve, with one replica per GPU and autoscaling by queue depth."""

import re
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, BackpressureConfig, DeploymentActorConfig

from omnimask.errors import StartupError
from omnimask.server.media_store import MediaStore
from omnimask.server.replica import MEDIA_STORE_ACTOR_NAME, Replica
from omnimask.settings import Settings, read_settings, validate_network_exposure

TARGET_REQUESTS_PER_REPLICA = 8  # running or queued requests; above this count, the autoscaler adds replicas
# Places an actor on the head node, which outlives every worker node.
HEAD_NODE_ACTOR_OPTIONS = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def parse_replica_range(text: str) -> range:
    """Parse a replica count ("2") or an inclusive range of counts ("2-8")."""
    if match := re.fullmatch(r"([1-9][0-9]*)(?:-([0-9]+))?", text):
        min_replicas = int(match[1])
        max_replicas = int(match[2] or match[1])
        if min_replicas <= max_replicas:
            return range(min_replicas, max_replicas + 1)
    raise StartupError(f"replicas must be a number from 1, or a range such as 2-8, not {text}.")


def build_application(settings: Settings, replicas: range, cpus_per_replica: int) -> serve.Application:
    """Build the Ray Serve application. `cpus_per_replica` also sets PyTorch's thread count in each replica."""
    validate_network_exposure(settings)
    if settings.device not in ("auto", "cuda", "cpu"):
        raise StartupError(
            f"device={settings.device} is not supported, because Ray assigns each replica its GPU. "
            "Omit the device, and set CUDA_VISIBLE_DEVICES."
        )
    media_store_actor = DeploymentActorConfig(
        name=MEDIA_STORE_ACTOR_NAME, actor_class=ray.remote(MediaStore), actor_options=HEAD_NODE_ACTOR_OPTIONS
    )
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="omnimask",
        ray_actor_options={"num_cpus": cpus_per_replica, "num_gpus": int(settings.device != "cpu")},
        autoscaling_config=AutoscalingConfig(
            min_replicas=replicas[0], max_replicas=replicas[-1], target_ongoing_requests=TARGET_REQUESTS_PER_REPLICA
        ),
        # Exceeds `max_requests`, so that the app, not Ray, sends the 429 responses and still serves /health when full.
        max_ongoing_requests=2 * settings.max_requests,
        max_queued_requests=settings.max_requests,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=settings.grace_seconds,
        logging_config={"enable_access_log": False},  # the app writes its own access log
        deployment_actors=[media_store_actor],
    )
    return deployment.bind(settings)


def build(args: dict[str, Any]) -> serve.Application:
    """Build the application from the `args` of a Ray Serve config file, whose `import_path` names this function.

    Settings are read from the environment, because Ray's dashboard displays `args`.
    """
    if unknown_args := args.keys() - {"replicas", "cpus"}:
        raise StartupError(
            f"Unknown argument {min(unknown_args)}; args accepts replicas and cpus. Pass settings as OMNIMASK_<NAME>."
        )
    # The addresses of the cluster's proxies are unknown here, so assume that they are reachable from other machines.
    settings = read_settings(host="0.0.0.0")
    replicas = parse_replica_range(str(args.get("replicas", 1)))
    return build_application(settings, replicas, cpus_per_replica=int(args.get("cpus", 1)))
