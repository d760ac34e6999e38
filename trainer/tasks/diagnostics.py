"""`diagnostics.json`: where the result errs on held-out data, in a size that a page can show."""

import contextlib
from collections.abc import Mapping
from typing import Any

from trainer.rundir.files import strict_json, write_text
from trainer.rundir.paths import RunDir
from trainer.tasks.scoring import DIAGNOSTICS


def set_aside(
    metrics: Mapping[str, Any], run: RunDir, step: int, confidential: bool
) -> dict[str, Any]:
    """Write the diagnoses among `metrics` to their file, if it can be, and return the rest."""
    names = [name for name in metrics if name.endswith(f"/{DIAGNOSTICS}")]
    for name in names if confidential else ():
        metrics[name].get("residuals", {}).pop("points", None)  # they hold true labels
    if splits := {name.partition("/")[0]: metrics[name] for name in names if metrics[name]}:
        with contextlib.suppress(OSError):
            content = {"format": 1, "step": step, "splits": splits}
            write_text(run.diagnostics, strict_json(content) + "\n")
    return {name: value for name, value in metrics.items() if name not in names}
