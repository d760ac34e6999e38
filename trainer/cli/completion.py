"""Completion in a shell. Hydra writes the scripts; the schema and the library give the words."""

import contextlib
import shlex
from pathlib import Path

from hydra._internal.core_plugins.bash_completion import BashCompletion
from hydra._internal.core_plugins.fish_completion import FishCompletion

from trainer.config.flags import split_flags
from trainer.config.library import EXPERIMENT, Library
from trainer.errors import InputError, refuse
from trainer.schema.shape import shape_at
from trainer.schema.wording import spelled

# zsh runs bash's script, after `bashcompinit`.
_SHELLS = {"bash": BashCompletion, "zsh": BashCompletion, "fish": FishCompletion}
_ACTIONS = ("install", "uninstall", "query")


def complete(words: list[str], home: Path) -> None:
    """Print a shell's script, or the words that it asks for. `words` is like `install=bash`."""
    action, _, shell = " ".join(words).partition("=")
    if action not in _ACTIONS or shell not in _SHELLS:
        reason = f"Expected install=SHELL or uninstall=SHELL, for one of {', '.join(_SHELLS)}."
        raise refuse("--shell-completion", reason)
    answering = {"_query": lambda _, config_name, line: candidates(line, home)}
    plugin = type(shell, (_SHELLS[shell],), answering)(None)
    getattr(plugin, action)(*[None] * (action == "query"))


def candidates(line: str, home: Path) -> list[str]:
    """The ways to go on with the last word of a command line."""
    *before, word = [*line.split(), *[""] * (not line or line[-1] == " ")]
    library = Library(home)
    with contextlib.suppress(InputError):
        library = Library.of(home, split_flags(before)[0])
    typed, sign, _ = word.partition("=")
    name = typed.lstrip("+~")
    if sign:
        found = [f"{typed}={value}" for value in _values(name, word[len(typed) + 1 :], library)]
    else:
        found = [typed.removesuffix(name) + key for key in _keys(name, library)]
    # The script hands them to the shell to expand, so a file's name must be plain.
    return sorted({each for each in found if each.startswith(word) and _is_plain(each)})


def _is_plain(word: str) -> bool:
    return shlex.quote(word.lstrip("~")) == word.lstrip("~")


def _keys(start: str, library: Library) -> list[str]:
    *above, _ = start.split(".")
    parent, prefix = shape_at(tuple(above)), "".join(f"{name}." for name in above)
    keys = [prefix + name + ("." if parent.child(name).names else "=") for name in parent.names]
    return keys + [f"{group}=" for group in (EXPERIMENT, *library.groups())]


def _values(name: str, start: str, library: Library) -> list[str]:
    if library.is_group(name):
        return library.options(name)
    shape = shape_at(tuple(name.split(".")))
    values = [*map(spelled, shape.choices), *["true", "false"] * shape.takes(bool)]
    if shape.path:
        folder = start[: start.rfind("/") + 1]
        files = (library.home / folder).glob("*")
        values += [folder + file.name + "/" * file.is_dir() for file in files]
    return values
