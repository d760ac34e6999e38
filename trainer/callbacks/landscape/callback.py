"""The landscape's callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainer.callbacks.failures import Warn, reason_of
from trainer.callbacks.landscape.surfaces import SurfaceBuilder, Tensors, View
from trainer.callbacks.landscape.trajectory import TrajectorySteps, TrajectoryStore
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import spread_rows
from trainer.engine.callback import Boundary, Callback
from trainer.engine.evaluate import evaluate
from trainer.engine.learner import Learner, first_names
from trainer.errors import InputError
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.files import read_json, write_json
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.recorders import LandscapeSpec
from trainer.tasks import Task

FORMAT = 1


@dataclass
class Landscape(Callback):
    """Stores weights during training, and writes `landscape.json` after the final checkpoint."""

    spec: LandscapeSpec
    kept_steps: TrajectorySteps
    trajectory: TrajectoryStore
    learner: Learner
    result: Callable[[], tuple[Tensors, int]]
    task: Task
    source: Source
    seed: int
    run: RunDir
    group: Group
    heartbeat: Heartbeat
    stop_requested: Callable[[], bool]
    warn: Warn
    _begun: bool = False

    name = "landscape"

    def next_due(self, step: int) -> int | None:
        return self.kept_steps.next_after(step)

    def after_sink(self, boundary: Boundary) -> None:
        step, first, self._begun = boundary.step, not self._begun, True
        due = self.kept_steps.next_after(step - 1) == step
        if self.group.is_leader and (first or due):
            with self.heartbeat.slow_work("recording"), self._writing():
                if first and not boundary.finished:
                    self.run.landscape.unlink(missing_ok=True)
                    self.trajectory.grids.unlink(missing_ok=True)
                self.trajectory.thin_to(self.kept_steps.up_to(step))
                if due:
                    self.trajectory.keep(step, self._changing(self.learner.delivered))
        if boundary.finished:
            with self.heartbeat.slow_work("recording"):
                self._draw(step)

    def _draw(self, step: int) -> None:
        result, result_step = self.result()
        settings = self.spec.model_dump(mode="json", exclude={"keep_weights"})
        about = {"format": FORMAT, "step": step, "result_step": result_step, "settings": settings}
        # Drawn again, it might lack the weights that were removed after the first time.
        if not self.group.gather_ints([self.group.is_leader and self._is_drawn(about)])[0][0]:
            builder = SurfaceBuilder(
                self.spec,
                self.learner.shapes,
                self._changing(result),
                result_step,
                self._loss_of,
                self.seed,
                self.trajectory,
                self.group,
                self.heartbeat,
                self.stop_requested,
                self.warn,
            )
            if self.group.is_leader and not self.spec.intervals:
                with self._writing():
                    self.trajectory.keep(step, self._changing(self.learner.delivered))
            surfaces = builder.surfaces(list(self._views(step, result_step)))
            if self.group.is_leader:
                with self._writing():
                    write_json(self.run.landscape, about | {"surfaces": surfaces})
                    self.trajectory.grids.unlink(missing_ok=True)
        if self.group.is_leader and not self.spec.keep_weights and self._is_drawn(about):
            self.trajectory.erase()

    def _is_drawn(self, about: dict[str, Any]) -> bool:
        drawn = read_json(self.run.landscape)
        return all(drawn.get(name) == value for name, value in about.items())

    def _views(self, step: int, result_step: int) -> Iterator[View]:
        spec = self.spec
        path = sorted(
            {*self.kept_steps.up_to(step), result_step, *([] if spec.intervals else [step])}
        )
        result = "the result" + (f" (step {result_step:,})" if result_step != step else "")
        if spec.pca and not spec.intervals:
            yield View("pca", f"The path to {result}", path, on_result=True)
        for points, steps in zip(spec.listed, self.kept_steps.intervals, strict=True):
            title = f"{spec.unit.capitalize()} {points[0]:,} to {points[-1]:,}"
            yield View("pca", title, [stop for stop in steps if stop <= step], on_result=False)
        if spec.random:
            yield View("random", f"Around {result}", path, on_result=True)

    def _changing(self, tensors: Tensors) -> Tensors:
        """Select the tensors that training changes."""
        learner = self.learner
        return {name: tensors[name] for name in (*learner.shapes, *learner.buffers)}

    def _loss_of(self, tensors: Tensors) -> float:
        named = {name: tensors[first] for name, first in self._names.items() if first in tensors}
        forward = self.learner.forward_with(named)
        rows = spread_rows(len(self.source), self.spec.samples)
        loss = evaluate(forward, self.task, self.source, self.learner.device, rows=rows)["loss"]
        return float("nan") if loss is None else float(loss)

    @cached_property
    def _names(self) -> dict[str, str]:
        return first_names(self.learner.model)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError) as error:
            self.warn(f"Its files cannot be written ({reason_of(error)}).")
