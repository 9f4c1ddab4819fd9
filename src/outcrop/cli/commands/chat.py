"""`outcrop chat`: a conversation in the terminal."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from outcrop.cli import flags, stdin
from outcrop.cli.answer import AnswerPrinter, Message, opening_messages
from outcrop.cli.answerer import Answerer, open_answerer
from outcrop.cli.terminal import say, write
from outcrop.errors import ContextOverflowError, OutcropError

HELP = """\
Enter              sends the message; a paste stays one message
Alt-Enter          starts a new line, and so does Esc followed by Enter
Up, Down, Ctrl-R   recall and search earlier messages
Ctrl-C             stops an answer, or drops what you have typed
/retry             replaces the last answer with a new one
/system TEXT       sets the system message; without TEXT, removes it
/clear             starts a new conversation
/help              shows this list
/exit, Ctrl-D      leaves"""


class Chat:
    """Owns the conversation. After the system message, it is always pairs of a question and its answer."""

    def __init__(self, answerer: Answerer, system_message: str | None, options: dict[str, Any]) -> None:
        self._answerer = answerer
        self._options = options
        self._opening = opening_messages(system_message)
        self._turns: list[Message] = []
        # A model that cannot chat fails here, before the user has typed anything.
        answerer.check([*self._opening, {"role": "user", "content": "Hi"}])

    def take(self, text: str) -> None:
        match text.split(maxsplit=1):
            case []:
                pass
            case ["/help"]:
                say(HELP)
            case ["/clear"]:
                self._turns = []
            case ["/retry"] if self._turns:
                self._answer(self._turns[:-1])
            case ["/retry"]:
                say("There is no answer to replace yet.")
            case ["/system", *message]:
                self._opening = opening_messages(message[0].strip() if message else None)
                say("The system message is set." if message else "The system message is removed.")
            case _:
                self._answer([*self._turns, {"role": "user", "content": text}])

    def _answer(self, turns: list[Message]) -> None:
        printer = AnswerPrinter()
        try:
            printer.show(self._answerer, [*self._opening, *turns], self._options)
        except KeyboardInterrupt:
            write("\n")
        except ContextOverflowError as error:
            say(f"error: {error} /clear starts a new conversation.")
            return
        except OutcropError as error:
            if not stdin.is_terminal():  # A script's later turns count on this one.
                raise
            say(f"error: {error} The conversation is as it was, and Up recalls your message.")
            return
        self._turns = [*turns, printer.message]


def main(args: Namespace) -> None:
    options = flags.answer_options(args)
    with open_answerer(args, one_answer=False) as answerer:
        chat = Chat(answerer, args.system, options)
        for text in _inputs():
            if text.strip() == "/exit":
                return
            chat.take(text)


def _inputs() -> Iterator[str]:
    """What the user types into the editor, or else one turn for each line of standard input."""
    if not stdin.is_terminal():
        return (line.strip() for line in stdin.read_lines())
    from outcrop.cli import editor  # Only a terminal needs the editor's library.

    say("Enter sends, Alt-Enter starts a new line, and /help lists the rest.")
    return editor.read_messages()
