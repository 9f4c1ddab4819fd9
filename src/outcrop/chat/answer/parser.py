"""Splits an answer into reasoning, text and tool calls while it is written, however it is cut into pieces.

This is the only state machine for an answer. The mask runs one too, and applies the grammar wherever `entry` says.
"""

from __future__ import annotations

import codecs
import secrets
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache

import regex

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.markdown import CodeTracker, Place
from outcrop.chat.conversation import CallDelta
from outcrop.chat.syntax.calls import NOTHING, ArgumentReader, Call, CallSyntax, Entry
from outcrop.chat.syntax.reader import LINE_END, Match, NeedMore, Pattern, Reader
from outcrop.chat.syntax.reasoning import ReasoningSyntax, indentation
from outcrop.chat.tools import Tool

NEWLINES = regex.compile(r"\n*+(?=[\s\S])")
SENTENCE_ENDS = (". ", "! ", "? ")
LONE_BACKTICK = regex.compile("`(?=[^`])")
# After a call in one of these places, the group `closer` shows that it was code, and any other match that it was not.
CODE_ENDS = {
    Place.AFTER_BACKTICK: regex.compile(r"(?P<closer>`)|\n[ \t]*\n"),
    Place.AFTER_STRAY_FENCE: regex.compile("(?P<closer>```)"),
}
# Each trial may read to the end of the answer. After this many broken ones, no more begin, so that time stays linear.
MAX_BROKEN_TRIALS = 32
UNNAMED = Tool("", "", {})  # This stands for the tool of a call whose name follows its arguments.


@dataclass
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class Phase(Enum):
    START = auto()  # Reasoning may open here.
    REASONING_START = auto()
    ANSWER_START = auto()  # Reasoning has just closed.
    PROSE = auto()  # It is in reasoning or in text.
    ARGUMENTS = auto()
    CALL_END = auto()
    NEXT_CALL = auto()
    DONE = auto()  # Whatever still comes is left out.


class Proof(Enum):
    """What must turn out true of something that looks like a call, for it to be one. It must be whole in any case."""

    WHOLE = auto()
    ENDS_LINE = auto()  # The sentence around it does not go on.
    CLOSED = auto()  # Its closer follows it.
    CLOSED_OR_LAST = auto()
    LAST = auto()  # The model ends its turn with it.


@dataclass(frozen=True)
class Trial:
    """A run of calls that is held back until it is proved, and is otherwise read again as prose."""

    proof: Proof
    start: int  # The prose resumes here, at the white space before the run.
    head_start: int
    head_end: int
    earlier_calls: int
    searched: int  # Neither the reasoning's closer nor `code_end` begins between `start` and this.
    code_end: Pattern | None  # It tells whether the run, if it is not proved, lay in code after all.


@cache
def _landmarks(reasoning: ReasoningSyntax | None, calls: CallSyntax | None, reopens: bool = False) -> Pattern:
    """Matches what interrupts prose: the group `closer`, the group `reopener`, or a call's head."""
    closer = regex.escape(reasoning.closer) if reasoning else NOTHING.pattern
    reopener = reasoning.false_start + regex.escape(reasoning.opener) if reasoning and reopens else NOTHING.pattern
    head = f"|{calls.first_head.pattern}" if calls else ""
    return regex.compile(f"(?P<closer>{closer})|(?P<reopener>{reopener}){head}")


