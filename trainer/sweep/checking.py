"""Checking the points of a sweep against their data and model."""

from dataclasses import dataclass

from trainer.checkpoint.result import result_path
from trainer.config.request import Request
from trainer.errors import InputError, refuse
from trainer.launch.finished import refuse_unused_changes
from trainer.launch.preparation import prepare_run
from trainer.rundir.files import read_json
from trainer.rundir.lock import locked
from trainer.rundir.paths import RunDir
from trainer.schema.data.base import USUAL_VALID
from trainer.schema.run import RunSpec
from trainer.sweep.comparable import ValidationSetup
from trainer.sweep.composing import ComposedPoint
from trainer.sweep.pool import Capacity

SINGLE_MODEL = f"data.valid={USUAL_VALID}"
"""The argument that turns off a default of `data.fold=all`."""

_Prepared = tuple[RunSpec, ValidationSetup | None, str]


@dataclass(frozen=True)
class CheckedPoint:
    """A point that has passed every check, with the resources that it needs."""

    words: tuple[str, ...]
    cores: int
    gpus: int
    spec: RunSpec
    """With its `auto`s settled."""
    validation: ValidationSetup | None
    fingerprint: str
    """Of its data."""
    begun: bool
    finished: bool


class PointChecker:
    """Prepares each point as `mode=check` would, and shares the cores among them."""

    def __init__(self, capacity: Capacity | None, side_by_side: int) -> None:
        """`capacity` is None if the points will run on other machines.

        `side_by_side` counts the finished points too: threads change bits, so they must not follow
        how far a sweep has come.
        """
        self._capacity = capacity
        self._side_by_side = side_by_side
        self._new_runs: dict[str, _Prepared] = {}
        self._claims: dict[tuple[str, str | int], list[str]] = {}

    def check(self, composed: ComposedPoint) -> CheckedPoint:
        request, words = composed.request, composed.words
        try:
            own = [word for word in words if not word.startswith(("run_dir=", SINGLE_MODEL))]
            self._claim(request.spec, own)
            spec, validation, fingerprint = self._prepared(request)
            finished = _is_finished(request)
        except InputError as error:
            raise InputError(*request.located(error.problems)) from None
        workers, spares = spec.parallel.workers, spec.fault_tolerance.spares
        gpus = workers + (0 if spares == "auto" else spares) if spec.device == "cuda" else 0
        threads = int(spec.threads)
        if self._capacity and request.spec.threads == "auto":
            threads = min(threads, max(1, self._share(self._capacity, gpus) // workers))
            words += (f"threads={threads}",)
        begun = request.saved is not None
        return CheckedPoint(
            words, workers * threads, gpus, spec, validation, fingerprint, begun, finished
        )

    def _claim(self, spec: RunSpec, point: list[str]) -> None:
        """Refuse a port or a folder that another point uses."""
        for key, value in spec.callbacks.exclusive.items():
            if self._claims.setdefault((key, value), point) != point:
                way_out = "Use auto" if isinstance(value, int) else "Leave it out"
                raise refuse(key, f"Two points cannot share {value}. {way_out}: each gets its own.")

    def _prepared(self, request: Request) -> _Prepared:
        if request.saved:
            return self._prepare(request)
        # No check goes by the seed, so new runs that differ only in that read the data once.
        stated = list(request.composition.stack.origins)  # A model's defaults fill in the rest.
        likeness = f"{request.spec.model_dump_json(exclude={'seed', 'run_dir'})}{stated}"
        if likeness not in self._new_runs:
            self._new_runs[likeness] = self._prepare(request)
        return self._new_runs[likeness]

    def _prepare(self, request: Request) -> _Prepared:
        if self._capacity is None:
            request = request.settle({"device": "cpu"})  # A login node may lack the jobs' GPUs.
        refuse_unused_changes(preparation := prepare_run(request))
        plan = preparation.plan
        if plan.spec.parallel.nodes > 1 or plan.spec.parallel.rendezvous:
            key = "parallel.nodes" if plan.spec.parallel.nodes > 1 else "parallel.rendezvous"
            raise refuse(key, "Each point of a sweep runs on one host, on ports of its own.")
        return plan.spec, ValidationSetup.of(plan), plan.dataset.preprocessing.fingerprint

    def _share(self, capacity: Capacity, gpus: int) -> int:
        """The cores that fall to one point."""
        at_once = min(self._side_by_side, capacity.jobs or self._side_by_side)
        if gpus:
            at_once = min(at_once, len(capacity.gpus) // gpus)
        return capacity.cores // at_once


def _is_finished(request: Request) -> bool:
    if request.saved is None or request.spec.run_dir is None:
        return False
    run = RunDir(request.spec.run_dir)
    if request.spec.mode == "fit":
        with locked(run):
            pass  # Refuses a point that some other command is training.
    finished = read_json(run.summary).get("status") == "finished"
    return finished and request.is_unchanged and result_path(run) is not None
