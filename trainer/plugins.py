"""Importing, checking and calling what a `_target_` names.

Arguments are instantiated as by `hydra.utils.instantiate` with `_convert_: all`. Unlike there,
every level is imported and checked against its signature before anything is called.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any, Self

from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.custom import (
    ARGS,
    CONVERT,
    NO_IMPORT_PATH,
    PARTIAL,
    RECURSIVE,
    TARGET,
    TargetSpec,
    is_import_path,
)

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
"""Holds `conf/` and `recipes/`: the package in a wheel, the checkout in an editable install."""

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_PLACE = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NO_ARGUMENTS = (TARGET, ARGS, PARTIAL, RECURSIVE, CONVERT)
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
}


MAIN = "__main__"
"""The module of what a script or a notebook defines. No other process can import it."""
_provided = ContextVar[Mapping[str, Callable[..., Any]]]("provided")


@contextmanager
def providing(code: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Have these paths stand for these classes and functions, with no import."""
    token = _provided.set(code)
    try:
        yield
    finally:
        _provided.reset(token)


class _TargetCall:
    """An imported target with its arguments, which may be calls themselves."""

    def __init__(self, key: str, path: Any, node: Mapping[str, Any], recursive: bool) -> None:
        self.key, self.path = key, path
        self.factory = _locate(f"{key}.{TARGET}", path)
        self.is_partial = node.get(PARTIAL) is True
        self.problems = Problems()
        if node.get(RECURSIVE, recursive):
            node = {n: _with_calls(f"{key}.{n}", v, True, self.problems) for n, v in node.items()}
        self.args: list[Any] = node.get(ARGS) or []
        self.kwargs = {name: value for name, value in node.items() if name not in _NO_ARGUMENTS}

    def check(self, later: int = 0, complete: bool = True) -> None:
        """Refuse arguments that do not fit. `later` positional ones are still to come."""
        if (parameters := _parameters(self.factory)) is not None:
            by_place = [p for p in parameters if p.kind in _BY_PLACE]
            kinds = {p.kind for p in parameters}
            if len(self.args) > len(by_place) and Parameter.VAR_POSITIONAL not in kinds:
                reason = f"{self.path} takes at most {len(by_place)} by position."
                self.problems.add(f"{self.key}.{ARGS}", reason)
            for place, (parameter, value) in enumerate(zip(by_place, self.args, strict=False)):
                self._check_type(f"{ARGS}.{place}", parameter, value)
            filled = by_place[: len(self.args) + later]
            self._check_names(parameters, {p.name for p in filled}, complete)
        self.problems.raise_if_any()

    def _check_names(self, parameters: list[Parameter], filled: set[str], complete: bool) -> None:
        named = {p.name: p for p in parameters if p.kind in _BY_NAME}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        left = [name for name in named if name not in filled]
        for name, value in self.kwargs.items():
            if name in left:
                self._check_type(name, named[name], value)
            elif name in named:
                self.problems.add(f"{self.key}.{name}", f"{self.path} gets it by position already.")
            elif not takes_any:
                hint = did_you_mean(name, left) or f"\nIts arguments: {', '.join(left)}"
                self.problems.add(f"{self.key}.{name}", f"{self.path} has no such argument.{hint}")
        for p in parameters if complete else ():
            if p.default is not p.empty or p.name in filled:
                continue
            if p.kind is p.POSITIONAL_ONLY:
                self.problems.add(f"{self.key}.{ARGS}", f"{self.path} needs {p.name} here.")
            elif p.kind in _BY_NAME and p.name not in self.kwargs:
                self.problems.add(f"{self.key}.{p.name}", f"{self.path} needs this argument.")

    def _check_type(self, name: str, parameter: Parameter, value: Any) -> None:
        if not isinstance(value, _TargetCall) and (wanted := _mismatch(parameter, value)):
            reason = f"{self.path} takes {wanted} here, not {value!r}."
            self.problems.add(f"{self.key}.{name}", reason)

    def bound(self) -> Callable[..., Any]:
        """The target with its arguments, which are instantiated anew each time."""
        return partial(self.factory, *_instantiated(self.args), **_instantiated(self.kwargs))

    def create(self, *positional: Any) -> Any:
        """Call the target. What it raises becomes a refusal of its key."""
        bound = self.bound()
        try:
            return bound(*positional)
        except Exception as error:
            raise refuse(self.key, f"{self.path} raised {describe(error)}") from None


