"""The `updaters` command."""

import sys
import warnings

from updaters.cli.commands import app
from updaters.errors import UpdatersError, printable


def main() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of one library to another
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            app(prog_name="updaters")
        except (UpdatersError, OSError, MemoryError) as error:
            _say("error", error)
            sys.exit(1)


def _say(kind: str, message: object) -> None:
    # Every further line is indented, so that a newline in a user's text cannot forge a message.
    lines = (printable(line).removeprefix("  ") for line in str(message).split("\n"))
    print(f"{kind}:", "\n  ".join(lines), file=sys.stderr)
