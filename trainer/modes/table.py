"""The modes. Each is imported only when it runs, because most need torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from trainer.config.request import Request
from trainer.modes.importing import kept_for_good


@dataclass(frozen=True)
class Mode:
    module: str
    function: str
    purpose: str

    def load(self) -> Callable[[Request], int]:
        with kept_for_good():
            module = import_module(f"trainer.modes.{self.module}")
        run: Callable[[Request], int] = getattr(module, self.function)
        return run


MODES = {
    "fit": Mode("fit", "fit", "Train, or resume run_dir=. This is the default."),
    "check": Mode(
        "check", "check", "Validate and print the plan. output= writes a recipe or layout."
    ),
    "eval": Mode("apply", "evaluate", "Score run_dir= on its held-out data, or on input=."),
    "predict": Mode("apply", "predict", "Write the predictions of run_dir= for input= to output=."),
    "export": Mode("export", "export", "Write the model of run_dir=, or input=, to output=."),
    "inspect": Mode("inspect", "inspect", "List and verify the checkpoint input=."),
    "report": Mode("report", "report", "Write report.html for the run or sweep in run_dir=."),
    "drill": Mode("drill", "drill", "Train with faults injected, and compare with a clean run."),
}
