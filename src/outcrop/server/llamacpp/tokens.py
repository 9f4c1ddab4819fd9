"""llama.cpp's routes between messages, text and tokens: /apply-template, /tokenize and /detokenize."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from outcrop.api.runtime import Runtime
from outcrop.server.common.body import Body, IdsAndText, Many, ModelName, TokenId, either
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import long_reply, reply
from outcrop.server.http.workers import workers_of
from outcrop.server.openai.chat_request import ChatRequest
from outcrop.server.service import service_of

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(Body):
    model: ModelName = ""
    content: Annotated[str | IdsAndText, either("text, or a list of token ids and text")] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    model: ModelName = ""
    tokens: Many[TokenId] = []


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _tokenize(runtime: Runtime, body: TokenizeRequest) -> Response:
    tokens = runtime.tokenize(body.content, add_special=body.add_special, parse_special=body.parse_special)
    if not body.with_pieces:
        return reply({"tokens": tokens})
    entries = {token: {"id": token, "piece": _text_or_bytes(runtime.tokenizer.piece(token))} for token in set(tokens)}
    return long_reply({"tokens": [entries[token] for token in tokens]})


@router.post("/apply-template")
async def apply_template(body: ChatRequest, request: Request) -> Response:
    async with service_of(request).using(body.model, request) as runtime:
        return await workers_of(request).run(lambda: reply({"prompt": runtime.render(body.conversation())}))


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    async with service_of(request).using(body.model, request) as runtime:
        return await workers_of(request).run(lambda: _tokenize(runtime, body))


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    async with service_of(request).using(body.model, request) as runtime:
        return await workers_of(request).run(lambda: reply({"content": runtime.detokenize(body.tokens)}))
