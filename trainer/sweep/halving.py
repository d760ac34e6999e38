"""Successive halving: all settings train for a while, and only the best go on.

A point pauses at a checkpoint and resumes from it, so no step is trained twice, and one that
reaches its end has the bits of a run that was never paused.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from trainer.console.screen import Screen
from trainer.engine.objective import Objective
from trainer.errors import RunError, refuse
from trainer.rundir.files import read_json, write_json
from trainer.schema.sweep import HalvingSpec
from trainer.sweep.checking import CheckedPoint
from trainer.sweep.point import Point
from trainer.sweep.results import Result
from trainer.sweep.runner import Runner
from trainer.wording import counted

RUNGS = "rungs.json"
"""The pauses, and each point's result at them, which a point that went on no longer has."""

_MOST_RUNGS = 20


def pauses(spec: HalvingSpec, settings: int) -> list[float]:
    """The shares of its length at which a point pauses, in order."""
    if spec.rungs and spec.rungs > _MOST_RUNGS:
        raise refuse("hydra.sweeper.rungs", f"Expected at most {_MOST_RUNGS}.")
    rungs = spec.rungs or next(n for n in range(1, _MOST_RUNGS) if settings <= spec.factor**n)
    return [float(spec.factor) ** -left for left in range(rungs - 1, 0, -1)]


def pauses_of_sweep(
    spec: HalvingSpec, points: Mapping[Point, CheckedPoint], directory: Path | None
) -> list[float]:
    """The pauses for these points. A sweep that has begun keeps its own, so that scores compare."""
    settings = len({point.setting for point in points})
    stored = read_json(directory / RUNGS).get("pauses") if directory else None
    if stored is None and any(checked.begun for checked in points.values()):
        reason = "Its points began without halving, so they have no scores at the pauses."
        raise refuse("run_dir", f"{reason} Choose another directory.")
    if stored is None:
        return pauses(spec, settings)
    shares = pauses(spec.model_copy(update={"rungs": spec.rungs or len(stored) + 1}), settings)
    if shares != stored:
        key = "factor" if len(shares) == len(stored) else "rungs"
        reason = "The sweep began with another, and its scores are of those pauses."
        raise refuse(f"hydra.sweeper.{key}", f"{reason} Keep it, or choose another run_dir.")
    return shares


class Halving:
    """Runs the rungs of a sweep. Given the same points, it makes the same choices."""

    def __init__(
        self,
        factor: int,
        pauses: list[float],
        runner: Runner,
        directory: Path,
        objective: Objective,
    ) -> None:
        self._factor, self._pauses = factor, pauses
        self._runner, self._objective = runner, objective
        self._path = directory / RUNGS
        self._stored = read_json(self._path).get("points", {})

    def run(self, points: Mapping[Point, CheckedPoint], unchanged: Collection[Point]) -> None:
        """Train the points. Only of the `unchanged` do the results of earlier pauses still hold."""
        runner, alive = self._runner, dict(points)
        for point in points.keys() - set(unchanged):
            self._stored.pop(point.name, None)
        self._store()
        runner.results |= dict.fromkeys(points, Result("pending"))
        for share in self._pauses:
            if not self._train_to(share, alive):
                return
            alive = self._best(alive, share)
        # With more settings than before, a point may be dropped at a pause that it is long past.
        for point in points.keys() - alive.keys():
            if runner.results[point].status == "paused":
                stored = self._stored[point.name]
                runner.results[point] = Result(**stored[max(stored, key=float)])
        last = {p: alive.get(p, each) for p, each in points.items() if p in alive or each.finished}
        runner.run({p: each for p, each in last.items() if runner.results[p].status != "finished"})

    def _train_to(self, share: float, points: Mapping[Point, CheckedPoint]) -> bool:
        """Bring the points to a pause, and say whether none was stopped on the way."""
        results, left = self._runner.results, {}
        for point, checked in points.items():
            if stored := self._stored.get(point.name, {}).get(repr(share)):
                results[point] = Result(**stored)
            elif results[point].status != "finished":
                left[point] = replace(checked, words=(*checked.words, f"pause_at={share!r}"))

        def keep(point: Point, result: Result) -> None:
            if result.status == "paused":
                self._stored.setdefault(point.name, {})[repr(share)] = asdict(result)
                self._store()

        self._runner.run(left, keep)
        return not any(results[point].status in ("stopped", "pending") for point in points)

    def _best(
        self, points: Mapping[Point, CheckedPoint], share: float
    ) -> dict[Point, CheckedPoint]:
        """The points of the settings that go on. Of equals, the earlier does."""
        results, objective = self._runner.results, self._objective
        scores: dict[object, list[float]] = {}
        for point in points:
            scores.setdefault(point.setting, []).append(results[point].so_far(objective))
        order = sorted(scores, key=lambda s: sum(scores[s]), reverse=objective.higher_is_better)
        kept = order[: -(-len(order) // self._factor)]
        Screen().say(
            f"At {share:.1%} of their length, {len(kept):,} of {counted(len(order), 'setting')} "
            f"go on, by {objective.metric}."
        )
        return {
            point: replace(checked, begun=True)
            for point, checked in points.items()
            if point.setting in kept and results[point].status != "failed"
        }

    def _store(self) -> None:
        try:
            write_json(self._path, {"format": 1, "pauses": self._pauses, "points": self._stored})
        except OSError as error:
            raise RunError(f"{self._path} cannot be written: {error.strerror}.") from None
