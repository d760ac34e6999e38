"""Bringing one Weights & Biases run up to date with a run directory."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import wandb

from trainer.rundir.logs import LogFollower
from trainer.rundir.paths import RunDir

# The client would also send the command line, the environment's packages and the code.
_ONLY_WHAT_IS_LOGGED = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Sender:
    """Answers the tracker's requests, in the helper process."""

    def __init__(self) -> None:
        self._run: Any = None

    def answer(self, request: dict[str, Any], emit: object) -> str | None:
        """Send what is new, and return why that failed, if it did."""
        try:
            if self._run is None:
                self._start(request)
            self._send_new_rows()
            if summary := request["summary"]:
                self._finish(summary)
        except Exception as error:
            reason, key = f"{type(error).__name__}: {error}", os.environ.get("WANDB_API_KEY")
            return reason.replace(key, "$WANDB_API_KEY") if key else reason
        return None

    def _start(self, request: Mapping[str, Any]) -> None:
        directory = RunDir(request["run_dir"])
        params = {key: _typed(text) for key, text in request["params"].items()}
        self._run = wandb.init(
            id=request["id"],
            resume="allow",
            dir=directory.path.resolve(),  # its own process has none of our descriptors
            config=params | request["facts"] | request["tags"],
            allow_val_change=True,
            settings=wandb.Settings(**_ONLY_WHAT_IS_LOGGED),
            **{key: request[key] for key in ("name", "project", "entity", "group", "mode")},
        )
        # The service takes no step twice, so one that is done again keeps its first value.
        self._log, self._next_step = LogFollower(directory.metrics), self._run.step

    def _send_new_rows(self) -> None:
        for row in self._log.new_rows():
            if (step := row.pop("step")) >= self._next_step:
                self._run.log(_numbers(row), step=step)
                self._next_step = step

    def _finish(self, summary: Mapping[str, Any]) -> None:
        results = summary["metrics"] if summary["status"] == "finished" else {}
        outcome = {name: summary[name] for name in ("status", "exact")}
        self._run.summary.update({f"result/{n}": v for n, v in _numbers(results).items()} | outcome)
        run, self._run = self._run, None
        run.finish(exit_code=int(summary["status"] == "failed"))


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def _typed(text: str) -> str | float:
    """A number as one, so that runs can be sorted and plotted by it."""
    with suppress(ValueError):
        if type(number := json.loads(text)) in (int, float):
            return cast(float, number)
    return text
