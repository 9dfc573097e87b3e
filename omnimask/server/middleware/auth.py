"""Access control: by API key if one is set, and otherwise by the Origin and Host headers."""

import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from omnimask.settings import Settings

# Paths that need no API key: health probes, API documentation, the playground's files, generated images, and the two
# static lists (models and voices) that Open WebUI requests without a key.
PUBLIC_PATH_PATTERN = re.compile(
    r"/(health|ready|docs|openapi.json|playground/[^/]+|v1/images/files/[^/]+|v1/audio/(models|voices))?"
)
# Hosts that DNS rebinding cannot use: IP addresses, single-label names, and domains that cannot be registered.
LOCAL_HOST_PATTERN = re.compile(r"[\d.]+|\[[\da-f:.]+\]|[^.]*|.+\.(localhost|internal)")
API_KEY_SUBPROTOCOL_PREFIX = "openai-insecure-api-key."


@dataclass
class ApiKeyMiddleware:
    """Rejects with 401 a request that lacks `api_key`, unless its path is public."""

    app: ASGIApp
    api_key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not PUBLIC_PATH_PATTERN.fullmatch(get_route_path(scope)):
            provided_key = _get_api_key(scope).encode("latin-1", "replace")
            if not secrets.compare_digest(provided_key, self.api_key.encode()):
                message = "The API key is missing or invalid. Send it as 'Authorization: Bearer KEY'."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        await self.app(scope, receive, send)


@dataclass
class OriginCheckMiddleware:
    """Rejects with 403 a request made by another site's web page. It is used when no API key is set.

    Any page can post a form or open a websocket to any address; the `Origin` header identifies such a request.
    With DNS rebinding a page appears to be same-origin; the `Host` header identifies that case.
    """

    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            host = headers.get("host", "").lower()
            origin = headers.get("origin", "").lower()
            if origin:
                self._validate_origin(origin, host)
            # With `no_auth` the server is exposed on purpose, so clients other than browsers may use any host name.
            if origin or not self.settings.no_auth:
                self._validate_host(host)
        await self.app(scope, receive, send)

    def _validate_origin(self, origin: str, host: str) -> None:
        origin_host = origin.partition("://")[2]
        is_cors_origin = origin in self.settings.cors_origins or "*" in self.settings.cors_origins
        if origin_host != host and not self._is_allowed_host(origin_host) and not is_cors_origin:
            raise HTTPException(403, "This origin is not allowed. Add it to OMNIMASK_CORS_ORIGINS.")

    def _validate_host(self, host: str) -> None:
        if not LOCAL_HOST_PATTERN.fullmatch(_strip_port(host)) and not self._is_allowed_host(host):
            message = "This host name is not allowed. Add it to OMNIMASK_ALLOWED_HOSTS, or set an API key."
            raise HTTPException(403, message)

    def _is_allowed_host(self, host: str) -> bool:
        return host in self.settings.allowed_hosts or _strip_port(host) in self.settings.allowed_hosts


def get_route_path(scope: Scope) -> str:
    """Return the request path without the prefix under which the app is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def _get_api_key(scope: Scope) -> str:
    """Return the key in the Authorization header or in a websocket subprotocol, or "" if there is none.

    Browsers cannot set headers on a websocket, so OpenAI's browser clients send the key as a subprotocol.
    """
    scheme, _, credentials = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials
    for subprotocol in scope.get("subprotocols", ()):
        if api_key := subprotocol.partition(API_KEY_SUBPROTOCOL_PREFIX)[2]:
            return api_key
    return ""


def _strip_port(host: str) -> str:
    return re.sub(r":\d*$", "", host)
