"""`outcrop run`: one answer."""

import threading
from argparse import Namespace

from outcrop import system
from outcrop.chat.conversation import Json
from outcrop.cli import flags, stdin
from outcrop.cli.answer import AnswerPrinter, opening_messages
from outcrop.cli.answerer import open_answerer
from outcrop.cli.terminal import say
from outcrop.errors import RequestError
from outcrop.images import read_file

SILENT_WAIT_SECONDS = 2


def main(args: Namespace) -> None:
    options = flags.answer_options(args) | {"cache_prompt": False}
    prompt = _prompt(args.prompt)
    images = [{"type": "image", "image": read_file(system.user_path(path))} for path in args.image]
    with open_answerer(args, one_answer=True) as answerer:
        if answerer.has_template or args.system is not None or images:
            content = [*images, {"type": "text", "text": prompt}] if images else prompt
            messages: list[Json] = [*opening_messages(args.system), {"role": "user", "content": content}]
            AnswerPrinter().show(answerer, messages, options)
        else:
            say("warning: The model has no chat template, so it continues the prompt instead of answering it.")
            AnswerPrinter().show(answerer, prompt, options)


def _prompt(argument: str) -> str:
    """The piped text, then a blank line, then the question. Either may be absent."""
    question = "" if argument == "-" else argument
    piped = _read_stdin() if argument == "-" or not stdin.is_terminal() else ""
    if question and piped.strip():
        return piped.rstrip("\n") + "\n\n" + question
    if not question and not piped:
        raise RequestError("The prompt is empty. Give a question, pipe a text to standard input, or both.")
    return question or piped


def _read_stdin() -> str:
    """A slow program's output cannot be told from a pipe that nobody writes to, so this waits, and says why."""
    if stdin.is_terminal():
        remedy = f"{system.END_OF_INPUT_KEYS} ends it."
    else:
        remedy = f"If nothing is piped, add <{system.NULL_DEVICE} to the command."
    notice = threading.Timer(SILENT_WAIT_SECONDS, say, [f"Waiting for the end of standard input. {remedy}"])
    notice.start()
    try:
        return stdin.read_all()
    finally:
        notice.cancel()
