"""The secrets of a config: a run stores none, so a later command may have to give them again."""

import re
from collections.abc import Iterator, Mapping

from trainer.config.references import Resolved
from trainer.errors import Problem
from trainer.schema import redaction
from trainer.schema.base import Key, Role
from trainer.schema.checks import ANSWERING_MODES, SCORING_MODES, TRAINING_MODES
from trainer.schema.run import RunSpec
from trainer.schema.secrets import HIDDEN, concealed, passwords
from trainer.schema.shape import dotted, leaves, shape_at, value_at, within

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_ONLY_RECORDED = (
    ("checkpoint", "metadata"),
    ("callbacks", "mlflow", "run_name"),
    ("callbacks", "mlflow", "tags"),
    *(("callbacks", "wandb", name) for name in ("run_name", "group", "tags")),
    ("callbacks", "prometheus", "labels"),
    ("callbacks", "summary", "fields"),
)


def register_secrets(resolved: Resolved) -> None:
    """Have the secrets in paths and in a class's arguments redacted from messages."""
    spellings = [
        text
        for key, text in resolved.unresolved.items()
        if ("args" in key or shape_at(key).path) and shape_at(key).role is not Role.INVOCATION
    ]
    redaction.register(resolved.tree, _VARIABLE.findall("".join(spellings)))


def missing_passwords(spec: RunSpec) -> Iterator[Problem]:
    """Refuse the passwords that the saved config hides, and that this command needs."""
    for key, text in passwords(spec.model_dump(mode="json")):
        if text == HIDDEN and _is_needed(spec, key):
            yield Problem(
                dotted(key),
                "A run does not store passwords. Give this key again, with its password.\n"
                "If you write the password as ${oc.env:NAME}, a resume reads it from there.",
            )


def for_recording(spec: RunSpec, unresolved: Mapping[Key, str]) -> RunSpec:
    """Put back the `${...}` spelling of values that are only recorded, and hide passwords there."""
    groups = {key[0] for key in _ONLY_RECORDED}
    tree = spec.model_dump(mode="json", include=groups)
    for key, value in list(leaves(tree)):
        if _is_only_recorded(key):
            value_at(tree, key[:-1])[key[-1]] = concealed(unresolved.get(key, value), key)
    return spec.updated(tree)


def _is_only_recorded(key: Key) -> bool:
    return any(within(key, recorded) for recorded in _ONLY_RECORDED)


def _is_needed(spec: RunSpec, key: Key) -> bool:
    if spec.mode in TRAINING_MODES:
        return not _is_only_recorded(key)
    if key[0] == "data":
        return spec.mode in (*SCORING_MODES, "predict") and not (spec.input or spec.prompt)
    if key[0] == "task" and spec.mode in SCORING_MODES:
        return True
    return key[:2] in (("model", "args"), ("task", "args")) and spec.mode in (
        *SCORING_MODES,
        *ANSWERING_MODES,
        "export",
    )
