"""The browser playground: static files, served from this directory."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

# `mimetypes` depends on the system's tables, and browsers reject a module that is served as text/plain.
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
STATIC_DIRECTORY = Path(__file__).parent
STATIC_FILES = {path.name: path for path in STATIC_DIRECTORY.iterdir() if path.suffix in MEDIA_TYPES}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "media-src blob:",  # to play a recording back
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # forbids assigning strings to innerHTML and similar sinks
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # prevents a mix of cached and new modules after a server upgrade
}
router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_index_page() -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=HEADERS, media_type="text/html")


@router.get("/playground/{name}")
async def get_static_file(name: str) -> FileResponse:
    path = STATIC_FILES.get(name)
    if not path:
        raise HTTPException(404, "The playground has no such file.")
    return FileResponse(path, headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])
