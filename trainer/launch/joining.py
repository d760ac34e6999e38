"""Training as a further host of a run that the first host leads."""

from functools import partial

from trainer.build.plan import Plan, build_plan
from trainer.callbacks.screen import Screen
from trainer.data import Preprocessing
from trainer.engine.compile import preload_compiler
from trainer.launch.supervisor.agent import Agent
from trainer.runtime.channel import Message
from trainer.runtime.device import choose_device
from trainer.spec.run import RunSpec

_OWN_DATA_KEYS = ("path", "valid", "test")
_LEADERS_ONLY = {"checkpoint": {"key_file", "mirror", "metadata"}, "model": {"init_from"}}


def briefing(plan: Plan) -> Message:
    """What further hosts are told. It leaves out what only the leader uses, such as the key."""
    return {
        "spec": plan.spec.model_dump(mode="json", exclude=_LEADERS_ONLY),
        "preprocessing": plan.dataset.preprocessing.model_dump_json(),
    }


def join(own: RunSpec, token: bytes) -> int:
    return Agent(own, token, partial(_plan_from, own), Screen().say).run()


def _plan_from(own: RunSpec, briefing: Message) -> Plan:
    """The first host's config, on this host's copy of the data, which must match."""
    data = briefing["spec"]["data"]
    files = {k: v for k in _OWN_DATA_KEYS if isinstance(v := getattr(own.data, k), str)}
    spec = RunSpec.model_validate(briefing["spec"] | {"data": data | files})
    choose_device(spec.device, spec.parallel.workers)
    plan = build_plan(spec, Preprocessing.parse(briefing["preprocessing"], "the first host"))
    if spec.sink.compile:
        preload_compiler()
    return plan
