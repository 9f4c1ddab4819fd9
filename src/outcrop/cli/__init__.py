"""The `outcrop` command: it picks the command, and turns errors into plain words."""

import errno
import importlib
import logging
import sys
from collections.abc import Sequence

from outcrop.cli.arguments import parse
from outcrop.cli.mistakes import variable_warnings
from outcrop.cli.terminal import Log, say, set_encodings
from outcrop.errors import OutcropError

EXIT_INTERRUPTED = 130  # Ctrl-C may come in the middle of an import, so its handling imports nothing.


def main(argv: Sequence[str] | None = None) -> int:
    set_encodings()
    logging.basicConfig(handlers=[Log()])
    try:
        args = parse(argv)
        logging.getLogger("outcrop").setLevel(logging.INFO)
        for warning in variable_warnings():
            say(f"warning: {warning}")
        importlib.import_module(f"outcrop.cli.commands.{args.command}").main(args)
        sys.stdout.flush()
    except OutcropError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("")
        return EXIT_INTERRUPTED
    except OSError as error:
        return _report_failed_write(error)
    return 0


def _report_failed_write(error: OSError) -> int:
    """Returns the exit status. It raises any other error again."""
    from outcrop import system  # This is late to keep --help quick.

    if not system.is_broken_pipe(error) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    system.discard_stdout()
    if system.is_broken_pipe(error):  # The reader has gone, as `head` does.
        return system.EXIT_BROKEN_PIPE
    say(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")
    return 1
