"""llama.cpp's routes for LoRA adapters: listing them, and setting their default scales."""

from fastapi import APIRouter, Request, Response

from outcrop.api.adapters import LoraScales
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import reply
from outcrop.server.service import service_of

router = APIRouter(route_class=JsonRoute)


@router.get("/lora-adapters")
async def list_adapters(request: Request) -> Response:
    adapters = service_of(request).ready().adapters.list()
    return reply([{"id": each.id, "path": str(each.path), "scale": each.scale} for each in adapters])


@router.post("/lora-adapters")
async def set_scales(body: LoraScales, request: Request) -> Response:
    service_of(request).ready().adapters.set_defaults(body)
    return reply({"success": True})
