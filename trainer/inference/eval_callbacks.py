"""The hooks and monitors of `mode=eval`."""

import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainer.callbacks.hooks import Hook, Moment
from trainer.config.layers import COMMAND_LINE, SAVED
from trainer.config.request import Request
from trainer.errors import Problems, RunError
from trainer.inference.run import Run
from trainer.plugins import function_at
from trainer.wording import counted, format_metrics, headline, printable

_EVENTS = ("on_eval_begin", "on_eval_end")
_NAMES = ("hooks", "loss_monitor", "time_monitor")


class EvalCallbacks:
    """Those that the command or its recipe names. The saved run's own were for its training."""

    def __init__(self, request: Request, run: Run) -> None:
        origins, wanted = request.composition.stack.origins, request.spec.callbacks
        named = {
            key[1:]: origin
            for key, origin in origins.items()
            if key[0] == "callbacks" and key[1:] and key[1] in _NAMES and origin != SAVED
        }
        problems = Problems()
        paths = wanted.hooks.functions if wanted.hooks else {}
        self._hooks: dict[str, Hook] = {}
        for key, origin in named.items():
            subject = ".".join(("callbacks", *key))
            if key[-1] in _EVENTS and key[-1] in paths:
                with problems.collect():
                    self._hooks[key[-1]] = function_at(subject, paths[key[-1]], "moment")
            # A recipe is there for training too.
            elif key[1:] and key[-1] not in _EVENTS and origin == COMMAND_LINE:
                problems.add(subject, "It is for training, and mode=eval has no use for it.")
        problems.raise_if_any()
        self._on = {key[0] for key in named if getattr(wanted, key[0])}
        self._run = run
        self._lines: list[str] = []

    def begin(self) -> None:
        self._call("on_eval_begin", {})

    def add_split(self, name: str, examples: int, seconds: float) -> None:
        """Note how long a split took."""
        if "time_monitor" in self._on:
            each = f"{1000 * seconds / examples:.3f} ms an example"
            self._lines.append(f"{name}  {counted(examples, 'example')} in {seconds:.3f} s  {each}")

    def end(self, metrics: Mapping[str, Any]) -> None:
        """Print the monitors' lines on standard error, and call the last hook."""
        if "loss_monitor" in self._on:
            self._lines.append(format_metrics(metrics))
        for line in self._lines:
            print(printable(line), file=sys.stderr)
        self._call("on_eval_end", metrics)

    def _call(self, event: str, metrics: Mapping[str, Any]) -> None:
        if (hook := self._hooks.get(event)) is None:
            return
        forward, run_dir = self._run.forward, self._run.spec.run_dir
        model = forward if isinstance(forward, nn.Module) else None
        folder = Path(run_dir) if run_dir else None
        moment = Moment(event, None, None, dict(metrics), model, rank=0, run_dir=folder)
        try:
            hook(moment)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}"
            raise RunError(
                f"callbacks.hooks.{event} failed at {place}: {headline(error)}"
            ) from None
        if moment.stop_requested and event == "on_eval_begin":
            raise RunError(f"callbacks.hooks.{event} asked for a stop, so nothing was scored.")
