"""OpenAI's Chat Completions, and its older Completions."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, AliasPath, Field

from outcrop.api.generation import Chunk, Generation
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import CallDelta, Conversation
from outcrop.chat.infill import Gap
from outcrop.engine.request import Event, Scored, Token
from outcrop.errors import RequestError
from outcrop.server.answer import Answer, Parts, Track, finite, new_id, prompts_of
from outcrop.server.bodies import Body, Format, Int, Json, Many, OpenAiChoice, Prompts, Sampled, Spoken, either
from outcrop.server.intake import Intake
from outcrop.server.relay import respond

REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls", "limit": "length", "context": "length"}
MAX_SCORES = 2**18  # they come in one event, which is worded on the event loop

router = APIRouter(route_class=Intake)


class StreamOptions(Body):
    include_usage: bool = False


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | Many[Json] | None, either("text or a list of parts")] = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Chat(Spoken):
    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[Json] = []
    tool_choice: OpenAiChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    logprobs: bool = False
    top_logprobs: Annotated[Int, Field(ge=0)] = 0
    stream_options: StreamOptions = StreamOptions()

    def conversation(self) -> Conversation:
        return Conversation(
            messages=[
                {key: value for key, value in vars(message).items() if value is not None or key == "content"}
                for message in self.messages
            ],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            constraint=self.constraint(self.response_format.constraint("response_format")),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.reasoning_budget,
            variables=self.chat_template_kwargs,
        )


class Text(Sampled):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[Int, Field(ge=0)] | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()


def _merge(whole: Json, part: Json) -> None:
    """Adds a streamed choice to an unstreamed one: texts and lists grow, and the rest is replaced."""
    for key, value in part.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _merge(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


class ChoiceAnswer(Answer):
    """The envelope that both routes put their choices in."""

    prefix, kind, streamed_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, runtime: Runtime, body: Chat | Text, model: str, generations: Iterable[Generation]) -> None:
        super().__init__(runtime, body, model, generations)
        self._head = {"id": new_id(self.prefix), "object": self.streamed_kind, "created": self.created, "model": model}
        self._with_usage = body.stream_options.include_usage
        self.choices: list[Json] = [{} for _ in self.tracks]

    def blank(self) -> Json:
        """What every choice has, even when nothing is new."""
        return {"text": ""}

    def choice(self, track: Track, event: Event, chunk: Chunk) -> Json:
        """What is new, or nothing."""
        raise NotImplementedError

    def part(self, track: Track, choice: Json, **extras: Any) -> Json:
        choice = {"index": track.place, "logprobs": None, "finish_reason": None} | choice
        if not self.asked.stream:
            _merge(self.choices[track.place], choice)
        return self._head | {"choices": [choice]} | extras

    def translate(self, track: Track, event: Event, chunk: Chunk | None) -> Parts:
        if isinstance(event, Token) and not chunk:  # it came after a stop string
            return ()
        choice, extras = self.choice(track, event, chunk := chunk or Chunk()), self.extras(track, event)
        if self.asked.return_tokens and chunk.token is not None:
            choice["tokens"] = [chunk.token]
        if chunk.finish_reason:
            choice["finish_reason"], extras = REASONS[chunk.finish_reason], {"timings": track.timings()}
        return [self.part(track, self.blank() | choice, **extras)] if choice or extras else ()

    def _totals(self) -> Json:
        firsts = self.tracks[:: self.asked.n]  # a prompt counts once, however many answers it has
        prompt, answer = sum(each.prompt_n for each in firsts), sum(each.generation.count for each in self.tracks)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        usage["prompt_tokens_details"] = {"cached_tokens": sum(each.cached for each in firsts)}
        thought = sum(each.generation.reasoning_tokens for each in self.tracks)
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return {"usage": usage, "timings": self.tracks[0].timings()}

    def end(self) -> Parts:
        if self._with_usage:
            yield self._head | {"choices": []} | self._totals()
        yield "data: [DONE]"

    def whole(self) -> object:
        return self._head | {"object": self.kind, "choices": self.choices} | self._totals()


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


class ChatAnswer(ChoiceAnswer):
    prefix, kind, streamed_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, runtime: Runtime, body: Chat, model: str) -> None:
        self._best, conversation = body.top_logprobs or body.n_probs, body.conversation()
        n_probs = max(self._best, int(body.logprobs))
        prompt = runtime.encode_chat(conversation)
        generations = [runtime.prepare(prompt, body.server_options(n_probs), **each) for each in body.options(runtime)]
        super().__init__(runtime, body, model, generations)

    def blank(self) -> Json:
        return {"delta": {}}

    def begin(self) -> Parts:
        return [self.part(track, {"delta": {"role": "assistant", "content": ""}}) for track in self.tracks]

    def choice(self, track: Track, event: Event, chunk: Chunk) -> Json:
        calls = [_call(call) for call in chunk.tool_calls if call.arguments or call.name is not None]
        pieces = {"reasoning_content": chunk.reasoning, "content": chunk.text, "tool_calls": calls}
        choice: Json = {"delta": delta} if (delta := {key: piece for key, piece in pieces.items() if piece}) else {}
        if isinstance(event, Token) and event.top and event.id not in track.generation.request.end_tokens:
            choice["logprobs"] = {"content": [self.probabilities(event, self._best)]}
        return choice

    def whole(self) -> object:
        for choice in self.choices:
            choice["message"], calls = (message := choice.pop("delta")), dict[int, Json]()
            for piece in message.get("tool_calls", ()):
                _merge(calls.setdefault(piece.pop("index"), {}), piece)
            if calls:
                message |= {"content": message["content"] or None, "tool_calls": [*calls.values()]}
        return super().whole()


class TextAnswer(ChoiceAnswer):
    def __init__(self, runtime: Runtime, body: Text, model: str) -> None:
        prompts, scored = prompts_of(body.prompt, body.n), body.logprobs is not None or body.n_probs > 0
        if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
            raise RequestError("suffix needs a prompt of text, and no echo. Remove one of them.")
        shape = body.constraint(body.response_format.constraint("response_format"))
        encoded = [
            runtime.encode_infill(Gap(each, body.suffix), shape) if body.suffix else runtime.encode(each, shape)
            for each in prompts
        ]
        self._best, choices = body.logprobs or body.n_probs, body.options(runtime)
        if body.echo and scored and max(len(each.tokens) for each in encoded) * self._best > MAX_SCORES:
            raise RequestError(f"With echo, logprobs times a prompt's tokens may be {MAX_SCORES:,}. Lower logprobs.")
        how = body.server_options(max(self._best, int(scored)), body.echo and scored)
        generations = [runtime.prepare(ids, how, **options) for ids in encoded for options in choices]
        super().__init__(runtime, body, model, generations)
        self._echoes = [
            "" if not body.echo else prompt if isinstance(prompt, str) else runtime.tokenizer.decode(ids.tokens)
            for prompt, ids in zip(prompts, encoded, strict=True)
            for _ in choices
        ]
        self._offsets = [0] * len(generations)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in generations]

    def begin(self) -> Parts:
        for track, echo in zip(self.tracks, self._echoes, strict=True):
            if echo:
                choice: Json = {"text": echo}
                if (request := track.generation.request).score_prompt:
                    choice["logprobs"] = self._scores(track, [Token(first := request.prompt[0])])
                    if self.runtime.tokenizer.is_control(first) and not echo.startswith(self._name(first)):
                        self._offsets[track.place] = 0  # a BOS token that the text does not hold
                yield self.part(track, choice)

    def choice(self, track: Track, event: Event, chunk: Chunk) -> Json:
        choice: Json = {"text": chunk.text} if chunk.text else {}
        if isinstance(event, Scored):
            choice["logprobs"] = self._scores(track, event.tokens)
        elif isinstance(event, Token) and event.top:
            choice["logprobs"] = self._scores(track, [event])
        return choice

    def _scores(self, track: Track, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[track.place])
            self._offsets[track.place] += len(
                self._decoders[track.place].decode(self.runtime.tokenizer.piece(token.id))
            )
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
        piece = self.runtime.tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@router.post("/v1/chat/completions")
async def chat_completions(body: Chat, request: Request) -> Response:
    return await respond(request, ChatAnswer, body)


@router.post("/v1/completions")
async def completions(body: Text, request: Request) -> Response:
    return await respond(request, TextAnswer, body)
