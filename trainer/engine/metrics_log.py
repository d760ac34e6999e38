"""Makes the rows of `metrics.jsonl`."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.engine.timeline import Timeline
from trainer.optim.schedules import Schedule
from trainer.rundir.files import finite_or_none
from trainer.rundir.logs import Row
from trainer.schema.interval import Interval
from trainer.state import Progress


class MetricsLog:
    """Adds up losses step by step, so that no row depends on where sinks were cut."""

    def __init__(
        self,
        every: Interval,
        timeline: Timeline,
        schedule: Schedule,
        lr: float,
        terms: Sequence[str] = (),
    ) -> None:
        self._every = every
        self._timeline = timeline
        self._schedule = schedule
        self._lr = lr
        self._terms = terms

    def add_steps(self, progress: Progress, losses: Sequence[Sequence[float]]) -> list[Row]:
        """Advance `progress` by a step for each (sum, count, terms), and return the rows due.

        The last step's row is left to `settle`.
        """
        rows = []
        last = progress.step + len(losses)
        due = self._timeline.next_due(self._every, progress.step)
        for total, count, *terms in losses:
            progress.step += 1
            progress.loss_sum += total
            progress.loss_count += count
            for name, term in zip(self._terms, terms, strict=False):  # a skipped step has none
                before = progress.term_sums.get(name, 0.0)
                progress.term_sums[name] = None if before is None else finite_or_none(before + term)
            if progress.step == due != last:
                rows.append(self._row(progress.step) | self._take_loss(progress, reset=True))
                due = self._timeline.next_due(self._every, progress.step)
        if losses:
            progress.position = self._timeline.position(last)
            progress.settled = False
        return rows

    def settle(
        self, progress: Progress, metrics: Mapping[str, Any], asked: bool, closing: bool
    ) -> list[Row]:
        """Return the row of the present step, if one is due or there are `metrics`."""
        due = asked or self._timeline.is_due(self._every, progress.step)
        # A closing row leaves the sums alone: trained further, the run logs what a long one would.
        loss = self._take_loss(progress, reset=due) if due or closing else {}
        numbers = _numbers(metrics)
        return [self._row(progress.step) | loss | numbers] if loss or numbers else []

    def first_row(self, metrics: Mapping[str, Any]) -> Row:
        """Return the row of an evaluation before training, with the rate of the first step."""
        return self._row(1) | {"step": 0, "epoch": 0} | _numbers(metrics)

    def _row(self, step: int) -> Row:
        lr = self._lr * self._schedule(step)
        return {"step": step, "epoch": self._timeline.epoch(step), "lr": lr}

    def _take_loss(self, progress: Progress, reset: bool) -> Row:
        sums, count = {"loss": progress.loss_sum, **progress.term_sums}, progress.loss_count
        if reset:
            progress.loss_sum = progress.loss_count = 0.0
            progress.term_sums = {}
        if not count:
            return {}
        return {f"train/{name}": total and total / count for name, total in sums.items()}


def _numbers(metrics: Mapping[str, Any]) -> Row:
    return {name: value for name, value in metrics.items() if not isinstance(value, list | dict)}
