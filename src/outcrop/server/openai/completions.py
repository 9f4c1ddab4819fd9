"""OpenAI's older Completions, which continue a text."""

import codecs
from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from outcrop.api.generation import Chunk
from outcrop.api.prompt import Prompt
from outcrop.api.runtime import Runtime
from outcrop.chat.infill import Gap
from outcrop.engine.request import Event, Scored, Token
from outcrop.errors import RequestError
from outcrop.server.common.answer import Choice, Parts, Setup, finite
from outcrop.server.common.body import Count
from outcrop.server.common.generate import Prompts, prompts_of
from outcrop.server.common.stream import respond
from outcrop.server.http.intake import JsonRoute
from outcrop.server.http.replies import Json
from outcrop.server.openai.choices import ChoicesAnswer, ChoicesBody

MAX_SCORES = 2**18  # A prompt's scores come in one event, which is worded on the event loop.

router = APIRouter(route_class=JsonRoute)


class TextRequest(ChoicesBody):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Count | None = None

    def encode(self, runtime: Runtime) -> list[Prompt]:
        given = prompts_of(self.prompt, self.n)
        constraint = self.constraint(self.response_format.constraint("response_format"))
        if not self.suffix:
            return [runtime.encode(each, constraint) for each in given]
        if self.echo or not all(isinstance(each, str) for each in given):
            raise RequestError("suffix needs a prompt of text, and no echo. Remove one of them.")
        return [runtime.encode_infill(Gap(each, self.suffix), constraint) for each in given]


class TextAnswer(ChoicesAnswer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    streamed_object = "text_completion"

    def __init__(self, setup: Setup, body: TextRequest) -> None:
        self._tokenizer = setup.runtime.tokenizer
        self._best = body.logprobs or body.n_probs
        prompts = body.encode(setup.runtime)
        scored = body.logprobs is not None or body.n_probs > 0
        if body.echo and max(len(prompt.tokens) for prompt in prompts) * self._best > MAX_SCORES:
            raise RequestError(f"With echo, logprobs times a prompt's tokens may be {MAX_SCORES:,}. Lower logprobs.")
        super().__init__(setup, body, prompts, max(self._best, 1) if scored else 0, score_prompt=body.echo and scored)
        self._echoes: list[str] = []  # With `echo`, there is one for each prompt.
        if body.echo:
            for given, prompt in zip(prompts_of(body.prompt, body.n), prompts, strict=True):
                self._echoes.append(given if isinstance(given, str) else self._tokenizer.decode(prompt.tokens))
        # For each choice: how many characters its scored tokens have had, and the bytes of an unfinished one.
        self._offsets = [0] * len(self.choices)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self.choices]

    def blank(self) -> Json:
        return {"text": ""}

    def begin(self) -> Parts:
        for choice in self.choices:
            echo = self._echoes[choice.index // self.body.n] if self._echoes else ""
            if not echo:
                continue
            news: Json = {"text": echo}
            request = choice.generation.request
            if request.score_prompt:
                first = request.prompt[0]
                news["logprobs"] = self._scores(choice, [Token(first)])
                if self._tokenizer.is_control(first) and not echo.startswith(self._name(first)):
                    self._offsets[choice.index] = 0  # It is a BOS token that the text does not hold.
            yield self.part(choice, news)

    def news(self, choice: Choice, event: Event, chunk: Chunk) -> Json:
        news: Json = {"text": chunk.text} if chunk.text else {}
        if isinstance(event, Scored):
            news["logprobs"] = self._scores(choice, event.tokens)
        elif isinstance(event, Token) and event.top:
            news["logprobs"] = self._scores(choice, [event])
        return news

    def _scores(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice.index])
            text = self._decoders[choice.index].decode(self._tokenizer.piece(token.id))
            self._offsets[choice.index] += len(text)
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) if token.top else None for token in tokens],
            "top_logprobs": [
                {self._name(each): finite(score) for each, score in token.top[: self._best]} if token.top else None
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Names are keys, so parts of characters must not all become U+FFFD."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@router.post("/v1/completions")
async def completions(body: TextRequest, request: Request) -> Response:
    return await respond(request, TextAnswer, body)
