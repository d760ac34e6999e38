"""`history.json`: a list per metric, with its last value in each epoch."""

import contextlib

from trainer.callbacks.observer import Observer
from trainer.rundir.files import write_json
from trainer.rundir.logs import Row, read_rows
from trainer.rundir.paths import RunDir


class History(Observer):
    """Writes the file at the end, from `metrics.jsonl`.

    So it covers earlier launches, and no step that was undone.
    """

    def __init__(self, run: RunDir) -> None:
        self._run = run

    def close(self) -> None:
        epochs: dict[int, Row] = {}
        for row in read_rows(self._run.metrics):
            if row["step"]:  # the score before training belongs to no epoch
                epochs.setdefault(row["epoch"], {}).update(row)
        names = dict.fromkeys(name for row in epochs.values() for name in row)
        history = {name: [row.get(name) for row in epochs.values()] for name in names}
        with contextlib.suppress(OSError):  # the summary's failure will say so
            write_json(self._run.history, history)
