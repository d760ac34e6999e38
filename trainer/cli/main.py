"""The `train` command: arguments in, an exit status out, and no traceback for a user's mistake."""

import errno
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from trainer.console import streams
from trainer.errors import (
    EXIT_BAD_INPUT,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_SIGNAL_BASE,
    InputError,
    Problem,
    RunError,
    refuse,
)
from trainer.modes.importing import kept_for_good
from trainer.schema.redaction import redacted
from trainer.wording import counted, without_controls

if TYPE_CHECKING:
    from trainer.config.library import Files

MAX_PROBLEMS_SHOWN = 50
SWEEP_FLAGS = ("-m", "--multirun")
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
    sys.exit(status)


def run(words: Sequence[str], files: "Files | None" = None) -> int:
    """Do what the arguments ask, and return the exit status. `files` have been read already."""
    try:
        return _dispatch(words, files)
    except InputError as error:
        return _refused(error.problems, "the config")
    except RunError as error:
        print(without_controls(redacted(f"error: {error}")), file=sys.stderr)
        return EXIT_FAILED


def _dispatch(words: Sequence[str], files: "Files | None") -> int:
    # Imported here, so that a Ctrl-C during the imports is caught like any other.
    with kept_for_good():
        from trainer.cli.help import help_text
        from trainer.config.request import load_request
        from trainer.modes.table import MODES

    if not words or {"-h", "--help"} & set(words):
        print(without_controls(help_text(_home())))
        return EXIT_DONE
    if "--version" in words:
        from importlib.metadata import version

        print(f"train {version('train')}")
        return EXIT_DONE
    if set(SWEEP_FLAGS) & set(words):
        from trainer.sweep.command import sweep

        streams.stop_waiting()
        try:
            return sweep([word for word in words if word not in SWEEP_FLAGS], _home())
        except InputError as error:
            return _refused(error.problems, "the sweep")

    request = load_request(words, _home(), files)
    if request.spec.mode in ("fit", "drill"):
        streams.stop_waiting()
    for notice in request.notices:
        print(without_controls(f"note: {notice}"), file=sys.stderr)
    try:
        return MODES[request.spec.mode].load()(request)
    except InputError as error:
        return _refused(request.located(error.problems), "the config or its input")


def _home() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise refuse(".", "The current directory has been deleted. Change to another.") from None


def _refused(problems: Sequence[Problem], where: str) -> int:
    blocks = [f"error: {counted(len(problems), 'problem')} in {where}; nothing was started"]
    for problem in problems[:MAX_PROBLEMS_SHOWN]:
        blocks.append(f"  {problem.subject}\n{textwrap.indent(problem.reason, '    ')}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        blocks.append(f"  ... and {len(problems) - MAX_PROBLEMS_SHOWN:,} more")
    print(without_controls(redacted("\n\n".join(blocks))), file=sys.stderr)
    return EXIT_BAD_INPUT
