"""The line editor of `outcrop chat`, and the history of what was typed into it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from outcrop import system
from outcrop.cli.terminal import say

MAX_REMEMBERED_CHARACTERS = 10_000  # A longer message is a pasted document, and stays out of the history's file.


class _TypedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        if len(string) <= MAX_REMEMBERED_CHARACTERS:
            with suppress(OSError):  # A full disk must not cost the user the message.
                super().store_string(string)


def history_path() -> Path:
    return system.home() / "chat" / "history"


def _open_history() -> History:
    path = history_path()
    try:
        system.make_private_folder(path.parent)
        with path.open("ab"):
            return _TypedHistory(path)
    except OSError as error:
        say(f"warning: Cannot write {path}: {error.strerror}. The history of messages will end with this chat.")
        return InMemoryHistory()


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _send_unless_pasting(event: KeyPressEvent) -> None:
    """An Enter that has more text right behind it is part of a paste.

    A terminal marks a paste as such only while the editor is open, and some never do.
    """
    keys = event.app.key_processor
    keys.feed_multiple(event.app.input.read_keys())
    if any(press.key != Keys.CPRResponse for press in keys.input_queue):
        _new_line(event)
    else:
        event.current_buffer.validate_and_handle()


def read_messages() -> Iterator[str]:
    """Each message that the user sends, until Ctrl-D."""
    bindings = KeyBindings()
    bindings.add("enter")(_send_unless_pasting)
    bindings.add("escape", "enter")(_new_line)
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=bindings,
        history=_open_history(),
        output=create_output(always_prefer_tty=True),  # Answers alone go to a redirected stdout.
    )
    while True:
        say("")
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            continue  # Ctrl-C drops the message, not the conversation.
        except EOFError:
            return
        yield message
