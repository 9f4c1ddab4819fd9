"""The list of models. An entry has the fields of llama.cpp's list and Anthropic's too, since they share the path."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from outcrop.server.http.replies import Json, reply
from outcrop.server.service import Service, service_of

router = APIRouter()


def _entry(service: Service, name: str) -> Json:
    runtime = service.ready()
    status = runtime.status()
    trained = runtime.file.metadata.get(f"{runtime.file.architecture}.context_length", status.context)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "outcrop",
        "meta": {"n_ctx": status.context, "n_ctx_train": int(trained), "n_vocab": status.vocab_size},
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
    }


@router.get("/v1/models")
@router.get("/models")
async def list_models(request: Request) -> Response:
    service = service_of(request)
    names = service.names()
    entries = [_entry(service, name) for name in names]
    return reply({"object": "list", "data": entries, "has_more": False, "first_id": names[0], "last_id": names[-1]})


@router.get("/v1/models/{name:path}")
@router.get("/models/{name:path}")
async def get_model(name: str, request: Request) -> Response:
    """Any name is this model's, as in a request."""
    service = service_of(request)
    names = service.names()
    return reply(_entry(service, name if name in names else names[0]))
