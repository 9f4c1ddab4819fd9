"""Finds a template's dialect by having it write a call and some reasoning, and parsing what it wrote."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.parser import AnswerParser
from outcrop.chat.conversation import Json
from outcrop.chat.dialects import DIALECTS, TAUGHT
from outcrop.chat.dialects.dialect import Dialect
from outcrop.chat.prompt.abilities import ANSWER, ARGUMENTS, CALL, NEEDLE, QUESTION, RESULT, TEXT, TOOL, probe
from outcrop.chat.prompt.template import Template
from outcrop.chat.syntax.reasoning import ReasoningSyntax
from outcrop.chat.tokenizer import Tokenizer

# Templates read past reasoning under these names.
REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), NEEDLE)


@dataclass(frozen=True)
class Detected:
    dialect: Dialect
    unknown: tuple[str, ...]  # The template has a syntax for these things that no dialect knows.


def _parses_call(dialect: Dialect, turn: str) -> bool:
    """Whether the turn holds the probe's call with all of the dialect's markup. A lenient reading would not do."""
    syntax = dialect.calls
    if not syntax:
        return False
    head = next((found for found in syntax.first_head.finditer(turn) if found["name"] == TOOL.name), None)
    if not head or syntax.before not in head[0]:
        return False
    unmarked = "" in syntax.openers and not turn[: head.start()].strip()
    if head["opener"] != syntax.openers[0] and not unmarked:
        return False
    if any(marker.strip() not in turn[head.end() :] for marker in (syntax.closer, syntax.after)):
        return False
    parser = AnswerParser(AnswerFormat(dialect=dialect, tools=(TOOL,)))
    deltas = parser.feed(turn[head.start() :].encode()).calls + parser.end(finished=True).calls
    if parser.call_count != 1 or parser.call_is_open:
        return False
    return bool(json.loads("".join(delta.arguments for delta in deltas)) == ARGUMENTS)


def _mentioned_dialect(template: Template, dialects: Sequence[Dialect]) -> Dialect:
    """A template that writes no calls may still tell the model of an opener. Outcrop then teaches the rest, in JSON."""
    for dialect in dialects:
        opener = dialect.calls.openers[0] if dialect.calls and dialect.calls.looks_like_data else ""
        if opener and opener in template.source:
            return dialect
    return TAUGHT


def _call_dialect(template: Template, dialects: Sequence[Dialect]) -> Dialect | None:
    before = probe(template, [QUESTION], tools=[TOOL.shown])
    after = probe(template, [QUESTION, CALL, RESULT], tools=[TOOL.shown])
    if TEXT not in after:
        meant_to = "tool_calls" in template.source and (not after or TOOL.name in before)
        return None if meant_to else _mentioned_dialect(template, dialects)
    question = QUESTION["content"]
    opened = before.partition(question)[2]
    turn = after.partition(question)[2].partition(RESULT["content"])[0]
    # An unmarked call must start the turn. A marked one may share its first characters with the opening of reasoning.
    own_text = turn[len(commonprefix([opened, turn])) :]  # noqa: RUF071
    return next((each for each in dialects if _parses_call(each, turn) or _parses_call(each, own_text)), None)


def _reasoning_syntax(template: Template, tokenizer: Tokenizer, dialects: Sequence[Dialect]) -> ReasoningSyntax | None:
    """A family may borrow another's tags, and a fine-tune may reason although its template says nothing of that."""
    known = [dialect.reasoning for dialect in dialects if dialect.reasoning]
    in_template = [syntax for syntax in known if syntax.opener in template.source or syntax.closer in template.source]
    in_vocabulary = [syntax for syntax in known if syntax.opener in tokenizer.special]
    return next(iter(in_template + in_vocabulary), None)


def _writes_other_reasoning(template: Template, syntax: ReasoningSyntax | None) -> bool:
    """Templates keep reasoning in different places, so both an answer and a call are tried."""
    histories: list[list[Json]] = [[QUESTION, ANSWER | REASONING], [QUESTION, {**CALL, **REASONING}, RESULT]]
    for messages in histories:
        text = probe(template, messages, tools=[TOOL.shown], enable_thinking=True, add_generation_prompt=False)
        before, found, after = text.partition(NEEDLE)
        if found:
            return not syntax or not before.rstrip().endswith(syntax.opener) or syntax.closer not in after
    return False


def _with_own_spacing(template: Template, syntax: ReasoningSyntax) -> ReasoningSyntax:
    """Families that share their tags differ in the white space around them, and the next prompt has the template's."""
    text = probe(template, [QUESTION, ANSWER | REASONING], enable_thinking=True, add_generation_prompt=False)
    found = re.search(rf"{NEEDLE}(?P<padding>\s*){re.escape(syntax.closer)}(?P<gap>\s*){ANSWER['content']}", text)
    return replace(syntax, padding=found["padding"], gap=found["gap"]) if found else syntax


def detect(template: Template, tokenizer: Tokenizer, dialects: Sequence[Dialect] = DIALECTS) -> Detected:
    unknown = []
    dialect = _call_dialect(template, dialects)
    if not dialect:
        unknown.append("tool calls")
        dialect = Dialect("unknown")
    reasoning = _reasoning_syntax(template, tokenizer, [dialect, *dialects])
    if _writes_other_reasoning(template, reasoning):
        unknown.append("reasoning")
        reasoning = None
    if reasoning:
        reasoning = _with_own_spacing(template, reasoning)
    return Detected(replace(dialect, reasoning=reasoning, partly_unknown=bool(unknown)), tuple(unknown))
