"""The `hydra` node of a sweep: its sweeper, its launcher, and the values that its files sweep."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer import extras
from trainer.config.library import Library
from trainer.config.references import resolve
from trainer.config.stacking import Command, stack_layers
from trainer.errors import InputError, Problem, Problems, did_you_mean, refuse
from trainer.schema.base import Spec
from trainer.schema.custom import TARGET
from trainer.schema.shape import Shape, Tree, dotted, leaves, shape_at, value_at
from trainer.schema.sweep import ForksSpec, GridSpec, HalvingSpec, OptunaSpec
from trainer.schema.wording import accepted, spelled

OWN_LAUNCHER = "forks"

_SWEEPERS: dict[str, type[Spec]] = {"basic": GridSpec, "halving": HalvingSpec, "optuna": OptunaSpec}
_LAUNCHERS = (OWN_LAUNCHER, "submitit_local", "submitit_slurm")
_EXTRAS = {"optuna": "optuna", **dict.fromkeys(_LAUNCHERS[1:], "submitit")}
"""The extra that a sweeper or a launcher needs, which is also the name of its module."""
_REFUSED = {
    "storage": "The sweep's run_dir is its storage: the same command resumes it.",
    "max_failure_rate": "A failed trial gets the worst value, and the rest go on.",
    "max_batch_size": "hydra.launcher.n_jobs limits the points that run at once.",
}

_Node = TypeVar("_Node", bound=Spec)


@dataclass(frozen=True)
class HydraSettings:
    """The sweeper and the launcher that a command and its files choose."""

    sweeper: Spec = field(default_factory=GridSpec)
    launcher: str = OWN_LAUNCHER
    launcher_options: Tree = field(default_factory=dict)
    """Of a submitit launcher."""
    jobs: int | None = None
    params: Mapping[str, str] = field(default_factory=dict)
    """By key, the values to sweep, as they would be typed."""

    @property
    def on_this_host(self) -> bool:
        return self.launcher != "submitit_slurm"


def read_settings(words: Sequence[str], library: Library) -> HydraSettings:
    """Compose and check the `hydra` node of a sweep's arguments."""
    # Swept values are no single run's, and so are left out with their problems.
    command = Command(("--multirun", *words), library.home, files=library.files)
    resolved, problems = resolve(stack_layers(command, Problems()).stack.tree), Problems()
    nodes = {}
    for name in ("sweeper", "launcher"):
        problems.found += [p for key, p in resolved.failures.items() if key[:2] == ("hydra", name)]
        stated = value_at(resolved.tree, ("hydra", name))
        plain = json.loads(json.dumps(stated if isinstance(stated, dict) else {}))
        nodes[name] = {key: value for key, value in plain.items() if value is not None}
    sweeper, launcher = nodes.values()
    with problems.collect():
        kind = _chosen("sweeper", sweeper, list(_SWEEPERS))
    with problems.collect():
        launcher_name = _chosen("launcher", launcher, _LAUNCHERS)
    for name in sweeper.keys() & _REFUSED:
        problems.add(f"hydra.sweeper.{name}", _REFUSED[name])
    if not isinstance(params := sweeper.pop("params", {}), dict):
        problems.add("hydra.sweeper.params", "Expected keys, each with the values to sweep.")
    else:
        problems.found += _lists_for_one_value(params)
    problems.raise_if_any()

    own = _validated(ForksSpec, "launcher", launcher) if launcher_name == OWN_LAUNCHER else None
    texts = {dotted(key): spelled(value) for key, value in leaves(params)}
    spec = _validated(_SWEEPERS[kind], "sweeper", sweeper)
    return HydraSettings(spec, launcher_name, launcher, own.n_jobs if own else None, texts)


def _lists_for_one_value(params: Tree) -> Iterator[Problem]:
    """Refuse a YAML list that is meant as the values to sweep. As in Hydra, it is one value."""
    for key, value in leaves(params):
        shape = shape_at(tuple(dotted(key).lstrip("+").split(".")))
        if isinstance(value, list) and shape.scalars and not (shape.item or shape.takes(Any)):
            reason = f"A list is one value. Leave out its brackets: {','.join(map(spelled, value))}"
            yield Problem(f"hydra.sweeper.params.{dotted(key)}", reason)


def _chosen(group: str, node: Tree, known: Sequence[str]) -> str:
    """Take the type out of a sweeper's or a launcher's node, and check that it can be used."""
    name = str(node.pop("type", known[0]))
    # A config that was made for Hydra's plugin may name its class again.
    if name.partition("_")[0] in str(node.get(TARGET, "")).lower():
        del node[TARGET]
    word = f"hydra/{group}={name}"
    if name not in known:
        raise refuse(word, f"Expected one of {', '.join(known)}.{did_you_mean(name, known)}")
    if extra := _EXTRAS.get(name):
        extras.require(word, extra, extra)
    if name == "submitit_slurm" and not shutil.which("srun"):
        raise refuse(word, "This host has no SLURM: srun is not on the PATH.")
    return name


def _validated(kind: type[_Node], group: str, node: Tree) -> _Node:
    try:
        return kind.model_validate(node)
    except ValidationError as error:
        shape, problems = Shape(nodes=(kind,)), Problems()
        for name in dict.fromkeys(str(details["loc"][0]) for details in error.errors()):
            reason = f"Expected {accepted(shape.child(name))}."
            if name not in shape.names:
                keys = f"\nIts keys: {', '.join(shape.names)}" if shape.names else ""
                reason = f"This {group} has no such key.{did_you_mean(name, shape.names)}{keys}"
            problems.add(f"hydra.{group}.{name}", reason)
        raise InputError(*problems.found) from None
