"""The `outcrop` command: it picks the command, and turns errors into plain words."""

import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from outcrop.cli.arguments import parse
from outcrop.cli.terminal import Log, say
from outcrop.errors import OutcropError


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    logging.basicConfig(handlers=[Log()], format="%(message)s")
    try:
        args = parse(argv)
        logging.getLogger("outcrop").setLevel(logging.INFO)
        logging.getLogger("outcrop.requests").setLevel(logging.INFO if args.command == "serve" else logging.WARNING)
        from outcrop.cli import commands  # after parsing: its imports take longer than --help may

        getattr(commands, args.command)(args)
        sys.stdout.flush()
    except OutcropError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("")
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        if error.errno == errno.EPIPE:  # the reader has gone, as `head` does
            return 128 + signal.SIGPIPE
        say(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")
        return 1
    return 0
