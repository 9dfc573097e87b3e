"""Liveness and readiness probes, and Prometheus metrics."""

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omnimask.server.dependencies import ContextDependency, ServerStateDependency
from omnimask.tasks.context import TaskContext

router = APIRouter()


@router.get("/health", name="health")
async def check_health(context: ContextDependency, server_state: ServerStateDependency) -> dict[str, str | int]:
    """Return 503 if the engine has stopped, or if the engine or a codec is hung."""
    if fatal_error := server_state.fatal_error:
        raise HTTPException(503, fatal_error)
    return _build_status(context)


@router.get("/ready", name="ready")
async def check_readiness(context: ContextDependency, server_state: ServerStateDependency) -> dict[str, str | int]:
    """Return 503 if /health does, or while the server is stopping. The port opens only after loading and warm-up."""
    if reason := server_state.not_ready_reason:
        raise HTTPException(503, reason)
    return _build_status(context)


@router.get("/metrics", name="metrics", response_class=Response)
async def get_metrics(http_request: Request) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(generate_latest(http_request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _build_status(context: TaskContext) -> dict[str, str | int]:
    engine = context.engine
    return {"status": "ok", "model": context.model_name, "kernels": engine.kernels.name, "jobs": engine.job_count}
