"""What the server says about itself: /health, /v1/models, /props and /metrics."""

from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response

from outcrop.chat.conversation import Conversation
from outcrop.errors import OutcropError
from outcrop.server.bodies import Json, function
from outcrop.server.errors import reply
from outcrop.server.service import Service, ready, service_of

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
@router.head("/health", include_in_schema=False)
@router.head("/v1/health", include_in_schema=False)
async def health(request: Request) -> Response:
    ready(request)
    return reply({"status": "ok"})


def _model(service: Service, name: str) -> Json:
    """With the fields of OpenAI's list, llama.cpp's and Anthropic's."""
    runtime = service.ready()
    trained = runtime.file.metadata.get(f"{runtime.file.architecture}.context_length", runtime.status().context)
    meta = {"n_ctx": runtime.status().context, "n_ctx_train": int(trained), "n_vocab": runtime.status().vocab_size}
    when = datetime.fromtimestamp(service.started, UTC).isoformat()
    listed = {"id": name, "object": "model", "created": service.started, "owned_by": "outcrop", "meta": meta}
    return listed | {"type": "model", "display_name": name, "created_at": when}


@router.get("/v1/models")
async def models(request: Request) -> Response:
    names = (service := service_of(request)).names()
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return reply({"object": "list", "data": [_model(service, name) for name in names], **page})


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> Response:
    """Any name is this model's, as in a request."""
    names = (service := service_of(request)).names()
    return reply(_model(service, name if name in names else names[0]))


def _capabilities(request: Request) -> Json:
    """Found by trying: whether each kind of input reaches the prompt."""

    def shown(*messages: Json, **more: Any) -> bool:
        with suppress(OutcropError):
            return "needle" in runtime.render(Conversation(messages=messages, **more))
        return False

    def called(*names: str) -> list[Json]:
        calls = [{"id": f"call0000{n}", "function": {"name": name, "arguments": {}}} for n, name in enumerate(names)]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
        return [user, {"role": "assistant", "content": "", "tool_calls": calls}, *results]

    runtime, user = ready(request), {"role": "user", "content": "Hello"}
    thought = {"role": "assistant", "content": "Hello", "reasoning_content": "needle"}
    return {
        "supports_system_role": shown({"role": "system", "content": "needle"}, user),
        "supports_tools": shown(user, tools=[function("needle", "", None, False, False)]),
        "supports_tool_calls": shown(*called("needle")),
        "supports_parallel_tool_calls": shown(*called("first", "needle")),
        "supports_preserve_reasoning": shown(user, thought, user),
    }


@router.get("/props")
def props(request: Request) -> Response:
    runtime = (service := service_of(request)).ready()
    limit, version = service.options.max_tokens, "unknown"
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("outcrop")
    params = vars(runtime.sampling) | {"n_predict": -1 if limit is None else limit}
    return reply(
        {
            "default_generation_settings": {"n_ctx": runtime.status().context, "params": params},
            "total_slots": runtime.config.parallel,
            "model_alias": service.names()[0],
            "model_path": str(runtime.file.path),
            "chat_template": runtime.template.source if runtime.template else "",
            "chat_template_caps": _capabilities(request),
            "modalities": {"vision": False, "audio": False},
            "is_sleeping": not runtime.status().loaded,
            "build_info": f"outcrop {version}",
        }
    )


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """It answers while the model loads and after the engine has stopped too."""
    total, runtime = (service := service_of(request)).totals, service.runtime
    reading, writing = total["prompt_ms"] / 1e3, total["predicted_ms"] / 1e3
    busy = min(sum(slot.busy for slot in runtime.slots.list()), len(service.tasks)) if runtime else 0
    rows = [
        ("prompt_tokens_total", total["prompt_n"], "Prompt tokens read, without those reused."),
        ("prompt_tokens_cached_total", total["cache_n"], "Prompt tokens reused."),
        ("prompt_seconds_total", reading, "Time spent on prompts."),
        ("prompt_tokens_seconds", reading and total["prompt_n"] / reading, "Prompt tokens a second, on average."),
        ("tokens_predicted_total", total["predicted_n"], "Tokens generated."),
        ("tokens_predicted_seconds_total", writing, "Time spent on answers."),
        ("predicted_tokens_seconds", writing and total["decode_steps"] / writing, "An answer's average speed."),
        ("requests_processing", busy, "Answers that have a slot."),
        ("requests_deferred", len(service.tasks) - busy, "Answers that wait for one."),
    ]
    text = "".join(
        f"# HELP llamacpp:{name} {about}\n# TYPE llamacpp:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"llamacpp:{name} {value}\n"
        for name, value, about in rows
    )
    return Response(text, media_type="text/plain; version=0.0.4")