class Plugin(_TargetCall):
    """A `_target_` node that has been imported, and whose arguments fit at every level."""

    def __init__(
        self, key: str, spec: TargetSpec, offered: Mapping[str, Any] = {}, positional: int = 0
    ) -> None:
        """`offered` arguments are passed if it has them and the config does not.

        `positional` arguments are left to the call, and follow those of `_args_`.
        """
        super().__init__(key, spec.target, spec.args, recursive=True)
        parameters = _parameters(self.factory) or []
        for _ in self.args:
            if parameters and parameters[0].kind in _BY_PLACE:
                del parameters[0]
        self.parameters = [p.name for p in parameters]
        """The names of the target's arguments in order, without those that `_args_` fills."""
        named = {p.name for p in parameters if p.kind in _BY_NAME}
        self.kwargs = {n: value for n, value in offered.items() if n in named} | self.kwargs
        self.check(positional)

    @classmethod
    def for_function(
        cls, key: str, spec: TargetSpec, offered: Mapping[str, Any], positional: int
    ) -> Self:
        """Load a function of `positional` arguments, or a class whose instances are such."""
        is_class = inspect.isclass(_locate(f"{key}.{TARGET}", spec.target))
        if is_class and spec.args.get(PARTIAL):
            raise refuse(f"{key}.{PARTIAL}", "An instance of this class is needed. Leave it out.")
        return cls(key, spec, offered, 0 if is_class else positional)

    def as_function(self) -> Callable[..., Any]:
        """The function with its arguments bound, or an instance of the class."""
        function: Callable[..., Any]
        function = self.create() if inspect.isclass(self.factory) else self.bound()
        return function

    def create_a(self, *kinds: type) -> Any:
        """Call the target, and refuse a result that is of none of these classes."""
        made = self.create()
        if not isinstance(made, kinds):
            wanted = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in kinds)
            raise refuse(
                f"{self.key}.{TARGET}", f"It gives a {type(made).__name__}, not a {wanted}."
            )
        return made


def _with_calls(key: str, value: Any, recursive: bool, problems: Problems) -> Any:
    """A copy of an argument with a checked `_TargetCall` for each `_target_` in it."""
    if isinstance(value, list):
        return [_with_calls(f"{key}.{at}", v, recursive, problems) for at, v in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if TARGET not in value:
        recursive = value.get(RECURSIVE, recursive)
        return {n: _with_calls(f"{key}.{n}", v, recursive, problems) for n, v in value.items()}
    with problems.collect():
        call = _TargetCall(key, value[TARGET], value, recursive)
        call.check(complete=not call.is_partial)
        return call
    return value


def _instantiated(value: Any) -> Any:
    if isinstance(value, list):
        return [_instantiated(item) for item in value]
    if isinstance(value, dict):
        return {name: _instantiated(item) for name, item in value.items()}
    if isinstance(value, _TargetCall):
        return value.bound() if value.is_partial else value.create()
    return value


def _parameters(factory: Callable[..., Any]) -> list[Parameter] | None:
    try:
        return list(inspect.signature(factory).parameters.values())
    except ValueError:  # written in C, with no signature to check against
        return None


def parameter_for(key: str, path: str, name: str) -> Parameter | None:
    """The parameter of the target at `path` that would take the keyword `name`."""
    parameters = _parameters(_locate(f"{key}.{TARGET}", path)) or []
    taking = (p for p in parameters if p.kind in _BY_NAME and p.name == name)
    return next(taking, None) or next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)


def function_at(key: str, path: str, *arguments: str) -> Callable[..., Any]:
    """Import the function at `path`, and refuse it unless it takes so many `arguments`."""
    function = _locate(key, path)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise refuse(key, f"It is called as {path}({', '.join(arguments)}): {error}.") from None
    except ValueError:  # written in C, with no signature to check against
        pass
    return function


def describe(error: Exception) -> str:
    """An exception's class and message, on one line of a refusal."""
    return f"{type(error).__name__}: {error}"


def _mismatch(parameter: Parameter, value: Any) -> str | None:
    """The annotation, if it is a plain type and `value` is of another."""
    annotation = parameter.annotation
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    fits = name not in _PLAIN_TYPES or type(value) in _PLAIN_TYPES[name]
    return None if fits or value == parameter.default else name


def _locate(key: str, path: str) -> Callable[..., Any]:
    """Import the class or function at `path`, or refuse `key`."""
    if not is_import_path(path):
        raise refuse(key, NO_IMPORT_PATH)
    if path in (provided := _provided.get({})):
        return provided[path]
    if path.startswith(f"{MAIN}."):
        name = path.rpartition(".")[2]
        raise refuse(
            key,
            f"{name} was defined in a script or a notebook. Define it there again, or put it in a "
            f"module and name that: {key}=my_module.{name}",
        )
    # Last, so that a file of the user's cannot take the place of an installed package.
    # The shipped recipes' code follows, so that the user's copy of it is found first.
    for folder in map(str, (Path.cwd(), SHIPPED / "recipes" / "code")):
        if folder not in sys.path:
            sys.path.append(folder)
    module, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(module)
    except Exception as error:
        raise refuse(key, f"{module} cannot be imported. {describe(error)}") from None
    found = getattr(owner, name, None)
    if not callable(found):
        public = [other for other in dir(owner) if not other.startswith("_") and other != name]
        raise refuse(key, f"{module} has no class or function {name}.{did_you_mean(name, public)}")
    factory: Callable[..., Any] = found
    return factory
