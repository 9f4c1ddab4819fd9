"""llama.cpp's routes for slots: listing them, and saving, restoring and erasing one."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response

from outcrop import system
from outcrop.api.runtime import Runtime
from outcrop.engine.request import SlotInfo
from outcrop.errors import RequestError
from outcrop.sampling import SamplingSettings
from outcrop.server.common.body import Body
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json, reply
from outcrop.server.http.workers import workers_of
from outcrop.server.service import Task, service_of

# A name must have nothing that some system takes for a path or cannot store, and no control characters.
BAD_NAME = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f\ud800-\udfff]|\.\.|^ |[ .]$|^$')
MAX_NAME_BYTES = 255
SCOPE_FOLDER = "key-{}"  # With several API keys, each saves into a folder of its own, named after its scope.

Action = Literal["save", "restore", "erase"]

router = APIRouter(route_class=JsonRoute)


class SlotFileRequest(Body):
    filename: str = ""


def _describe_task(task: Task | None) -> Json:
    """Without its prompt, its stop strings or its biases, which may hold a user's words."""
    if not task:
        return {"id_task": -1, "params": {}, "next_token": {"has_next_token": False, "n_remain": -1, "n_decoded": 0}}
    request = task.generation.request
    decoded = task.generation.count
    params = {name: getattr(request.sampling, name) for name in SamplingSettings.model_fields}
    params["n_predict"] = -1 if request.max_tokens is None else request.max_tokens
    remaining = -1 if request.max_tokens is None else request.max_tokens - decoded
    next_token = {"has_next_token": True, "n_remain": remaining, "n_decoded": decoded}
    return {"id_task": task.id, "params": params, "next_token": next_token}


@router.get("/slots")
async def list_slots(request: Request, fail_on_no_slot: bool = False) -> Response:
    service = service_of(request)
    runtime = service.ready()
    if service.options.no_slots:
        raise HTTPException(404, "The slots are not listed. Start the server without --no-slots.")
    slots = runtime.slots.list(service.account(request).scope)
    if fail_on_no_slot and all(slot.busy for slot in slots):
        raise HTTPException(503, "No slot is free. Try again later, or raise --parallel.")
    context = runtime.status().context

    def describe(slot: SlotInfo) -> Json:
        task = service.tasks.get(slot.request.id) if slot.request else None
        return {"id": slot.id, "is_processing": slot.busy, "n_ctx": context, "n_tokens": slot.tokens} | _describe_task(
            task
        )

    return reply([describe(slot) for slot in slots])


def _path_to_save(top: Path, scope: str, name: str) -> Path:
    folder = top / SCOPE_FOLDER.format(scope) if scope else top
    with suppress(OSError):  # Using the file will say what is wrong.
        system.make_private_folder(top)
        system.make_private_folder(folder)
    return folder / name


def _path_to_restore(top: Path, scope: str, name: str) -> Path:
    """A file stays usable when keys are added or removed: the top folder is everyone's, and a lone key has them all."""
    folders = [top / SCOPE_FOLDER.format(scope), top] if scope else [top, *sorted(top.glob(SCOPE_FOLDER.format("*")))]
    with suppress(OSError):
        for folder in folders:
            if (folder / name).exists():
                return folder / name
    return folders[0] / name


def _act(runtime: Runtime, slot: int, action: Action, scope: str, name: str) -> Json:
    if not runtime.config.slot_save_path:
        raise RequestError("Slot actions are off. Start the server with --slot-save-path.")
    if action == "erase":
        return {"n_erased": runtime.slots.erase(slot, scope)}
    if not runtime.config.prompt_cache:
        raise RequestError("Saving and restoring need the prompt cache. Start the server without --prompt-cache 0.")
    if BAD_NAME.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise RequestError(
            f'filename must be a plain name of up to {MAX_NAME_BYTES} bytes, without folders, like "chat.bin".'
        )
    top = system.user_path(runtime.config.slot_save_path)
    started = time.perf_counter()
    if action == "save":
        tokens, size = runtime.slots.save(slot, _path_to_save(top, scope, name), scope)
        counts = {"n_saved": tokens, "n_written": size}
    else:
        tokens, size = runtime.slots.restore(slot, _path_to_restore(top, scope, name), scope)
        counts = {"n_restored": tokens, "n_read": size}
    return {"filename": name, **counts, "timings": {f"{action}_ms": 1e3 * (time.perf_counter() - started)}}


@router.post("/slots/{id_slot}")
async def act_on_slot(id_slot: int, action: Action, request: Request, body: SlotFileRequest | None = None) -> Response:
    service = service_of(request)
    scope = service.account(request).scope
    name = body.filename if body else ""
    with service.holding() as runtime:
        outcome = await workers_of(request).run(lambda: _act(runtime, id_slot, action, scope, name))
    return reply({"id_slot": id_slot} | outcome)
