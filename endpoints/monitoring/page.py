"""Serves the status page: static files that call the public routes. They hold no data, so need no key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse, Response

from endpoints.generation.context import app_context
from endpoints.http.auth import is_admin

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
# `mimetypes` depends on the system's tables, and a browser rejects a module with the wrong type.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # Otherwise an upgrade could mix cached modules with new ones.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return Response((_FOLDER / "index.html").read_bytes(), media_type="text/html", headers=_HEADERS)


@router.get("/page/access")
async def access(request: Request) -> Response:
    """Tells the page whether to ask for a key. Probing for a 401 would log an error on every visit."""
    answer = {"keys": app_context(request).keys is not None, "admin": is_admin(request)}
    return JSONResponse(answer, headers={"Cache-Control": "no-store"})


@router.api_route("/page/{name}", methods=["GET", "HEAD"])
def page_file(name: str) -> Response:
    for file in _FOLDER.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)
    raise HTTPException(404)
