"""The flags of a command line, which are Hydra's. All its other arguments are `key=value`."""

from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, fields

from trainer.errors import refuse

_SPELLINGS = {
    "config_name": ("--config-name", "-cn"),
    "config_path": ("--config-path", "-cp"),
    "config_dir": ("--config-dir", "-cd"),
    "cfg": ("--cfg", "-c"),
    "package": ("--package", "-p"),
}
_SWITCHES = {"multirun": ("--multirun", "-m"), "resolve": ("--resolve",)}
_SHOWN = ("job", "hydra", "all")


@dataclass(frozen=True)
class Flags:
    """Which config files a command reads, and whether it sweeps or only prints its config."""

    config_name: str | None = None
    config_path: str | None = None
    config_dir: str | None = None
    cfg: str | None = None
    package: str | None = None
    multirun: bool = False
    resolve: bool = False

    @property
    def for_points(self) -> list[str]:
        """The flags that each point of a sweep needs, as one word each."""
        given = ((each.name, getattr(self, each.name)) for each in fields(self))
        return [f"{_SPELLINGS[n][0]}={v}" for n, v in given if v and n.startswith("config_")]


def split_flags(words: Sequence[str]) -> tuple[Flags, list[str]]:
    """Return the flags, and the other words in their order. An unknown flag is among those."""
    known = {name for names in (*_SPELLINGS.values(), *_SWITCHES.values()) for name in names}
    # argparse would read `-params` as `-p arams`, and an argument with a space as no flag.
    flagged, rest, waiting = list[str](), list[str](), False
    for word in words:
        is_flag = word.partition("=")[0] in known
        (flagged if is_flag or waiting else rest).append(word)
        waiting = any(word in names for names in _SPELLINGS.values())
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, spellings in _SPELLINGS.items():
        parser.add_argument(*spellings, dest=name, choices=_SHOWN if name == "cfg" else None)
    for name, switches in _SWITCHES.items():
        parser.add_argument(*switches, dest=name, action="store_true")
    try:
        found, unknown = parser.parse_known_args(flagged)
    except ArgumentError as error:
        raise refuse(str(error.argument_name), f"{error.message.capitalize()}.") from None
    flags = Flags(**vars(found))
    if flags.cfg is None and (flags.resolve or flags.package):
        flag = "--resolve" if flags.resolve else "--package"
        raise refuse(flag, "It goes with --cfg job, which prints the config.")
    return flags, [*rest, *unknown]
