"""The `train` command: arguments in, an exit status out, and no traceback for a user's mistake."""

import errno
import gc
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from trainer.config.flags import split_flags
from trainer.console import streams
from trainer.errors import (
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_SIGNAL_BASE,
    refuse,
    require_linux,
)
from trainer.modes.dispatch import exit_status, gc_frozen, run_command
from trainer.wording import without_controls

_PATIENCE_SECONDS = 2


def main() -> NoReturn:
    streams.install()
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
        # Whoever has sent a signal wants the command to end, whether or not it is read.
        streams.catch_up(_PATIENCE_SECONDS if status > EXIT_SIGNAL_BASE else None)
    except KeyboardInterrupt:
        status = EXIT_SIGNAL_BASE + signal.SIGINT
    except streams.OutputError as error:
        status = EXIT_SIGNAL_BASE + signal.SIGPIPE
        if error.errno != errno.EPIPE:
            print(f"error: Standard output cannot be written: {error.strerror}.", file=sys.stderr)
            status = EXIT_FAILED
    # Garbage may hold a user's open file. What is left, the exit need not search again and again.
    gc.collect()
    gc.freeze()
    sys.exit(status)


def run(words: Sequence[str]) -> int:
    """Do what the arguments ask, and return the exit status."""
    return exit_status(lambda: _dispatch(words), "the config")


def _dispatch(words: Sequence[str]) -> int:
    # Imports are late, so that a Ctrl-C during them is caught like any other.
    if not words or {"-h", "--help"} & set(words):
        from trainer.cli.help import help_text
        from trainer.config.library import Library

        print(without_controls(help_text(Library.of(_home(), split_flags(words)[0]))))
        return EXIT_DONE
    if "--version" in words:
        from importlib.metadata import version

        print(f"train {version('train')}")
        return EXIT_DONE
    require_linux()
    home = _home()
    if "--json-schema" in words:
        from trainer.schema.json_schema import json_schema

        print(json.dumps(json_schema(), indent=1))
        return EXIT_DONE
    if words[0] in ("--shell-completion", "-sc"):
        from trainer.cli.completion import complete

        complete(list(words[1:]), home)
        return EXIT_DONE
    flags, rest = split_flags(words)
    if flags.cfg:
        from trainer.config.printing import printed_config
        from trainer.config.stacking import Command

        print(without_controls(printed_config(Command(tuple(words), home), flags)), end="")
        return EXIT_DONE
    with gc_frozen():
        from trainer.config.stacking import Command, asks_for_sweep

    command = Command(tuple(words), home)
    if flags.multirun or asks_for_sweep(command):
        with gc_frozen():
            from trainer.sweep.command import sweep

        streams.stop_waiting()
        return exit_status(lambda: sweep([*flags.for_points, *rest], home), "the sweep")
    return run_command(words, home, command.files)


def _home() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise refuse(".", "The current directory has been deleted. Change to another.") from None
