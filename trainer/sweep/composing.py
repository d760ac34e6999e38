"""The first round of checks for the points of a sweep: all that needs no torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainer.config.layers import SAVED
from trainer.config.library import Library
from trainer.config.references import escaped
from trainer.config.request import Request, load_request
from trainer.errors import InputError, Problem, refuse
from trainer.sweep.grammar import quoted
from trainer.sweep.point import Point
from trainer.sweep.point_command import run_dir_word

T = TypeVar("T")

_MIRROR = ("checkpoint", "mirror")


@dataclass(frozen=True)
class Composed:
    words: tuple[str, ...]
    """The point's own, and those that keep it apart from the others."""
    request: Request


def for_each(points: Sequence[Point], check: Callable[[Point], T]) -> dict[Point, T]:
    """Raises an `InputError` with the problems of all the points, each told once."""
    passed = {}
    troubled: dict[Problem, list[Point]] = defaultdict(list)
    for point in points:
        try:
            passed[point] = check(point)
        except InputError as error:
            for problem in dict.fromkeys(error.problems):
                troubled[problem].append(point)
    if troubled:
        raise InputError(*(_placed(*entry, len(points)) for entry in troubled.items()))
    return passed


def _placed(problem: Problem, points: list[Point], total: int) -> Problem:
    if len(points) == total:
        return problem
    values = " ".join(f"{key}={text}" for key, text in points[0].values)
    others = f", and {len(points) - 1:,} more" if len(points) > 1 else ""
    return Problem(problem.subject, f"{problem.reason}\nIn the point {values}{others}.")


def first_request(points: Sequence[Point], library: Library) -> Request:
    """That of any sound point, for the keys that all share: `mode` and the sweep's `run_dir`."""

    def load(point: Point) -> Request:
        return load_request(point.words, library.home, library.files)

    for point in points:
        try:
            return load(point)
        except InputError:
            continue
    return for_each(points, load)[points[0]]


def compose_point(point: Point, library: Library, directory: Path | None) -> Composed:
    """A new sweep has no `directory` yet."""
    words = point.words
    place = [run_dir_word(directory / point.name)] if directory else []
    request = load_request([*words, *place], library.home, library.files)
    spec, composition = request.spec, request.composition
    if spec.mode not in ("fit", "check"):
        raise refuse(f"mode={spec.mode}", "A sweep trains, or with mode=check lists its points.")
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
    return Composed(words, request)
