"""The envelope that Chat Completions and Completions put their choices in."""

from collections.abc import Sequence

from outcrop.api.generation import Chunk
from outcrop.api.prompt import Prompt
from outcrop.engine.request import Event, Token
from outcrop.server.common.answer import Answer, Choice, Parts, Setup, new_id
from outcrop.server.common.body import Body
from outcrop.server.common.generate import GenerateBody, OutputFormat
from outcrop.server.http.replies import Json

FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls", "limit": "length", "context": "length"}


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesBody(GenerateBody):
    response_format: OutputFormat = OutputFormat()
    stream_options: StreamOptions = StreamOptions()


def merge(whole: Json, part: Json) -> None:
    """Adds a streamed choice to an unstreamed one: texts and lists grow, and the rest is replaced."""
    for key, value in part.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            merge(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


class ChoicesAnswer(Answer):
    """For an unstreamed reply, `merged` has each choice's parts so far, added up."""

    id_prefix: str
    whole_object: str
    streamed_object: str

    def __init__(
        self, setup: Setup, body: ChoicesBody, prompts: Sequence[Prompt], n_probs: int, score_prompt: bool = False
    ) -> None:
        super().__init__(setup, body, prompts, n_probs, score_prompt)
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.streamed_object,
            "created": self.created,
            "model": setup.model_name,
        }
        self._with_usage = body.stream_options.include_usage
        self.finish_reasons = FINISH_REASONS
        self.merged: list[Json] = [{} for _ in self.choices]

    def blank(self) -> Json:
        """What every choice has, even when nothing is new."""
        raise NotImplementedError

    def news(self, choice: Choice, event: Event, chunk: Chunk) -> Json:
        """The fields of a choice that this event adds to, which may be none."""
        raise NotImplementedError

    def part(self, choice: Choice, news: Json) -> Json:
        fields = {"index": choice.index, "logprobs": None, "finish_reason": None} | news
        if not self.body.stream:
            merge(self.merged[choice.index], fields)
        return self._envelope | {"choices": [fields]}

    def translate(self, choice: Choice, event: Event, chunk: Chunk | None) -> Parts:
        if isinstance(event, Token) and not chunk:  # The token came after a stop string.
            return ()
        chunk = chunk or Chunk()
        news = self.news(choice, event, chunk)
        extras = self.extras(choice, event)
        if self.body.return_tokens and chunk.token is not None:
            news["tokens"] = [chunk.token]
        if chunk.finish_reason:
            news["finish_reason"] = self.finish_reasons[chunk.finish_reason]
            extras = self.report(choice)
        if not news and not extras:
            return ()
        return [self.part(choice, self.blank() | news) | extras]

    def _totals(self) -> Json:
        firsts = self.choices[:: self.body.n]  # A prompt counts once, however many answers it has.
        prompt_tokens = sum(choice.prompt_tokens for choice in firsts)
        completion_tokens = sum(choice.generation.count for choice in self.choices)
        reasoning_tokens = sum(choice.generation.reasoning_tokens for choice in self.choices)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
        return {"usage": usage} | self.report(self.choices[0])

    def end(self) -> Parts:
        if self._with_usage:
            yield self._envelope | {"choices": []} | self._totals()
        yield "data: [DONE]"

    def whole(self) -> object:
        return self._envelope | {"object": self.whole_object, "choices": self.merged} | self._totals()
