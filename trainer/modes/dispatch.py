"""Running one command: compose its config, call its mode, and turn errors into an exit status.

Everything slow to import is imported late, so that a typo is refused at once.
"""

import gc
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.console import streams
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError, Problem, RunError
from trainer.schema.redaction import redacted
from trainer.wording import counted, without_controls

if TYPE_CHECKING:
    from trainer.config.library import Files
    from trainer.config.request import Request

MAX_PROBLEMS_SHOWN = 50


@dataclass(frozen=True)
class Mode:
    """The function behind a `mode`, and its line in the help."""

    module: str
    function: str
    purpose: str

    def load(self) -> Callable[["Request"], int]:
        with gc_frozen():
            module = import_module(f"trainer.modes.{self.module}")
        run: Callable[[Request], int] = getattr(module, self.function)
        return run


MODES = {
    "fit": Mode("fit", "fit", "Train, or resume run_dir=. This is the default."),
    "check": Mode(
        "check", "check", "Validate and print the plan. output= writes a recipe or layout."
    ),
    "eval": Mode("eval", "evaluate", "Score run_dir= on its held-out data, or on input=."),
    "predict": Mode(
        "predict", "predict", "Write the predictions of run_dir= for input= to output=."
    ),
    "explain": Mode(
        "explain", "explain", "Rank the columns of run_dir= by importance, and write output=."
    ),
    "serve": Mode("serve", "serve", "Answer requests over HTTP with the model of run_dir=."),
    "export": Mode("export", "export", "Write the model of run_dir=, or input=, to output=."),
    "inspect": Mode("inspect", "inspect", "List and verify the checkpoint input=."),
    "report": Mode("report", "report", "Write report.html for the run or sweep in run_dir=."),
    "drill": Mode("drill", "drill", "Train with faults injected, and compare with a clean run."),
}


def run_command(words: Sequence[str], home: Path, files: "Files | None" = None) -> int:
    """Run a command that is no sweep, and return its exit status. `files` are already read."""

    def compose_and_run() -> int:
        with gc_frozen():
            from trainer.config.request import load_request

        request = load_request(words, home, files)
        if request.spec.mode in ("fit", "drill"):
            streams.stop_waiting()
        for notice in request.notices:
            print(without_controls(f"note: {notice}"), file=sys.stderr)
        try:
            return MODES[request.spec.mode].load()(request)
        except InputError as error:
            return _refused(request.located(error.problems), "the config or its input")

    return exit_status(compose_and_run, "the config")


def exit_status(action: Callable[[], int], where: str) -> int:
    """Call `action`. A user's mistake in `where`, or a failed run, is printed with no traceback."""
    try:
        return action()
    except InputError as error:
        return _refused(error.problems, where)
    except RunError as error:
        print(without_controls(redacted(f"error: {error}")), file=sys.stderr)
        return EXIT_FAILED


def _refused(problems: Sequence[Problem], where: str) -> int:
    blocks = [f"error: {counted(len(problems), 'problem')} in {where}; nothing was started"]
    for problem in problems[:MAX_PROBLEMS_SHOWN]:
        blocks.append(f"  {problem.subject}\n{textwrap.indent(problem.reason, '    ')}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        blocks.append(f"  ... and {len(problems) - MAX_PROBLEMS_SHOWN:,} more")
    print(without_controls(redacted("\n\n".join(blocks))), file=sys.stderr)
    return EXIT_BAD_INPUT


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Hide what is made inside from the garbage collector, as it lives as long as the process.

    That speeds up the imports and the exit, and spares forked workers from copying those pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
