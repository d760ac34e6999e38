"""Compares a run's optimizer with that of the MindSpore job that it continues.

A setting that the checkpoint shows must be the same. Any other must be stated, unless the run would
have MindSpore's default anyway.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from trainer.builder.deciders import planned_schedule
from trainer.builder.plan import Plan
from trainer.errors import Problems
from trainer.interchange.mindspore.training_state import JobState
from trainer.optim.optimizer import assign_groups
from trainer.schema.optimizer import BaseAdamSpec, RuleSpec, SgdSpec
from trainer.schema.precision import Fp16Spec
from trainer.wording import listing

IsSet = Callable[..., bool]
"""Tells whether the user has given the key with these parts."""

_SGD: dict[str, Any] = {"type": "sgd"}
_RULES: dict[str, dict[str, Any]] = {
    "Adam": {"type": "adam", "bias_correction": "rate"},
    "AdamWeightDecay": {"type": "adamw", "bias_correction": "none"},
    "Momentum": _SGD,
    "SGD": _SGD,
}
"""The keys of `optimizer` that give each one's arithmetic."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Adam": {"eps": 1e-8, "weight_decay": 0.0},
    "AdamWeightDecay": {"betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0.0},
    "Momentum": {"nesterov": False, "weight_decay": 0.0},
    "SGD": {"nesterov": False, "weight_decay": 0.0},
}
"""MindSpore's, of the settings that it does not store."""
_SMALLEST_POWER = 1e-36
"""Below this, float32 has lost a power's digits."""
_RATES_COMPARED = 100


def check_settings(plan: Plan, job: JobState, is_set: IsSet, problems: Problems) -> None:
    """Add a problem for each key of `optimizer` that is not the job's, or may not be."""
    spec, rule = plan.spec.optimizer, _RULES[job.optimizer]
    stored = _stored_settings(job)
    if not isinstance(spec, RuleSpec) or spec.type != rule["type"]:
        rate = job.rates.get("learning_rate", [])
        words = _words(rule | stored | ({"lr": _rounded(rate[0])} if len(rate) == 1 else {}))
        reason = f"The job's is MindSpore's {job.optimizer}. Set {' '.join(words)}."
        problems.add("optimizer", reason)
        return
    for key, value in rule.items():
        if getattr(spec, key) != value:
            reason = f"For MindSpore's {job.optimizer}, set {_words({key: value})[0]}."
            problems.add(f"optimizer.{key}", reason)
    for key, entry in _differing(spec, job).items():
        word = _words({key: stored[key]})[0]
        problems.add(f"optimizer.{key}", f"The job has another. Set {word}.{_to_change(entry)}")
    for key, default in (_DEFAULTS[job.optimizer] | {"clip_norm": None}).items():
        if getattr(spec, key) != default and not is_set("optimizer", key):
            problems.add(
                f"optimizer.{key}",
                f"MindSpore does not store it, and has another default. Set the job's own value, "
                f"or {_words({key: default})[0]} if it set none.",
            )
    if spec.weight_decay and job.undecayed and not is_set("optimizer", "groups"):
        groups = ",".join(f"{{match:{name},weight_decay:0}}" for name in job.undecayed[:4])
        problems.add(
            "optimizer.groups",
            f"Unless the job had groups, it spared {listing(job.undecayed)} its weight decay. Give "
            f"the job's groups, or one for each of these: 'optimizer.groups=[{groups}]'. "
            "With optimizer.groups=[], all decay.",
        )
    _check_rates(plan, spec, job, is_set, problems)
    kind = plan.spec.schedule.type
    if kind != "constant" and not (_has_rate_table(job) or is_set("schedule", "type")):
        reason = f"This model's default is {kind}, and the checkpoint does not show the job's."
        problems.add("schedule", f"{reason} Set it, or schedule=constant if it had none.")


def unstored_settings(plan: Plan, job: JobState) -> list[str]:
    """The run's values of the settings that the checkpoint says nothing of, as words."""
    spec, precision = plan.spec.optimizer, plan.spec.precision
    keys = [*([] if job.rates else ["lr"]), *_DEFAULTS[job.optimizer]]
    if job.optimizer == "Adam" and None in _betas(job):
        keys.append("betas")
    words = _words({key: getattr(spec, key) for key in keys})
    if not _has_rate_table(job):
        words.append(f"schedule={plan.spec.schedule.type}")
    if isinstance(precision, Fp16Spec) and precision.loss_scale == "dynamic":
        words += [
            f"precision.{k}={getattr(precision, k):g}" for k in ("scale_factor", "scale_window")
        ]
    return words


