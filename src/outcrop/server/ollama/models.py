"""What Ollama's API says about the models and the server. None of these routes loads a model."""

import hashlib
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from outcrop.api.description import Description, abilities, describe
from outcrop.errors import ModelError
from outcrop.library import Pulled
from outcrop.server.common.body import Body
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, reply
from outcrop.server.http.workers import workers_of
from outcrop.server.service import service_of
from outcrop.version import version

# Apps refuse a server whose number is low, so this is the release of Ollama whose fields these routes have.
API_VERSION = "0.12.11"
NEVER = "2999-01-01T00:00:00Z"

router = APIRouter(route_class=JsonRoute)


class ShowRequest(Body):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))


def _entry(model: Pulled) -> Json:
    """Clients use the digest only to tell models apart, and a hash of the weights would take minutes."""
    try:
        description = describe(model)
    except ModelError:  # A damaged or removed file must not take the other models off the list.
        description = Description(architecture="", parameters=0, quant="", numbers={})
    parameters = description.parameters
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp(model.modified, UTC).isoformat(),
        "size": model.size,
        "digest": hashlib.sha256(ascii((model.name, model.size, model.modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": description.architecture,
            "families": [description.architecture],
            "parameter_size": f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M",
            "quantization_level": description.quant,
        },
    }


@router.get("/api/version")
async def ollama_version() -> Response:
    return reply({"version": API_VERSION, "outcrop": version()})


@router.get("/api/tags")
async def ollama_tags(request: Request) -> Response:
    models = await service_of(request).offered(request)
    return await workers_of(request).run(lambda: reply({"models": [_entry(model) for model in models]}))


@router.get("/api/ps")
async def ollama_running(request: Request) -> Response:
    service = service_of(request)
    runtime = service.runtime
    if not runtime or not runtime.status().loaded:
        return reply({"models": []})
    status = runtime.status()
    model = await service.find("", request)
    entry = await workers_of(request).run(lambda: _entry(model))
    plan = runtime.plan
    memory = {"size": plan.ram + plan.vram, "size_vram": plan.vram}
    return reply({"models": [entry | memory | {"context_length": status.context, "expires_at": NEVER}]})


@router.post("/api/show")
async def ollama_show(body: ShowRequest, request: Request) -> Response:
    service = service_of(request)
    model = await service.find(body.model, request)
    runtime = await service.if_loaded(body.model, request)

    def show() -> Response:
        description = describe(model)
        info = description.numbers | {
            "general.architecture": description.architecture,
            "general.basename": model.name,
            "general.parameter_count": description.parameters,
        }
        if runtime:  # Agents size their history by this, so it is what the server takes, and not the model's limit.
            info[f"{description.architecture}.context_length"] = runtime.status().context
        able = runtime.abilities() if runtime else abilities(model, service.config)
        flags = {"completion": True, "tools": able.tools, "thinking": able.reasoning, "vision": able.images}
        capabilities = [name for name, has in flags.items() if has]
        shown = {"model_info": info, "capabilities": capabilities, "template": able.template}
        return reply(_entry(model) | shown | {"modelfile": "", "parameters": ""})

    return await workers_of(request).run(show)
