"""What the server says about itself: /health, /props and /metrics."""

from dataclasses import asdict, fields

from fastapi import APIRouter, Request, Response

from outcrop.api.runtime import Runtime
from outcrop.chat.prompt.prompter import Capabilities
from outcrop.server.http.replies import Json, reply
from outcrop.server.http.workers import workers_of
from outcrop.server.service import service_of
from outcrop.version import version

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
@router.head("/health", include_in_schema=False)
@router.head("/v1/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """A server that offers all pulled models is healthy without one, since requests wait for theirs."""
    service = service_of(request)
    if service.runtime or service.draining or not service.swapper:
        service.ready()
    return reply({"status": "ok"})


def _template_capabilities(runtime: Runtime) -> Json:
    if runtime.prompter:
        return asdict(runtime.prompter.capabilities)
    return {field.name: False for field in fields(Capabilities)}


@router.get("/props")
async def props(request: Request) -> Response:
    service = service_of(request)
    runtime = service.ready()
    status = runtime.status()
    max_tokens = service.options.max_tokens
    params = vars(runtime.sampling) | {"n_predict": -1 if max_tokens is None else max_tokens}
    return reply(
        {
            "default_generation_settings": {"n_ctx": status.context, "params": params},
            "total_slots": runtime.status().slots,
            "model_alias": service.names()[0],
            "model_path": str(runtime.file.path),
            "chat_template": runtime.template.source if runtime.template else "",
            "chat_template_caps": await workers_of(request).run(lambda: _template_capabilities(runtime)),
            "modalities": {"vision": runtime.sees_images, "audio": False},
            "is_sleeping": not status.loaded,
            "build_info": f"outcrop {version()}",
        }
    )


def _rate(tokens: float, seconds: float) -> float:
    return tokens / seconds if seconds else 0.0


def _prometheus(name: str, value: float, about: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP llamacpp:{name} {about}\n# TYPE llamacpp:{name} {kind}\nllamacpp:{name} {value}\n"


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """It answers while the model loads, and after the engine has stopped.

    The totals are the caller's scope's alone, since two readings would give away the length of another's prompt.
    """
    service = service_of(request)
    account = service.account(request)
    totals = account.totals
    prefill_seconds = totals["prompt_ms"] / 1e3
    decode_seconds = totals["predicted_ms"] / 1e3
    runtime = service.runtime
    slots = runtime.slots.list(account.scope) if runtime else []
    running = min(len([slot for slot in slots if slot.busy]), len(service.tasks))
    rows = [
        ("prompt_tokens_total", totals["prompt_n"], "Prompt tokens read, without those reused."),
        ("prompt_tokens_cached_total", totals["cache_n"], "Prompt tokens reused."),
        ("prompt_seconds_total", prefill_seconds, "Time spent on prompts."),
        ("prompt_tokens_seconds", _rate(totals["prompt_n"], prefill_seconds), "Prompt tokens a second, on average."),
        ("tokens_predicted_total", totals["predicted_n"], "Tokens generated."),
        ("tokens_predicted_seconds_total", decode_seconds, "Time spent on answers."),
        ("predicted_tokens_seconds", _rate(totals["decode_steps"], decode_seconds), "An answer's average speed."),
        ("requests_processing", running, "Answers that have a slot."),
        ("requests_deferred", len(service.tasks) - running, "Answers that wait for one."),
    ]
    return Response("".join(_prometheus(*row) for row in rows), media_type="text/plain; version=0.0.4")