def _has_rate_table(job: JobState) -> bool:
    return any(len(rates) > 1 for rates in job.rates.values())


def _betas(job: JobState) -> list[float | None]:
    """Adam's betas, from their powers. None for one whose power has all but vanished."""
    powers = (job.counters.get(f"beta{number}_power", 0.0) for number in (1, 2))
    return [power ** (1 / job.step) if power > _SMALLEST_POWER else None for power in powers]


def _stored_settings(job: JobState) -> dict[str, Any]:
    if job.optimizer == "Adam":
        usual = BaseAdamSpec.model_fields["betas"].default
        betas: list[float | str] = []
        for number, (beta, other) in enumerate(zip(_betas(job), usual, strict=True), start=1):
            # Where the power has vanished, the usual beta is offered unless its own would not have.
            guess = other if other**job.step < _SMALLEST_POWER else f"BETA{number}"
            betas.append(_rounded(beta) if beta else guess)
        return {"betas": betas}
    return {"momentum": _rounded(job.counters["momentum"])} if "momentum" in job.counters else {}


def _differing(spec: RuleSpec, job: JobState) -> dict[str, str]:
    """The keys that the checkpoint contradicts, each with the entry that does."""
    if isinstance(spec, SgdSpec):
        theirs = job.counters.get("momentum", spec.momentum)
        return {} if math.isclose(theirs, spec.momentum, abs_tol=1e-6) else {"momentum": "momentum"}
    assert isinstance(spec, BaseAdamSpec)
    for number, (own, stored) in enumerate(zip(spec.betas, _betas(job), strict=True), start=1):
        if (entry := f"beta{number}_power") not in job.counters:
            continue
        if abs(own - stored) > 1e-6 if stored else own**job.step > 2 * _SMALLEST_POWER:
            return {"betas": entry}
    return {}


def _check_rates(
    plan: Plan, spec: RuleSpec, job: JobState, is_set: IsSet, problems: Problems
) -> None:
    """Compare the rates of the next step, and of later ones where the job has a table of them."""
    if not job.rates:
        if not is_set("optimizer", "lr"):
            reason = "The checkpoint does not give the job's learning rate. Set it, and schedule."
            problems.add("optimizer.lr", reason)
        return
    peaks = [spec.lr, *(spec.lr if group.lr is None else group.lr for group in spec.groups)]
    used = {peaks[at] for at in assign_groups(spec.groups, list(plan.optimizer.shapes)).values()}
    schedule, tables = planned_schedule(plan, plan.timeline), job.rates.values()
    longest = max(map(len, tables))
    last = min(plan.timeline.last_step, longest if longest > 1 else job.step + 1)
    stride = max(1, (last - job.step) // _RATES_COMPARED)
    for step in range(job.step + 1, last + 1, stride):
        theirs = {rates[min(step, len(rates)) - 1] for rates in tables}
        ours = {peak * schedule(step) for peak in used}
        if not (_all_among(theirs, ours) and _all_among(ours, theirs)):
            keys = ["optimizer.lr", *["optimizer.groups"] * (len(theirs) > 1)]
            problems.add(
                "optimizer.lr",
                f"At step {step:,} the job's learning rate is {_listed(theirs)}, and this run's "
                f"{_listed(ours)}. Set {', '.join(keys)} and schedule to match, or "
                f"callbacks.lr_function.{_to_change('learning_rate*')}",
            )
            return


def _all_among(rates: set[float], others: set[float]) -> bool:
    return all(any(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-12) for b in others) for a in rates)


def _listed(rates: set[float]) -> str:
    return " and ".join(f"{rate:.7g}" for rate in sorted(rates))


def _to_change(entry: str) -> str:
    return f"\nTo change it on purpose, list {entry} in model.init_from.exclude."


def _rounded(number: float) -> float:
    """The decimal that a float32 was made from."""
    return float(f"{number:.6g}")


def _words(settings: dict[str, Any]) -> list[str]:
    spelled = {
        key: json.dumps(value, separators=(",", ":")).replace('"', "")
        for key, value in settings.items()
    }
    return [f"optimizer{'' if k == 'type' else f'.{k}'}={value}" for k, value in spelled.items()]
