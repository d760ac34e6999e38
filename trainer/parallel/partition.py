"""A model laid over a mesh: which rank holds and computes what. It needs no workers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import accumulate

from torch import Tensor, nn

from trainer.engine.layer_choice import matching_layers, outermost
from trainer.engine.learner import first_names
from trainer.engine.lookups import sparse_tables
from trainer.errors import Problems, refuse
from trainer.layout.mesh import Mesh
from trainer.layout.parallel_plan import ParallelPlan
from trainer.layout.placement import Cut, Placement, shape_of
from trainer.parallel.meta_model import MetaModel
from trainer.parallel.tensor_plan import TensorPlan
from trainer.parallel.trace import Trace, trace
from trainer.runtime.calling import Shapes, map_tensors, shapes_in
from trainer.wording import counted

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SMALLEST_UNIT = 2**20
"""Parameters that repay a collective of their own. In a small model, a hundredth of all do."""


def within(name: str, module: str) -> bool:
    """Whether `name` is that of `module` or of something inside it."""
    return not module or name == module or name.startswith(f"{module}.")


class ModelStructure:
    """What is known of a model before a mesh is chosen."""

    def __init__(
        self, meta_model: MetaModel, parallel_plan: ParallelPlan, builtin_plan: bool
    ) -> None:
        """Check the plan's patterns. A `builtin_plan` is the model's own, and needs no trace."""
        self.meta_model = meta_model
        self.model = model = meta_model.model
        self._counts = parallel_plan.counts
        self._builtin_plan = builtin_plan
        self.trace = cache(self._trace)
        names = {module: name for name, module in model.named_modules()}
        problems, found = Problems(), {}
        for key in ("columns", "rows", "layers"):
            with problems.collect():
                modules = matching_layers(model, getattr(parallel_plan, key), f"parallel.{key}")
                found[key] = [names[module] for module in outermost(modules)]
        problems.raise_if_any()
        fused = {
            name: next(
                (n for match, n in parallel_plan.fused.items() if fnmatchcase(name, match)), 1
            )
            for name in found["columns"]
        }
        self.tensor_plan = TensorPlan(fused, tuple(found["rows"]))
        self.partial = {
            name
            for name, _ in model.named_parameters()
            if any(fnmatchcase(name, pattern) for pattern in parallel_plan.partial)
        }
        """The parameters of which each rank of a tensor group gets a part of the gradient."""
        self._layers = set(found["layers"])
        self._check_dense_layers()

    @cached_property
    def first_names(self) -> dict[str, str]:
        return first_names(self.model)

    @property
    def whole(self) -> Trace:
        """The trace of the undivided model."""
        return self.trace(shapes_in(self.meta_model.example), 1)

    def partition(self, mesh: Mesh) -> "Partition":
        """Lay the model over a mesh. Raises `InputError` if it cannot be divided so."""
        problems = Problems()
        with problems.collect():
            self._check_tensor(mesh.tensor)
        with problems.collect():
            starts = self._stage_starts(mesh.pipeline)
        problems.raise_if_any()
        partition = Partition(self, mesh, starts)
        for name in sparse_tables(self.model):
            if len(partition.placements[name].stages or ()) > 1:
                raise refuse("parallel.pipeline", f"Several stages use the sparse table {name}.")
        return partition

    def _trace(self, shapes: Shapes, tensor: int) -> Trace:
        stand_in = self.meta_model.stand_in()
        if tensor > 1:
            self.tensor_plan.shrink(stand_in, tensor)
        wanted = iter(shapes)

        def resized(example: Tensor) -> Tensor:
            shape = next(wanted)
            first = example[(slice(1), *map(slice, shape[1:]))]
            return first.to(self.meta_model.device).expand(shape).contiguous()

        return trace(stand_in, map_tensors(resized, self.meta_model.example), self._layers)

    def _check_dense_layers(self) -> None:
        plan, problems = self.tensor_plan, Problems()
        names = Counter(self.first_names.values())
        for key, layers in {"parallel.columns": plan.columns, "parallel.rows": plan.rows}.items():
            for name in layers:
                layer = self.model.get_submodule(name)
                if type(layer).forward is not nn.Linear.forward:
                    problems.add(key, f"{name} is a {type(layer).__name__}, and no nn.Linear.")
                elif names[self.first_names[f"{name}.weight"]] > 1:
                    problems.add(key, f"{name} has a tied weight, which cannot be divided.")
                elif key == "parallel.rows" and name in plan.columns:
                    problems.add(key, f"{name} is in parallel.columns too.")
                else:
                    continue
                break
        if plan.rows and not plan.columns:
            problems.add("parallel.rows", "They take the outputs of parallel.columns. Name those.")
        problems.raise_if_any()

    def _check_tensor(self, degree: int) -> None:
        plan, key = self.tensor_plan, "parallel.tensor"
        if degree == 1:
            return
        if not plan.columns:
            raise refuse(
                key,
                "This model has no plan for it. Name its dense layers in parallel.columns and "
                "parallel.rows.",
            )
        widths = {f"{name}={count}": count for name, count in self._counts.items()}
        for name in (*plan.columns, *plan.rows):
            cut = plan.cut(f"{name}.weight")
            assert cut is not None
            width = self.model.get_parameter(f"{name}.weight").shape[cut.dim] // cut.sections
            widths[f"the {width:,} {'inputs' if cut.dim else 'outputs'} of {name}"] = width
        for what, width in widths.items():
            if width % degree:
                raise refuse(key, f"{degree} does not divide {what}.")
        if self._builtin_plan:
            return
        for name in (*plan.columns, *plan.rows):
            if name not in self.whole.users.get(f"{name}.weight", [name]):
                raise refuse(
                    "parallel.columns" if name in plan.columns else "parallel.rows",
                    f"The model uses the weight of {name} without calling that layer, so it "
                    "cannot be divided.",
                )
        if not plan.rows:
            return
        try:
            mismatch = plan.mismatch(
                self.whole, self.trace(shapes_in(self.meta_model.example), degree)
            )
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            mismatch = f"The model fails on a part of their outputs: {error}"
        if mismatch:
            raise refuse(
                key, f"parallel.columns and parallel.rows do not fit the model. {mismatch}"
            )

    def _stage_starts(self, stages: int) -> list[int]:
        """The first layer of each stage, so that all have about as many parameters."""
        if stages == 1:
            return [0]
        layers, key = self.whole.layers, "parallel.pipeline"
        if not layers:
            raise refuse(key, "This model has no plan for it. Name its layers in parallel.layers.")
        possible = [n for n in range(1, len(layers)) if n not in self.whole.uncuttable]
        if len(possible) < stages - 1:
            reason = f"The model has {counted(len(layers), 'layer')}"
            if len(possible) < len(layers) - 1:
                crossed = layers[min(self.whole.uncuttable - {0})].name
                reason += (
                    f", and a value from before {crossed} is used in it or after it, other than as "
                    "its first argument"
                )
            raise refuse(key, f"{reason}. It makes at most {counted(len(possible) + 1, 'stage')}.")
        before = [0, *accumulate(_size(self.model.get_submodule(e.name)) or 1 for e in layers)]
        starts = [0]
        for stage in range(1, stages):
            left = [n for n in possible[: len(possible) - (stages - 1 - stage)] if n > starts[-1]]
            starts.append(min(left, key=lambda n: abs(before[n] * stages - before[-1] * stage)))
        return starts


@dataclass(frozen=True)
class Partition:
    """Which part of each tensor, and which layers, each rank of a mesh has."""

    structure: ModelStructure
    mesh: Mesh
    starts: Sequence[int]
    """The first layer of each stage."""

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """Where each tensor of the model's `state_dict` is held."""
        model = self.structure.model
        return {n: self._place(n, t) for n, t in model.state_dict(keep_vars=True).items()}

    @cached_property
    def units(self) -> list[str]:
        """The modules that `shard` gathers on their own, in the order of their calls.

        All other parameters are gathered once.
        """
        units = set(self._units_in("", self.structure.model))
        return [name for name in self.structure.whole.calls if name in units]

    def recomputed(self, choice: bool | Sequence[str]) -> bool | Sequence[str]:
        """Turn the value of `recompute` into parts that no stage begins within."""
        if self.mesh.pipeline == 1 or not choice:
            return choice
        model, layers = self.structure.model, [layer.name for layer in self.structure.whole.layers]
        if isinstance(choice, bool):
            return layers
        firsts = {model.get_submodule(layers[start]): layers[start] for start in self.starts[1:]}
        for part in matching_layers(model, choice, "recompute"):
            for module in firsts.keys() & set(part.modules()) - {part}:
                raise refuse(
                    "recompute", f"A stage begins at {firsts[module]}, inside such a layer."
                )
        return choice

    def held(self, stage: int) -> dict[str, Placement]:
        """The placements of the tensors that a pipeline stage holds."""
        return {n: p for n, p in self.placements.items() if p.stages is None or stage in p.stages}

    def local_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        regions = {name: p.region(self.mesh, rank) for name, p in self.placements.items()}
        return {name: shape_of(region) for name, region in regions.items() if region is not None}

    def most_parameters(self, trained_only: bool = False) -> int:
        """The largest number of parameters that any one rank holds."""
        parameters = self.structure.model.named_parameters()
        names = {name for name, p in parameters if p.requires_grad or not trained_only}
        firsts = range(0, self.mesh.size, self.mesh.size // self.mesh.pipeline)
        return max(
            sum(math.prod(shape) for name, shape in shapes.items() if name in names)
            for shapes in map(self.local_shapes, firsts)
        )

    def _place(self, name: str, tensor: Tensor) -> Placement:
        first, cuts = self.structure.first_names.get(name, name), []
        if isinstance(tensor, nn.Parameter) and tensor.ndim:
            if self.mesh.tensor > 1 and (cut := self.structure.tensor_plan.cut(first)):
                cuts.append(cut)
            if self.mesh.shard > 1:
                cuts.append(Cut("shard", 0))
        placement = Placement(tuple(tensor.shape), tuple(cuts))
        return (
            replace(placement, stages=self._stages(first)) if self.mesh.pipeline > 1 else placement
        )

    def _stages(self, name: str) -> tuple[int, ...]:
        whole = self.structure.whole
        times = whole.uses.get(name) or [
            next((n for n, layer in enumerate(whole.layers) if within(name, layer.name)), 0)
        ]
        return tuple(sorted({sum(time >= start for start in self.starts[1:]) for time in times}))

    def _units_in(self, prefix: str, parent: nn.Module) -> Iterator[str]:
        total = _size(self.structure.model)
        for child, module in parent.named_children():
            name, size = prefix + child, _size(module)
            if size < min(_SMALLEST_UNIT, total / 100):
                continue
            too_large = 2 * size > total and any(module.children())
            if isinstance(module, _CONTAINERS) or too_large or not self._is_closed(name, module):
                yield from self._units_in(f"{name}.", module)
            else:
                yield name

    def _is_closed(self, name: str, module: nn.Module) -> bool:
        """Whether its parameters are needed only while it runs, once, in one stage."""
        whole, firsts = self.structure.whole, self.structure.first_names
        calls = whole.calls.get(name, [])
        if len(calls) != 1 or name in whole.overwritten:
            return False
        ((start, end),) = calls
        own = {firsts[n] for n, _ in module.named_parameters(name)}
        return (
            not any(start < cut <= end for cut in self.starts[1:])
            and all(name in whole.users.get(parameter, [name]) for parameter in own)
            and all(within(alias, name) for parameter in own for alias in self._aliases[parameter])
        )

    @cached_property
    def _aliases(self) -> Mapping[str, list[str]]:
        aliases: dict[str, list[str]] = {}
        for name, first in self.structure.first_names.items():
            aliases.setdefault(first, []).append(name)
        return aliases


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
