"""Assembly of the FastAPI application from routers, middleware and error handlers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from fastapi.middleware.cors import CORSMiddleware

from omnimask.media.audio_reader import limit_ffmpeg_allocations
from omnimask.omni import Omni
from omnimask.server import playground, realtime
from omnimask.server.dependencies import require_capability
from omnimask.server.errors import register_error_handlers
from omnimask.server.media_store import MediaStore
from omnimask.server.metrics import ServerMetrics
from omnimask.server.middleware.auth import ApiKeyMiddleware, OriginCheckMiddleware
from omnimask.server.middleware.disconnect import CancelOnDisconnectMiddleware
from omnimask.server.middleware.limits import (
    BodyLimitMiddleware,
    ConcurrencyLimitMiddleware,
    IdleTimeoutMiddleware,
    get_max_body_bytes,
)
from omnimask.server.middleware.request_context import RequestContextMiddleware
from omnimask.server.routes import chat, denoise, health, images, models, speech, speech_websocket, transcriptions
from omnimask.server.schemas.openapi import ERROR_RESPONSES
from omnimask.server.state import ServerState
from omnimask.settings import Settings
from omnimask.tasks.capabilities import Capability
from omnimask.tasks.warm_up import warm_up

# Each router, and the capability that all of its routes require.
ROUTERS: tuple[tuple[APIRouter, Capability | None], ...] = (
    (health.router, None),
    (transcriptions.router, "transcription"),
    (speech.router, "speech"),
    (speech_websocket.router, "speech"),
    (realtime.router, "realtime"),
    (images.router, "images"),
    (chat.router, None),
    (denoise.router, None),
    (models.router, None),
    (playground.router, None),
)
CORS_EXPOSED_HEADERS = ("Retry-After", "X-Cut-Short", "X-Model", "X-Request-Id", "X-Seed")


def create_app(omni: Omni) -> FastAPI:
    """Create the ASGI application that serves `omni`."""
    context = omni.context
    settings = context.settings
    limit_ffmpeg_allocations(max(settings.max_transcription_seconds, settings.max_prompt_audio_seconds))
    server_state = ServerState(context.engine, settings.max_step_seconds)
    metrics = ServerMetrics(context.engine, server_state)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await warm_up(context)  # the server starts listening only after this returns
        with metrics.subscribe_to_stats():
            yield

    app = FastAPI(title="omnimask", version=version("omnimask"), lifespan=lifespan, responses=ERROR_RESPONSES)
    app.state.context = context
    app.state.server_state = server_state
    app.state.metrics = metrics
    app.state.media_store = MediaStore()
    for router, capability in ROUTERS:
        dependencies = [require_capability(capability)] if capability else []
        # The limit is set per router because `FastAPI(max_body_size=)` wraps all middleware, and would replace the
        # JSON error of `BodyLimitMiddleware` with plain text.
        app.include_router(router, dependencies=dependencies, max_body_size=get_max_body_bytes(settings))
    register_error_handlers(app, settings)
    _add_middleware(app, settings, server_state, metrics)
    return app


def _add_middleware(app: FastAPI, settings: Settings, server_state: ServerState, metrics: ServerMetrics) -> None:
    """Add the middleware from innermost to outermost; a request passes through it in the reverse order."""
    app.add_middleware(CancelOnDisconnectMiddleware)
    app.add_middleware(BodyLimitMiddleware, settings)
    app.add_middleware(IdleTimeoutMiddleware, settings.max_idle_seconds)
    app.add_middleware(ConcurrencyLimitMiddleware, server_state, settings.max_requests)
    if settings.api_key:
        app.add_middleware(ApiKeyMiddleware, settings.api_key.get_secret_value())
    else:
        app.add_middleware(OriginCheckMiddleware, settings)
    route_paths = {route.path for router, _ in ROUTERS for route in router.routes if hasattr(route, "path")}
    app.add_middleware(RequestContextMiddleware, metrics, route_paths)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(settings.cors_origins),
            allow_methods=("GET", "POST"),
            allow_headers=["*"],
            expose_headers=CORS_EXPOSED_HEADERS,
        )
