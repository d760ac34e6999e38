"""Spells Python's keyword arguments as the command's words."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.references import escaped
from trainer.config.yaml_file import read_text
from trainer.errors import InputError, refuse
from trainer.plugins import MAIN
from trainer.rundir.paths import RunDir
from trainer.schema.base import Key
from trainer.schema.custom import ARGS, PARTIAL, TARGET
from trainer.schema.shape import ROOT, dotted, shape_at

Code = dict[str, Callable[..., Any]]
"""Classes and functions that no other process can import, by the path that a config has."""

_SHORT_FOR = {
    **{name: ("data", name) for name in ("label", "valid", "test")},
    **{name: ("task", name) for name in ("loss", "metrics")},
    "key_file": ("checkpoint", "key_file"),
}
_OF_MAIN = re.compile(rf"\b{MAIN}\.(\w+)")


@dataclass
class Words:
    """A command's arguments, with the code that they name."""

    words: list[str] = field(default_factory=list)
    code: Code = field(default_factory=dict)

    def add(self, words: Iterable[str], settings: Mapping[str, Any]) -> None:
        for word in words:
            if not isinstance(word, str):
                reason = "Expected a word such as epochs=5. Give anything else by name: data=frame."
                raise refuse(f"a {type(word).__name__}", reason)
            self.words.append(word)
            self.find_code(word)
        for name, value in settings.items():
            key = key_of(name)
            self.words.append(f"{dotted(key)}={self._spelled(key, value)}")

    def find_code(self, text: str) -> None:
        """Take from the caller's script or notebook what `text` names in it."""
        for name in _OF_MAIN.findall(text):
            if callable(found := getattr(sys.modules[MAIN], name, None)):
                self.code.setdefault(f"{MAIN}.{name}", found)

    def find_code_of(self, run: RunDir) -> None:
        """Do so for a saved run. Whether it is trusted to name code is decided later."""
        with suppress(OSError, InputError):
            self.find_code(read_text(run.config, run.config.name))

    def _spelled(self, key: Key, value: Any) -> str:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool):
            return {None: "null", True: "true", False: "false"}[value]
        if isinstance(value, int | float):
            return repr(value)
        if isinstance(value, os.PathLike):
            return quoted_path(value)
        if isinstance(value, str):
            self.find_code(value)
            return _quoted(value)
        if isinstance(value, Mapping):
            # A node is told from a text by its first key.
            names = sorted(value, key=lambda name: name != TARGET)
            inner = (f"{_name(n)}:{self._spelled((*key, str(n)), value[n])}" for n in names)
            return f"{{{','.join(inner)}}}"
        if isinstance(value, list | tuple):
            items = (self._spelled((*key, str(at)), item) for at, item in enumerate(value))
            return f"[{','.join(items)}]"
        return self._spelled_code(key, value)

    def _spelled_code(self, key: Key, value: Any) -> str:
        shape, node = shape_at(key), {TARGET: value}
        if isinstance(value, partial):
            node = {TARGET: value.func, **value.keywords} | (
                {ARGS: value.args} if value.args else {}
            )
        elif not (inspect.isclass(value) or inspect.isroutine(value)):
            reason = f"A config cannot hold this {type(value).__name__}."
            if callable(value) or shape.target_node:
                kind = type(value).__name__
                reason += f" Give the class, or functools.partial({kind}, ...) with its arguments."
            raise refuse(dotted(key), reason)
        elif key[-1] == TARGET or (shape.takes(str) and not shape.target_node and shape.known):
            return self._path_of(value, key)
        # An argument of another class is to stay a class or a function.
        return self._spelled(key, node if shape.target_node else node | {PARTIAL: True})

    def _path_of(self, code: Callable[..., Any], key: Key) -> str:
        """The shortest import path, or else one in `__main__` for which `self.code` stands in."""
        parts, name = str(code.__module__).split("."), code.__name__
        for length in range(1, len(parts) + 1) if parts != [MAIN] else ():
            path = ".".join([*parts[:length], code.__qualname__])
            with suppress(ImportError, AttributeError, ValueError):
                if pkgutil.resolve_name(path) is code:
                    return path
        if not name.isidentifier():
            name = "_".join(part for part in key[-3:] if part != TARGET)
        while self.code.setdefault(path := f"{MAIN}.{name}", code) is not code:
            name += "_"
        return path


def key_of(name: str) -> Key:
    """The key that a keyword stands for."""
    return _SHORT_FOR.get(name) or tuple(name.split("."))


def names_a_file(value: object) -> bool:
    """Whether the value of `data=` is a path, and not an option such as `text`."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    is_option = value in ROOT.child("data").types
    return not is_option and (bool(re.search(r"[./*]", value)) or Path(value).exists())


def quoted_path(path: str | os.PathLike[str]) -> str:
    """An absolute path as a value, in which `${` is no reference."""
    return _quoted(escaped(str(Path(path).expanduser().absolute())))


def _name(name: object) -> str:
    text = str(name)
    return text if text.isidentifier() else f'"{text}"' if "'" in text else _quoted(text)


def _quoted(text: str) -> str:
    doubled = re.sub(r"\\+(?='|\Z)", lambda run: run[0] * 2, text)
    return "'" + doubled.replace("'", "\\'") + "'"
