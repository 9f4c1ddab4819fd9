"""Answers that are a list of blocks, each of which is opened, filled and closed in turn: Messages and Responses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from outcrop.api.generation import Chunk
from outcrop.chat.conversation import CallDelta
from outcrop.engine.request import Event
from outcrop.errors import RequestError
from outcrop.server.common.answer import Answer, Choice, Parts, Setup, new_id
from outcrop.server.common.generate import ChatBody
from outcrop.server.http.replies import Json, dump

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A stretch of reasoning, a stretch of text, or one tool call's arguments."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    cut: bool = False  # The answer ended inside it.
    id: str = field(default_factory=lambda: new_id(""))


class BlockAnswer(Answer):
    """Owns the blocks of its one choice. At most one is open: the last, which is then `current`."""

    def __init__(self, setup: Setup, body: ChatBody) -> None:
        if body.n > 1:
            raise RequestError("n must be 1, since this API has no place for more answers. Use /v1/chat/completions.")
        super().__init__(setup, body, [setup.runtime.encode_chat(body.conversation())])
        self.choice = self.choices[0]
        self.blocks: list[Block] = []
        self.current: Block | None = None

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def added(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def idle_event(self) -> Json:
        """An event that says nothing new."""
        raise NotImplementedError

    def frame(self, part: Json) -> str:
        return f"event: {part['type']}\ndata: {dump(part)}"

    def ping(self) -> Parts:
        return [self.idle_event()]

    def translate(self, choice: Choice, event: Event, chunk: Chunk | None) -> Parts:
        parts = [*self._take(chunk)] if chunk else []
        extras = self.extras(choice, event)
        if extras:
            carrier = parts.pop() if parts else self.idle_event()
            parts.append(carrier | extras)
        return parts

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        """One chunk can end a call and go on with text, so the deltas that continue the open call come first."""
        continuing = [*takewhile(lambda call: call.name is None, chunk.tool_calls)]
        yield from self._take_calls(continuing)
        if chunk.reasoning:
            yield from self.write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self.write("text", chunk.text)
        yield from self._take_calls(chunk.tool_calls[len(continuing) :])
        if chunk.finish_reason and self.current:
            if chunk.finish_reason in ("limit", "context"):
                self.current.cut = True
            yield from self._close()

    def _take_calls(self, calls: Sequence[CallDelta]) -> Iterator[Json]:
        for call in calls:
            if call.name is not None:  # A call counts as cut until the parser says that it is closed.
                yield from self._open(Block("call", len(self.blocks), call.id or "", call.name, cut=True))
            if call.arguments:
                yield from self.write("call", call.arguments)
            if call.closed and self.current:
                self.current.cut = False
                yield from self._close()

    def write(self, kind: BlockKind, text: str) -> Iterator[Json]:
        if not self.current or self.current.kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        self.blocks[-1].text += text
        yield from self.added(self.blocks[-1], text)

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        self.current = block
        yield from self.opened(block)

    def _close(self) -> Iterator[Json]:
        if self.current:
            self.current = None
            yield from self.closed(self.blocks[-1])
