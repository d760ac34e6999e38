"""Refusing the typed passwords that a sweep would have to store."""

from collections.abc import Mapping

from trainer.config.flow import unquoted
from trainer.errors import Problems
from trainer.schema.secrets import HIDDEN, passwords
from trainer.schema.shape import dotted
from trainer.sweep.composing import Composed
from trainer.sweep.point import Point
from trainer.sweep.settings import OWN_LAUNCHER, Settings

_WAY_OUT = "Put the password in a variable, and write ${oc.env:NAME} in its place."


def refuse_stored_passwords(composed: Mapping[Point, Composed], settings: Settings) -> None:
    reasons = {}
    for point, each in composed.items():
        if settings.launcher != OWN_LAUNCHER:
            composition = each.request.composition
            for tree in (composition.stack.tree, composition.launch.recipe_values):
                for name in (dotted(at) for at, found in passwords(tree) if found != HIDDEN):
                    reasons[name] = f"{settings.launcher} stores the recipes of each point."
            for key, _, text in (word.partition("=") for word in each.words):
                if _has_password(key, text):
                    reasons[key] = f"{settings.launcher} stores the command of each point."
        for key, text in point.values:
            if _has_password(key, text):
                reasons[key] = "A swept value names a directory, and is stored with the results."
    problems = Problems()
    for key, reason in reasons.items():
        problems.add(key.lstrip("+"), f"{reason}\n{_WAY_OUT}")
    problems.raise_if_any()


def _has_password(key: str, text: str) -> bool:
    return any(passwords(str(unquoted(text)), tuple(key.split("."))))
