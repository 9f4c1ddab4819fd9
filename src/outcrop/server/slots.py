"""llama.cpp's routes for slots: listing them, and saving, restoring and erasing one."""

import re
import time
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response

from outcrop import system
from outcrop.api.generation import Generation
from outcrop.errors import RequestError
from outcrop.server.bodies import Body, Json
from outcrop.server.errors import reply
from outcrop.server.intake import Intake
from outcrop.server.service import ready, service_of

# Whatever some system takes for a path or cannot store, and control characters.
BAD_NAME = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f\ud800-\udfff]|\.\.|^ |[ .]$|^$')
FIELDS = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}

router = APIRouter(route_class=Intake)


class SlotFile(Body):
    filename: str = ""


def _task(generation: Generation | None) -> Json:
    """Without its prompt, its stop strings or anything else that one client should not learn of another."""
    if not generation:
        return {"params": {}, "next_token": {"has_next_token": False, "n_remain": -1, "n_decoded": 0}}
    limit, count = generation.request.max_tokens, generation.count
    params = {name: value for name, value in vars(generation.request.sampling).items() if name != "logit_bias"}
    return {
        "params": params | {"n_predict": -1 if limit is None else limit},
        "next_token": {"has_next_token": True, "n_remain": -1 if limit is None else limit - count, "n_decoded": count},
    }


@router.get("/slots")
async def list_slots(request: Request, fail_on_no_slot: bool = False) -> Response:
    runtime = (service := service_of(request)).ready()
    if service.options.no_slots:
        raise HTTPException(404, "The slots are not listed. Start the server without --no-slots.")
    slots, listed = runtime.slots.list(), []
    if fail_on_no_slot and all(slot.busy for slot in slots):
        raise HTTPException(503, "No slot is free. Try again later, or raise --parallel.")
    tasks = {generation.request.id: generation for generation in service.tasks}
    for slot in slots:
        task = tasks.get(slot.request.id) if slot.request else None
        state = {"id": slot.id, "id_task": service.tasks[task] if task else -1, "is_processing": slot.busy}
        listed.append(state | {"n_ctx": runtime.status().context, "n_tokens": slot.tokens} | _task(task))
    return reply(listed)


@router.post("/slots/{id_slot}")
def act(
    id_slot: int, action: Literal["save", "restore", "erase"], request: Request, body: SlotFile | None = None
) -> Response:
    """Not `async`, so that it waits for the engine off the event loop."""
    runtime, started = ready(request), time.perf_counter()
    if not runtime.config.slot_save_path:
        raise RequestError("Slot actions are off. Start the server with --slot-save-path.")
    if action == "erase":
        return reply({"id_slot": id_slot, "n_erased": runtime.slots.erase(id_slot)})
    if not runtime.config.prompt_cache:
        raise RequestError("Saving and restoring need the prompt cache. Start the server without --prompt-cache 0.")
    folder = system.user_path(runtime.config.slot_save_path)
    name = body.filename if body else ""
    if BAD_NAME.search(name) or len(name.encode()) > 255:
        raise RequestError('filename must be a plain name of up to 255 bytes, without folders, like "chat.bin".')
    with suppress(OSError):  # using the file will say what is wrong
        folder.mkdir(0o700, parents=True, exist_ok=True)
    counts = (runtime.slots.save if action == "save" else runtime.slots.restore)(id_slot, folder / name)
    timings = {f"{action}_ms": 1e3 * (time.perf_counter() - started)}
    sizes = dict(zip(FIELDS[action], counts, strict=True))
    return reply({"id_slot": id_slot, "filename": name, **sizes, "timings": timings})
