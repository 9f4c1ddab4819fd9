"""The list of models. An entry has the fields of llama.cpp's list and Anthropic's too, since they share the path."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from outcrop.library import Pulled
from outcrop.server.http.replies import Json, reply
from outcrop.server.service import Service, service_of

router = APIRouter()


def _entry(service: Service, model: Pulled) -> Json:
    entry: Json = {
        "id": model.name,
        "object": "model",
        "created": service.started,
        "owned_by": "outcrop",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
    }
    runtime = service.runtime
    state = "loading" if service.swapper and service.swapper.name == model.name else "unloaded"
    if runtime and runtime.file.path == model.path:
        state = "loaded"
        status = runtime.status()
        trained = runtime.file.metadata.get(f"{runtime.file.architecture}.context_length", status.context)
        entry["meta"] = {"n_ctx": status.context, "n_ctx_train": int(trained), "n_vocab": status.vocab_size}
    if service.swapper:
        entry["status"] = {"value": state}
    return entry


@router.get("/v1/models")
@router.get("/models")
async def list_models(request: Request) -> Response:
    service = service_of(request)
    entries = [_entry(service, model) for model in await service.offered(request)]
    first_id, last_id = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return reply({"object": "list", "data": entries, "has_more": False, "first_id": first_id, "last_id": last_id})


@router.get("/v1/models/{name:path}")
@router.get("/models/{name:path}")
async def get_model(name: str, request: Request) -> Response:
    service = service_of(request)
    return reply(_entry(service, await service.find(name, request)))