class AnswerParser:
    """Owns the text of one answer, and what is known of it. One thread uses it, and `fork` gives an independent one.

    What it has given out is never taken back. Each step either completes or raises `NeedMore`, and may be run again.
    """

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.thinking = answer_format.reasoning == "open"
        self.answer_start = 0  # This is the offset after the reasoning's closer, or after a header of text.
        self.after_header = False  # The latest message began with such a header.
        self.entry: Entry | None = None  # The grammar holds the text from here on.
        self.call_count = 0
        self.call_is_open = False  # The latest call has not been closed, and it never will be once the phase is DONE.
        self._format = answer_format
        self._reasoning = answer_format.dialect.reasoning
        self._syntax = answer_format.dialect.calls if answer_format.tools else None
        self._tools = {tool.name: tool for tool in answer_format.tools}
        # Where a grammar holds the text, a tag in it is part of a value.
        self._reopens = bool(self._reasoning and self._reasoning.recurs and not answer_format.demanded)
        separator = self._reasoning if self._reasoning and (self._reasoning.text_headers or self._reopens) else None
        has_landmarks = self._syntax or separator
        self._prose_landmarks = _landmarks(separator, self._syntax, self._reopens) if has_landmarks else None
        self._reasoning_landmarks = _landmarks(self._reasoning, self._syntax)
        self._reader = Reader(answer_format.begun)
        self._undecoded = b""  # These bytes are the start of a character.
        self._phase = {"possible": Phase.START, "open": Phase.REASONING_START}.get(answer_format.reasoning, Phase.PROSE)
        self._searched = self._reader.at  # No landmark that is still to be judged begins before this.
        self._code = CodeTracker(0)
        self._not_code = -1  # The head at this offset seemed to lie in code, which was then never closed.
        self._message_is_empty = not answer_format.begun.strip()
        self._separator = ""  # This goes before the next prose, which an earlier message's would otherwise run into.
        self._has_reasoning = False
        self._has_text = bool(answer_format.begun.strip())
        self._tool = UNNAMED  # This is the latest call's.
        self._arguments: ArgumentReader | None = None
        self._closer_seen = False  # The latest call had its closer.
        self._trial: Trial | None = None
        self._broken_trials = 0  # This counts them in the reasoning, and then anew in the text.
        self._deltas: list[CallDelta] = []  # These are not yet given out.
        self._out = Parsed()

    def fork(self) -> AnswerParser:
        twin = copy(self)
        twin._reader = copy(self._reader)
        twin._code = copy(self._code)
        twin._arguments = copy(self._arguments)
        twin._deltas = self._deltas.copy()
        twin._out = Parsed()
        return twin

    @property
    def in_text(self) -> bool:
        return not self.thinking and self._phase in (Phase.START, Phase.ANSWER_START, Phase.PROSE)

    @property
    def is_done(self) -> bool:
        return self._phase is Phase.DONE

    @property
    def may_end(self) -> bool:
        """False inside a raw string, where no grammar applies, until tags that could end the call have come."""
        return self._arguments is None or self._arguments.may_end

    @property
    def in_json_string(self) -> bool:
        return self._arguments is not None and self._arguments.in_json_string

    def in_code(self) -> bool:
        return self._code.place(self._reader.text, self._searched) is not Place.PROSE

    def bytes_from(self, offset: int) -> bytes:
        return self._reader.text[offset:].encode(errors="replace") + self._undecoded

    def reads(self, control: str) -> bool:
        """Whether a control token must be fed as its text. In a call, it is part of a value."""
        return self._phase is Phase.ARGUMENTS or self._format.dialect.shows(control)

    def feed(self, data: bytes) -> Parsed:
        """What has now become certain."""
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        self._reader.text += text
        return self._run()

    def end(self, *, finished: bool) -> Parsed:
        """All that was held back. `finished` says that the model ended its turn, and was not cut short."""
        self._reader.text += self._undecoded.decode(errors="replace")
        self._undecoded = b""
        self._reader.ended = True
        self._reader.finished = finished
        return self._run()

    def release_space(self) -> str:
        """The white space at the end of the text, which was held back in case a call would follow it."""
        held = self._reader.text[self._reader.at :]
        if self._phase is not Phase.PROSE or self.thinking or held.strip():
            return ""
        self._reader.at += len(held)
        return held

    def _run(self) -> Parsed:
        try:
            while self._phase is not Phase.DONE:
                self._step()
        except NeedMore:
            pass
        out = self._out
        self._out = Parsed()
        given = self._trial.earlier_calls if self._trial else self.call_count
        if self._deltas and self._deltas[0].index < given:
            out.calls = [delta for delta in self._deltas if delta.index < given]
            del self._deltas[: len(out.calls)]
        return out

    def _step(self) -> None:
        if self._trial and self.thinking and self._reasoning_closes():
            self._dismiss(self._trial.head_end)
        match self._phase:
            case Phase.PROSE:
                self._read_prose()
            case Phase.ARGUMENTS:
                self._read_arguments()
            case Phase.START:
                self._read_start()
            case Phase.REASONING_START:
                # Spaces stay, since they may continue a thought that the prompt began.
                self._begin_prose(self._reader.skip(NEWLINES, self._reader.at))
            case Phase.ANSWER_START:
                self._read_answer_start()
            case Phase.CALL_END:
                self._read_call_end()
            case Phase.NEXT_CALL:
                self._read_next_call()

    def _read_start(self) -> None:
        """At the start of the answer, or of any of its messages."""
        reader = self._reader
        found = reader.look(self._reasoning.message_start, reader.at) if self._reasoning else None
        if not found:
            has_headers = self._reasoning is not None and bool(self._reasoning.text_headers)
            if self._reasoning and has_headers and reader.was_cut_in(self._reasoning.message_start, reader.at):
                reader.at = len(reader.text)
            self._searched = reader.at
            self._phase = Phase.PROSE
            return
        self.thinking = found["opener"] is not None
        if self._has_reasoning if self.thinking else self._has_text:
            self._separator = "\n\n"
        if self.thinking:
            reader.at = found.end()
            self._phase = Phase.REASONING_START
        else:
            self.answer_start = found.end()
            self.after_header = True
            self._begin_prose(found.end())

    def _read_answer_start(self) -> None:
        assert self._reasoning
        reader = self._reader
        first = reader.after_space(reader.at)
        after_gap = reader.skip(self._reasoning.gap_pattern, first)
        space = reader.text[reader.at : first]
        is_markup = after_gap > first or first == len(reader.text)
        if self._has_text:
            self._separator = "\n\n"
        self._begin_prose(after_gap if is_markup else first - len(indentation(space)))

    def _begin_prose(self, offset: int) -> None:
        self._reader.at = offset
        self._searched = offset
        self._code = CodeTracker(offset)
        self._phase = Phase.PROSE

    def _read_prose(self) -> None:
        reader = self._reader
        landmarks = self._reasoning_landmarks if self.thinking else self._prose_landmarks
        found = None
        if landmarks:
            self._searched, found = reader.find(landmarks, self._searched)
        else:
            self._searched = len(reader.text)
        if found and (found["closer"] or found["reopener"]) and self._is_quoted(found):
            self._searched = found.end()
            return
        prose = reader.text[reader.at : self._searched]
        if landmarks and (found or not reader.ended):
            prose = prose.rstrip()  # White space before a landmark is part of the markup.
        reader.at += len(prose)
        if prose:
            self._give(self._separator + prose)
        if not found and not reader.ended:
            raise NeedMore
        if not found:
            self._phase = Phase.DONE
        elif found["closer"]:
            self._end_message(found.end())
        elif found["reopener"]:
            self._phase = Phase.START
        elif not self._try_first_call(found):
            self._searched = found.end()

    def _give(self, prose: str) -> None:
        self._separator = ""
        if self.thinking:
            self._out.reasoning += prose
            self._has_reasoning = True
        else:
            self._out.text += prose
            self._has_text = True
            self._message_is_empty = False

    def _end_message(self, offset: int) -> None:
        assert self._reasoning
        self.answer_start = offset
        self.after_header = False
        self.thinking = False
        self._broken_trials = 0
        self._separator = ""
        self._message_is_empty = True
        self._begin_prose(offset)
        self._phase = Phase.START if self._reasoning.text_headers else Phase.ANSWER_START

    def _is_quoted(self, tag: Match) -> bool:
        """Whether the reasoning only mentions its closer, at the end of a code span, or the text has a tag in code."""
        if self._format.demanded:  # The grammar must hold the very next token.
            return False
        place = self._code.place(self._reader.text, tag.start())
        if self._reopens and not self.thinking:
            return place in (Place.BLOCK, Place.AFTER_BACKTICK)
        return place is Place.AFTER_BACKTICK and self._reader.look(LONE_BACKTICK, tag.end()) is not None

    def _try_first_call(self, head: Match) -> bool:
        """Opens the call that this head in prose begins, for good or on trial. False means that it is only prose."""
        assert self._syntax
        text = self._reader.text
        tool = self._tool_of(head)
        place = Place.PROSE if head.start() == self._not_code else self._code.place(text, head.start())
        is_first = self._message_is_empty and not self.thinking
        marked = head["opener"] is not None or (is_first and "" in self._syntax.openers)
        if tool is None:
            return False
        if self._format.demanded and not self.thinking and not self.call_count:
            is_call = (marked and is_first) or not self._format.constraint  # Otherwise it is part of the answer's JSON.
            if is_call:
                self._open_call(head, tool, None)
            return is_call
        if place is Place.BLOCK:
            return False
        preceding = text[self._reader.at : head.start()]  # This is the white space before it.
        starts_line = is_first or "\n" in preceding or text.endswith("\n", 0, head.start())
        follows_word = text.endswith(" ", 0, head.start()) and not text.endswith(SENTENCE_ENDS, 0, head.start())
        in_sentence = follows_word and not starts_line
        in_doubt = self.thinking or place in CODE_ENDS
        if tool.strict and marked and not in_sentence and not in_doubt:  # The grammar must not miss the first token.
            self._open_call(head, tool, None)
            return True
        opening = self._reader.look(self._syntax.arguments.opening, head.end())
        if not opening:
            return False
        proof = None
        if in_doubt:
            proof = Proof.LAST
        elif not marked and self._syntax.looks_like_data:
            proof = Proof.CLOSED_OR_LAST if starts_line else Proof.CLOSED
        elif in_sentence:
            proof = Proof.ENDS_LINE
        if (proof or tool is UNNAMED) and self._broken_trials >= MAX_BROKEN_TRIALS:
            return False
        may_be_read_again = not self.thinking and not tool.strict  # No grammar has held it.
        self._open_call(head, tool, proof, CODE_ENDS.get(place) if may_be_read_again else None)
        return True

    def _tool_of(self, head: Match) -> Tool | None:
        return UNNAMED if head["name"] is None else self._tools.get(head["name"])

    def _open_call(self, head: Match, tool: Tool, proof: Proof | None, code_end: Pattern | None = None) -> None:
        assert self._syntax
        if tool is UNNAMED:
            proof = proof or Proof.WHOLE
        if self.call_count and not self._format.parallel_calls:
            if self._trial:
                self._end_run()
                return
            if not proof:
                self.entry = None
                self._phase = Phase.DONE
                return
        if proof and not self._trial:
            self._trial = Trial(proof, self._reader.at, head.start(), head.end(), self.call_count, head.end(), code_end)
        self._reader.at = head.end()
        self._tool = tool
        needed = self._trial.proof if self._trial else None
        call = Call(
            syntax=self._syntax,
            tool=tool,
            tools=self._tools,
            must_fit=tool.strict or self._format.demanded,
            must_be_last=needed is Proof.LAST,
            must_end_line=needed is Proof.ENDS_LINE,
        )
        self._arguments = self._syntax.arguments.reader(call, head.end())
        self._deltas.append(CallDelta(self.call_count, f"call_{secrets.token_hex(12)}", tool.name))
        self.call_count += 1
        self.call_is_open = True
        self._phase = Phase.ARGUMENTS

    def _is_masked(self) -> bool:
        """A call on trial may be prose, which the mask must leave alone. A strict tool's is held where it is likely."""
        return self._trial is None or (self._tool.strict and self._trial.proof is not Proof.LAST)

    def _write_arguments(self, text: str) -> None:
        if text:
            self._deltas.append(CallDelta(self.call_count - 1, arguments=text))

    def _read_arguments(self) -> None:
        assert self._arguments
        try:
            whole = self._arguments.read(self._reader, self._write_arguments)
        finally:
            self.entry = self._arguments.entry if self._is_masked() else None
        self._arguments = None
        if not whole or not self._format.demanded:
            self.entry = None
        if self._trial and (not whole or (self._tool.strict and not self._is_masked())):
            self._broken_trials += 1
            self._dismiss(self._trial.head_end)
        elif not whole:
            self._phase = Phase.DONE  # What follows a broken call cannot be told from its arguments.
        else:
            self._deltas.append(CallDelta(self.call_count - 1, closed=True))
            self.call_is_open = False
            self._phase = Phase.CALL_END

    def _read_call_end(self) -> None:
        assert self._syntax
        reader = self._reader
        tail = reader.look(self._syntax.tail, reader.at)
        after_tail = tail.end() if tail else reader.at
        after_closer = reader.skip(self._syntax.closing, after_tail)
        if self._trial and self._tool is UNNAMED and not self._name_call(tail):
            self._dismiss(self._trial.head_end)
            return
        self._closer_seen = after_closer > after_tail
        if reader.was_cut_in(self._syntax.tail, reader.at) and not tail:
            after_closer = len(reader.text)
        if reader.was_cut_in(self._syntax.closing, after_tail):
            after_closer = len(reader.text)
        reader.at = after_closer
        self._phase = Phase.NEXT_CALL

    def _name_call(self, tail: Match | None) -> bool:
        """Takes a call's name from its tail. No grammar has held its arguments, so a strict tool's does not count."""
        tool = self._tools.get(tail["name"]) if tail else None
        if not tool or tool.strict:
            return False
        self._deltas = [replace(delta, name=tool.name) if delta.name == "" else delta for delta in self._deltas]
        return True

    def _read_next_call(self) -> None:
        assert self._syntax
        reader = self._reader
        head = reader.look(self._syntax.next_head, reader.at)
        tool = self._tool_of(head) if head else None
        if head and tool:
            promised = tool.strict or self._format.demanded
            if promised or reader.look(self._syntax.arguments.opening, head.end()):
                self._open_call(head, tool, None)
                return
        is_cut = any(reader.was_cut_in(markup, reader.at) for markup in (self._syntax.next_head, self._syntax.ending))
        if is_cut or (head and reader.ended and not reader.finished):
            reader.at = len(reader.text)  # All that is left is markup that was cut short.
        self._end_run()

    def _end_run(self) -> None:
        assert self._syntax
        reader = self._reader
        end = reader.skip(self._syntax.ending, reader.at)
        is_last = reader.is_blank_from(end)
        trial = self._trial
        prose_end = self._end_of_mention(trial, end) if trial else None
        if prose_end is not None:
            self._broken_trials += 1
            self._dismiss(prose_end)
            return
        if trial and not self._is_proved(trial, end, is_last):
            if trial.code_end and not self._code_closes(trial.code_end, end):
                self._not_code = trial.head_start
                end = trial.head_start
            self._dismiss(end)
            return
        self._trial = None
        self.entry = None
        self._begin_prose(end if self._has_text else reader.after_space(end))
        if is_last:
            self._phase = Phase.DONE

    def _end_of_mention(self, trial: Trial, end: int) -> int | None:
        """Prose may begin a call and never finish it, so that the run on trial ends with a later call's closer.

        If so, this gives the offset from which calls count again. In a sentence, a run that holds other whole calls can
        be read both ways, and so none of them counts.
        """
        assert self._syntax
        run = self._reader.text[trial.head_start : end]
        heads = sum(
            bool(head["opener"]) or head["name"] in self._tools for head in self._syntax.first_head.finditer(run)
        )
        if not self._syntax.has_raw_strings or heads <= self.call_count - trial.earlier_calls:
            return None
        if heads > run.count(self._syntax.last_tag):
            return trial.head_end
        return end if trial.proof is Proof.ENDS_LINE else None

    def _is_proved(self, trial: Trial, end: int, is_last: bool) -> bool:
        ends_turn = is_last and self._reader.finished
        if trial.earlier_calls and not self._format.parallel_calls:
            return False
        match trial.proof:
            case Proof.WHOLE:
                return True
            case Proof.ENDS_LINE:
                return ends_turn or self._reader.look(LINE_END, end) is not None
            case Proof.CLOSED:
                return self._closer_seen
            case Proof.CLOSED_OR_LAST:
                return self._closer_seen or ends_turn
            case Proof.LAST:
                return ends_turn

    def _code_closes(self, code_end: Pattern, start: int) -> bool:
        """Whether the code that may surround the run on trial is closed. In a cut answer, it might have been."""
        assert self._trial
        searched, found = self._reader.find(code_end, max(start, self._trial.searched))
        self._trial = replace(self._trial, searched=searched)
        if found:
            return found["closer"] is not None
        if not self._reader.ended:
            raise NeedMore
        return not self._reader.finished

    def _reasoning_closes(self) -> bool:
        """A call that closed reasoning has only quoted is none."""
        assert self._trial and self._reasoning
        text = self._reader.text
        if text.find(self._reasoning.closer, self._trial.searched) >= 0:
            return True
        searched = max(self._trial.searched, len(text) - len(self._reasoning.closer))
        self._trial = replace(self._trial, searched=searched)
        return False

    def _dismiss(self, search_from: int) -> None:
        """Takes the run on trial for prose, in which no call begins before `search_from`."""
        assert self._trial
        self.call_count = self._trial.earlier_calls
        self.call_is_open = False
        self.entry = None
        self._deltas = [delta for delta in self._deltas if delta.index < self.call_count]
        self._reader.at = self._trial.start
        self._searched = search_from
        self._arguments = None
        self._trial = None
        self._phase = Phase.PROSE
