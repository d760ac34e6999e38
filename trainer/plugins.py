"""Importing and calling what a `_target_` names."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.custom import TARGET, TargetSpec

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_FOR_HYDRA = ("_partial_", "_recursive_", "_convert_", "_args_")
"""They are no arguments. Composing refuses the values that would change the call."""
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
}


class Plugin:
    """A target that has been imported, and whose arguments fit its signature."""

    def __init__(
        self, key: str, spec: TargetSpec, offered: Mapping[str, Any] = {}, positional: int = 0
    ) -> None:
        """`offered` arguments are passed if it has them and the config does not.

        Its first `positional` arguments are left to `create`.
        """
        self.parameters: list[str] = []
        """The names of all the target's arguments, in order."""
        self._key = key
        self._name = spec.target
        self._factory = _locate(f"{key}.{TARGET}", spec.target)
        given = {name: value for name, value in spec.args.items() if name not in _FOR_HYDRA}
        try:
            signature = inspect.signature(self._factory).parameters
            self.parameters, parameters = list(signature), list(signature.values())[positional:]
        except ValueError:  # written in C, with no signature to check against
            self._arguments = given
            return
        named = {p.name: p for p in parameters if p.kind in _BY_NAME}
        self._arguments = {n: value for n, value in offered.items() if n in named} | given
        self._check(named, any(p.kind is p.VAR_KEYWORD for p in parameters))

    @classmethod
    def for_function(
        cls, key: str, spec: TargetSpec, offered: Mapping[str, Any], positional: int
    ) -> Self:
        """For a function of `positional` arguments, or a class whose instances are such."""
        is_class = inspect.isclass(_locate(f"{key}.{TARGET}", spec.target))
        return cls(key, spec, offered, 0 if is_class else positional)

    def as_function(self) -> Callable[..., Any]:
        """The function with its arguments bound, or an instance of the class."""
        if inspect.isclass(self._factory):
            instance: Callable[..., Any] = self.create()
            return instance
        return partial(self._factory, **self._arguments)

    def create(self, *positional: Any, **more: Any) -> Any:
        try:
            return self._factory(*positional, **self._arguments, **more)
        except Exception as error:
            raise refuse(self._key, f"{self._name} raised {describe(error)}") from None

    def create_a(self, *kinds: type) -> Any:
        made = self.create()
        if not isinstance(made, kinds):
            wanted = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in kinds)
            raise refuse(
                f"{self._key}.{TARGET}", f"It gives a {type(made).__name__}, not a {wanted}."
            )
        return made

    def _check(self, named: Mapping[str, inspect.Parameter], takes_any: bool) -> None:
        problems = Problems()
        for name, value in self._arguments.items():
            key = f"{self._key}.{name}"
            if name not in named and not takes_any:
                hint = did_you_mean(name, named) or f"\nIts arguments: {', '.join(named)}"
                problems.add(key, f"{self._name} has no such argument.{hint}")
            elif name in named and (wanted := _mismatch(named[name], value)):
                problems.add(key, f"{self._name} takes {wanted} here, not {value!r}.")
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in self._arguments:
                problems.add(f"{self._key}.{name}", f"{self._name} needs this argument.")
        problems.raise_if_any()


def function_at(key: str, path: str, *arguments: str) -> Callable[..., Any]:
    """The function that `path` names, if it can be called with so many `arguments`."""
    function = _locate(key, path)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise refuse(key, f"It is called as {path}({', '.join(arguments)}): {error}.") from None
    except ValueError:  # written in C, with no signature to check against
        pass
    return function


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _mismatch(parameter: inspect.Parameter, value: Any) -> str | None:
    """The annotation, if it is a plain type and `value` is of another."""
    annotation = parameter.annotation
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    fits = name not in _PLAIN_TYPES or type(value) in _PLAIN_TYPES[name]
    return None if fits or value == parameter.default else name


def _locate(key: str, path: str) -> Callable[..., Any]:
    # Last, so that a file of the user's cannot take the place of an installed package.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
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
