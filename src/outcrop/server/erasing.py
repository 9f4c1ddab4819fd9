"""The routes with which the web page erases a deleted chat from the prompt cache. Their formats belong to the page."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from outcrop.server.common.body import Body, Many
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import reply
from outcrop.server.http.workers import workers_of
from outcrop.server.openai.chat_request import ChatRequest
from outcrop.server.service import service_of

MAX_HANDLES = 64  # The engine waits while each is compared with everything that is stored.

router = APIRouter(route_class=JsonRoute, include_in_schema=False)


class EraseRequest(Body):
    handles: Annotated[Many[str], Field(max_length=MAX_HANDLES)]


@router.post("/cache/handle")
async def find_handle(body: ChatRequest, request: Request) -> Response:
    service = service_of(request)
    service.ready()
    runtime = await service.if_loaded(body.model, request)
    if not runtime:  # Another model would give other tokens, and a handle is not worth a swap.
        raise HTTPException(503, "That model is not loaded. Send it a request first.")
    return reply({"handle": await workers_of(request).run(lambda: runtime.handle(body.conversation()))})


@router.post("/cache/erase")
async def erase(body: EraseRequest, request: Request) -> Response:
    """If `complete` is false, a request is still using one of the conversations, and the page asks again."""
    service = service_of(request)
    scope = service.account(request).scope
    with service.holding() as runtime:
        complete = await workers_of(request).run(lambda: runtime.slots.erase_conversations(body.handles, scope))
    return reply({"complete": complete})
