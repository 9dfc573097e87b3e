"""One Ray Serve replica, and what the replicas share: the media store and the /metrics response."""

import asyncio
import gc
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from omnimask.settings import Settings

MEDIA_STORE_ACTOR_NAME = "media_store"


class Replica:
    """The deployment class, which loads the model and serves the app.

    Modules that import PyTorch are imported inside methods, so that a process that only deploys does not load it.
    """

    def __init__(self, settings: Settings) -> None:
        from omnimask.omni import Omni
        from omnimask.server.app import create_app

        self._settings = settings
        self._omni = Omni(settings)
        self._app = create_app(self._omni)
        self._app.state.media_store = RemoteMediaStore()
        self._app.router.routes.insert(0, Route("/metrics", self._get_cluster_metrics))
        self._server_state = self._app.state.server_state
        self._deployment_handle: DeploymentHandle | None = None

    def __serve_build_asgi_app__(self) -> Starlette:
        from omnimask.server.log_config import configure_logging

        configure_logging(self._settings.log_level)
        gc.freeze()  # otherwise a full garbage collection scans every library object and stalls all requests
        return self._app

    async def check_health(self) -> None:
        """Raise after a fatal error, which makes Ray replace this replica."""
        if fatal_error := self._server_state.fatal_error:
            self._server_state.abort_requests()
            raise RuntimeError(fatal_error)

    async def drain(self) -> None:
        """Reject new requests, and wait up to `grace_seconds` for active ones."""
        self._server_state.start_draining(self._settings.grace_seconds)
        await self._server_state.drain_requests()

    async def collect_metrics(self) -> list[Metric]:
        """Return this replica's metric families, with a `replica` label on every sample."""
        replica_label = {"replica": serve.get_replica_context().replica_id.unique_id}
        families = list(self._app.state.metrics.registry.collect())
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | replica_label) for sample in family.samples]
        return families

    async def _get_cluster_metrics(self, _: Request) -> Response:
        """Return the metrics of all replicas. A scrape reaches a random replica, whose own counters would fluctuate."""
        if self._deployment_handle is None:
            replica_context = serve.get_replica_context()
            self._deployment_handle = serve.get_deployment_handle(replica_context.deployment, replica_context.app_name)
        broadcast = self._deployment_handle.broadcast(Replica.collect_metrics.__name__)
        results = await broadcast.results_async(return_exceptions=True)
        families = [family for result in results if isinstance(result, list) for family in result]
        return Response(generate_latest(MergedCollector(families)), media_type=CONTENT_TYPE_LATEST)


class MergedCollector:
    """A Prometheus collector that merges families of the same name, since the text format allows only one."""

    def __init__(self, families: list[Metric]) -> None:
        self._families_by_name: dict[str, Metric] = {}
        for family in families:
            if family.name in self._families_by_name:
                self._families_by_name[family.name].samples += family.samples
            else:
                self._families_by_name[family.name] = family

    def collect(self) -> list[Metric]:
        return list(self._families_by_name.values())


class RemoteMediaStore:
    """A proxy for the cluster's single `MediaStore`, which is an actor on the head node."""

    async def put(self, key: str, data: bytes) -> int:
        actor = await self._get_actor()
        return await actor.put.remote(key, data)

    async def get(self, key: str) -> bytes | None:
        actor = await self._get_actor()
        return await actor.get.remote(key)

    async def _get_actor(self) -> Any:
        """Look up the actor. The handle is not cached, because Ray replaces an actor that dies."""
        return await asyncio.to_thread(serve.get_deployment_actor, MEDIA_STORE_ACTOR_NAME)
