"""Serves the web page's files, which are in `web/`."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from outcrop.server import erasing

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {path.name: path for path in Path(__file__).with_name("web").iterdir() if path.suffix in MEDIA_TYPES}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
        "trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Otherwise an upgrade could mix old modules with new.
}

router = APIRouter(include_in_schema=False)
router.include_router(erasing.router)


@router.api_route("/web/{name}", methods=["GET", "HEAD"])
async def page_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404, "The web page has no such file. It starts at /.")
    path = FILES[name]
    return Response(path.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await page_file("index.html")
