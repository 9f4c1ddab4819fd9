"""llama.cpp's routes for slots: listing them, and saving, restoring and erasing one."""

import re
import time
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response

from outcrop import system
from outcrop.cache.snapshot import CacheError
from outcrop.errors import RequestError
from outcrop.server.bodies import SlotFile
from outcrop.server.errors import reply
from outcrop.server.relay import ready

# Whatever some system takes for a path or cannot store, and control characters.
BAD_NAME = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f\ud800-\udfff]|\.\.|^ |[ .]$|^$')
FIELDS = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}

router = APIRouter()  # its handlers are not `async`, so they wait for the engine off the event loop


@router.get("/slots")
def list_slots(request: Request, fail_on_no_slot: bool = False) -> Response:
    scheduler = ready(request).scheduler
    slots = scheduler.slots()
    if fail_on_no_slot and all(slot.busy for slot in slots):
        raise HTTPException(503, "No slot is free. Try again later, or raise --parallel.")
    shared = {"id_task": -1, "n_ctx": scheduler.context, "params": {}}
    return reply(
        [
            {"id": s.id, "is_processing": s.busy, "n_tokens": s.tokens, "next_token": {"has_next_token": s.busy}}
            | shared
            for s in slots
        ]
    )


@router.post("/slots/{id_slot}")
def act(
    id_slot: int, action: Literal["save", "restore", "erase"], request: Request, body: SlotFile | None = None
) -> Response:
    scheduler, started = (runtime := ready(request)).scheduler, time.perf_counter()
    if not runtime.config.slot_save_path:
        raise RequestError("Slot actions are off. Start the server with --slot-save-path.")
    if action == "erase":
        return reply({"id_slot": id_slot, "n_erased": scheduler.erase_slot(id_slot)})
    if not runtime.config.prompt_cache:
        raise RequestError("Saving and restoring need the prompt cache. Start the server without --prompt-cache 0.")
    folder = system.user_path(runtime.config.slot_save_path)
    name = body.filename if body else ""
    if BAD_NAME.search(name) or len(name.encode()) > 255:
        raise RequestError('filename must be a plain name of up to 255 bytes, without folders, like "chat.bin".')
    with suppress(OSError):  # using the file will say what is wrong
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        counts = (scheduler.save_slot if action == "save" else scheduler.restore_slot)(id_slot, folder / name)
    except CacheError as error:  # the file that the client named is at fault, not the engine
        raise RequestError(str(error)) from error
    timings = {f"{action}_ms": 1e3 * (time.perf_counter() - started)}
    sizes = dict(zip(FIELDS[action], counts, strict=True))
    return reply({"id_slot": id_slot, "filename": name, **sizes, "timings": timings})
