"""Training as a further host of a run that the first host leads."""

import json
from collections.abc import Callable, Collection
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from trainer.builder.plan import Plan, build_plan, read_data
from trainer.config.layers import SAVED
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.data import Preprocessing, confidential
from trainer.errors import Problems, refuse
from trainer.process.channel import Message
from trainer.runtime.device import choose_device
from trainer.runtime.gpus import stay_forkable
from trainer.schema.base import Role
from trainer.schema.run import RunSpec
from trainer.schema.secrets import concealed
from trainer.schema.shape import Tree, dotted, leaves, shape_at, value_at
from trainer.supervisor import cluster
from trainer.supervisor.agent import Agent

_DATA_FILES = ("path", "valid", "test")
_LEADERS_ONLY = {"checkpoint": {"key_file", "mirror", "metadata"}, "model": {"init_from"}}
_EACH_HOSTS_OWN = (
    "parallel.node_rank",
    "parallel.rendezvous",
    "parallel.token_file",
    "fault_tolerance.join_timeout",
)


def briefing(plan: Plan) -> Message:
    """The message that gives further hosts the config, without what only the first uses."""
    return {
        "software": _software(),
        "spec": plan.spec.model_dump(mode="json", exclude=_LEADERS_ONLY),
        "encrypted": plan.spec.checkpoint.key_file is not None,
        "preprocessing": plan.dataset.preprocessing.model_dump_json(),
    }


def join(request: Request, token: bytes) -> int:
    """Train on this host with the first host's config, and return the exit status."""
    stay_forkable()
    placement = cluster.placement(request.spec.parallel)
    origins = request.composition.stack.origins
    stated = {dotted(key) for key, origin in origins.items() if origin != SAVED} | set(placement)
    own, say = request.settle(placement).spec, Screen().say
    for group, names in _LEADERS_ONLY.items():
        for name in sorted(names - {"key_file"}):
            if getattr(getattr(own, group), name):
                say(f"note: Only the first host's {group}.{name} counts.")
    return Agent(own, token, partial(_plan_from, own, stated, say), say).run()


def _software() -> str:
    return f"train {version('train')} with PyTorch {torch.__version__}"


def _plan_from(
    own: RunSpec, stated: Collection[str], say: Callable[[str], None], briefing: Message
) -> Plan:
    """Build the first host's plan on this host's copy of the data, which must match."""
    if (software := briefing["software"]) != _software():
        raise refuse("parallel.rendezvous", f"The first host runs {software}; this, {_software()}.")
    data = briefing["spec"]["data"]
    files = {
        name: path
        for name in _DATA_FILES
        if isinstance(path := getattr(own.data, name), str) and isinstance(data[name], str)
    }
    tree = briefing["spec"] | {"data": data | files}
    if adopted := _compare(own.model_dump(mode="json", exclude=_LEADERS_ONLY), tree, stated):
        say(f"From the first host: {', '.join(adopted)}.")
    spec = RunSpec.model_validate(tree)
    if key_file := own.checkpoint.key_file:
        if spec.parallel.ranks_per_copy > 1:
            # This host stores slices too, and the first host's key is never sent.
            checkpoint = spec.checkpoint.model_copy(update={"key_file": key_file})
            spec = spec.model_copy(update={"checkpoint": checkpoint})
        else:
            say("note: Only the first host's checkpoint.key_file counts.")
    choose_device(spec.device, spec.parallel.workers)
    with confidential(briefing["encrypted"]):
        fitted = Preprocessing.parse(briefing["preprocessing"], "the first host")
        plan = build_plan(spec, read_data(spec, fitted))
    if plan.partition:
        from trainer.builder.sharded_assembly import warm_up

        warm_up(plan.partition)
    return plan


def _compare(own: Tree, first: Tree, stated: Collection[str]) -> list[str]:
    """Refuse the keys that this host sets otherwise. Returns those that it left to the first."""
    problems, adopted = Problems(), []
    for key, value in leaves(own):
        name, theirs = dotted(key), value_at(first, key)
        local = name in _EACH_HOSTS_OWN or shape_at(key, own).role is Role.INVOCATION
        if local or value in (theirs, "auto"):
            continue
        theirs = concealed(theirs, key)
        if name in stated:
            problems.add(
                name,
                f"The first host has {_shown(theirs)}, and all hosts train one run. "
                "Give the same value here, or none.",
            )
        else:
            adopted.append(f"{name}={_shown(theirs)}")
    problems.raise_if_any()
    return adopted


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
