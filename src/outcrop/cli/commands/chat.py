"""`outcrop chat`: a conversation in the terminal."""

from argparse import Namespace
from collections.abc import Iterator

from outcrop.chat.conversation import Conversation
from outcrop.cli import flags, stdin
from outcrop.cli.answer import AnswerPrinter, opening_messages
from outcrop.cli.loading import load
from outcrop.cli.terminal import say, write
from outcrop.config import Config
from outcrop.errors import ContextOverflowError

HELP = """\
Enter              sends the message; a paste stays one message
Alt-Enter          starts a new line, and so does Esc followed by Enter
Up, Down, Ctrl-R   recall and search earlier messages
Ctrl-C             stops an answer, or drops what you have typed
/clear             starts a new conversation
/help              shows this list
/exit, Ctrl-D      leaves"""


def main(args: Namespace) -> None:
    options = flags.answer_options(args)
    opening = opening_messages(args.system)
    with load(args.model, flags.options(Config, args)) as runtime:
        # A model that cannot chat fails here, before the user has typed anything.
        runtime.render(Conversation(messages=[*opening, {"role": "user", "content": "Hi"}]))
        messages = opening
        for text in _inputs():
            match text.strip():
                case "":
                    continue
                case "/exit":
                    return
                case "/help":
                    say(HELP)
                    continue
                case "/clear":
                    messages = opening
                    continue
            with_question = [*messages, {"role": "user", "content": text}]
            printer = AnswerPrinter()
            try:
                printer.show(runtime.prepare_chat(Conversation(messages=with_question), **options))
            except KeyboardInterrupt:
                write("\n")
            except ContextOverflowError as error:
                say(f"error: {error} /clear starts a new conversation.")
                continue
            messages = [*with_question, printer.message]


def _inputs() -> Iterator[str]:
    """What the user types into the editor, or else one turn for each line of standard input."""
    if not stdin.is_terminal():
        return (line.strip() for line in stdin.read_lines())
    from outcrop.cli import editor  # Only a terminal needs the editor's library.

    say("Enter sends, Alt-Enter starts a new line, and /help lists the rest.")
    return editor.read_messages()
