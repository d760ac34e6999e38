"""Composing the points of a sweep, with all the checks that need no torch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainer.config.flow import unquoted
from trainer.config.layers import SAVED
from trainer.config.library import Library
from trainer.config.references import escaped
from trainer.config.request import Request, load_request
from trainer.errors import InputError, Problem, Problems, refuse
from trainer.schema.data.base import ALL_FOLDS
from trainer.schema.secrets import HIDDEN, passwords
from trainer.schema.shape import dotted
from trainer.sweep.grammar import quoted
from trainer.sweep.point import Point
from trainer.sweep.point_command import run_dir_word
from trainer.sweep.settings import OWN_LAUNCHER, HydraSettings

T = TypeVar("T")

_MIRROR = ("checkpoint", "mirror")
_WAY_OUT = "Put the password in a variable, and write ${oc.env:NAME} in its place."


@dataclass(frozen=True)
class ComposedPoint:
    """A point's arguments, with the request that they compose to."""

    words: tuple[str, ...]
    """The point's own, and those that keep it apart from the others."""
    request: Request


def for_each(points: Sequence[Point], check: Callable[[Point], T]) -> dict[Point, T]:
    """Check every point. Raises one `InputError`, which has each problem once."""
    passed = {}
    refused: dict[Problem, list[Point]] = defaultdict(list)
    for point in points:
        try:
            passed[point] = check(point)
        except InputError as error:
            for problem in dict.fromkeys(error.problems):
                refused[problem].append(point)
    if refused:
        raise InputError(*(_placed(*entry, len(points)) for entry in refused.items()))
    return passed


def _placed(problem: Problem, points: list[Point], total: int) -> Problem:
    if len(points) == total:
        return problem
    values = " ".join(f"{key}={text}" for key, text in points[0].values)
    others = f", and {len(points) - 1:,} more" if len(points) > 1 else ""
    return Problem(problem.subject, f"{problem.reason}\nIn the point {values}{others}.")


def first_request(points: Sequence[Point], hydra_words: Sequence[str], library: Library) -> Request:
    """Compose any valid point, for the keys that all share: `mode` and the sweep's `run_dir`."""

    def load(point: Point) -> Request:
        return load_request(["--multirun", *point.words, *hydra_words], library.home, library.files)

    for point in points:
        try:
            return load(point)
        except InputError:
            continue
    return for_each(points, load)[points[0]]


def compose_point(point: Point, library: Library, directory: Path | None) -> ComposedPoint:
    """Compose a point with its own directory and mirror. A new sweep has no `directory` yet."""
    words = point.words
    place = [run_dir_word(directory / point.name)] if directory else []
    request = load_request([*words, *place], library.home, library.files)
    spec, composition = request.spec, request.composition
    if spec.mode not in ("fit", "check"):
        raise refuse(f"mode={spec.mode}", "A sweep trains, or with mode=check lists its points.")
    if point.shown.get("data.fold") == ALL_FOLDS:
        raise refuse("data.fold", "A sweep averages over it, and all is no single fold.")
    if spec.pause_at:
        raise refuse("pause_at", "To pause points and go on with the best: hydra/sweeper=halving.")
    if spec.output:
        raise refuse("output", "A sweep writes no recipe. Leave -m out, and check one point.")
    if spec.checkpoint.mirror and composition.stack.origins.get(_MIRROR) != SAVED:
        # A reference stays one, as the variable may hold a secret.
        mirror = composition.unresolved.get(_MIRROR, escaped(spec.checkpoint.mirror))
        words += ("checkpoint.mirror=" + quoted(f"{mirror.rstrip('/')}/{point.name}"),)
    if request.saved and spec.threads == "auto":
        words += (f"threads={request.saved.threads}",)
    if words != point.words:
        request = load_request([*words, *place], library.home, library.files)
    return ComposedPoint(words, request)


def refuse_stored_passwords(
    composed: Mapping[Point, ComposedPoint], settings: HydraSettings
) -> None:
    """Refuse typed passwords that would end up in a directory's name or a job's files."""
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
