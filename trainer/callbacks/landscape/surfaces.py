"""Computing loss surfaces."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.callbacks.failures import Warn, reason_of
from trainer.callbacks.landscape import plane
from trainer.callbacks.landscape.trajectory import TrajectoryStore
from trainer.distributed.group import Group
from trainer.engine.callback import ClosingStoppedError
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.files import read_json, strict_json, write_json
from trainer.schema.callbacks.recorders import FEWEST_POINTS, LandscapeSpec

_SAVE_SECONDS = 5.0

Tensors = Mapping[str, Tensor]
Surface = dict[str, Any]


@dataclass(frozen=True)
class View:
    """One surface to draw."""

    kind: Literal["pca", "random"]
    title: str
    steps: Sequence[int]
    on_result: bool
    """Whether the plane goes through the result. Otherwise it does through the last of `steps`."""


@dataclass
class SurfaceBuilder:
    """Evaluates the loss on grids. Rank 0 chooses each plane, and all ranks share its grid."""

    spec: LandscapeSpec
    shapes: Mapping[str, Sequence[int]]
    """The trainable parameters' shapes. All other tensors stay as they are at the origin."""
    result: Tensors
    result_step: int
    loss_of: Callable[[Tensors], float]
    seed: int
    trajectory: TrajectoryStore
    group: Group
    heartbeat: Heartbeat
    stop_requested: Callable[[], bool]
    warn: Warn
    _rows: dict[str, list[list[float | None]]] = field(default_factory=dict)
    """The finished rows of each grid, by a hash of all else about its surface."""

    def surfaces(self, views: Sequence[View]) -> list[Surface]:
        """Compute the surfaces. Every rank must call it, and only rank 0 gets them."""
        self._rows = read_json(self.trajectory.grids) if self.group.is_leader else {}
        found = [surface for view in views if (surface := self._surface(view))]
        return found if self.group.is_leader else []

    def _surface(self, view: View) -> Surface | None:
        origin = {name: tensor.to("cpu", copy=True) for name, tensor in self.result.items()}
        directions = torch.zeros(2, sum(map(math.prod, self.shapes.values())))
        axes = torch.zeros(2, self.spec.size, dtype=torch.float64)
        surface: Surface = {}
        if self.group.is_leader:
            try:
                surface = self._choose(view, origin, directions, axes)
            except (MemoryError, RuntimeError, OSError) as error:
                self.warn(f'"{view.title}" is left out ({reason_of(error)}).')
        name = hashlib.sha256(strict_json(surface).encode()).hexdigest()
        rows = self._rows.setdefault(name, []) if surface else []
        drawn, done = self.group.gather_ints([bool(surface), len(rows)])[0]
        if not drawn:
            return None
        for tensor in (*origin.values(), directions, axes):
            self.group.broadcast(tensor, 0)
        self._fill(rows, done, origin, directions, axes)
        return surface | {"loss": rows}

    def _choose(self, view: View, origin: Tensors, directions: Tensor, axes: Tensor) -> Surface:
        """Fill `origin`, `directions` and `axes`, and return the surface without its grid."""
        points, losses, last = {}, {}, self.result
        for step in view.steps:
            own = view.on_result and step == self.result_step
            tensors = self.result if own else self.trajectory.read(step)
            if tensors and self._fits(tensors) and (flat := self._flat(tensors)).isfinite().all():
                points[step], losses[step], last = flat, self.loss_of(tensors), tensors
            self.heartbeat.ticks += 1
        for name, tensor in (self.result if view.on_result else last).items():
            origin[name].copy_(tensor)
        flats, centre, size = list(points.values()), self._flat(origin), self.spec.size
        chosen = None
        if view.kind == "random" and flats:
            shapes = list(self.shapes.values())
            chosen = plane.at_random(flats, centre, shapes, size, self.spec.radius, self.seed)
        elif len(flats) >= FEWEST_POINTS:
            chosen = plane.principal(flats, centre, size)
        if chosen is None:
            few = f"it needs the weights of {FEWEST_POINTS} steps, and has those of {len(flats)}"
            reason = few if len(flats) < FEWEST_POINTS else "the weights have not moved"
            self.warn(f'"{view.title}" is left out: {reason}.')
            return {}
        directions.copy_(chosen.directions)
        axes.copy_(chosen.axes)
        return {
            "kind": view.kind,
            "title": view.title,
            "x": axes[0].tolist(),
            "y": axes[1].tolist(),
            "path": [
                {"step": step, "x": x, "y": y, "loss": losses[step]}
                for step, (x, y) in zip(points, chosen.places.tolist(), strict=True)
            ],
            "explained": chosen.explained,
        }

    def _fill(
        self, rows: list[list[Any]], done: int, origin: Tensors, directions: Tensor, axes: Tensor
    ) -> None:
        group, centre, (xs, ys) = self.group, self._flat(origin), axes.tolist()
        sizes, saved_at = list(map(math.prod, self.shapes.values())), time.monotonic()
        for y in ys[done:]:
            losses = torch.zeros(len(xs), dtype=torch.float64)
            for at in range(group.rank, len(xs), group.size):
                parts = (centre + xs[at] * directions[0] + y * directions[1]).split(sizes)
                moved = {
                    name: part.view(shape).to(origin[name].dtype)
                    for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
                }
                losses[at] = self.loss_of({**origin, **moved})
                self.heartbeat.ticks += 1
            group.sum(losses)  # exact, as each comes from one rank
            rows.append(losses.tolist())
            # Asked after a row, so that even the shortest time limit gets somewhere.
            stops = any(
                wants_to_end for (wants_to_end,) in group.gather_ints([self.stop_requested()])
            )
            if group.is_leader and (stops or time.monotonic() - saved_at > _SAVE_SECONDS):
                saved_at = time.monotonic()
                with suppress(OSError):  # they can be worked out again
                    self.trajectory.directory.mkdir(exist_ok=True)
                    write_json(self.trajectory.grids, self._rows)
            if stops:
                raise ClosingStoppedError

    def _fits(self, tensors: Tensors) -> bool:
        return tensors.keys() == self.result.keys() and all(
            tensor.shape == self.result[name].shape for name, tensor in tensors.items()
        )

    def _flat(self, tensors: Tensors) -> Tensor:
        return torch.cat([tensors[name].detach().cpu().float().flatten() for name in self.shapes])
