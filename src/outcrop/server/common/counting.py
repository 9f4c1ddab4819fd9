"""Counts a conversation's tokens without answering it, for each API's route that does so."""

from collections.abc import Callable

from fastapi import Request

from outcrop.chat.conversation import Conversation
from outcrop.server.http.workers import workers_of
from outcrop.server.service import service_of


async def count_tokens(request: Request, model: str, conversation: Callable[[], Conversation]) -> int:
    async with service_of(request).using(model, request) as runtime:
        return await workers_of(request).run(lambda: runtime.count(conversation()))
