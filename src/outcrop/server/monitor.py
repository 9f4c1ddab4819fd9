"""The web page's files, and the figures that its monitor shows."""

import time
from base64 import b64encode
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from outcrop.memory.plan.report import as_json
from outcrop.server.errors import reply
from outcrop.server.service import service_of

TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {path.name: path for path in Path(__file__).with_name("web").iterdir() if path.suffix in TYPES}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could mix old modules with new
}

router = APIRouter(include_in_schema=False)  # its handlers are not `async`, so they wait off the event loop


@router.api_route("/web/{name}", methods=["GET", "HEAD"])
def file(name: str) -> Response:
    if not (path := FILES.get(name)):
        raise HTTPException(404, "The web page has no such file. It starts at /.")
    return Response(path.read_bytes(), headers=HEADERS, media_type=TYPES[path.suffix])


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return file("index.html")


@router.get("/monitor")
def figures(request: Request) -> Response:
    """It goes round the residence, so watching neither loads the model nor keeps it loaded."""
    if not (service := service_of(request)).runtime:
        return reply({"state": "loading"})
    runtime = service.ready()
    status = runtime.status()
    activity = runtime.activity()
    cells = activity.experts
    return reply(
        {
            "state": "ready" if status.loaded else "unloaded",
            "model": service.names()[0],
            "summary": status.summary,
            "plan": as_json(activity.plan),
            "experts": None if cells is None else {"layers": len(cells), "cells": b64encode(cells.tobytes()).decode()},
            "samples": activity.samples,
            "requests": activity.requests,
            "now": time.time(),
        }
    )
