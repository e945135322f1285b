"""Serves the page's files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse, Response

from endpoints.http.auth import is_admin

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
# Not left to `mimetypes`, which reads the system's tables: a browser refuses a module of the wrong type.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # After an upgrade, a cached module would meet the new version of its neighbour.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return Response((_FOLDER / "index.html").read_bytes(), media_type="text/html", headers=_HEADERS)


@router.get("/page/access")
async def access(request: Request) -> Response:
    """Whether the page must ask for a key. A 401 would tell too, but logs an error at each visit."""
    answer = {"keys": request.app.state.keys is not None, "admin": is_admin(request)}
    return JSONResponse(answer, headers={"Cache-Control": "no-store"})


@router.api_route("/page/{name}", methods=["GET", "HEAD"])
def page_file(name: str) -> Response:
    for file in _FOLDER.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)
    raise HTTPException(404)
