"""The figures that the web page's monitor shows."""

import time
from base64 import b64encode

from fastapi import APIRouter, Request, Response

from outcrop.memory.plan.report import as_json
from outcrop.server.http.replies import reply
from outcrop.server.http.workers import workers_of
from outcrop.server.service import service_of

router = APIRouter(include_in_schema=False)


@router.get("/monitor")
async def monitor(request: Request) -> Response:
    """Watching neither loads the model nor keeps it loaded."""
    service = service_of(request)
    if not service.runtime:
        swapper = service.swapper
        if swapper:
            return reply({"state": "loading", "model": swapper.name} if swapper.name else {"state": "empty"})
        return reply({"state": "loading"})
    runtime = service.ready()
    name = service.names()[0]  # The model may be swapped while its figures are read.
    status = runtime.status()
    scope = service.account(request).scope
    activity = await workers_of(request).run(lambda: runtime.activity(scope))
    experts = None
    if activity.experts is not None:
        experts = {"layers": len(activity.experts), "cells": b64encode(activity.experts.tobytes()).decode()}
    return reply(
        {
            "state": "ready" if status.loaded else "unloaded",
            "model": name,
            "summary": status.summary,
            "plan": as_json(activity.plan),
            "experts": experts,
            "samples": activity.samples,
            "requests": activity.requests,
            "now": time.time(),
        }
    )
